"""Expand a file, folder, manifest or glob into the data files of a split."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from reelrl.data.manifest import LOCAL, MANIFEST, VIDEO_METADATA, Split, is_manifest
from reelrl.data.tables.opening import is_table
from reelrl.errors import InputError

_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testmini": "test"}
_SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?:@[\w.-]+)?")
log = logging.getLogger(__name__)


def is_hub_name(name: str) -> bool:
    """Return whether this is `owner/name` or `owner/name@split`, with no folder `owner` here and no table's suffix."""
    is_file = is_table(Path(name.partition("@")[0]))
    return bool(_HUB_NAME.fullmatch(name)) and not is_file and not Path(name.partition("/")[0]).exists()


def split_named(path: str) -> str | None:
    """Return `train`, `val` or `test` according to the last split name in a path, or None if it has none."""
    return next(filter(None, map(_SPLIT_WORDS.get, reversed(re.findall(r"[a-z]+", path.lower())))), None)


def of_split(paths: Sequence[str], split: Split | None) -> list[str]:
    """Return the paths that belong to a split.

    Files that name no split are training data. Test files serve for validation if there are no validation files.
    """
    named = {path: split_named(path) or "train" for path in paths}
    wanted = "test" if split == "val" and "val" not in named.values() else split
    return [path for path in paths if split is None or named[path] == wanted]


def walk_files(folder: Path) -> Iterator[str]:
    """Yield a folder's files as relative paths, skipping hidden files and the output of `data video-metadata`."""
    for parent, folders, names in os.walk(folder):
        is_converted = (Path(parent) / LOCAL / VIDEO_METADATA).exists()
        folders[:] = sorted(name for name in folders if name[0] != "." and not (is_converted and name == LOCAL))
        yield from (str(Path(parent, name).relative_to(folder)) for name in sorted(names) if name[0] != ".")


def find_manifest(folder: Path) -> Path | None:
    """Return the manifest of a data folder or of a release, or None."""
    return next(filter(is_manifest, (folder / MANIFEST, folder / "data" / MANIFEST)), None)


def find_files(name: str, split: Split | None, label: str = "") -> list[Path]:
    """Return the data files of a split under `name`. `label` prefixes errors, to say which setting gave the name."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        if files := sorted(match for match in matches if match.is_file() and is_table(match)):
            return files
        raise InputError(f"{label}{name} does not exist; check the path")
    if manifest := find_manifest(path):
        return [manifest]
    found = sorted(file for file in walk_files(path) if Path(file).name != VIDEO_METADATA)
    if manifests := [file for file in found if is_manifest(path / file)]:  # a manifest replaces the files in its folder
        manifest_dirs = {Path(file).parent for file in manifests}
        found = [file for file in found if file in manifests or not manifest_dirs & set(Path(file).parents)]
    if any(file.endswith(".arrow") for file in found) and not any(file.endswith(".parquet") for file in found):
        raise InputError(
            f"{label}{name} holds Arrow files, as `save_to_disk` writes them; save the rows with `to_parquet`"
        )
    if not (tables := [file for file in found if is_table(Path(file))]):
        raise InputError(f"{label}{name} holds no manifest and no Parquet, JSON or CSV file; check the path")
    chosen = of_split(tables, split) if any(map(split_named, tables)) else tables
    if not chosen:
        raise InputError(f"the files in {name} are named for other splits than {split}; name them, or give a glob")
    if len(chosen) < len(tables):
        log.info(f"{name}: {len(chosen)} of its {len(tables)} files are named for {split}, such as {chosen[0]}")
    return [path / file for file in chosen]
