"""Start and stop a node's server processes, which run in the engine's own Python environment."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from reelrl.config import Settings
from reelrl.distributed.layout import Launch
from reelrl.engines.servers.http import read_api_key
from reelrl.engines.servers.server import LaunchSpec, Server
from reelrl.errors import InputError
from reelrl.models.loading import choose_device, choose_dtype

SUPERVISOR = Path(__file__).with_name("supervisor.py")
# An engine would take torchrun's variables for its own, and its sleep mode can't use torch's allocator settings.
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_\w+|TORCHELASTIC_\w+|PYTORCH_\w*ALLOC_CONF"
)
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Placement:
    """A Placement says where one node's servers run."""

    host: str
    gpus: int  # the servers use this many, from GPU 0 on, unless `server.gpus` names them
    is_colocated: bool  # with a trainer on the same GPUs

    @classmethod
    def beside(cls, launch: Launch, settings: Settings) -> "Placement":
        """Return the placement of the servers that a trainer starts on its own node."""
        on_gpu = choose_device(settings.model).type == "cuda"
        return cls("127.0.0.1", launch.local_size, on_gpu and not settings.rollout.url and not settings.server.gpus)


def interpreter(settings: Settings) -> str:
    """Return the Python that runs the engine."""
    named = os.path.expanduser(settings.server.python or sys.executable)  # noqa: PTH111
    if not (found := shutil.which(named) or shutil.which(f"{named}/bin/python")):
        raise InputError(f"server.python: {named} is neither a python nor an environment with one; give the engine's")
    return os.path.abspath(found)  # noqa: PTH100 (resolving the link would leave the environment)


def gpu_sets(settings: Settings, default: int) -> list[list[int]]:
    """Return each server's GPUs, out of those named or else the first `default`. On CPU, one server has none."""
    if choose_device(settings.model).type != "cuda":
        return [[]]
    gpus = settings.server.gpus or list(range(default))
    size, available = settings.rollout.tensor_parallel, torch.cuda.device_count()
    if max(gpus) >= available:
        raise InputError(f"server.gpus names GPU {max(gpus)}, and this node has {available}; count them from 0")
    if len(gpus) % size:
        raise InputError(
            f"rollout.tensor_parallel (GEN_TP) is {size}, which does not divide the {len(gpus)} serving GPUs; "
            "change one of them"
        )
    return [gpus[start : start + size] for start in range(0, len(gpus), size)]


class ServerProcess:
    """A ServerProcess is one server, run under a supervisor that stops it when the trainer exits."""

    def __init__(self, kind: type[Server], settings: Settings, spec: LaunchSpec, gpus: list[int], log: Path) -> None:
        self._kind, self._settings, self._spec, self._gpus, self.log = kind, settings, spec, gpus, log
        self.url, self.key = f"http://{spec.host.replace('0.0.0.0', '127.0.0.1')}:{spec.port}", spec.key
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._log_offset = 0

    def start(self) -> None:
        """Start or restart the server, without waiting until it is ready."""
        self.stop()
        spec = replace(self._spec, scratch=Path(tempfile.mkdtemp(dir=self._spec.scratch)))
        arguments, added = self._kind.command(spec, self._settings)
        python = interpreter(self._settings)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.mark_log()
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", SUPERVISOR, python, *arguments, *self._settings.server.args],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment(added | {"PATH": str(Path(python).parent)}),
                start_new_session=True,  # Ctrl-C is for the trainer, which still has to save
            )

    def _environment(self, added: dict[str, str]) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
        for name in {"PATH", "PYTHONPATH"} & added.keys() & inherited.keys():
            added[name] += os.pathsep + inherited[name]
        if self._gpus:
            visible = inherited.get("CUDA_VISIBLE_DEVICES", "").split(",")
            added["CUDA_VISIBLE_DEVICES"] = ",".join(visible[i] if any(visible) else str(i) for i in self._gpus)
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" and self._spec.host == "127.0.0.1" else {}
        return inherited | loopback | _NO_TELEMETRY | added

    @property
    def has_exited(self) -> bool:
        return self._supervisor is None or self._supervisor.poll() is not None

    def mark_log(self) -> None:
        """Make `last_error` ignore all that the log holds so far."""
        self._log_offset = self.log.stat().st_size

    def last_error(self) -> str:
        """Return the last error in the server's log, or else its last line."""
        tail = self.log.read_bytes()[self._log_offset :][-20_000:]
        lines = [line.strip() for line in tail.decode(errors="replace").splitlines()]
        errors = [line for line in lines if re.search(r"\w*(Error|Exception): |error: |No module named", line)]
        return (errors or list(filter(None, lines)) or ["it logged nothing"])[-1][-300:]

    def request_stop(self) -> None:
        if self._supervisor and self._supervisor.stdin:
            self._supervisor.stdin.close()

    def stop(self) -> None:
        self.request_stop()
        if self._supervisor:
            self._supervisor.wait()


def start_servers(
    stack: ExitStack, kind: type[Server], settings: Settings, model: Path, placement: Placement, name: str
) -> list[ServerProcess]:
    """Start the servers without waiting for them. They stop when the stack closes, or this process exits."""
    sets, host, can_sleep = gpu_sets(settings, placement.gpus), placement.host, placement.is_colocated
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reelrl-")))
    key, processes = read_api_key(settings.server) or secrets.token_hex(16), []
    for number, (gpus, port) in enumerate(zip(sets, free_ports(host, settings.server.port, len(sets)), strict=True)):
        spec = LaunchSpec(
            model.absolute(), host, port, choose_dtype(settings.model), bool(gpus), can_sleep, scratch, key
        )
        log = settings.run.folder / "servers" / f"{settings.rollout.engine}-{name}-{number}.log"
        processes.append(process := ServerProcess(kind, settings, spec, gpus, log))
        stack.callback(process.stop)
        process.start()
    for process in processes:  # so that they shut down in parallel
        stack.callback(process.request_stop)
    return processes


def free_ports(host: str, first: int, count: int, setting: str = "server.port") -> list[int]:
    """Return free ports from `first` on, or any free ports if that is 0."""
    with ExitStack() as stack:
        ports = []
        for port in range(first, first + count) if first else [0] * count:
            try:
                ports.append(stack.enter_context(socket.create_server((host, port))).getsockname()[1])
            except socket.gaierror as error:
                raise InputError(
                    f"--host {host} is no address; give one without a port, which is server.port"
                ) from error
            except OSError as error:
                raise InputError(
                    f"port {port} on {host} can't be used ({os.strerror(error.errno or 0)}); change {setting}"
                ) from error
        return ports
