"""Keep a folder of safetensors files up to date, for an engine to load."""

import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from reelrl.engines.servers.delta.encoding import (
    BadMessage,
    Bytes,
    Header,
    TensorBlock,
    frame,
    map_in_threads,
    read_frames,
)
from reelrl.errors import ReelError, brief
from reelrl.files import scratch_folder

CLOSE_S = 30


@dataclass(frozen=True)
class StoreStatus:
    """A StoreStatus says which weights a store holds, if any, and where."""

    version: str | None
    folder: str | None
    room: int  # the bytes that whole weights may take


@dataclass(frozen=True)
class _PlacedBlock:
    block: TensorBlock
    file: str
    offset: int


class WeightStore:
    """A WeightStore applies messages to its files.

    The folder that engines load has a new name for each version, and exists under it only while it is complete. The
    version is known only in memory, so a new store starts empty. It removes what a killed one left in the same place.
    No file's name comes from a message.
    """

    def __init__(self, stack: ExitStack, parent: Path) -> None:
        """Make a hidden folder in `parent`, which is removed when the stack closes."""
        self._parent = parent
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self._root = stack.enter_context(scratch_folder(parent.absolute() / "weights"))
        except OSError as error:
            raise self._unwritable(error) from error
        self._incomplete = self._root / "incomplete"
        self._held: tuple[Header, Path] | None = None
        self._numbers, self._lock, self._is_open = count(), threading.Lock(), True
        stack.callback(self._close)

    def _close(self) -> None:
        """Cut off a message that another thread is applying, so that the folder can be removed."""
        self._is_open = False
        if self._lock.acquire(timeout=CLOSE_S):
            self._lock.release()

    def status(self) -> StoreStatus:
        free = shutil.disk_usage(self._root).free
        if not (held := self._held):
            return StoreStatus(None, None, free)
        return StoreStatus(held[0].version, str(held[1]), free + sum(held[0].file_sizes))

    def apply(self, message: Iterable[bytes]) -> StoreStatus:
        """Take whole weights or a delta. A delta that raises BadMessage has changed nothing."""
        frames = takewhile(lambda _: self._is_open, read_frames(message))
        header = Header.decode(next(frames, b""))
        with self._lock:
            try:
                (self._replace if header.base is None else self._patch)(header, frames)
                self._held = header, self._incomplete.rename(self._root / f"complete-{next(self._numbers)}")
            except OSError as error:
                raise self._unwritable(error) from error
            finally:
                shutil.rmtree(self._incomplete, ignore_errors=True)
            return self.status()

    def _replace(self, header: Header, frames: Iterable[bytes]) -> None:
        """Write whole weights. The old ones go first, so that the disk needs room for only one copy."""
        if held := self._held:
            self._held = None
            shutil.rmtree(held[1], ignore_errors=True)
        self._incomplete.mkdir()
        for placed, content in map_in_threads(lambda p: (p, p.block.result(None)), _place(header, frames)):
            with (self._incomplete / placed.file).open("ab") as file:
                file.write(content.data)

    def _patch(self, header: Header, frames: Iterable[bytes]) -> None:
        """Check the result of every block first, and only then change the files."""
        if not self._held or (self._held[0].version, self._held[0].file_sizes) != (header.base, header.file_sizes):
            raise BadMessage(f"it applies to {header.base}, and the receiver holds {self.status().version or 'none'}")
        folder = self._held[1]
        with tempfile.TemporaryFile(dir=self._root) as checked:
            for placed, _ in map_in_threads(partial(_patched, folder), _place(header, frames)):
                checked.write(frame(placed.block))
            checked.seek(0)
            self._held = None
            folder.rename(self._incomplete)
            blocks = _place(header, read_frames(iter(partial(checked.read, 1 << 20), b"")))
            for _ in map_in_threads(self._write, (placed for placed in blocks if placed.block.changes)):
                pass

    def _write(self, placed: _PlacedBlock) -> None:
        _, content = _patched(self._incomplete, placed)
        with (self._incomplete / placed.file).open("r+b") as file:
            file.seek(placed.offset)
            file.write(content.data)

    def _unwritable(self, error: OSError) -> ReelError:
        return ReelError(
            f"the servers' weights can't be written to {self._parent} ({brief(error)}); "
            "make room there, or choose another folder (server.weights_dir, or that of `reelrl receive`)"
        )


def _patched(folder: Path, placed: _PlacedBlock) -> tuple[_PlacedBlock, Bytes]:
    try:
        with (folder / placed.file).open("rb") as file:
            file.seek(placed.offset)
            return placed, placed.block.result(file.read(placed.block.size))
    except FileNotFoundError as error:
        raise BadMessage(f"{placed.file}, which it applies to, has been removed") from error


def _place(header: Header, frames: Iterable[bytes]) -> Iterator[_PlacedBlock]:
    """Yield each block with its place. Raise unless the blocks cover the files exactly."""
    blocks = map(TensorBlock.decode, frames)
    for number, size in enumerate(header.file_sizes):
        file, offset = f"model-{number:05d}.safetensors" if number else "config.json", 0
        while offset < size:
            if (block := next(blocks, None)) is None:
                raise BadMessage("it ends early")
            if offset + block.size > size:
                raise BadMessage(f"a block lies outside {file}")
            yield _PlacedBlock(block, file, offset)
            offset += block.size
    if next(blocks, None):
        raise BadMessage("it goes on after the last file")
