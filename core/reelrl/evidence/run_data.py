"""Find the row of a run's data from which a trajectory line came."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from reelrl.config.schema import DataSettings
from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Split
from reelrl.data.shards import read_blocks
from reelrl.errors import ReelError
from reelrl.evidence.episodes import RecordedGroup
from reelrl.evidence.recorded import RecordedRun
from reelrl.types import Question

_ORIGIN = re.compile(r"(?P<file>.*) row (?P<row>\d+)")


class RunData:
    """RunData opens one split of a run's data when it is first needed, and checks that it has not changed."""

    def __init__(self, run: RecordedRun, split: Split, may_download: bool = True) -> None:
        self._run, self._split, self._may_download = run, split, may_download
        self.settings = _from_launch_folder(run)

    @cached_property
    def _dataset(self) -> Dataset | str:
        """Return the data set, or why it can't be used."""
        key = f"data.{self._split}"
        if self._run.settings.env.url:
            return "an environment's are not stored"
        try:
            dataset = Dataset(self.settings, self._split)
            is_same = self._run.record.get("digests", {}).get(key, dataset.digest) == dataset.digest
        except (ReelError, OSError) as error:
            return f"{str(error).partition('; ')[0]}; run this command in the folder where the run was started"
        return dataset if is_same else f"{key} has changed since the run"

    def question(self, group: RecordedGroup) -> Question:
        """Return the group's question, or raise a ReelError that says why it can't be had."""
        if isinstance(self._dataset, str):
            raise ReelError(self._dataset)
        blocks = self._dataset.blocks.get(group.source, [])
        if origin := _ORIGIN.match(group.origin):
            row, name = int(origin["row"]), Path(origin["file"]).name
            blocks = [replace(block, rows=[row]) for block in blocks if row in block.rows]
            blocks.sort(key=lambda block: not origin["file"].endswith(block.shard.name))
            blocks.sort(key=lambda block: Path(block.shard.name).name != name)  # the file may have been renamed
        if not (question := next((q for q in read_blocks(blocks, keep_bad=True) if q.id == group.id), None)):
            raise ReelError(f"{group.origin} is not in data.{self._split}")
        if not self._may_download and not all(file.path.exists() for ref in question.media for file in ref.remote):
            raise ReelError("the row names them by URL, and they are not in this machine's cache")
        return question


def _from_launch_folder(run: RecordedRun) -> DataSettings:
    """Return the data settings, with each relative path that leads nowhere from here looked up above the run.

    Such a path starts where the run was launched, and runs are usually kept under that folder.
    """

    def found(path: str) -> str:
        if Path(path).expanduser().is_absolute() or Path(path).exists():
            return path
        first = re.split(r"[*?\[]", path)[0]  # of a glob, the part before its pattern
        first = first if first == path else first.rpartition("/")[0]
        roots = (root for root in run.path.resolve().parents if first and (root / first).exists())
        return next((str(root / path) for root in roots), path)

    data = run.settings.data
    files = {split: list(map(found, getattr(data, split))) for split in ("train", "val")}
    others = {key: found(path) for key in ("media_root", "format_prompt") if (path := getattr(data, key))}
    return data.model_copy(update=files | others)
