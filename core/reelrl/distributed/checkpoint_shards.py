"""Store each rank's rows of the tensors in a file of its own, and read them back in any other split."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor

from reelrl.errors import ReelError, brief
from reelrl.files import sync

Shard = tuple[str, Tensor, int]  # a tensor's name, some of its rows, and the number of the first
CHUNK_BYTES = 1 << 26  # the most that is copied to the host at one time
# safetensors' name for each dtype, in the order in which it stores them
_DTYPES = {torch.int64: "I64", torch.float64: "F64", torch.float32: "F32", torch.int32: "I32", torch.bfloat16: "BF16"}
_DTYPES |= {torch.float16: "F16", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL"}


def write_shards(path: Path, layout: Sequence[Shard], shards: Iterable[Shard]) -> None:
    """Write one rank's shards to a safetensors file, a chunk at a time. `save_file` would copy all to the host first.

    `layout` lists the same shards beforehand. Only their shapes and dtypes are read, so they may be meta tensors.
    """
    starts, end = {name: start for name, _, start in layout if start}, 0
    header: dict[str, Any] = {"__metadata__": {"starts": json.dumps(starts)}} if starts else {}
    for name, rows, _ in sorted(layout, key=lambda shard: (list(_DTYPES).index(shard[1].dtype), shard[0])):
        header[name] = {"dtype": _DTYPES[rows.dtype], "shape": rows.shape, "data_offsets": [end, end + rows.nbytes]}
        end += rows.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    missing = {name: (rows.shape, rows.dtype) for name, rows, _ in layout}
    try:
        with path.open("wb") as file:
            first = file.write(len(text).to_bytes(8, "little") + text)
            for name, rows, _ in shards:
                if missing.pop(name) != (rows.shape, rows.dtype):
                    raise RuntimeError(f"{name} differs from the layout of {path.name}")
                file.seek(first + header[name]["data_offsets"][0])
                for chunk in rows.detach().reshape(-1).split(CHUNK_BYTES // rows.itemsize) if rows.numel() else ():
                    on_host = torch.empty(len(chunk), dtype=chunk.dtype).copy_(chunk)
                    file.write(on_host.view(torch.uint8).numpy().data)
        sync(path)  # another node can't do that for this one
    except OSError as error:
        raise ReelError(f"can't write {path.name} in {path.parents[1]} ({brief(error)}); free some space") from error
    if missing:
        raise RuntimeError(f"{min(missing)} is in the layout of {path.name}, and was not given")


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
