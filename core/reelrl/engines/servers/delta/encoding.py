"""Define the message that carries weights to a receiver, either whole or as a delta.

A message is a sequence of frames, each with its length and its CRC. The first is the `Header`. The others are blocks,
which cover the header's files in order. A block is a tensor or a part of one, and carries the SHA-256 of its result.

A delta's block holds the gaps between the changed positions, and each new value as the integer difference between its
bits and the old value's. Unlike a difference of floats, that is exact, and it is mostly 1 or -1.
"""

import hashlib
import os
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import zstandard
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveInt, ValidationError

from reelrl.errors import ReelError

BLOCK_BYTES = 1 << 23
MAX_FRAME_BYTES = 8 * BLOCK_BYTES
THREADS = min(16, os.cpu_count() or 1)
_FRAME = struct.Struct("<II")  # the length and the CRC
_BLOCK = struct.Struct("<IBI32s")  # the fields of a TensorBlock, before its payload
_GAP = np.dtype("<u4")

Bytes = NDArray[np.uint8]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class BadMessage(ReelError):
    """A message is damaged, or does not fit the weights that the receiver holds."""


class Header(BaseModel):
    """A Header says which weights a message holds."""

    format: Literal[1] = 1
    version: str
    base: str | None  # the version that a delta applies to, or None for whole weights
    file_sizes: list[PositiveInt]  # of config.json, and then of each safetensors file

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, body: bytes) -> "Header":
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise BadMessage("its header is unknown; run the same version of reelrl on both nodes") from error


@dataclass(frozen=True)
class TensorBlock:
    """A TensorBlock holds the values of a stretch of a file, or the changes to them."""

    size: int  # in bytes
    width: int  # of one value, in bytes
    changes: int  # the number of changed values, in a delta
    digest: bytes  # of the resulting bytes
    payload: bytes = b""

    @classmethod
    def whole(cls, content: Bytes, width: int, digest: bytes) -> "TensorBlock":
        return cls(len(content), width, 0, digest, _compress(content.view(f"<u{width}")))

    @classmethod
    def between(cls, old: Bytes, new: Bytes, width: int) -> "TensorBlock":
        """Return the changes from `old` to `new`. Bits are compared, so NaN and the sign of zero are kept."""
        before, after = old.view(f"<i{width}"), new.view(f"<i{width}")
        positions = np.flatnonzero(before != after)
        gaps = (np.diff(positions, prepend=-1) - 1).astype(_GAP)
        differences = after[positions] - before[positions]  # wraps around
        zigzag = (differences << 1) ^ (differences >> (8 * width - 1))  # so that -1 has no high bits either
        return cls(len(new), width, len(positions), sha256(new), _compress(gaps, zigzag) if len(positions) else b"")

    def result(self, old: bytes | None) -> Bytes:
        """Return the block's new bytes, checked against its digest. A delta's block needs the `old` ones."""
        kind = np.dtype(f"<u{self.width}")
        if old is None:
            (values,) = _decompress(self.payload, self.size // self.width, kind)
        elif len(old) != self.size:
            raise BadMessage("a file that it applies to has been cut short")
        else:
            values = np.frombuffer(old, kind)
            if self.changes:
                gaps, zigzag = _decompress(self.payload, self.changes, _GAP, kind)
                positions = np.cumsum(gaps.astype(np.int64) + 1) - 1
                if positions[-1] >= len(values):
                    raise BadMessage("a position lies outside its tensor")
                values = values.copy()
                values[positions] += (zigzag >> 1) ^ -(zigzag & 1)
        if sha256(content := values.view(np.uint8)) != self.digest:
            raise BadMessage("a tensor would not match its digest")
        return content

    def encode(self) -> bytes:
        return _BLOCK.pack(self.size, self.width, self.changes, self.digest) + self.payload

    @classmethod
    def decode(cls, body: bytes) -> "TensorBlock":
        if len(body) >= _BLOCK.size:
            size, width, changes, digest = _BLOCK.unpack_from(body)
            if width in (1, 2, 4, 8) and 0 < size <= BLOCK_BYTES and not size % width and changes * width <= size:
                return cls(size, width, changes, digest, body[_BLOCK.size :])
        raise BadMessage("a block has an impossible size")


def sha256(content: Bytes) -> bytes:
    return hashlib.sha256(content.data).digest()


def frame(part: Header | TensorBlock) -> bytes:
    body = part.encode()
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def read_frames(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the checked body of each frame of a message, which may arrive in chunks of any size."""
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= _FRAME.size:
            length, checksum = _FRAME.unpack_from(pending)
            if length > MAX_FRAME_BYTES:
                raise BadMessage("a frame has an impossible length")
            if len(pending) < (end := _FRAME.size + length):
                break
            if zlib.crc32(body := bytes(pending[_FRAME.size : end])) != checksum:
                raise BadMessage("a frame does not match its checksum")
            del pending[:end]
            yield body
    if pending:
        raise BadMessage("it ends within a frame")


def map_in_threads(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Yield the results in order. Only a few items are taken ahead, which bounds the memory."""
    with ThreadPoolExecutor(THREADS) as threads:
        running = deque[Future[_Result]]()
        for item in items:
            running.append(threads.submit(work, item))
            if len(running) > THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _compress(*arrays: np.ndarray) -> bytes:
    """Compress the values' first bytes, then their second bytes, and so on, each with a Huffman code of its own."""
    # The bytes are nearly independent, so a short match costs more than it saves.
    parameters = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
    compressor, parts = zstandard.ZstdCompressor(compression_params=parameters).compressobj(), []
    for values in arrays:
        for plane in values.view(np.uint8).reshape(len(values), -1).T:
            parts += [compressor.compress(plane.tobytes()), compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*parts, compressor.flush()])


def _decompress(payload: bytes, count: int, *kinds: np.dtype) -> list[np.ndarray]:
    """Return one array of `count` values for each of the dtypes."""
    arrays = [np.empty(count, kind) for kind in kinds]
    try:
        with zstandard.ZstdDecompressor().stream_reader(payload) as reader:
            for values in arrays:
                for plane in values.view(np.uint8).reshape(count, -1).T:
                    if len(content := reader.read(count)) != count:
                        raise BadMessage("a block has too few values")
                    plane[:] = np.frombuffer(content, np.uint8)
    except zstandard.ZstdError as error:
        raise BadMessage("a block can't be decompressed") from error
    return arrays
