"""Implement `reelrl data video-metadata`: probe a data set's videos, and rewrite its video rows with local paths."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from reelrl.config.schema import DataSettings
from reelrl.data.dataset import Dataset, check_files, download_files
from reelrl.data.entries import kind_by_name
from reelrl.data.locate import Locator
from reelrl.data.manifest import LOCAL
from reelrl.data.shards import Shard, read_records
from reelrl.data.sources import find_manifest, walk_files
from reelrl.data.video_facts import Probe, ProbeCache, VideoMetadata
from reelrl.data.writing import RowFormat, write_shards
from reelrl.errors import InputError
from reelrl.files import atomic, joint_digest
from reelrl.output_lock import writing_in
from reelrl.threads import in_threads
from reelrl.types import MediaRef, Question, ShowProgress, no_progress

_TYPES = {
    name: pa.int64() if info.annotation is int else pa.float64() for name, info in VideoMetadata.model_fields.items()
}
METADATA_COLUMN = {"video_metadata": pa.list_(pa.struct(_TYPES))}


@dataclass
class ConversionReport:
    """A ConversionReport lists what a conversion found. Video paths are relative to the data folder."""

    folder: str
    videos: int = 0
    probed: int = 0  # in this run, not taken from the cache
    rows: int = 0
    left_out: int = 0
    shards: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # video -> the row or manifest that refers to it
    damaged: dict[str, str] = field(default_factory=dict)  # video -> the reason
    unused: list[str] = field(default_factory=list)
    bad_rows: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.missing or self.damaged or self.bad_rows)


class Conversion:
    """A Conversion probes each video of a data set, then writes metadata and converted shards to `local/`."""

    def __init__(self, folder: Path, settings: DataSettings) -> None:
        """Open a release or its data folder. Without a manifest, videos are looked up by walking the folder."""
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder; give a release folder or its data folder")
        manifest, folder = find_manifest(folder.absolute()), folder.absolute()
        self._data_dir = manifest.parent if manifest else folder / "data" if (folder / "data").is_dir() else folder
        self._root = Path(settings.media_root).expanduser().absolute() if settings.media_root else self._data_dir
        self._videos_on_disk = [name for name in walk_files(self._root) if kind_by_name(name) == "video"]
        locate = None if manifest else Locator(self._root, self._videos_on_disk, settings.allow_urls)
        self._dataset, self._settings = Dataset(settings, None, [str(self._data_dir)], locate), settings
        self._report = ConversionReport(str(self._data_dir / LOCAL))

    def run(self, workers: int | None = None, show: ShowProgress = no_progress) -> ConversionReport:
        """Probe the new, changed and previously damaged videos, write the outputs, and return a report."""
        with writing_in(self._data_dir / LOCAL):
            return self._convert(workers, show)

    def _convert(self, workers: int | None, show: ShowProgress) -> ConversionReport:
        report, cached = self._report, ProbeCache.read(self._data_dir)
        used, shards, examples = self._find_used_videos(show)
        listed = {self._relative_name(path) for path in self._dataset.videos}
        report.unused = sorted({*listed, *self._videos_on_disk} - used.keys())
        named = dict.fromkeys(listed, "the manifest") | used
        report.missing = {name: named[name] for name in sorted(named) if not os.path.isfile(self._root / name)}  # noqa: PTH113
        cache = ProbeCache(videos=dict(cached.videos), shards=cached.shards)
        wanted = sorted(used.keys() - report.missing.keys())
        try:
            probes = in_threads(lambda name: self._probe(name, cached), wanted, workers, "probing", show)
            for name, probe in zip(wanted, probes, strict=True):
                cache.videos[name] = probe
                report.probed += probe is not cached.videos.get(name)
        finally:  # an interrupted run keeps the probes that finished
            cache.write(self._data_dir)
        cache.videos = {name: cache.videos[name] for name in wanted}
        report.videos = len(wanted)
        report.damaged = {name: probe.problem for name, probe in cache.videos.items() if probe.problem}
        row_format, local = RowFormat(examples, METADATA_COLUMN), self._data_dir / LOCAL
        for done, shard in enumerate(shards, 1):
            stem = local / str(shard.path.relative_to(self._data_dir)).removesuffix(".parquet")
            written = write_shards(self._rows(shard, row_format, cache), row_format, stem, math.inf)
            report.shards += [str(path.relative_to(local)) for path in written]
            report.rows += sum(written.values())
            show("writing", done, len(shards))
        for path in (local / name for name in set(cached.shards) - set(report.shards)):
            if path.resolve().is_relative_to(local.resolve()):
                path.unlink(missing_ok=True)
        cache.shards = report.shards
        cache.write(self._data_dir)
        return report

    def _relative_name(self, path: Path) -> str:
        return os.path.normpath(path.relative_to(self._root) if path.is_relative_to(self._root) else path)

    def _find_used_videos(self, show: ShowProgress) -> tuple[dict[str, str], list[Shard], list[Question]]:
        """Return the videos in use (each with a row that uses it), the shards with videos, and one row of each."""
        used: dict[str, str] = {}
        shards, examples = [], []
        for done, shard in enumerate(self._dataset.shards, 1):
            has_videos = False
            for question in self._questions(shard, self._report.bad_rows) if shard.may_have_videos() else ():
                videos = [ref.source for ref in question.media if ref.kind == "video"]
                for video in (video for video in videos if isinstance(video, Path)):
                    used.setdefault(self._relative_name(video), question.origin)
                if videos and not has_videos:
                    has_videos = True
                    shards.append(shard)
                    examples.append(question)
            show("reading", done, len(self._dataset.shards))
        return used, shards, examples

    @staticmethod
    def _questions(shard: Shard, problems: list[str]) -> Iterator[Question]:
        for _, number, record in read_records(shard.blocks()):
            try:
                for question in shard.questions(number, record):
                    if question.modality == "video":
                        download_files(question)
                    yield question
            except InputError as error:
                problems.append(str(error))

    def _probe(self, name: str, cached: ProbeCache) -> Probe:
        path, probe = self._root / name, cached.videos.get(name)
        if probe and not probe.problem and probe.describes(path.stat()):
            return probe
        entry = self._dataset.videos.get(path)
        return Probe.take(path, self._settings.video, entry.sha256 if entry else None)

    def _rows(self, shard: Shard, row_format: RowFormat, cache: ProbeCache) -> Iterator[dict[str, Any]]:
        for question in self._questions(shard, []):
            files = [ref.source for ref in question.media if ref.kind == "video" and isinstance(ref.source, Path)]
            probes = {path: cache.videos.get(self._relative_name(path)) for path in files}
            if any(probe is None or probe.problem for probe in probes.values()):
                self._report.left_out += 1
                continue
            try:
                check_files(question)
            except InputError as error:
                self._report.bad_rows.append(str(error))
                continue
            known = {path: probe.metadata for path, probe in probes.items() if probe}
            metadata = [known.get(ref.source) if isinstance(ref.source, Path) else None for ref in question.media]
            row = row_format.row(
                replace(question, media=tuple(map(_cap_nframes, question.media, metadata))), self._local_path
            )
            videos = (m for ref, m in zip(question.media, metadata, strict=True) if ref.kind == "video")
            yield row | {"video_metadata": [found and found.model_dump() for found in videos]}

    def _local_path(self, medium: Path | bytes) -> str:
        """Return an absolute path for a video. Embedded bytes are written to a file, as other trainers need one."""
        if isinstance(medium, Path):
            return os.path.normpath(medium.absolute())
        with atomic(path := self._data_dir / LOCAL / "embedded" / joint_digest([medium.hex()])[:32]) as scratch:
            scratch.write_bytes(medium)
        return str(path)


def _cap_nframes(ref: MediaRef, metadata: VideoMetadata | None) -> MediaRef:
    """Cap `nframes` at an even number within the video's length, as qwen-vl-utils requires."""
    if not metadata or not ref.options.nframes or ref.options.nframes < metadata.total_num_frames:
        return ref
    return replace(ref, options=replace(ref.options, nframes=max(2, metadata.total_num_frames // 2 * 2)))
