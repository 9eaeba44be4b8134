"""Where a step's time goes, and what share of this machine's matmul peak its update reaches.

Each workload runs three steps in this process: one to warm up, one that is timed, and one whose operations are counted.
"""

import argparse
import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from reelrl.cli.options import prepare_libraries
from workloads import MODEL, WORKLOADS, Workload

prepare_libraries()  # as the command does, before torch is imported

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from reelrl.config import load_settings  # noqa: E402
from reelrl.jobs import launch  # noqa: E402
from reelrl.models.cpu import product  # noqa: E402

PHASES = {
    "tower": "reelrl.models.policy.Policy.features",
    "prefill": "reelrl.engines.prefix_cache.prefill",
    "decoding": "reelrl.engines.embedded.EmbeddedEngine._decode_shared",
    "forward": "reelrl.trainer.trainer.Trainer.forward_backward",
    "backward": "torch.Tensor.backward",
    "Adam": "reelrl.trainer.trainer.Trainer.optimizer_step",
}
STEPS = "reelrl.jobs.run.Run.steps"


class Operations(TorchDispatchMode):
    """This mode counts the floating-point operations of matrix products and attention."""

    total = update = 0  # the second counts those of the forward and backward passes

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.__name__.partition(".")[0]
        if name in ("mm", "bmm", "matmul", "linear", "_linear_pointwise", "addmm", "addmm_"):
            self.total += 2 * result.numel() * args[name.startswith("add")].shape[-1]
        elif "scaled_dot_product" in name:
            query, keys = args[name.endswith("backward") :][:2]
            self.total += (8 if name.endswith("backward") else 4) * query.numel() * keys.shape[-2]
        return result


def matmul_peak() -> float:
    """Return the FLOP/s of torch's product or of the one that reelrl uses, whichever is faster on this CPU."""
    best = 0.0
    for rows, inner, columns in [(2048, 2048, 2048), (1024, 768, 3072)] * 20:
        left, right, out = torch.randn(rows, inner), torch.randn(inner, columns), torch.zeros(rows, columns)
        for multiply in (partial(torch.mm, left, right, out=out), partial(product, left, right.T.contiguous())):
            started = time.perf_counter()
            multiply()
            best = max(best, 2 * math.prod((rows, inner, columns)) / (time.perf_counter() - started))
    return best


def profile(load: Workload, folder: Path, overrides: list[str]) -> tuple[Counter[str], Operations]:
    """Return the second step's seconds in each phase, without the phases inside it, and the third's operations."""
    steps, inside, operations = [Counter[str]()], [0.0], Operations()

    @contextmanager
    def timing(phase: str) -> Iterator[None]:
        inside.append(0.0)
        started, before = time.perf_counter(), operations.total
        yield
        operations.update += (operations.total - before) * (phase == "forward")
        steps[-1][phase] += (seconds := time.perf_counter() - started) - inside.pop()
        inside[-1] += seconds

    def timed_steps(run: Any, original: Any = resolve_name(STEPS)) -> Iterator[int]:  # noqa: B008
        for step in original(run):
            steps.append(Counter())
            with timing("rest"), operations if step == 3 else nullcontext():
                yield step

    load.write(folder, 3)
    settings = [
        f"model.path={MODEL}",
        "model.device=cpu",
        "train.steps=3",
        "train.save_freq=0",
        f"run.dir={folder}/run",
    ]
    settings += [f"reward.function={Path(__file__).with_name('measure.py')}:reward", "reward.workers=1"]
    with ExitStack() as stack:
        for phase, name in PHASES.items():
            stack.enter_context(patch(name, timing(phase)(resolve_name(name))))
        stack.enter_context(patch(STEPS, timed_steps))
        launch.train(load_settings([*load.settings(folder), *settings, *overrides]))
    return steps[2], operations


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=["reply", "long", "image"])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options, peak = parser.parse_args(), matmul_peak()
    print(f"The matmul peak is {peak / 1e9:.0f} GFLOP/s in float32.\n")
    print(f"| workload | {' | '.join(PHASES)} | rest | the update's GFLOP | of the peak |\n" + "|---" * 10 + "|")
    for key in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            seconds, counted = profile(WORKLOADS[key], Path(scratch), options.overrides)
        share = counted.update / (seconds["forward"] + seconds["backward"] + seconds["Adam"]) / peak
        cells = [f"{seconds[phase]:.1f}" for phase in (*PHASES, "rest")] + [f"{counted.update / 1e9:.0f}"]
        print(f"| {WORKLOADS[key].name} | {' | '.join(cells)} | {share:.0%} |", flush=True)
