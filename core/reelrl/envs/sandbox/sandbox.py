"""Start a sandbox, run commands in it, and copy files in and out."""

import asyncio
import ctypes
import io
import json
import os
import socket
import tarfile
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self, TypeVar

from reelrl.envs.sandbox.bubblewrap import (
    ENVIRONMENT,
    MB,
    NOBODY,
    SandboxError,
    SandboxLimits,
    find_program,
    is_host_root,
    sandbox_arguments,
)
from reelrl.errors import InputError, ReelError, brief, printable

_START_TIMEOUT_S, _STOP_TIMEOUT_S, _TRANSFER_TIMEOUT_S = 120, 10, 600
_PIPE_BYTES = MB  # the most that a pipe can hold, so one read empties it
_MFD_CLOEXEC = 1
_T = TypeVar("_T")
_libc = ctypes.CDLL(None, use_errno=True)


class TransferError(ReelError):
    """A file could not be copied into or out of a sandbox that is still running."""


@dataclass(frozen=True)
class CommandResult:
    """A CommandResult holds how a command ended, and the start of what it wrote."""

    exit_code: int | None  # None if it was killed at its time limit, and 128 + N if signal N ended it
    stdout: bytes
    stderr: bytes
    truncated: bool


class _Output:
    """An _Output keeps the first `limit` bytes from a pipe. It drops the rest, so that no writer blocks."""

    def __init__(self, limit: int, open_outputs: set["_Output"]) -> None:
        self.data, self.limit, self.truncated, self._open_outputs = bytearray(), limit, False, open_outputs
        self._fd, self.write_fd = os.pipe()
        os.fchmod(self._fd, 0o666)  # a command that opens /dev/stdout may be another user than the pipe's owner
        os.set_blocking(self._fd, False)
        asyncio.get_running_loop().add_reader(self._fd, self.read)
        open_outputs.add(self)

    def read(self) -> None:
        """Take what the pipe holds now, and close it once its last writer has gone."""
        if self in self._open_outputs:
            with suppress(BlockingIOError):
                if not (chunk := os.read(self._fd, _PIPE_BYTES)):
                    self.close()
                self.truncated |= len(self.data) + len(chunk) > self.limit
                self.data += chunk[: self.limit - len(self.data)]

    def close(self) -> None:
        """Stop reading."""
        self._open_outputs.remove(self)
        asyncio.get_running_loop().remove_reader(self._fd)
        os.close(self._fd)


class Sandbox:
    """A Sandbox has its own files and processes, which last from `start` to `stop`, and no network.

    `read_only` maps paths in the sandbox to the host's files that it may read. `volumes` maps folders to megabytes of
    space of their own. The sandbox dies with the thread that started it.
    """

    def __init__(
        self,
        limits: SandboxLimits,
        read_only: Mapping[str, Path] | None = None,
        volumes: Mapping[str, int] | None = None,
    ) -> None:
        self.limits, self._arguments = limits, sandbox_arguments(limits, read_only or {}, volumes or {})
        self._process: asyncio.subprocess.Process | None = None
        self._socket: socket.socket | None = None
        self._outputs: set[_Output] = set()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Start the sandbox, or raise SandboxError with bubblewrap's reason."""
        if not (bwrap := find_program("bwrap")):
            raise SandboxError("bubblewrap (bwrap) is not installed")
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                await self._launch(bwrap)
        except BaseException as error:
            await self.stop()
            if isinstance(error, OSError):
                raise SandboxError(f"the sandbox did not start: {brief(error)}") from error
            raise

    async def _launch(self, bwrap: str) -> None:
        loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        setup, their_setup = socket.socketpair()
        with setup:
            with theirs, their_setup, their_setup.dup() as info:
                user = ["--uid", "0", "--gid", "0", "--disable-userns", "--cap-drop", "ALL"]
                if as_root := is_host_root():
                    user = ["--info-fd", str(info.fileno()), "--userns-block-fd", str(their_setup.fileno())]
                    for capability in ("SETUID", "SETGID", "CHOWN", "SYS_RESOURCE", "DAC_OVERRIDE"):
                        user += ["--cap-add", f"CAP_{capability}"]
                self._process = await asyncio.create_subprocess_exec(
                    *(bwrap, *user, *self._arguments),
                    stdin=theirs.fileno(),
                    stdout=asyncio.subprocess.DEVNULL,
                    stderr=asyncio.subprocess.PIPE,
                    pass_fds=(info.fileno(), their_setup.fileno()) if as_root else (),
                    env={},
                    start_new_session=True,
                )
            if as_root:
                await _map_root_to_nobody(setup)
        if not await loop.sock_recv(self._socket, 16):
            lines = (await self._process.communicate())[1].decode(errors="replace").strip().splitlines()
            raise SandboxError(f"the sandbox did not start: {lines[-1] if lines else 'bwrap gave no reason'}")

    async def stop(self) -> None:
        """End every process in the sandbox, which also frees its files. It is safe to call this twice."""
        if self._socket:
            self._socket.close()
            self._socket = None
        for output in list(self._outputs):
            output.close()
        if process := self._process:
            self._process = None
            try:
                await asyncio.wait_for(process.communicate(), _STOP_TIMEOUT_S)
            except TimeoutError:
                process.kill()
                await process.communicate()

    async def run(
        self,
        argv: Sequence[str],
        *,
        cwd: str = "/",
        env: Mapping[str, str] | None = None,
        stdin: bytes | Path = b"",
        timeout_s: float | None = None,
        stdout_bytes: int | None = None,
    ) -> CommandResult:
        """Run a program, named by its absolute path, until it exits. What it starts in the background lives on.

        At the time limit, or when the caller is cancelled, its process group is killed. `stdout_bytes` replaces
        the limit on its standard output. Give a path as `stdin` only to a trusted program: it could write there.
        """
        if not self._socket:
            raise SandboxError("the sandbox is not running")
        request = json.dumps({"argv": list(argv), "cwd": cwd, "env": {**ENVIRONMENT, **(env or {})}}).encode()
        control, theirs = socket.socketpair()
        with control:
            with theirs, ExitStack() as sent:
                outputs = [_Output(size or self.limits.output_bytes, self._outputs) for size in (stdout_bytes, None)]
                for output in outputs:
                    sent.callback(os.close, output.write_fd)
                inputs = [sent.enter_context(_open(data)).fileno() for data in (request, stdin)]
                try:
                    socket.send_fds(self._socket, [b"r"], [theirs.fileno(), *inputs, *(o.write_fd for o in outputs)])
                except OSError as error:
                    raise SandboxError("the sandbox has died") from error
            control.setblocking(False)
            try:
                code = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(control, 16), timeout_s)
            except TimeoutError:
                code = None
        if code == b"":
            raise SandboxError("the sandbox has died")
        for output in outputs:
            output.read()
        stdout, stderr = (bytes(output.data) for output in outputs)
        return CommandResult(int(code) if code else None, stdout, stderr, any(o.truncated for o in outputs))

    async def write(self, path: str, data: bytes | Path, mode: int = 0o644) -> None:
        """Write a file in the sandbox, and make the folders above it."""
        script = f'mkdir -p -- "$2" && cat > "$1" && chmod {mode & 0o777:o} -- "$1"'
        await self._transfer(f"write {path}", script, path, str(PurePosixPath(path).parent), stdin=data)

    async def read(self, path: str) -> bytes:
        """Return a file of the sandbox. A link is followed inside the sandbox, so it can't reach the host's files."""
        return await self._transfer(f"read {path}", '[ -f "$1" ] && cat -- "$1"', path)

    async def upload(self, source: Path, folder: str, keep: Callable[[Path], bool] = lambda _: True) -> None:
        """Copy a folder's contents, or those of them that `keep` accepts, into the sandbox. Links stay links."""

        def pack() -> bytes:
            with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
                for path in filter(keep, sorted(source.rglob("*"))):
                    archive.add(path, str(path.relative_to(source)), recursive=False)
            return packed.getvalue()

        await self.unpack(await asyncio.to_thread(pack), folder)

    async def unpack(self, archive: bytes, folder: str) -> None:
        """Extract a tar archive, which may be compressed, in a folder of the sandbox."""
        script = 'mkdir -p -- "$1" && tar -x --no-same-owner -f /dev/stdin -C "$1"'
        await self._transfer(f"write {folder}", script, folder, stdin=archive)

    async def download(self, folder: str, target: Path, exclude: Sequence[str] = ()) -> None:
        """Copy the plain files and folders under a folder of the sandbox to `target`, and leave out all else."""
        # tar exits with 1 if a file changed while it was read, as a log may.
        script = 'cd -- "$1" && shift && { tar -c --hard-dereference "$@" . || [ $? = 1 ]; }'
        packed = await self._transfer(f"read {folder}", script, folder, *(f"--exclude={name}" for name in exclude))
        try:
            await asyncio.to_thread(_extract, packed, target)
        except tarfile.TarError as error:
            raise TransferError(f"could not read {folder} in the sandbox: {printable(brief(error))}") from error

    async def _transfer(self, action: str, script: str, *arguments: str, stdin: bytes | Path = b"") -> bytes:
        limit = self.limits.download_mb * MB
        argv = ["/usr/bin/env", "bash", "-o", "pipefail", "-c", f"({script}) | head -c {limit + 1}", "-", *arguments]
        result = await self.run(argv, stdin=stdin, timeout_s=_TRANSFER_TIMEOUT_S, stdout_bytes=limit)
        if result.truncated and len(result.stdout) == limit:
            raise TransferError(f"could not {action} in the sandbox: it is over {self.limits.download_mb} MB")
        if result.exit_code != 0:
            reason = printable(result.stderr[:300].decode(errors="replace").strip()) or "it is not a file"
            raise TransferError(f"could not {action} in the sandbox: {reason}")
        return result.stdout


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine on a thread of its own, since the caller's may have an event loop, as in a notebook."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def check_sandbox(limits: SandboxLimits | None = None) -> None:
    """Start a sandbox and stop it again. If this machine can't, raise an InputError with the remedy."""

    async def start_and_stop() -> None:
        async with Sandbox(limits or SandboxLimits()):
            pass

    install = "run `make harbor`, or install your system's bubblewrap, 0.8 or later"
    if not find_program("bwrap"):
        raise InputError(f"the sandbox needs bubblewrap, and there is no bwrap on PATH; {install}")
    try:
        run_blocking(start_and_stop())
    except SandboxError as error:
        allow = "it needs user namespaces, and docs/environments.md says how to allow them on a host and in a container"
        raise InputError(f"{error}; {install if 'Unknown option' in str(error) else allow}") from error


async def _map_root_to_nobody(setup: socket.socket) -> None:
    """Make the sandbox's root the host's `nobody`, while bwrap waits.

    The kernel exempts the host's root from the limit on processes, and lets it write to /proc/sys. It is mapped to
    user 1 only so that bwrap can mount root's files, and `init` then leaves it for good.
    """
    setup.setblocking(False)
    info = b""
    while b"}" not in info:
        if not (more := await asyncio.get_running_loop().sock_recv(setup, 4096)):
            return  # bwrap has failed, and says why on stderr
        info += more
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        Path(f"/proc/{json.loads(info)['child-pid']}/{name}").write_text(f"0 {NOBODY} 1\n1 {own} 1\n")
    setup.send(b"1")


def _open(data: bytes | Path) -> BinaryIO:
    """Open a file, or bytes as a file in memory, to pass to a command."""
    if isinstance(data, Path):
        return data.open("rb")
    # conda-forge's Python is built without os.memfd_create.
    if (fd := _libc.memfd_create(b"sandbox", _MFD_CLOEXEC)) < 0:
        raise SandboxError(f"could not send a command to the sandbox: {os.strerror(ctypes.get_errno())}")
    file = os.fdopen(fd, "w+b")
    file.write(data)
    file.seek(0)
    return file


def _extract(packed: bytes, target: Path) -> None:
    """Extract an archive that can't be trusted, because a command in the sandbox may have replaced `tar`."""
    target.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
        plain = [member for member in archive if member.isdir() or (member.isreg() and not member.issparse())]
        archive.extractall(target, plain, filter="data")
