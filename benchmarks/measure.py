"""What the benchmarks share: a reward that always leaves something to learn, and a child process's peak memory."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any


def reward(solution_str: str) -> float:
    """Arbitrary, so that no two samples tie and no backward pass is skipped."""
    return zlib.crc32(solution_str.encode()) / 2**32


def run_python(*arguments: str) -> float:
    """Run Python with these arguments, alone and quietly. Returns its peak resident memory in GB."""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}
    command = [sys.executable, *arguments]
    child = subprocess.Popen(command, env=os.environ | quiet, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert child.stdout is not None
    output = child.stdout.read().decode(errors="replace")
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{output}\n{' '.join(command)} ended with {os.waitstatus_to_exitcode(status)}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def run_reelrl(folder: Path, *settings: str) -> tuple[list[dict[str, Any]], float]:
    """`reelrl train` as a user runs it. Returns each step's metrics, and the peak memory in GB."""
    fixed = [f"reward.function={__file__}:reward", "reward.workers=1", "train.save_freq=0", f"run.dir={folder}"]
    peak = run_python("-m", "reelrl", "train", *fixed, *settings)
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if any(step["groups/skipped"] for step in steps):
        sys.exit("a group was skipped, so the step did less work than it should")
    return steps, peak
