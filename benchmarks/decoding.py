"""How long a decoding step of the embedded engine takes, against the time to read the language weights once.

The prompt is one 512 px image. A step includes sampling and scheduling. Steps and reads take turns, so that both meet
the same machine. The first step, with the tower and the prefill, and the packing of the weights are listed apart.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

from reelrl.cli.options import prepare_libraries
from workloads import MODEL, QUESTION

prepare_libraries()  # as the command does, before torch is imported

import torch  # noqa: E402
from PIL import Image  # noqa: E402

from reelrl.config import load_settings  # noqa: E402
from reelrl.engines.base import SamplingParams  # noqa: E402
from reelrl.engines.embedded import EmbeddedEngine  # noqa: E402
from reelrl.engines.scheduler import BatchScheduler  # noqa: E402
from reelrl.event_loop import EventLoop  # noqa: E402
from reelrl.models.families import load_family  # noqa: E402
from reelrl.models.policy import Policy  # noqa: E402
from reelrl.models.source import find_model  # noqa: E402
from reelrl.types import MediaRef, Medium, Message, Question  # noqa: E402

TARGET = 2.2


def main(rows: int, tokens: int, llama_cpp: str | None, overrides: list[str]) -> None:
    settings = load_settings([f"model.path={MODEL}", "model.device=cpu", *overrides])
    source, clock = find_model(settings.model), time.perf_counter
    policy = Policy(source, load_family(source), settings)
    question = Question("0", "benchmark", (Message("user", (0, QUESTION)),), (MediaRef("image", b""),), None)
    prompt = policy.family.encode(question, [Medium("image", (Image.new("RGB", (512, 512)),), (), 1, 512**2)])
    # A step reads the output layer, and only a few rows of the input embedding.
    layers = (*policy.blocks.parameters(), policy.model.get_output_embeddings().weight)
    weights = [weight.detach().clone().view(torch.float32) for weight in layers if weight.ndim == 2]
    steps, reads, original = [], [], BatchScheduler.step

    def seconds(work: Callable[[], Any]) -> float:
        started = clock()
        work()
        return clock() - started

    def timed_step(scheduler: BatchScheduler) -> None:
        steps.append(seconds(lambda: original(scheduler)))
        reads.append(seconds(lambda: [weight.sum() for weight in weights]))

    with ExitStack() as stack, patch.object(BatchScheduler, "step", timed_step):
        engine = EmbeddedEngine(policy, settings.rollout, loop := EventLoop(stack))
        params = SamplingParams(tokens, min_new_tokens=tokens)
        total = seconds(lambda: loop.run_all(engine.generate(prompt, params, seed) for seed in range(rows)))
    step, read = median(steps[1:]), median(reads)
    print(
        f"{rows} rows, {prompt.end} + {tokens} tokens, {policy.dtype}, {torch.get_num_threads()} threads\n"
        f"reading {sum(weight.nbytes for weight in weights) / 1e6:.0f} MB: {read * 1e3:.1f} ms\n"
        f"a step: {step * 1e3:.1f} ms (the mean is {fmean(steps[1:]) * 1e3:.1f}), "
        f"which is {step / read:.2f} reads; the target for 8 rows in float32 is {TARGET}\n"
        f"the first step: {steps[0]:.2f} s; packing: {total - sum(steps) - sum(reads):.2f} s"
    )
    if llama_cpp:
        from llama_cpp import step_seconds

        print(f"a step of llama.cpp: {step_seconds(llama_cpp, policy.model, rows, prompt.end, tokens) * 1e3:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--llama-cpp", metavar="PATH", help="llama.cpp's llama-batched-bench, to time it too")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    main(**vars(parser.parse_args()))
