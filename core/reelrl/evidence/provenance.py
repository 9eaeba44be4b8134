"""Which code a run used."""

import platform
from importlib import metadata
from pathlib import Path

import reelrl
from reelrl.errors import InputError
from reelrl.files import file_digest, joint_digest
from reelrl.release import apply_fixes

PACKAGES = {"reelrl", "torch", "torchvision", "transformers", "peft", "pyarrow", "av", "pillow", "numpy"}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in sorted(PACKAGES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


def included_fixes() -> list[str]:
    """Those of the source tree that is running. An installed wheel has no such tree."""
    tree = Path(reelrl.__file__).parents[2]
    if (tree / apply_fixes.PENDING / "journal").exists():
        raise InputError(f"{tree} is half changed by a fix that was cut short; run tools/apply_fixes.py again")
    return [entry["id"] for entry in apply_fixes.read_record(tree)]


def source_digest() -> str:
    root = Path(reelrl.__file__).parent
    return joint_digest(f"{path.relative_to(root)} {file_digest(path)}" for path in sorted(root.rglob("*.py")))
