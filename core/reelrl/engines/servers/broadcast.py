"""Broadcast weights to a server's workers, as rank 0 of a group with them."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from reelrl.engines.base import EngineLost
from reelrl.engines.servers import nccl
from reelrl.errors import brief
from reelrl.event_loop import gather


async def _in_daemon_thread(collective: Callable[[], None]) -> None:
    """Run a collective, which can't be cancelled, so that it does not keep the process alive if its peer has died."""
    done = Future[None]()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            collective()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    await asyncio.wrap_future(done)


class Broadcast:
    """A Broadcast is the trainer's end of a collective group with one server's workers."""

    def __init__(self, url: str, device: torch.device) -> None:
        self._url, self.device = url, device

    async def run_during(self, request: Any, collective: Callable[[], None]) -> None:
        """Run a collective while a request is open, which the server answers only when it has done its part."""

        def run() -> None:
            try:
                with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                    collective()
                    if self.device.type == "cuda":
                        torch.cuda.synchronize()
            except RuntimeError as error:
                raise EngineLost(f"{self._url} broke off the broadcast of the weights ({brief(error)})") from error

        await gather([request, _in_daemon_thread(run)])


class ProcessGroupBroadcast(Broadcast):
    """SGLang takes weights over a torch process group, which is set up through a TCP store."""

    def __init__(self, url: str, device: torch.device, size: int, name: str, timeout_s: float) -> None:
        super().__init__(url, device)
        self.backend, self.size, self.name = "nccl" if device.type == "cuda" else "gloo", size, name
        self._timeout = timedelta(seconds=timeout_s)
        # The store listens only on the address that leads to the server.
        family, *_, remote = socket.getaddrinfo(urlsplit(url).hostname, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(remote)
            listener = socket.create_server((route.getsockname()[0], 0), family=family)
        self.address, self.port = listener.getsockname()[:2]
        self._store = dist.TCPStore(
            self.address, self.port, size, True, self._timeout, False, master_listen_fd=listener.detach()
        )

    def join(self) -> None:
        store: Any = self._store
        for prefix in (self.name, f"{self.name}/", f"{self.device.type}/"):  # as SGLang and torch nest them
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupNCCL if self.backend == "nccl" else dist.ProcessGroupGloo
        if self.backend == "nccl":
            self._group = kind(store, 0, self.size, self._timeout)
        else:
            options = kind._Options()
            options._devices, options._timeout = [kind.create_device(self.address)], self._timeout
            self._group = kind(store, 0, self.size, options)

    def send(self, tensors: Iterable[Tensor]) -> None:
        for work in [self._group.broadcast(tensor, 0) for tensor in tensors]:
            work.wait()


class NcclBroadcast(Broadcast):
    """vLLM takes weights over a bare NCCL communicator, which is set up from a unique id."""

    def __init__(self, url: str, device: torch.device, size: int) -> None:
        super().__init__(url, device)
        self.size, self.id = size, nccl.unique_id()
        self._communicator: nccl.Communicator | None = None

    def join(self) -> None:
        self._communicator = nccl.Communicator(self.size, self.id)
        self._communicator.all_reduce(torch.zeros(1, device=self.device))  # vLLM's workers try a new group with this

    def send(self, tensors: Iterable[Tensor]) -> None:
        assert self._communicator
        for tensor in tensors:
            self._communicator.broadcast(tensor)

    async def close(self) -> None:
        """Free the trainer's end of the group."""
        if self._communicator:
            await _in_daemon_thread(self._communicator.close)
