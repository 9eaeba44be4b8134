"""Describe the code, packages and machine that a run used, for its `run.json`."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import reelrl
from reelrl.distributed.layout import Launch
from reelrl.errors import InputError
from reelrl.files import file_digest, joint_digest
from reelrl.release import apply_fixes

PACKAGES = {"reelrl", "torch", "torchvision", "transformers", "peft", "pyarrow", "av", "pillow", "numpy"}


def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect results."""
    found = {"python": platform.python_version()}
    for name in sorted(PACKAGES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


def machine() -> dict[str, Any]:
    """Describe the hardware and the thread and rank counts, which affect floating-point rounding."""
    cpu = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    gpus = [path.read_text() for path in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))]
    launch = Launch.from_environment()
    # Only torchrun says how many ranks a node has.
    nodes = launch.size // launch.local_size if "LOCAL_WORLD_SIZE" in os.environ else 1
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": next(iter(re.findall(r"model name\s*: (.*)", cpu)), None),
        "gpu": next(iter(re.findall(r"Model:\s*(.*)", "".join(gpus))), None),
        "threads": os.environ.get("OMP_NUM_THREADS") or str(os.cpu_count()),
        "ranks": launch.size,
    } | ({"nodes": nodes} if nodes > 1 else {})


def included_fixes() -> list[str]:
    """Return the ids of the fixes applied to the running source tree. An installed wheel has none."""
    tree = Path(reelrl.__file__).parents[2]
    if (tree / apply_fixes.PENDING / "journal").exists():
        raise InputError(f"{tree} is half changed by a fix that was cut short; run tools/apply_fixes.py again")
    return [entry["id"] for entry in apply_fixes.read_record(tree)]


def source_digest() -> str:
    """Return one digest of all the package's Python files."""
    root = Path(reelrl.__file__).parent
    return joint_digest(f"{path.relative_to(root)} {file_digest(path)}" for path in sorted(root.rglob("*.py")))
