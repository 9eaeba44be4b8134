"""Open one split of a data set, and validate it before the model loads."""

import hashlib
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, pairwise
from pathlib import Path

import numpy as np

from reelrl.config.schema import DataSettings
from reelrl.data.columns import has_column, mapped_columns, normalize_name
from reelrl.data.entries import Locate
from reelrl.data.locate import Locator, cache_folder
from reelrl.data.manifest import FileEntry, Manifest, Split, changed, is_manifest
from reelrl.data.selection import hold_out, limit_rows, row_indices
from reelrl.data.shards import Block, Shard, read_blocks, with_problem
from reelrl.data.sources import find_files, is_hub_name
from reelrl.data.tables.table import NotADataTable
from reelrl.data.tasks import TaskShard, find_tasks
from reelrl.data.video_facts import Probe, ProbeCache
from reelrl.errors import InputError, count, suggest
from reelrl.files import file_digests, joint_digest
from reelrl.media.download import download_media
from reelrl.threads import in_threads
from reelrl.types import Message, Question, no_progress

CHECK_BYTES = 256 << 20  # the start-up check reads this much of the shards, and as much of the videos
FILE_BYTES = 256 << 10  # opening a file costs about as much as reading this
log = logging.getLogger(__name__)


class Dataset:
    """A Dataset indexes the shards of one split by data source, and reads their rows on demand as Questions."""

    def __init__(
        self, settings: DataSettings, split: Split | None, names: Sequence[str] = (), locate: Locate | None = None
    ) -> None:
        """Open the paths in `names`, or by default `data.train` or `data.val`. `split=None` selects all rows."""
        self.split, self._settings, self._locate = split, settings, locate
        self._file_split: Split | None = "train" if split and settings.val_fraction else split
        self.selected_rows: np.ndarray | None = None  # their indices over all the files, if the settings leave any out
        self.videos: dict[Path, FileEntry] = {}  # the videos listed in a manifest
        self._probes: dict[Path, Probe] = {}
        self._check_question: Callable[[Question], None] = lambda question: None
        self._format = None
        if settings.format_prompt:
            from reelrl.data.format_prompt import FormatPrompt

            self._format = FormatPrompt(Path(settings.format_prompt).expanduser())
        self._label = "" if names else f"data.{self._file_split}: "
        if not (names := names or getattr(settings, str(self._file_split))):
            raise InputError(f"data.{self._file_split} is not set; give a file, a manifest, a folder or a glob")
        self.shards = [shard for name in names for shard in (self._open_hub if is_hub_name(name) else self._open)(name)]
        if repeated := [path for path, n in Counter(s.path.absolute() for s in self.shards).items() if n > 1]:
            raise InputError(
                f"{repeated[0]} is listed twice; list it once, and use data.weights to sample it more often"
            )
        for earlier, shard in pairwise(self.shards):
            shard.first_row = earlier.first_row + earlier.rows
        if not (all_blocks := [block for shard in self.shards for block in shard.blocks()]):
            kind = f"{self._file_split} " if split else ""
            raise InputError(f"{self._label}{', '.join(names)} has no {kind}rows; give a file that has some")
        self.blocks: dict[str, list[Block]] = {}  # by source
        for block in self._select(all_blocks):
            self.blocks.setdefault(block.source, []).append(block)
        self.rows_by_source = Counter({name: sum(b.questions for b in blocks) for name, blocks in self.blocks.items()})
        _warn_about_similar_sources(self.blocks)
        if self._file_split != "val":  # the validation files may use another layout
            self._check_mapped_columns()

    def _select(self, blocks: list[Block]) -> list[Block]:
        """Return the rows that `data.val_fraction` and the split's limit leave to it."""
        settings, is_val = self._settings, self.split == "val"
        limit = settings.max_val_rows if is_val else settings.max_train_rows
        if not self.split or not (limit or settings.val_fraction):
            return blocks
        if fraction := settings.val_fraction:
            train, val = hold_out(blocks, fraction)
            if not (train and val):
                rows = count(sum(len(block.rows) for block in blocks), "row")
                remedy = "none for validation; raise it" if train else "none for training; lower it"
                raise InputError(f"of {rows}, data.val_fraction={fraction:g} leaves {remedy}")
            blocks = val if is_val else train
        blocks = limit_rows(blocks, limit, settings.shuffle) if limit else blocks
        self.selected_rows = np.sort(row_indices(blocks))
        return blocks

    def _rewrite(self, question: Question) -> Question:
        """Apply `data.format_prompt` and `data.system_prompt` to a row's question."""
        question = self._format(question) if self._format else question
        return _with_system_prompt(question, text) if (text := self._settings.system_prompt) else question

    @property
    def has_tasks(self) -> bool:
        """Return whether any of the rows are Harbor tasks."""
        return any(isinstance(shard, TaskShard) for shard in self.shards)

    def __len__(self) -> int:
        return self.rows_by_source.total()

    def __iter__(self) -> Iterator[Question]:
        for blocks in self.blocks.values():
            yield from read_blocks(blocks)

    def draw_all(self) -> Iterator[Question]:
        """Yield every question. Where iteration would raise for a bad row, its question has a `problem`."""
        for blocks in self.blocks.values():
            yield from map(self.checked, read_blocks(blocks, keep_bad=True))

    def checked(self, question: Question) -> Question:
        """Put a drawn question through the check that the first rows passed, and mark it with any `problem`."""
        try:
            if not question.problem:
                self._check_question(question)
        except InputError as error:
            return with_problem(question, error)
        return question

    def __getitem__(self, index: int) -> Question:
        """Return the question at this index in iteration order. This is slow, as it reads through a block."""
        for block in (block for blocks in self.blocks.values() for block in blocks):
            if index < block.questions:
                question = next(islice(read_blocks([block], keep_bad=True), index, None))
                if question.problem:
                    raise InputError(f"{question.origin}: {question.problem}")
                return question
            index -= block.questions
        raise IndexError(index)

    def examples(self, each: int = 1) -> list[Question]:
        """Return the first `each` questions of every data source."""
        firsts = (islice(read_blocks(blocks, keep_bad=True), each) for blocks in self.blocks.values())
        return [self.checked(question) for first in firsts for question in first]

    @property
    def digest(self) -> str:
        """Return a hash of the content that does not depend on where the files are stored."""
        parts = [shard.digest for shard in self.shards] + [video.sha256 for video in self.videos.values()]
        if self.selected_rows is not None:
            parts.append(hashlib.sha256(self.selected_rows.tobytes()).hexdigest())
        return joint_digest(parts + ([self._format.digest] if self._format else []))

    def known_probe(self, path: Path) -> Probe | None:
        """Return the probe that `data video-metadata` cached for a video, unless the file has changed since."""
        probe = self._probes.get(path)
        return probe if probe and probe.describes(path.stat()) else None

    def check(self, check_question: Callable[[Question], None]) -> int:
        """Validate files and rows within the start-up budget, and return the number of questions checked.

        The first bad file or row raises InputError. No URL is fetched. The later rows get `check_question` when drawn.
        """
        self._check_question = check_question
        self._check_videos()
        rows = 0
        # Each source has its share, so that a large one can't use up the budget before the others are seen.
        for done, name in enumerate(sorted(self.blocks, key=self.rows_by_source.__getitem__)):
            share = math.ceil((self._settings.check_rows - rows) / (len(self.blocks) - done))
            blocks = _first_shards(self.blocks[name], CHECK_BYTES // len(self.blocks))
            for question in islice(read_blocks(blocks), share):
                _check_local_files(question)
                check_question(question)
                rows += 1
        return rows

    def _check_videos(self) -> None:
        to_hash, damaged, size = [], [], 0
        for path, entry in self.videos.items():
            _check_size(path, entry)
            if (probe := self.known_probe(path)) and probe.problem:
                if self._settings.bad_media == "stop" or probe.sha256 != entry.sha256:
                    raise InputError(f"{probe.problem}, and run `reelrl data video-metadata` again")
                damaged.append(probe.problem)
            if (
                not (probe and probe.sha256 == entry.sha256)
                and (size := size + max(entry.size, FILE_BYTES)) <= CHECK_BYTES
            ):
                to_hash.append(path)
        for path, digest in zip(to_hash, file_digests(to_hash), strict=True):
            if digest != self.videos[path].sha256:
                raise changed(path)
        if damaged:
            log.warning(f"{count(len(damaged), 'video')} will be recovered or skipped. First {damaged[0]}")

    def _check_mapped_columns(self) -> None:
        tables = (shard.table for shard in self.shards if not shard.entry and not isinstance(shard, TaskShard))
        found = {column for table in tables for column in table.columns}
        unchecked = ("ignore", "task") if self.has_tasks else ("ignore",)
        for role, names in mapped_columns(self._settings.columns).items():
            for name in (name for name in names if found and role not in unchecked):
                if not has_column(set(map(normalize_name, found)), normalize_name(name)):
                    raise InputError(f"data.columns.{role} names {name}, which no file has; {suggest(name, found)}")

    def _open_hub(self, name: str) -> list[Shard]:
        """Open a data set on the Hub, through a cache that all ranks and runs on this machine share."""
        from reelrl.data.hub_source import HubSource  # huggingface_hub is slow to import

        settings, split = self._settings, self._file_split or "train"
        hub = HubSource(name, settings.revision, cache_folder() / "datasets", "*", settings.allow_urls)
        files = hub.download(split, split == "val", no_progress)
        for manifest in (Path(file) for file in files if is_manifest(Path(file))):  # its videos are checked by size
            list(in_threads(partial(hub.locate, "video"), [video.path for video in Manifest.read(manifest).videos]))
        shards = [shard for file in files for shard in self._open(file, None if settings.media_root else hub.locate)]
        hub.rename(shards)
        return shards

    def _open(self, name: str, locate: Locate | None = None) -> list[Shard]:
        """Open the shards under a path. JSON files that hold no rows, such as configs, are skipped with a warning."""
        if tasks := find_tasks(name, self._file_split):
            return [TaskShard.of_folders(name, tasks, self._settings)]
        shards, non_tables = [], []
        for path in find_files(name, self._file_split, self._label):
            try:
                shards += [shard for shard in self._shards(path, locate or self._locate) if shard.rows]
            except NotADataTable as error:
                if ".json" not in path.name.lower():
                    raise
                non_tables.append(error)
        if non_tables and not shards:
            raise non_tables[0]
        if non_tables:
            log.warning(f"{len(non_tables)} of the files in {name} were skipped: {non_tables[0]}")
        return shards

    def _shards(self, path: Path, locate: Locate | None) -> list[Shard]:
        settings = self._settings
        root = Path(settings.media_root).expanduser() if settings.media_root else path.parent
        if not is_manifest(path):
            shard = Shard(path, settings, locate or Locator(root, (), settings.allow_urls), self._rewrite)
            return [TaskShard.of_index(shard, settings) or shard]
        manifest = Manifest.read(path)
        self.videos |= {root / entry.path: entry for entry in manifest.videos}
        self._probes |= {root / name: probe for name, probe in ProbeCache.read(path.parent).videos.items()}
        locate = locate or Locator(root, (entry.path for entry in manifest.videos), settings.allow_urls)
        entries = [entry for entry in manifest.shards if self._file_split in (None, entry.split)]
        for entry in entries:
            _check_size(path.parent / entry.path, entry)
        return [Shard(path.parent / entry.path, settings, locate, self._rewrite, entry) for entry in entries]


def _with_system_prompt(question: Question, text: str) -> Question:
    """Put the text before the row's own system message, unless that has it already, as after an import."""
    text, (first, *others) = text.strip(), question.messages
    if first.role != "system":
        return replace(question, messages=(Message("system", (text,)), first, *others))
    if f"{first.text}\n\n".startswith(f"{text}\n\n"):
        return question
    return replace(question, messages=(replace(first, parts=(f"{text}\n\n", *first.parts)), *others))


def _warn_about_similar_sources(sources: Iterable[str]) -> None:
    first: dict[str, str] = {}
    for source in sources:
        if (similar := first.setdefault(normalize_name(source).rstrip("."), source)) != source:
            log.warning(f"{similar!r} and {source!r} are two sources, rewarded and weighted separately; use one name")


def _first_shards(blocks: list[Block], budget: int) -> Iterator[Block]:
    """Yield blocks shard by shard, until the shards' file sizes exceed `budget` bytes."""
    for shard, run in groupby(blocks, lambda block: block.shard):
        yield from run
        if (budget := budget - shard.size) <= 0:
            return


def _check_size(path: Path, entry: FileEntry) -> None:
    try:
        if path.stat().st_size != entry.size:
            raise changed(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        remedy = "copy it there, or update the manifest"
        raise InputError(f"{path} is in the manifest but does not exist; {remedy}") from error


def check_files(question: Question) -> None:
    """Raise InputError if a media file that the question refers to does not exist, or can't be downloaded."""
    _check_local_files(question)
    download_files(question)


def download_files(question: Question) -> None:
    """Download the media that the question names by URL. An error names the row."""
    try:
        download_media(question)
    except InputError as error:
        raise InputError(f"{question.origin}: {error}") from error


def _check_local_files(question: Question) -> None:
    remote = {file.path for ref in question.media for file in ref.remote}
    for path in (path for ref in question.media for path in ref.files if path not in remote):
        if not os.path.isfile(path):  # noqa: PTH113  # pathlib raises on a name that is too long
            raise InputError(f"{question.origin}: {path!s:.300} does not exist; copy it there, or set data.media_root")
