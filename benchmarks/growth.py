"""How a step's time and memory grow at ten times the frames, or the samples. The second step is timed."""

import tempfile
from dataclasses import replace
from pathlib import Path

from measure import run_reelrl
from workloads import MODEL, Workload

BASE = Workload("4 frames of 256 px, 4 samples", 4, 256, samples=4)

if __name__ == "__main__":
    print("| workload | prompt tokens | step | peak |\n" + "|---" * 4 + "|")
    for load in (BASE, replace(BASE, name="40 frames", pictures=40), replace(BASE, name="40 samples", samples=40)):
        with tempfile.TemporaryDirectory() as scratch:
            load.write(folder := Path(scratch), 2)
            (_, step), peak = run_reelrl(folder / "run", *load.settings(folder), f"model.path={MODEL}", "train.steps=2")
        print(
            f"| {load.name} | {step['prompt_length']:.0f} | {step['time/step_s']:.1f} s | {peak:.1f} GB |", flush=True
        )
