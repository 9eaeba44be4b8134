"""Compare many files with their digests: in parallel, in constant memory, and with a reason for each difference."""

import hashlib
import mmap
import os
import re
import stat
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from reelrl.types import ShowProgress, no_progress

BLOCK = 1 << 19
MAX_THREADS = 16
MISSING = "does not exist"
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:([0-9a-f]{64})\s+size \d+\s*")
_SMALL = 1 << 20  # files up to this size are read again, to say why they differ


@dataclass(frozen=True, slots=True)
class Expected:
    """An Expected holds the digest and the size that a file should have, as far as they are known."""

    path: str
    sha256: str | None  # someone else's list may give only a size
    size: int | None = None  # SHA256SUMS gives no sizes


def compare(
    root: Path, files: Sequence[Expected], quick: bool = False, show: ShowProgress = no_progress
) -> dict[str, str]:
    """Return the problem with each file that differs, by path. `quick` compares sizes only. Links are followed."""
    problems, queue = {}, []
    for file in files:
        size, problem = _stat(root, file)
        if problem:
            problems[file.path] = problem
        elif file.sha256 and not quick:
            queue.append((size, file))
    queue.sort(key=lambda item: item[0])  # popped from the end: largest first, so that the threads finish together
    total, done, stopped = sum(size for size, _ in queue), [0] * _threads(), threading.Event()

    def work(slot: int) -> None:
        # Aligned to a page. On AMD CPUs the kernel copies four times slower to the offset that malloc would give.
        buffer = memoryview(mmap.mmap(-1, BLOCK))

        def advance(count: int) -> bool:
            done[slot] += count
            return not stopped.is_set()

        while not stopped.is_set():
            try:
                _, file = queue.pop()
            except IndexError:
                return
            if problem := _hash(root, file, buffer, advance):
                problems[file.path] = problem

    with ThreadPoolExecutor(len(done)) as pool:
        workers = [pool.submit(work, slot) for slot in range(len(done))]
        try:
            while wait(workers, timeout=0.5).not_done:
                show("hashing MB", sum(done) // 10**6, total // 10**6)
        finally:
            stopped.set()
        for worker in workers:
            worker.result()
    show("hashing MB", total // 10**6, total // 10**6)
    return dict(sorted(problems.items()))


def _threads() -> int:
    return min(MAX_THREADS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _stat(root: Path, file: Expected) -> tuple[int, str | None]:
    """Return the file's size, and any problem that shows without hashing it."""
    try:
        found = os.stat(f"{root}/{file.path}")  # noqa: PTH116  # for a small file, pathlib takes as long as hashing
    except (FileNotFoundError, NotADirectoryError):
        return 0, MISSING + (": it is a link to nothing" if (root / file.path).is_symlink() else "")
    except OSError as error:
        return 0, f"can't be read ({error.strerror})"
    if not stat.S_ISREG(found.st_mode):
        return 0, "is not a regular file"
    if file.size not in (None, found.st_size):
        return 0, _known_cause(root, file) or f"has {found.st_size:,} bytes, not {file.size:,}"
    return found.st_size, None


def _hash(root: Path, file: Expected, buffer: memoryview, advance: Callable[[int], bool]) -> str | None:
    digest = hashlib.sha256()
    try:
        with open(f"{root}/{file.path}", "rb", buffering=0) as stream:  # noqa: PTH123
            while (count := stream.readinto(buffer)) and advance(count):
                digest.update(buffer[:count])
    except OSError as error:
        return f"can't be read ({error.strerror})"
    return None if digest.hexdigest() == file.sha256 else _known_cause(root, file) or "has other content"


def _known_cause(root: Path, file: Expected) -> str | None:
    """Explain a mismatch that comes from a Git LFS pointer or from converted line endings."""
    try:
        content = (root / file.path).read_bytes() if (root / file.path).stat().st_size <= _SMALL else b""
    except OSError:
        return None
    if pointer := _LFS_POINTER.fullmatch(content):
        which = "the right file" if pointer[1].decode() == file.sha256 else "another file"
        return f"is a Git LFS pointer to {which}, which was not downloaded; run `git lfs pull`"
    if b"\r\n" in content and hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest() == file.sha256:
        return "had its line endings converted to CRLF; clone with core.autocrlf=false"
    return None
