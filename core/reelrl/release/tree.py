"""List the files of a source tree, as they are on disk or at a git commit."""

import os
import subprocess
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from reelrl.errors import InputError
from reelrl.files import PARTIAL
from reelrl.output_lock import LOCK
from reelrl.release.apply_fixes import PENDING
from reelrl.release.listing import CORE, LISTING
from reelrl.release.manifests import own_listing

_IGNORED = [".git", ".hg", ".venv", "__pycache__", "*.pyc", "*.egg-info", ".*_cache", ".cache", ".DS_Store"]
_IGNORED += [".fetch", PENDING, f".*{PARTIAL}", f"*{LOCK}"]  # reelrl's temporary files


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Return whether one of the globs matches the path, or a folder above it."""
    return any(fnmatchcase(path, p.rstrip("/")) or fnmatchcase(path, f"{p.rstrip('/')}/*") for p in patterns)


def _is_ignored(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _IGNORED)


def walk(root: Path, folder: str = "") -> list[str]:
    """List the files under a folder, relative to `root`, without caches and virtual environments.

    A symbolic link to a folder is listed as a file.
    """
    found = []
    for entry in sorted((root / folder).iterdir()) if (root / folder).is_dir() else ():
        path = f"{folder}/{entry.name}".removeprefix("/")
        if not _is_ignored(entry.name) and not (entry / "pyvenv.cfg").exists():
            found += walk(root, path) if entry.is_dir() and not entry.is_symlink() else [path]
    return found


def _git(root: Path, *arguments: str, **variables: str) -> bytes | None:
    """Run git, and return its output, or None if it fails or is not installed."""
    try:
        result = subprocess.run(["git", "-C", root, *arguments], capture_output=True, env=os.environ | variables)
    except FileNotFoundError:
        return None
    return None if result.returncode else result.stdout


def source_files(root: Path) -> list[str]:
    """List a tree's source: in a git checkout what git does not ignore, elsewhere all but caches and runs.

    Releases that were packed into the tree are left out. So are an unpacked release's archives, and what was extracted
    from those other than core.tar.
    """
    paths = _candidates(root)
    packs = [path.removesuffix(CORE) for path in paths if path.endswith(f"/{CORE}")]
    inner = tuple(folder for folder in packs if (root / folder / LISTING).exists())
    listing = own_listing(root) if CORE in paths else None
    archives = listing.archives if listing else []
    from_release = {archive.path for archive in archives}
    from_release |= {member.path for archive in archives if archive.path != CORE for member in archive.members or ()}
    return [path for path in paths if not path.startswith(inner) and path not in from_release]


def _candidates(root: Path) -> list[str]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder; give a source tree")
    if not (root / ".git").exists():
        return [path for path in walk(root) if not matches(path, ("runs", "data/local"))]
    listed = _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listed is None:
        raise InputError(f"git can't list the files of {root}; make `git status` work there")
    found = set()
    for path in (os.fsdecode(name).rstrip("/") for name in listed.split(b"\0") if name):
        if any(map(_is_ignored, path.split("/"))) or not os.path.lexists(root / path):
            continue
        is_submodule = (root / path).is_dir() and not (root / path).is_symlink()
        found |= {f"{path}/{inner}" for inner in source_files(root / path)} if is_submodule else {path}
    return sorted(found)


def clean_commit(root: Path) -> str | None:
    """Return the commit of a checkout, or None if it has uncommitted changes or is not a checkout."""
    if not (root / ".git").exists() or _git(root, "status", "--porcelain", "--untracked-files=no") != b"":
        return None
    untracked = os.fsdecode(_git(root, "ls-files", "-z", "--others", "--exclude-standard") or b"").split("\0")
    if set(untracked) & set(source_files(root)):
        return None
    return (_git(root, "rev-parse", "--verify", "HEAD") or b"").decode().strip() or None


def check_out(root: Path, ref: str, out: Path) -> str:
    """Write a commit's files under `out`, leaving the checkout and its index alone. Returns the commit."""
    found = (root / ".git").exists() and _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    if not found:
        raise InputError(f"--ref {ref} is no commit in {root}; give one from `git log`, in a clone with its history")
    commit, index = found.decode().strip(), f"{out.absolute()}.index"
    if any(line.startswith(b"160000") for line in (_git(root, "ls-tree", "-r", commit) or b"").splitlines()):
        raise InputError(f"{ref} has submodules, which --ref can't pack; check it out with them, and pack that")
    for command in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={out.absolute()}/"]):
        if _git(root, *command, GIT_INDEX_FILE=index) is None:
            raise InputError(f"git can't check out {ref} from {root}; check the clone with `git fsck`")
    return commit
