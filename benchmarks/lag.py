"""Time steps with `rollout.lag` at 0 and at 1, where the rollouts take about as long as the update.

environment  each reward waits, as a remote judge or a sandbox would, for as long as makes the two sides equal
sampling     the replies are long enough for the engine's own work to make them equal

Both sides get one core each, as a trainer and its servers each have their own GPUs.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean

import measure
from workloads import MODEL, Workload

CASES = {
    "environment": Workload("text", 0, 512, samples=64, new_tokens=6),
    "sampling": Workload("text", 0, 512, new_tokens=64),
}
KEYS = ("time/step_s", "time/rollout_s", "time/update_s", "time/trainer_idle_s", "time/sampler_idle_s")


def slow_reward(reward_inputs: list[dict[str, str]], seconds: float) -> list[dict[str, float]]:
    """Score a whole group after one wait."""
    time.sleep(seconds)
    return [{"overall": measure.reward(each["response"])} for each in reward_inputs]


def timed(folder: Path, workload: Workload, steps: int, lag: int, wait_s: float) -> dict[str, float]:
    """Return the mean times of the steps between the first, which fills the pipeline, and the last, which drains it."""
    settings = [*workload.settings(folder), f"model.path={MODEL}", "model.device=cpu", r"model.trainable=\.layers\."]
    settings += [f"reward.function={__file__}:slow_reward", f"reward.kwargs.seconds={wait_s}", f"rollout.lag={lag}"]
    lines, _ = measure.run_reelrl(Path(tempfile.mkdtemp(dir=folder)), *settings, f"train.steps={steps + 2}")
    return {key: fmean(line[key] for line in lines[1:-1]) for key in KEYS if key in lines[0]}


def main(folder: Path, cases: list[str], steps: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| case | lag | step | rollouts | update | trainer idle | sampler idle | speed-up |\n" + "|---" * 8 + "|")
    for case in cases:
        (workload := CASES[case]).write(folder, steps + 2)
        wait_s = 0.0
        if case == "environment":
            times = timed(folder, workload, 2, 0, wait_s)
            wait_s = max(0.0, times["time/update_s"] - times["time/rollout_s"])
            case += f", which waits {wait_s:.1f} s"
        runs = [timed(folder, workload, steps, lag, wait_s) for lag in (0, 1)]
        for lag, times in enumerate(runs):
            cells = " | ".join(f"{times[key]:.1f} s" if key in times else "" for key in KEYS)
            print(f"| {case} | {lag} | {cells} | {runs[0][KEYS[0]] / times[KEYS[0]]:.2f}× |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.cases, options.steps)
