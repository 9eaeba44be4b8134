"""Combine SHA256SUMS and RELEASE_FILES.json, ours or anyone's, into the files that a folder should have."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelrl.errors import InputError, brief
from reelrl.release.extraction import is_tar
from reelrl.release.foreign import Exists, ForeignListing, read_foreign
from reelrl.release.hashing import Expected
from reelrl.release.listing import LISTING, MANIFESTS, Listing
from reelrl.release.sums import SUMS, parse_sums


@dataclass
class Manifests:
    """Manifests holds what a folder's two lists say, and where they are malformed or disagree."""

    expected: dict[str, Expected] = field(default_factory=dict)
    listing: Listing = field(default_factory=lambda: Listing(files=[]))  # empty, unless reelrl wrote it
    foreign: ForeignListing | None = None  # for someone else's release, whose lists need not cover all its files
    summed: set[str] = field(default_factory=set)  # the paths in SHA256SUMS
    malformed: list[str] = field(default_factory=list)


def read_listing(path: Path, exists: Exists | None = None) -> Listing | ForeignListing:
    """Read RELEASE_FILES.json in whichever shape it has. By default, the release's files lie beside it."""
    folder = path.parent
    try:
        content = json.loads(path.read_bytes())
        if _is_ours(content, path.with_name(SUMS)):
            return Listing.read(path)
        return read_foreign(content, exists or (lambda name: os.path.isfile(f"{folder}/{name}")))  # noqa: PTH113
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({brief(error)}); restore it from its source") from error


def own_listing(root: Path) -> Listing | None:
    """Return the folder's RELEASE_FILES.json if reelrl wrote it."""
    found = read_listing(root / LISTING) if (root / LISTING).is_file() else None
    return found if isinstance(found, Listing) else None


def _is_ours(content: Any, sums: Path) -> bool:
    """Return whether it has our `payload`, or else our format 1 and the same files as SHA256SUMS, with no bare tar."""
    if not (isinstance(content, dict) and type(content.get("format")) is int):
        return False
    files = content.get("files")
    if "payload" in content or content["format"] != 1 or not isinstance(files, list):
        return "payload" in content
    if not all(isinstance(entry, dict) and entry.keys() >= {"path", "size", "sha256"} for entry in files):
        return False
    if any(is_tar(str(entry["path"])) and "members" not in entry for entry in files):
        return False
    summed = parse_sums(sums.read_bytes()).digests if sums.is_file() else {}
    return not summed or any(str(entry["path"]) in summed for entry in files)


def read_manifests(root: Path) -> Manifests:
    """Read whichever of the two files exist, and collect their faults instead of raising them."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder; give the folder that holds {SUMS}")
    if not any((root / name).is_file() for name in MANIFESTS):
        raise InputError(f"{root} has no {SUMS}; give a release's folder, or finish its download")
    found, listing = Manifests(), None
    if (root / LISTING).is_file():
        try:
            listing = read_listing(root / LISTING)
        except InputError as error:
            found.malformed.append(str(error).removeprefix(f"{root}/"))
    if (root / SUMS).is_file():
        sums = parse_sums((root / SUMS).read_bytes())
        sums.digests.pop(SUMS, None)  # `sha256sum * > SHA256SUMS` lists the file that it is still writing
        found.expected = {path: Expected(path, digest) for path, digest in sums.digests.items()}
        found.summed, found.malformed = set(sums.digests), found.malformed + sums.malformed
    if isinstance(listing, Listing):
        _add_own(found, listing, (root / SUMS).is_file())
    elif listing:
        _add_foreign(found, listing)
    elif found.summed and all(map(is_tar, found.summed)):
        found.foreign = ForeignListing()
    return found


def _add_own(found: Manifests, listing: Listing, has_sums: bool) -> None:
    """Add our own list, which has to name the same files as SHA256SUMS."""
    listed = {entry.path: Expected(entry.path, entry.sha256, entry.size) for entry in listing.carried}
    paths = (found.summed | listed.keys()) - {*MANIFESTS} - {entry.path for entry in listing.pinned}
    for path in sorted(paths) if has_sums else ():
        if path not in listed or path not in found.summed:
            has, lacks = (LISTING, SUMS) if path in listed else (SUMS, LISTING)
            found.malformed.append(f"{path}: {has} lists it, and {lacks} does not")
        elif listed[path].sha256 != found.expected[path].sha256:
            found.malformed.append(f"{path}: {SUMS} and {LISTING} give different digests")
            del listed[path]
    found.expected, found.listing = found.expected | listed, listing


def _add_foreign(found: Manifests, listing: ForeignListing) -> None:
    found.foreign = listing
    found.malformed += [f"{LISTING}: {problem}" for problem in listing.malformed]
    for path, entry in listing.entries.items():
        summed = found.expected[path].sha256 if path in found.summed else None
        if summed and entry.sha256 not in (None, summed):
            found.malformed.append(f"{path}: {SUMS} and {LISTING} give different digests")
        elif path != LISTING:  # a list can't hold its own digest
            found.expected[path] = Expected(path, summed or entry.sha256, entry.size)
