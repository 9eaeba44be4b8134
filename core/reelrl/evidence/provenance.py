"""Which code a run used."""

import platform
from importlib import metadata
from pathlib import Path

import reelrl
from reelrl.files import file_digest, joint_digest

PACKAGES = {"reelrl", "torch", "torchvision", "transformers", "peft", "pyarrow", "av", "pillow", "numpy"}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in sorted(PACKAGES):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


def source_digest() -> str:
    root = Path(reelrl.__file__).parent
    return joint_digest(f"{path.relative_to(root)} {file_digest(path)}" for path in sorted(root.rglob("*.py")))
