"""Time the workloads of against_trl.py in this checkout and in an earlier commit, one directly after the other.

Both run in this environment, each in a process of its own. Times are medians, with the first step included.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from unittest.mock import patch

from measure import run_reelrl
from workloads import MODEL, WORKLOADS, Workload

ROOT = Path(__file__).parents[1]


def step_time(source: Path, folder: Path, load: Workload, steps: int, *settings: str) -> tuple[float, float]:
    """Return the median step time and the peak memory, with the package that is in `source`."""
    fixed = [*load.settings(folder), f"model.path={MODEL}", "model.device=cpu", f"train.steps={steps}"]
    with patch.dict(os.environ, PYTHONPATH=str(source / "core")), tempfile.TemporaryDirectory() as run:
        metrics, peak = run_reelrl(Path(run), *fixed, *settings)
    return median(step["time/step_s"] for step in metrics), peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("settings", nargs="*", help="Settings for the earlier commit alone, as key=value.")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--timed-steps", type=int, default=3)
    options = parser.parse_args()
    print(f"| workload | {options.revision} | this checkout | speed-up | peaks |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(
            ["git", "archive", options.revision, "core"], cwd=ROOT, check=True, stdout=subprocess.PIPE
        )
        subprocess.run(["tar", "-x"], cwd=scratch, input=archive.stdout, check=True)
        for key in options.only:
            load, folder = WORKLOADS[key], Path(scratch, key)
            folder.mkdir()
            load.write(folder, options.timed_steps)
            old, old_peak = step_time(Path(scratch), folder, load, options.timed_steps, *options.settings)
            new, peak = step_time(ROOT, folder, load, options.timed_steps)
            peaks = f"{old_peak:.1f} → {peak:.1f} GB"
            print(f"| {load.name} | {old:.3g} s | {new:.3g} s | {old / new:.2f}× | {peaks} |", flush=True)
