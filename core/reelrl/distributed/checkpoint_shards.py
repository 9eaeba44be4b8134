"""Store each rank's rows of the tensors in a file of its own, and read them back in any other split."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from reelrl.errors import ReelError, brief
from reelrl.files import sync

Shard = tuple[str, Tensor, int]  # a tensor's name, some of its rows, and the number of the first


def write_shards(path: Path, shards: Iterable[Shard]) -> None:
    """Write one rank's shards to a safetensors file."""
    tensors, starts = {}, {}
    for name, rows, start in shards:
        tensors[name] = rows.detach().contiguous()
        if start:
            starts[name] = start
    try:
        save_file(tensors, path, {"starts": json.dumps(starts)} if starts else None)
        sync(path)  # another node can't do that for this one
    except (SafetensorError, OSError) as error:
        raise ReelError(f"can't write {path.name} in {path.parents[1]} ({brief(error)}); free some space") from error


class ShardReader(ExitStack):
    """A ShardReader reads any rows of a tensor, whichever files they were written to."""

    def __init__(self, paths: Iterable[Path]) -> None:
        super().__init__()
        self._shards: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for path in paths:
            file = self.enter_context(safe_open(path, "pt"))
            starts = json.loads((file.metadata() or {}).get("starts", "{}"))
            for name in file.keys():  # noqa: SIM118
                self._shards[name].append((starts.get(name, 0), file.get_slice(name)))

    def __enter__(self) -> Self:
        return self

    @property
    def names(self) -> list[str]:
        return list(self._shards)

    def shape(self, name: str) -> tuple[int, ...]:
        shapes = [shard.get_shape() for _, shard in self._shards[name]]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def read(self, name: str, rows: range | None = None) -> Tensor:
        rows = range(self.shape(name)[0]) if rows is None else rows
        parts = [
            shard[first:last]
            for start, shard in sorted(self._shards[name], key=lambda pair: pair[0])
            if (first := max(0, rows.start - start)) < (last := min(shard.get_shape()[0], rows.stop - start))
        ]
        return torch.cat(parts) if parts else torch.zeros(0, *self.shape(name)[1:])
