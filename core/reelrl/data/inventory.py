"""List the files that make up a data set, in order to pack or verify a release."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from reelrl.data.entries import as_entries, read_entry
from reelrl.data.locate import KnownFiles
from reelrl.data.manifest import LOCAL, MANIFEST, Manifest, is_manifest
from reelrl.data.values import without_nulls
from reelrl.errors import InputError
from reelrl.markdown import code, table
from reelrl.release.selection import DataSelection
from reelrl.types import KINDS, MediaKind, MediaRef

MAX_KEY = 1000  # a longer entry holds its frames' bytes, and is not worth caching
_CONVERSION = f"""
## Video metadata

`reelrl data video-metadata .`, or `tools/convert_video_metadata.py` where the release has it, finds each row's video
through the manifest, decodes each video once, and lists those that are missing, unused or damaged. It changes no listed
file, is safe to repeat, and writes to `data/{LOCAL}/`:

| path | holds |
|---|---|
| `video_metadata.json` | each video's codec, and under `metadata` the keywords of transformers' `VideoMetadata` |
| `*/*.parquet` | the shards that have videos, with this machine's paths; give verl these in place of the originals |

Training reads `video_metadata.json` if it is there, and so knows of a damaged video before the model loads. Otherwise
it probes each video when a row first uses it. Convert again after you move the folder."""


def _referenced_media(
    shard: Path, kinds: tuple[MediaKind, ...], videos: KnownFiles, seen: set[str]
) -> Iterator[tuple[int, MediaRef]]:
    """Yield (row number, media) for a shard, with video paths resolved through the manifest.

    Video cells that are in `seen` are skipped, and new ones are added to it.
    """
    from reelrl.data.tables.parquet import READ_ROWS, open_parquet  # pyarrow would double the start of `verify`

    def locate(kind: MediaKind, written: str) -> Path:
        return Path((kind == "video" and videos.match(written)) or written.removeprefix("file://"))

    with open_parquet(shard) as file:
        columns = {name: kind for kind in kinds for name in (f"{kind}s", kind) if name in file.schema_arrow.names}
        batches = file.iter_batches(READ_ROWS, columns=list(columns), use_threads=False) if columns else ()
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            try:
                for name, kind in columns.items():
                    key = str(row[name])[:MAX_KEY] if kind == "video" else ""
                    if key not in seen:
                        entries = as_entries(without_nulls(row[name]), kind)
                        yield from ((number, read_entry(kind, entry, locate)) for entry in entries)
                    if 0 < len(key) < MAX_KEY:
                        seen.add(key)
            except InputError as error:
                raise InputError(f"{shard} row {number}: {error}") from error


def select_data(folder: Path) -> DataSelection | None:
    """Return the files to pack: the manifest, its shards and videos, and the images that rows refer to by path."""
    if not is_manifest(folder / MANIFEST):
        return None
    manifest = Manifest.read(folder / MANIFEST)
    videos = {entry.path for entry in manifest.videos}
    used: dict[str, set[str]] = {"train": set(), "val": set()}
    known = KnownFiles(videos)
    for entry in manifest.shards:
        for number, ref in _referenced_media(folder / entry.path, KINDS, known, set()):
            for path in (posixpath.normpath(file) for file in ref.files):
                is_unlisted = ref.kind == "video" and isinstance(ref.source, Path) and path not in videos
                if is_unlisted or path.startswith(("/", "../")):
                    raise InputError(
                        f"{folder / entry.path} row {number} names {path}, which is "
                        f"{'not in the manifest; list it there' if is_unlisted else f'outside {folder}; move it in'}"
                    )
                used[entry.split].add(path)
    files = sorted({MANIFEST, *(entry.path for entry in manifest.shards), *videos, *used["train"], *used["val"]})
    return DataSelection(files, sorted(used["val"] - used["train"]), _layout(manifest))


def _layout(manifest: Manifest) -> str:
    shards, rows = Counter((entry.split, entry.source) for entry in manifest.shards), Counter[tuple[str, str]]()
    examples = {}
    for entry in reversed(manifest.shards):
        rows[entry.split, entry.source] += entry.rows
        examples[entry.split, entry.source] = entry.path
    body = [
        [key[0], code(key[1]), f"{shards[key]:,}", f"{rows[key]:,}", code(f"data/{examples[key]}")]
        for key in sorted(shards)
    ]
    first_video = f", such as {code(f'data/{manifest.videos[0].path}')}" if manifest.videos else ""
    return "\n".join(
        [
            "## The data\n",
            table([["split", "source", "shards", "questions", "first shard"], *body]),
            f"\n`data/{MANIFEST}` lists those shards and the {len(manifest.videos):,} videos that they use"
            f"{first_video}.",
            "Give it as `data.train` and as `data.val`: each takes its own split.",
            "The shards are Parquet in verl's columns, and the paths in them start at `data/`.",
            *([_CONVERSION] if manifest.videos else []),
        ]
    )


def _may_name_videos(shard: str) -> bool:
    """Return False if a Parquet file's footer, which has its columns' names, lacks the word. Parsing it is slower."""
    with open(shard, "rb", buffering=0) as file:  # noqa: PTH123
        end = file.seek(0, os.SEEK_END)
        tail = os.pread(file.fileno(), 8, max(0, end - 8))
        length = int.from_bytes(tail[:4], "little") + 8
        return tail[4:] != b"PAR1" or length > end or b"video" in os.pread(file.fileno(), length, end - length)


def check_data(root: Path, digests: Mapping[str, str], unreadable: set[str]) -> Iterator[tuple[str, str]]:
    """Yield (path, problem) wherever a release disagrees with its data manifests, or lacks a video that a row uses."""
    base_dirs = {}  # shard -> the folder that its paths are relative to
    videos: dict[str, KnownFiles] = defaultdict(lambda: KnownFiles(()))  # by base folder
    for path in (path for path in digests if posixpath.basename(path) == MANIFEST and path not in unreadable):
        try:
            manifest = Manifest.read(root / path) if is_manifest(root / path) else Manifest(shards=[])
        except InputError as error:
            yield path, str(error)
            continue
        videos[base_dir := posixpath.dirname(path)] = KnownFiles(entry.path for entry in manifest.videos)
        for entry in (*manifest.shards, *manifest.videos):
            base_dirs[name := posixpath.normpath(posixpath.join(base_dir, entry.path))] = base_dir
            if name not in digests:
                yield name, f"is in {path}, and not in the release"
            elif digests[name] != entry.sha256:
                yield name, f"{path} gives it another digest"
    # Someone else's shards may hold their author's paths, or name videos that lie in an archive.
    names = {posixpath.basename(path) for path in digests}
    has_archives = any(path.endswith((".tar", ".tgz", ".tar.gz", ".zip")) for path in digests)
    seen: dict[str, set[str]] = defaultdict(set)
    for path in (path for path in digests if path.endswith(".parquet") and path not in unreadable):
        in_manifest, base_dir = path in base_dirs, base_dirs.get(path, posixpath.dirname(path))
        try:
            if not (in_manifest or not has_archives) or not _may_name_videos(f"{root}/{path}"):
                continue
            for number, ref in _referenced_media(root / path, ("video",), videos[base_dir], seen[base_dir]):
                for file in ref.files:
                    video = posixpath.normpath(posixpath.join(base_dir, file))
                    if video not in digests and (in_manifest or file.name not in names):
                        yield video, f"is named by {path} row {number}, and is not in the release"
        except InputError as error:
            if in_manifest:  # a third party's Parquet may be in a layout of its own
                yield path, str(error)
