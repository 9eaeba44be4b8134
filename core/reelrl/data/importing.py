"""Implement `reelrl data import`: convert rows to size-bounded Parquet shards and a manifest.

The work is split into parts. Each finished part is recorded, so an interrupted import resumes where it stopped.
"""

import hashlib
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from reelrl.config.schema import DataSettings
from reelrl.data.data_warnings import log_data_warnings
from reelrl.data.dataset import Dataset, check_files
from reelrl.data.entries import kind_by_name
from reelrl.data.manifest import MANIFEST, FileEntry, Manifest, ShardEntry, Split
from reelrl.data.repeats import Fingerprint, find_repeats, fingerprint
from reelrl.data.shards import Block, read_records
from reelrl.data.writing import RowFormat, write_shards
from reelrl.errors import InputError
from reelrl.files import (
    atomic,
    file_digest,
    folder_contents,
    joint_digest,
    read_json,
    read_model,
    write_json,
    writer_lock,
)
from reelrl.threads import in_threads
from reelrl.types import Question, ShowProgress, no_progress

WORK, REPORT = ".import", "import_report.json"
PART_QUESTIONS = 8192
SCHEMA_ROWS = 64  # rows of each data source that the schema is inferred from


@dataclass(frozen=True)
class _Part:
    number: int
    split: Split
    blocks: list[Block]


class _PartResult(BaseModel):
    """A _PartResult records what one finished part wrote."""

    shards: list[ShardEntry] = []
    videos: dict[str, FileEntry] = {}
    frames: list[str] = []
    fingerprints: list[Fingerprint] = []
    skipped: list[str] = []


def check_target(out: Path) -> None:
    """Raise InputError unless `out` is new, empty, or holds an earlier import."""
    if folder_contents(out) and not (out / WORK).is_dir() and not (out / REPORT).is_file():
        raise InputError(f"{out} is not empty, and holds no import; choose a new folder")


@dataclass
class Import:
    """An Import copies data sets, with their media, into a self-contained folder."""

    datasets: Mapping[Split, Dataset]
    settings: DataSettings
    out: Path
    shard_bytes: int
    skip_bad: bool = False
    _copied: dict[Path, FileEntry] = field(default_factory=dict)

    def run(self, workers: int | None = None, show: ShowProgress = no_progress) -> dict[str, Any]:
        """Run or resume the import, and return its report, which is also saved beside the manifest."""
        check_target(self.out)
        reader_settings = self.settings.model_dump_json(include={"columns", "encoding", "decimal_mark", "split_pairs"})
        reader_settings += self.settings.system_prompt or ""
        input_digest = joint_digest(
            [reader_settings, str(self.shard_bytes), *(f"{s} {d.digest}" for s, d in self.datasets.items())]
        )
        if (self.out / MANIFEST).exists():
            if (report := read_json(self.out / REPORT))["input"] != input_digest:
                raise InputError(f"{self.out} holds an import of other rows or settings; choose a new folder")
        else:
            report = self._import(input_digest, workers, show)
        shutil.rmtree(self.out / WORK, ignore_errors=True)
        return report

    def _import(self, input_digest: str, workers: int | None, show: ShowProgress) -> dict[str, Any]:
        (self.out / WORK).mkdir(parents=True, exist_ok=True)
        parts, row_format = (
            list(self._parts()),
            RowFormat([q for d in self.datasets.values() for q in _schema_examples(d)]),
        )

        def finish(part: _Part) -> Path:
            record = self.out / WORK / f"{input_digest[:16]}-{part.number}.json"
            done = read_model(record, _PartResult, "a part of an import") if record.exists() else None
            if not done or (done.skipped and not self.skip_bad) or not self._is_intact(done):
                write_json(record, self._write(part, row_format).model_dump())
            return record

        records = list(in_threads(finish, parts, workers, "importing", show))
        manifest, videos, frames = Manifest(shards=[]), {}, set[str]()
        skipped: list[str] = []

        def fingerprints() -> Iterator[tuple[Split, Fingerprint]]:
            for part, record in zip(parts, records, strict=True):
                done = read_model(record, _PartResult, "a part of an import")
                manifest.shards += done.shards
                videos.update(done.videos)
                frames.update(done.frames)
                skipped.extend(done.skipped)
                yield from ((part.split, found) for found in done.fingerprints)

        repeats = find_repeats(fingerprints())
        if not manifest.shards:
            raise InputError(f"no row could be imported; the first error: {skipped[0]}")
        manifest.videos = [videos[path] for path in sorted(videos)]
        self._remove_stale_files({*videos, *frames, *(shard.path for shard in manifest.shards)})
        rows = {split: sum(s.rows for s in manifest.shards if s.split == split) for split in ("train", "val")}
        report = {"input": input_digest, "rows": rows, "shards": len(manifest.shards), "videos": len(videos)}
        write_json(self.out / REPORT, report := report | {"skipped": skipped} | repeats)
        manifest.write(self.out / MANIFEST)
        return report

    def _parts(self) -> Iterator[_Part]:
        """Split the input into parts. A row group is never split, since it can only be read from its start."""
        number = 0
        for split, dataset in self.datasets.items():
            for blocks in dataset.blocks.values():
                taken: list[Block] = []
                for _, run in groupby(blocks, lambda block: (block.shard, block.group)):
                    taken += run
                    is_full = sum(b.bytes for b in taken) >= 4 * self.shard_bytes
                    if is_full or sum(b.questions for b in taken) >= PART_QUESTIONS or taken[-1] is blocks[-1]:
                        yield _Part(number, split, taken)
                        number, taken = number + 1, []

    def _is_intact(self, done: _PartResult) -> bool:
        paths = [*done.videos, *done.frames]
        shards = ((self.out / shard.path, shard.sha256) for shard in done.shards)
        return all((self.out / p).is_file() for p in paths) and all(
            p.is_file() and file_digest(p) == d for p, d in shards
        )

    def _write(self, part: _Part, row_format: RowFormat) -> _PartResult:
        done, source = _PartResult(), part.blocks[0].source

        def row(question: Question) -> dict[str, Any]:
            check_files(question)
            log_data_warnings(question)  # the shards no longer show an empty cell or an unnamed column
            digests = []

            def place(medium: Path | bytes) -> str:
                is_frame = not any(ref.source is medium for ref in question.media)
                entry = self._copy_media(medium, "frames" if is_frame else "videos")
                done.frames.append(entry.path) if is_frame else done.videos.update({entry.path: entry})
                digests.append(entry.sha256)
                return entry.path

            written = row_format.row(question, place)
            digests += [hashlib.sha256(image["bytes"]).hexdigest() for image in written["images"]]
            done.fingerprints.append(fingerprint(question, digests))
            return written

        def rows() -> Iterator[dict[str, Any]]:
            for shard, number, record in read_records(part.blocks):
                try:
                    yield from map(row, shard.questions(number, record))
                except InputError as error:
                    if not self.skip_bad:
                        raise InputError(f"{error} (--skip-bad leaves out all such rows)") from error
                    done.skipped.append(str(error))

        stem = self.out / "shards" / f"{part.split}-{part.number:05d}-{_file_name(source)}"
        for path, count in write_shards(rows(), row_format, stem, self.shard_bytes).items():
            name = str(path.relative_to(self.out))
            done.shards.append(ShardEntry.describe(self.out, name, split=part.split, source=source, rows=count))
        return done

    def _copy_media(self, medium: Path | bytes, folder: str) -> FileEntry:
        """Copy a video or frame into the output under a content-addressed name, and return its manifest entry."""
        if isinstance(medium, Path) and medium in self._copied:
            return self._copied[medium]
        is_file, name = isinstance(medium, Path), medium if isinstance(medium, Path) else Path("embedded")
        digest = file_digest(medium) if isinstance(medium, Path) else hashlib.sha256(medium).hexdigest()
        suffix = name.suffix.lower() if kind_by_name(name.name) else ".mp4" if folder == "videos" else ".png"
        target = self.out / folder / digest[:2] / f"{_file_name(name.stem)}-{digest[:12]}{suffix}"
        with writer_lock(target):
            if not target.exists():
                with atomic(target) as scratch:
                    shutil.copyfile(medium, scratch) if isinstance(medium, Path) else scratch.write_bytes(medium)
        entry = FileEntry(path=str(target.relative_to(self.out)), size=target.stat().st_size, sha256=digest)
        if is_file:
            self._copied[name] = entry
        return entry

    def _remove_stale_files(self, in_use: set[str]) -> None:
        """Delete the output files that are not in use, such as those of an interrupted import of other rows."""
        for path in (path for folder in ("shards", "videos", "frames") for path in (self.out / folder).rglob("*")):
            if path.is_file() and str(path.relative_to(self.out)) not in in_use:
                path.unlink()


def _schema_examples(dataset: Dataset) -> Iterator[Question]:
    """Yield the first valid questions of each data source, from which the schema is inferred."""
    for blocks in dataset.blocks.values():
        for shard, number, record in islice(read_records(blocks), SCHEMA_ROWS):
            try:
                yield from shard.questions(number, record)
            except InputError:
                continue  # the row is reported when its part is written


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60] or "x"
