"""Keep the bytes that the servers last got, and encode each update against them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from reelrl.engines.servers.delta import encoding
from reelrl.engines.servers.delta.encoding import Bytes, Header, TensorBlock, frame, map_in_threads, sha256


@dataclass(eq=False)
class _Part:
    """A _Part is the stretch of a file that one block covers."""

    content: Bytes
    width: int
    digest: bytes = b""


class Snapshot:
    """A Snapshot is a copy in host memory of the files that a receiver should hold, with the delta that led to them."""

    def __init__(self, version: str, config: str, buckets: Iterable[dict[str, Tensor]]) -> None:
        """Copy all of a model's weights. Each bucket becomes a safetensors file, and `config` becomes config.json."""
        self.version = version
        self.base: str | None = None  # the version that `delta` applies to
        self.delta: list[bytes] = []
        self._parts = _split(np.frombuffer(config.encode(), np.uint8), 1)
        self.file_sizes = [len(config.encode())]
        self._parts_of: dict[str, list[_Part]] = {}
        for bucket in buckets:
            self._add_file({name: tensor.cpu() for name, tensor in bucket.items()})
        for part, digest in zip(self._parts, map_in_threads(sha256, (p.content for p in self._parts)), strict=True):
            part.digest = digest

    def _add_file(self, bucket: dict[str, Tensor]) -> None:
        file = np.frombuffer(safetensors.torch.save(bucket, {"format": "pt"}), np.uint8).copy()
        data_start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        index = json.loads(file[8:data_start].tobytes())
        self.file_sizes.append(len(file))
        self._parts += _split(file[:data_start], 1)
        for name in sorted(bucket, key=lambda name: index[name]["data_offsets"]):
            start, end = index[name]["data_offsets"]
            self._parts_of[name] = _split(file[data_start + start : data_start + end], bucket[name].element_size())
            self._parts += self._parts_of[name]

    def advance(self, version: str, buckets: Iterable[dict[str, Tensor]]) -> None:
        """Take the weights that may have changed, and make `delta` the message that leads to them."""
        self.base, self.version, self.delta = self.version, version, []
        blocks: dict[_Part, TensorBlock] = {}
        for bucket in buckets:
            blocks.update(map_in_threads(_overwrite, self._with_new_content(bucket)))
        self.delta = [frame(Header(version=version, base=self.base, file_sizes=self.file_sizes))]
        for part in self._parts:  # the digests of frozen weights go too, so that the receiver checks all its files
            unchanged = TensorBlock(len(part.content), part.width, 0, part.digest)
            self.delta.append(frame(blocks.pop(part, unchanged)))

    def _with_new_content(self, bucket: dict[str, Tensor]) -> Iterator[tuple[_Part, Bytes]]:
        for name, tensor in bucket.items():
            content = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
            for part, new in zip(self._parts_of[name], _split(content, tensor.element_size()), strict=True):
                yield part, new.content

    def whole(self) -> Iterator[bytes]:
        """Yield the message for a receiver that holds anything else. It is compressed as it is read."""
        parts = [(part.content, part.width, part.digest) for part in self._parts]
        yield frame(Header(version=self.version, base=None, file_sizes=self.file_sizes))
        yield from map_in_threads(lambda part: frame(TensorBlock.whole(*part)), parts)


def _split(content: Bytes, width: int) -> list[_Part]:
    size = encoding.BLOCK_BYTES
    return [_Part(content[start : start + size], width) for start in range(0, len(content), size)]


def _overwrite(change: tuple[_Part, Bytes]) -> tuple[_Part, TensorBlock]:
    part, new = change
    block = TensorBlock.between(part.content, new, part.width)
    part.content[:], part.digest = new, block.digest
    return part, block
