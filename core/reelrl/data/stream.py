"""Sample a Dataset endlessly, shuffled or in order, and weighted by source. The state is one count for each source."""

from bisect import bisect_right
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate
from typing import Protocol

import numpy as np

from reelrl.config.schema import DataSettings
from reelrl.data.dataset import Dataset
from reelrl.data.selection import in_file_order
from reelrl.data.shards import Block, read_blocks
from reelrl.errors import InputError, ReelError, suggest
from reelrl.types import Question, derive_seed

ALL_SOURCES = ""  # the one count of a Stream that follows the files


class DataSampler(Protocol):
    """A DataSampler is an endless sequence of questions whose position can be saved in a checkpoint."""

    @property
    def position(self) -> dict[str, int]: ...

    def seek(self, position: dict[str, int]) -> None: ...

    def take(self, count: int) -> list[Question]: ...

    def peek(self, count: int) -> list[Question]:
        """Return up to `count` upcoming questions without consuming them, so that their media can be prefetched."""
        ...


class _SourceOrder:
    """Each epoch, this shuffles a source's blocks, groups them into windows, and shuffles each window's rows."""

    def __init__(self, blocks: list[Block], window_blocks: int, seed: int | None) -> None:
        """Without a seed, nothing is shuffled."""
        self._blocks, self._window_blocks, self._seed = blocks, window_blocks, seed
        self._rows = sum(block.questions for block in blocks)
        self._start = 0
        self._window: list[Question] = []

    def __getitem__(self, position: int) -> Question:
        if not self._start <= position < self._start + len(self._window):
            self._load_window(position)
        return self._window[position - self._start]

    def _load_window(self, position: int) -> None:
        epoch, offset = divmod(position, self._rows)
        order = self._shuffled(len(self._blocks), epoch)
        cuts = range(0, len(order), self._window_blocks)
        windows = [[self._blocks[i] for i in sorted(order[cut : cut + self._window_blocks])] for cut in cuts]
        starts = [0, *accumulate(sum(block.questions for block in window) for window in windows)]
        index = bisect_right(starts, offset) - 1
        self._window = []  # free the old window first
        questions = list(read_blocks(windows[index], keep_bad=True))
        self._window = [questions[i] for i in self._shuffled(len(questions), epoch, index)]
        self._start = epoch * self._rows + starts[index]

    def _shuffled(self, count: int, *key: int) -> list[int]:
        if self._seed is None:
            return list(range(count))
        return np.random.default_rng(derive_seed(self._seed, *key)).permutation(count).tolist()


class Stream:
    """A Stream interleaves data sources in proportion to their weights, so that every batch has the requested mix.

    The default weights are the row counts. Then every `len(dataset)` draws contain each row once. A bad row
    keeps its place in the order, as a question with a `problem`. Without shuffling and without weights, the rows
    simply follow each other as in the files.
    """

    def __init__(self, dataset: Dataset, settings: DataSettings, seed: int) -> None:
        self._dataset, self._weights = dataset, _weights(dataset, settings.weights)
        blocks, self._sources = dataset.blocks, {}
        if not (settings.shuffle or settings.weights):
            blocks = {ALL_SOURCES: list(in_file_order([block for own in blocks.values() for block in own]))}
            self._weights = {ALL_SOURCES: Fraction(1)}
        for name, weight in self._weights.items():
            window = max(2, round(settings.shuffle_blocks * weight / sum(self._weights.values())))
            self._sources[name] = _SourceOrder(
                blocks[name], window, derive_seed(seed, "order", name) if settings.shuffle else None
            )
        self.seek({})

    @property
    def position(self) -> dict[str, int]:
        """Return the number of questions consumed from each data source."""
        return {
            name: drawn - sum(source == name for source, _ in self._prefetched) for name, drawn in self._drawn.items()
        }

    def seek(self, position: dict[str, int]) -> None:
        """Resume from a saved `position`."""
        self._drawn = {name: position.get(name, 0) for name in self._weights}
        self._prefetched: list[tuple[str, Question]] = []

    def take(self, count: int) -> list[Question]:
        """Consume and return the next `count` questions."""
        self._prefetch(count)
        taken, self._prefetched = self._prefetched[:count], self._prefetched[count:]
        return [question for _, question in taken]

    def peek(self, count: int) -> list[Question]:
        """Return the next `count` questions without consuming them, or fewer if a file can't be read."""
        with suppress(ReelError):  # a bad file stops the step that needs it, and not this one
            self._prefetch(count)
        return [question for _, question in self._prefetched[:count]]

    def _prefetch(self, count: int) -> None:
        while len(self._prefetched) < count:
            name = min(self._weights, key=lambda name: (2 * self._drawn[name] + 1) / self._weights[name])
            self._prefetched.append((name, self._dataset.checked(self._sources[name][self._drawn[name]])))
            self._drawn[name] += 1


def _weights(dataset: Dataset, given: dict[str, float]) -> dict[str, Fraction]:
    sources = dataset.rows_by_source
    if unknown := sorted(given.keys() - sources.keys()):
        raise InputError(f"data.weights names {unknown[0]}, which is not a data_source; {suggest(unknown[0], sources)}")
    if given and (missing := sorted(sources.keys() - given.keys())):
        raise InputError(f"data.weights has no weight for {', '.join(missing)}; give each source one (0 leaves it out)")
    weights = {name: Fraction(weight) for name, weight in sorted((given or sources).items()) if weight}
    if not weights:
        raise InputError("data.weights are all 0; give at least one source a weight")
    return weights
