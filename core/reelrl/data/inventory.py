"""The files that a data set consists of, for packing a release and for checking one."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from reelrl.data.manifest import MANIFEST, Manifest
from reelrl.data.rows import media_refs
from reelrl.data.shards import READ_ROWS, Shard
from reelrl.errors import InputError
from reelrl.release.selection import DataSelection
from reelrl.types import MediaKind, MediaRef

MAX_KEY = 1000  # a longer entry holds its frames' bytes, and is not worth remembering


def _named_media(shard: Path, kinds: tuple[MediaKind, ...], seen: set[str]) -> Iterator[tuple[int, MediaRef]]:
    """Each medium, with its path as written and its row's number. Many rows ask about one video: `seen` skips those."""
    with Shard(shard, Path()).open() as file:
        columns = [f"{kind}s" for kind in kinds if f"{kind}s" in file.schema_arrow.names]
        batches = file.iter_batches(READ_ROWS, columns=columns, use_threads=False) if columns else ()
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            is_new = (videos := str(row.get("videos"))[:MAX_KEY]) not in seen
            if len(videos) < MAX_KEY:
                seen.add(videos)
            try:
                for kind in (kind for kind in kinds if is_new or kind == "image"):
                    yield from ((number, ref) for ref in media_refs(row, kind, Path()))
            except InputError as error:
                raise InputError(f"{shard} row {number}: {error}") from error


def _is_ours(path: Path) -> bool:
    """Other trainers have a manifest.json too."""
    with path.open("rb") as file:
        return b'"format"' in (start := file.read(4096)) and b'"shards"' in start


def select_data(folder: Path) -> DataSelection | None:
    """The manifest, its shards and videos, and the images and frames that the rows name by path."""
    if not (folder / MANIFEST).is_file() or not _is_ours(folder / MANIFEST):
        return None
    manifest = Manifest.read(folder / MANIFEST)
    videos = {entry.path for entry in manifest.videos}
    used: dict[str, set[str]] = {"train": set(), "val": set()}
    for entry in manifest.shards:
        for number, ref in _named_media(folder / entry.path, ("image", "video"), set()):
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
    table = [
        f"| {key[0]} | `{key[1]}` | {shards[key]:,} | {rows[key]:,} | `data/{examples[key]}` |"
        for key in sorted(shards)
    ]
    first_video = f", such as `data/{manifest.videos[0].path}`" if manifest.videos else ""
    return "\n".join(
        [
            "## The data\n",
            "| split | source | shards | questions | first shard |",
            "|---|---|---|---|---|",
            *table,
            f"\n`data/{MANIFEST}` lists those shards and the {len(manifest.videos):,} videos that they use"
            f"{first_video}.",
            "Give it as `data.train` and as `data.val`: each takes its own split.",
            "The shards are Parquet in verl's columns, and the paths in them start at `data/`.",
        ]
    )


def check_data(root: Path, digests: Mapping[str, str], unreadable: set[str]) -> Iterator[tuple[str, str]]:
    """A release's MeaningCheck: data manifests agree with the release, and each video that a shard names is in it."""
    homes = {}  # of the paths in each shard
    for path in (path for path in digests if posixpath.basename(path) == MANIFEST and path not in unreadable):
        try:
            manifest = Manifest.read(root / path) if _is_ours(root / path) else Manifest(shards=[])
        except InputError as error:
            yield path, str(error)
            continue
        for entry in (*manifest.shards, *manifest.videos):
            listed = posixpath.normpath(posixpath.join(home := posixpath.dirname(path), entry.path))
            homes[listed] = home
            if listed not in digests:
                yield listed, f"is in {path}, and not in the release"
            elif digests[listed] != entry.sha256:
                yield listed, f"{path} gives it another digest"
    # Someone else's shards may hold their author's paths, or name videos that lie in an archive.
    names = {posixpath.basename(path) for path in digests}
    has_archives = any(path.endswith((".tar", ".tgz", ".tar.gz", ".zip")) for path in digests)
    seen: dict[str, set[str]] = defaultdict(set)
    for path in (path for path in digests if path.endswith(".parquet") and path not in unreadable):
        is_ours, home = path in homes, homes.get(path, posixpath.dirname(path))
        try:
            for number, ref in _named_media(root / path, ("video",), seen[home]) if is_ours or not has_archives else ():
                for file in ref.files:
                    video = posixpath.normpath(posixpath.join(home, file))
                    if video not in digests and (is_ours or file.name not in names):
                        yield video, f"is named by {path} row {number}, and is not in the release"
        except InputError as error:
            if is_ours:  # anyone else's Parquet may be in a layout of its own
                yield path, str(error)
