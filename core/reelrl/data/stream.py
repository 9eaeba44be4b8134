"""An endless, weighted, shuffled order over a Dataset, whose whole state is one count for each source."""

from bisect import bisect_right
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate
from typing import Protocol

import numpy as np

from reelrl.config.schema import DataSettings
from reelrl.data.dataset import Dataset
from reelrl.data.shards import Block, read_blocks
from reelrl.errors import InputError, ReelError, suggest
from reelrl.types import Question, derive_seed


class Order(Protocol):
    """Questions without end, from a place that a checkpoint can keep."""

    @property
    def position(self) -> dict[str, int]: ...

    def seek(self, position: dict[str, int]) -> None: ...

    def take(self, count: int) -> list[Question]: ...

    def peek(self, count: int) -> list[Question]:
        """Those that `take` will give, as far as their media can be decoded ahead."""
        ...


class _Source:
    """Each epoch shuffles the blocks, cuts them into windows, and shuffles the rows within each window."""

    def __init__(self, blocks: list[Block], window_blocks: int, seed: int) -> None:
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
        questions = list(read_blocks(windows[index]))
        self._window = [questions[i] for i in self._shuffled(len(questions), epoch, index)]
        self._start = epoch * self._rows + starts[index]

    def _shuffled(self, count: int, *key: int) -> list[int]:
        return np.random.default_rng(derive_seed(self._seed, *key)).permutation(count).tolist()


class Stream:
    """Sources take turns in proportion to their weights, so that every batch has the mix that was asked for.

    With the default weights, the row counts, each `len(dataset)` draws hold every row once.
    """

    def __init__(self, dataset: Dataset, settings: DataSettings, seed: int) -> None:
        self._weights = _weights(dataset, settings.weights)
        self._sources = {}
        for name, weight in self._weights.items():
            window = max(2, round(settings.shuffle_blocks * weight / sum(self._weights.values())))
            self._sources[name] = _Source(dataset.blocks[name], window, derive_seed(seed, "order", name))
        self.seek({})

    @property
    def position(self) -> dict[str, int]:
        return {name: drawn - sum(own == name for own, _ in self._ahead) for name, drawn in self._drawn.items()}

    def seek(self, position: dict[str, int]) -> None:
        self._drawn = {name: position.get(name, 0) for name in self._weights}
        self._ahead: list[tuple[str, Question]] = []

    def take(self, count: int) -> list[Question]:
        self._read_ahead(count)
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        return [question for _, question in taken]

    def peek(self, count: int) -> list[Question]:
        with suppress(ReelError):  # a bad row stops the step that takes it, and not this one
            self._read_ahead(count)
        return [question for _, question in self._ahead[:count]]

    def _read_ahead(self, count: int) -> None:
        while len(self._ahead) < count:
            name = min(self._weights, key=lambda name: (2 * self._drawn[name] + 1) / self._weights[name])
            self._ahead.append((name, self._sources[name][self._drawn[name]]))
            self._drawn[name] += 1


def _weights(dataset: Dataset, given: dict[str, float]) -> dict[str, Fraction]:
    sources = dataset.rows_by_source
    if unknown := sorted(given.keys() - sources.keys()):
        raise InputError(f"data.weights names {unknown[0]}, which is no data_source; {suggest(unknown[0], sources)}")
    if given and (missing := sorted(sources.keys() - given.keys())):
        raise InputError(f"data.weights has no weight for {', '.join(missing)}; give each source one (0 leaves it out)")
    weights = {name: Fraction(weight) for name, weight in sorted((given or sources).items()) if weight}
    if not weights:
        raise InputError("data.weights are all 0; give at least one source a weight")
    return weights
