"""One split of the data: find its shards, and check them before anything heavy loads."""

import glob
import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from pathlib import Path

from reelrl.config.schema import DataSettings
from reelrl.data.manifest import MANIFEST, FileEntry, Manifest, Split
from reelrl.data.shards import Block, Shard, changed, read_blocks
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
        self.blocks: dict[str, list[Block]] = {}  # by source
        for block in (block for shard in self.shards for block in shard.blocks()):
            self.blocks.setdefault(block.source, []).append(block)
        self.rows_by_source = Counter({name: sum(len(b.rows) for b in blocks) for name, blocks in self.blocks.items()})
        if not self.blocks:
            raise InputError(f"data.{split} ({', '.join(names)}) has no {split} rows; point it at data that has")

    def __len__(self) -> int:
        return self.rows_by_source.total()

    def __iter__(self) -> Iterator[Question]:
        for blocks in self.blocks.values():
            yield from read_blocks(blocks)

    def examples(self) -> list[Question]:
        """The first question of each source."""
        return [next(read_blocks(blocks)) for blocks in self.blocks.values()]

    @property
    def digest(self) -> str:
        """Identifies the content, wherever it lies."""
        return joint_digest([shard.digest for shard in self.shards] + [v.sha256 for v in self._videos.values()])

    def check(self, check_question: Callable[[Question], None]) -> int:
        """Raise on the first bad file or row within the start-up budget. Returns the number of rows checked."""
        for path, entry in self._videos.items():
            _check_size(path, entry)
        self._check_video_digests()
        rows = 0
        # Each source has its share, so that a large one can't use up the budget before the others are seen.
        for done, name in enumerate(sorted(self.blocks, key=self.rows_by_source.__getitem__)):
            share = math.ceil((self._settings.check_rows - rows) / (len(self.blocks) - done))
            blocks = _first_shards(self.blocks[name], CHECK_BYTES // len(self.blocks))
            for question in islice(read_blocks(blocks), share):
                _check_files(question)
                check_question(question)
                rows += 1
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


def _first_shards(blocks: list[Block], budget: int) -> Iterator[Block]:
    """The blocks of one shard after another, until their files have used up a budget in bytes."""
    for shard, run in groupby(blocks, lambda block: block.shard):
        yield from run
        if (budget := budget - shard.path.stat().st_size) <= 0:
            return


def _check_size(path: Path, entry: FileEntry) -> None:
    if not path.is_file():
        raise InputError(f"{path} is in the manifest but does not exist; copy it there, or update the manifest")
    if path.stat().st_size != entry.size:
        raise changed(path)


def _check_files(question: Question) -> None:
    for path in (path for ref in question.media for path in ref.files):
        if not path.is_file():
            raise InputError(f"{question.origin}: {path} does not exist; copy it there, or set data.media_root")
