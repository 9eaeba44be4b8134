"""One split of the data: find its shards, and check them before anything heavy loads."""

import glob
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path

from reelrl.config.schema import DataSettings
from reelrl.data.manifest import MANIFEST, FileEntry, Manifest, Split
from reelrl.data.shards import Shard, changed
from reelrl.errors import InputError
from reelrl.files import file_digests, joint_digest
from reelrl.types import Question

CHECK_BYTES = 1 << 30  # of shards, and again of videos, that are read before training


class Dataset:
    def __init__(self, settings: DataSettings, split: Split) -> None:
        self.split = split
        self._settings = settings
        self._media_root = Path(settings.media_root).expanduser() if settings.media_root else None
        self._videos: dict[Path, FileEntry] = {}
        if not (names := getattr(settings, split)):
            raise InputError(f"data.{split} is not set; give a manifest, a Parquet file, a folder or a glob")
        self.shards = [shard for name in names for path in self._find(name) for shard in self._shards(path)]
        if repeated := [path for path, n in Counter(s.path.absolute() for s in self.shards).items() if n > 1]:
            raise InputError(f"data.{split} names {repeated[0]} twice; name it once, and use data.weights")
        self.blocks = [block for shard in self.shards for block in shard.blocks()]
        self.rows_by_source: Counter[str] = Counter()
        for block in self.blocks:
            self.rows_by_source[block.source] += len(block.rows)
        if not self.blocks:
            raise InputError(f"data.{split} ({', '.join(names)}) has no {split} rows; point it at data that has")

    def __len__(self) -> int:
        return self.rows_by_source.total()

    def __iter__(self) -> Iterator[Question]:
        for block in self.blocks:
            yield from block.read()

    @property
    def digest(self) -> str:
        """Identifies the content, wherever it lies."""
        return joint_digest([shard.digest for shard in self.shards] + [v.sha256 for v in self._videos.values()])

    def check(self, check_question: Callable[[Question], None]) -> int:
        """Raise on the first bad file or row within the start-up budget. Returns the number of rows checked."""
        for path, entry in self._videos.items():
            _check_size(path, entry)
        self._check_video_digests()
        rows, opened = 0, set()
        size = 0
        # Sources take turns, so that a large one can't use up the budget before the others are seen.
        by_source = [[block for block in self.blocks if block.source == source] for source in self.rows_by_source]
        for turn, blocks in enumerate(zip_longest(*by_source)):
            for block in filter(None, blocks):
                if rows >= self._settings.check_rows or (turn and block.shard not in opened and size > CHECK_BYTES):
                    return rows
                if block.shard not in opened:
                    opened.add(block.shard)
                    size += block.shard.path.stat().st_size
                for question in block.read():
                    _check_files(question)
                    check_question(question)
                rows += len(block.rows)
        return rows

    def _check_video_digests(self) -> None:
        paths, size = [], 0
        for path, entry in self._videos.items():
            if (size := size + entry.size) <= CHECK_BYTES:
                paths.append(path)
        for path, digest in zip(paths, file_digests(paths), strict=True):
            if digest != self._videos[path].sha256:
                raise changed(path)

    def _find(self, name: str) -> list[Path]:
        path = Path(name).expanduser()
        if (path / MANIFEST).is_file():
            return [path / MANIFEST]
        if path.is_file():
            return [path]
        matches = path.rglob("*.parquet") if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        if files := sorted(match for match in matches if match.is_file()):
            return files
        problem = "holds no manifest and no Parquet file" if path.is_dir() else "does not exist"
        raise InputError(f"data.{self.split}: {name} {problem}; check the path")

    def _shards(self, path: Path) -> list[Shard]:
        root = self._media_root or path.parent
        if path.suffix.lower() != ".json":
            return [Shard(path, root)]
        manifest = Manifest.read(path)
        self._videos |= {root / entry.path: entry for entry in manifest.videos}
        entries = [entry for entry in manifest.shards if entry.split == self.split]
        for entry in entries:
            _check_size(path.parent / entry.path, entry)
        return [Shard(path.parent / entry.path, root, entry) for entry in entries]


def _check_size(path: Path, entry: FileEntry) -> None:
    if not path.is_file():
        raise InputError(f"{path} is in the manifest but does not exist; copy it there, or update the manifest")
    if path.stat().st_size != entry.size:
        raise changed(path)


def _check_files(question: Question) -> None:
    for path in (path for ref in question.media for path in ref.files):
        if not path.is_file():
            raise InputError(f"{question.origin}: {path} does not exist; copy it there, or set data.media_root")
