"""Choose some of a data set's rows: a validation split, or a limited number. The choice ignores `train.seed`."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from reelrl.data.shards import Block
from reelrl.types import derive_seed


def hold_out(blocks: Sequence[Block], fraction: float) -> tuple[list[Block], list[Block]]:
    """Divide the rows into those that train and a random `fraction` of each source's, which validate."""
    by_source: dict[str, list[Block]] = {}
    for block in blocks:
        by_source.setdefault(block.source, []).append(block)
    train, val = list[Block](), list[Block]()
    for source, own in by_source.items():
        rows = sum(len(block.rows) for block in own)
        is_held_out = _random_ranks(rows, "hold out", source) < round(fraction * rows)
        train += _keep(own, ~is_held_out)
        val += _keep(own, is_held_out)
    return train, val


def limit_rows(blocks: Sequence[Block], count: int, at_random: bool) -> list[Block]:
    """Keep `count` rows: random ones, or the first in the order of the files."""
    ranks = row_indices(blocks).argsort().argsort()
    return list(_keep(blocks, (_random_ranks(len(ranks), "limit")[ranks] if at_random else ranks) < count))


def in_file_order(blocks: Sequence[Block]) -> Iterator[Block]:
    """Regroup the rows of several sources into blocks that follow each other in the files, and have no source."""
    ordered = sorted(blocks, key=lambda block: block.shard.first_row + block.group.rows[0])
    for (shard, group), run in groupby(ordered, lambda block: (block.shard, block.group)):
        parts = list(run)
        rows = array("q", sorted(row for block in parts for row in block.rows))
        yield from shard.split(group, "", rows, parts[0].counts)


def row_indices(blocks: Sequence[Block]) -> np.ndarray:
    """Return the index over all the files of each row, block after block."""
    return np.concatenate([np.asarray(block.rows, np.int64) + block.shard.first_row for block in blocks])


def _random_ranks(count: int, *key: str) -> np.ndarray:
    return np.random.default_rng(derive_seed(*key)).permutation(count)


def _keep(blocks: Sequence[Block], is_kept: np.ndarray) -> Iterator[Block]:
    """Yield the blocks with only the rows that `is_kept` marks. It has one entry for each row, block after block."""
    masks = np.split(is_kept, np.cumsum([len(block.rows) for block in blocks])[:-1])
    for block, mask in zip(blocks, masks, strict=True):
        if mask.any():
            yield replace(block, rows=array("q", np.asarray(block.rows)[mask].tolist()))
