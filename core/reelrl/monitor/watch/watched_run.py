"""Hold what the page knows of one run, and keep its slow work off the server's event loop."""

import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from urllib.parse import quote

from reelrl.data.manifest import Split
from reelrl.errors import InputError
from reelrl.evidence.episodes import RecordedGroup
from reelrl.evidence.pictures import QuestionPictures, ThumbnailSizes, make_pictures
from reelrl.evidence.recorded import RecordedRun
from reelrl.evidence.run_data import RunData
from reelrl.monitor.status import open_run
from reelrl.monitor.watch.filters import EpisodeFilter
from reelrl.monitor.watch.index import EpisodeIndex, SearchResult
from reelrl.runs.liveness import probing_trainer

# A page never waits longer than this. It shows what there is, and loads again until it is whole.
SEARCH_S, PICTURES_S = 1.4, 1.0
INDEXING_SLICE_S, INDEXING_PAUSE_S, CLOCK_S, RETRY_S = 0.15, 5.0, 10, 60
THUMBNAILS = ThumbnailSizes(image=480, frame=176, frames=64)
_INDEXER = ThreadPoolExecutor(1, "index")  # one for all runs, as several would only contend for the interpreter


class WatchedRun:
    """A WatchedRun reads one run's folder. `name` is its name on the page and in URLs."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self.url = path, name, f"/runs/{quote(name, safe='', errors='replace')}"
        open_run(path)
        self._index, self._decoder = EpisodeIndex(path), ThreadPoolExecutor(1, "pictures")
        self._data = cache(self._open_data)
        self._pictures = lru_cache(maxsize=8)(self._start_pictures)
        self._retry_at = 0.0

    def read(self) -> RecordedRun:
        return open_run(self.path)

    def version(self) -> tuple[object, ...]:
        """Return a value that changes whenever the run's pages may have. It costs a few system calls."""
        stamps = []
        for name in ("run.json", "metrics.jsonl", "trajectories"):
            with suppress(OSError):
                stamps.append(((facts := (self.path / name).stat()).st_size, facts.st_mtime_ns))
        with probing_trainer(self.path) as is_alive:
            return *stamps, is_alive and time.time() // CLOCK_S  # the time left goes down between steps

    async def keep_indexing(self) -> None:
        """Index the run's trajectories as they appear, in slices between which searches get their turn."""
        while True:
            if await asyncio.wrap_future(_INDEXER.submit(self._index.catch_up, INDEXING_SLICE_S)):
                await asyncio.sleep(INDEXING_PAUSE_S)

    def search(self, wanted: EpisodeFilter) -> tuple[SearchResult, list[str]]:
        """Return a page of matches, and the data sources that have been seen."""
        if not self.path.is_dir():
            raise InputError(f"{self.path} is gone; if it has moved, start `reelrl watch` on its new place")
        deadline = time.monotonic() + SEARCH_S

        def search() -> tuple[SearchResult, list[str]]:
            return self._index.search(wanted, deadline - time.monotonic()), sorted(self._index.sources)

        return _INDEXER.submit(search).result()

    def group(self, step: int, split: Split, line: int) -> tuple[RecordedGroup, QuestionPictures | None]:
        """Return a group, and its pictures unless they are still being decoded."""
        file, group = _INDEXER.submit(self._index.group, step, split, line).result()
        try:
            pictures = self._pictures(step, split, line, file.stamp).result(PICTURES_S)
        except TimeoutError:
            return group, None
        if pictures.note and time.monotonic() > self._retry_at:  # the data may be back by the next request
            self._retry_at = time.monotonic() + RETRY_S
            self._data.cache_clear()
            self._pictures.cache_clear()
        return group, pictures

    def _open_data(self, split: Split) -> RunData:
        return RunData(self.read(), split, may_download=False)

    def _start_pictures(self, step: int, split: Split, line: int, stamp: object) -> Future[QuestionPictures]:
        _, group = _INDEXER.submit(self._index.group, step, split, line).result()
        return self._decoder.submit(make_pictures, self._data(split), group, group.episodes, THUMBNAILS)
