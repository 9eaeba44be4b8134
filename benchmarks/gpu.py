"""Time training steps on one GPU, with random models of real Qwen3-VL and Qwen3.5 shapes. Run by `make bench-gpu`.

Each row is a job of two steps in a process of its own. The first step warms up, and the second is reported.
"""

import argparse
import re
import resource
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import measure
import real_shapes
from runs import PROCESSES, train
from workloads import Workload

STEPS = 2
WORKLOADS = {
    "video": Workload("128 frames of 512 px", 128, 512, new_tokens=256),
    "images": Workload("one 1,024 px image", 1, 1024, prompts=4, new_tokens=256),
    "long-replies": Workload("one 512 px image", 1, 512, new_tokens=2048),
}
VARIANTS = {"default": [], "unshared": ["train.shared_prefix=false"], "eager": ["model.attention=eager"]}
# The most telling come first, because the time budget may not reach the last.
ORDER = [
    ("video", "default"),
    ("video", "unshared"),
    ("images", "default"),
    ("video", "eager"),
    ("long-replies", "default"),
    ("images", "unshared"),
    ("images", "eager"),
    ("long-replies", "unshared"),
    ("long-replies", "eager"),
]
COLUMNS = ["case", "prompts × samples", "prompt", "reply", "first step s", "rollout s", "update s", "tokens/s"]
COLUMNS += ["time / default", "peak GB", "log-prob gap"]
NOT_RUN, OUT_OF_MEMORY, FAILED = "not run", "out of memory", "failed"


class NoResult(Exception):
    """A case gave no figures. The message says why."""


@dataclass(frozen=True)
class Case:
    family: str
    workload: str
    variant: str

    def __str__(self) -> str:
        return f"{self.family} {self.workload} {self.variant}"


def main(folder: Path, device: str, deadline: float, only: str) -> None:
    cases = [Case(family, *pair) for pair in ORDER for family in real_shapes.FAMILIES]
    if not (cases := [case for case in cases if re.search(only, str(case))]):
        sys.exit(f"--only {only!r} matches no case; their names look like 'qwen3_vl video default'")
    try:
        for family in dict.fromkeys(case.family for case in cases):
            print(in_child(deadline, real_shapes.build, family, folder / family, device))
    except NoResult as reason:
        sys.exit(f"building the models: {reason}")
    print(f"\n{table_row(COLUMNS)}\n{'|---' * len(COLUMNS)}|")
    step_seconds: dict[Case, float] = {}
    missing = []
    for case in cases:
        workload = WORKLOADS[case.workload] if device == "cuda" else shrunk(WORKLOADS[case.workload])
        try:
            steps, peak_gb = in_child(deadline, run_case, case, workload, folder, device)
        except NoResult as reason:
            missing.append(str(reason))
            print(table_row([str(case), str(reason)]))
            continue
        step_seconds[case] = steps[-1]["time/step_s"]
        default_seconds = step_seconds.get(replace(case, variant="default"))
        print(table_row([str(case), *figures(workload, steps, default_seconds, peak_gb)]))
    if NOT_RUN in missing:
        print(
            f"\n{missing.count(NOT_RUN)} not run in the time budget; raise BUDGET, or choose with ARGS='--only REGEX'"
        )
    sys.exit(FAILED in missing or not step_seconds)


def shrunk(workload: Workload) -> Workload:
    """Return the workload at the size of a rehearsal on the CPU."""
    pictures, side, new_tokens = min(workload.pictures, 8), workload.side // 8, workload.new_tokens // 32
    return replace(workload, pictures=pictures, side=side, new_tokens=new_tokens)


def run_case(case: Case, workload: Workload, folder: Path, device: str) -> tuple[list[dict[str, Any]], float]:
    """Train, and return each step's metrics and the peak memory in GB."""
    if not (data := folder / case.workload).exists():
        data.mkdir()
        workload.write(data, STEPS)
    steps = train(
        [
            f"model.path={folder / case.family}",
            f"model.device={device}",
            "model.dtype=bfloat16",
            "model.activation_checkpointing=true",
            *workload.settings(data),
            *VARIANTS[case.variant],
            f"reward.function={measure.__file__}:reward",
            "reward.workers=1",
            f"train.steps={STEPS}",
            "train.save_freq=0",
            f"run.dir={folder / 'runs' / str(case).replace(' ', '-')}",
            "run.skip_checks=[release, versions, memory, disk]",
        ]
    )
    if any(step["groups/skipped"] for step in steps):
        raise RuntimeError("a group was skipped, so the step did less work than it should")
    if device == "cuda":
        return steps, torch.cuda.max_memory_allocated() / 1e9
    return steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def figures(
    workload: Workload, steps: list[dict[str, Any]], default_seconds: float | None, peak_gb: float
) -> list[str]:
    """Return a row's cells. Tokens are counted as the training log does: a prompt once, and each of its replies."""
    last, seconds = steps[-1], steps[-1]["time/step_s"]
    tokens = workload.prompts * (last["prompt_length"] + workload.samples * last["response_length"])
    gap = max(value for step in steps for key, value in step.items() if key.startswith("logprob_gap/"))
    return [
        f"{workload.prompts} × {workload.samples}",
        f"{last['prompt_length']:,.0f}",
        f"{last['response_length']:,.0f}",
        f"{steps[0]['time/step_s']:.2f}",
        f"{last['time/rollout_s']:.2f}",
        f"{last['time/update_s']:.2f}",
        f"{tokens / seconds:,.0f}",
        f"{seconds / default_seconds:.2f}" if default_seconds else "",
        f"{peak_gb:.1f}",
        f"{gap:.1e}",
    ]


def table_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells + [""] * (len(COLUMNS) - len(cells))) + " |"


def in_child(deadline: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function in a new process, which starts with an empty GPU and is killed at the deadline."""
    if time.time() >= deadline:
        raise NoResult(NOT_RUN)
    receiver, sender = PROCESSES.Pipe(duplex=False)
    child = PROCESSES.Process(target=_send_result, args=(sender, function, arguments))
    child.start()
    sender.close()
    try:
        result = receiver.recv() if receiver.poll(max(0, deadline - time.time())) else NoResult(NOT_RUN)
    except EOFError:
        result = NoResult(FAILED)
    finally:
        child.kill()
        child.join()
    if isinstance(result, NoResult):
        raise result
    return result


def _send_result(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        sender.send(function(*arguments))
    except torch.OutOfMemoryError:
        sender.send(NoResult(OUT_OF_MEMORY))
    except Exception:
        traceback.print_exc()
        sender.send(NoResult(FAILED))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--deadline", type=float, required=True, help="the Unix time after which no case runs")
    parser.add_argument("--only", default="", help="a regular expression on the cases' names")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
