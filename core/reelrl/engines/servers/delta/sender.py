"""Bring each receiver up to date, with a delta where it can take one, and otherwise with whole weights."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

from rich.filesize import decimal

from reelrl.config import Settings
from reelrl.config.schema import ServerSettings
from reelrl.engines.base import EngineLost
from reelrl.engines.servers.delta.encoding import BadMessage
from reelrl.engines.servers.delta.receiver import ROUTE
from reelrl.engines.servers.delta.snapshot import Snapshot
from reelrl.engines.servers.delta.store import StoreStatus, WeightStore
from reelrl.engines.servers.http import Client, RequestRefused, retrying
from reelrl.errors import InputError, ReelError
from reelrl.event_loop import EventLoop

POLL_S = 0.5
HINT = "in server.receiver, give the address that `reelrl serve` or `reelrl receive` prints"
log = logging.getLogger(__name__)


class LocalReceiver:
    """A LocalReceiver is a store in the trainer's process, for servers that can read the trainer's disk."""

    name = "the folder in server.weights_dir"

    def __init__(self, store: WeightStore, loop: EventLoop) -> None:
        self._store, self._loop = store, loop

    async def status(self, wait_s: float) -> StoreStatus:
        return self._store.status()

    async def put(self, message: Iterable[bytes], model_bytes: int) -> StoreStatus:
        return await self._loop.compute(lambda: self._store.apply(message))


class RemoteReceiver:
    """A RemoteReceiver is the client for a receiver beside the servers."""

    def __init__(self, url: str, settings: ServerSettings) -> None:
        self.name, self.client, self._settings = f"the receiver {url}", Client(url, settings, HINT), settings

    async def status(self, wait_s: float) -> StoreStatus:
        """Ask what the receiver holds. If it is down, wait this long for it."""
        deadline = time.monotonic() + wait_s
        if problem := await self.client.health_error(ROUTE):
            if wait_s:
                log.warning(f"{self.name} is down; waiting up to {wait_s:g} s for it")
            while problem and time.monotonic() < deadline:
                await asyncio.sleep(POLL_S)
                problem = await self.client.health_error(ROUTE)
            if problem:
                raise ReelError(f"the receiver {problem}; start it, or correct server.receiver, and run this again")
        try:
            return StoreStatus(**await self.client.get(ROUTE))
        except TypeError as error:
            raise InputError(f"{self.client.url} is no receiver; {HINT}") from error

    async def put(self, message: Iterable[bytes], model_bytes: int) -> StoreStatus:
        seconds = self._settings.timeout_s * max(1, model_bytes / 1e9)
        return StoreStatus(**await self.client.put(ROUTE, _produced_in_thread(iter(message)), seconds))


async def _produced_in_thread(message: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(next, message, b""):
        yield chunk


Receiver = LocalReceiver | RemoteReceiver


def remote_receivers(settings: Settings) -> dict[str, RemoteReceiver]:
    """Return the receiver of each server in `rollout.url`. Servers that name the same one share its client."""
    urls, named = settings.rollout.url, settings.server.receiver
    clients = {url: RemoteReceiver(url, settings.server) for url in named}
    return {url: clients[named[number % len(named)]] for number, url in enumerate(urls)} if named else {}


class DeltaSender:
    """The DeltaSender sends a snapshot to each receiver once, however many servers load from it."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._locks = defaultdict[Receiver, asyncio.Lock](asyncio.Lock)
        self._bytes_sent = 0

    def take_bytes_sent(self) -> int:
        """Return the bytes that were sent since the last call."""
        sent, self._bytes_sent = self._bytes_sent, 0
        return sent

    async def update(self, receiver: Receiver, snapshot: Snapshot) -> Path:
        """Make the receiver hold the snapshot, and return its folder, as the receiver's node sees it."""
        async with self._locks[receiver]:
            status: StoreStatus = await retrying(EngineLost, self._settings.retries + 1)(self._send, receiver, snapshot)
        assert status.folder
        return Path(status.folder)

    async def _send(self, receiver: Receiver, snapshot: Snapshot) -> StoreStatus:
        status, size = await receiver.status(self._settings.wait_s), sum(snapshot.file_sizes)
        if status.version == snapshot.version:
            return status
        if snapshot.base and status.version == snapshot.base:
            try:
                return await receiver.put(self._counted(snapshot.delta), size)
            except (BadMessage, RequestRefused) as error:
                log.warning(f"sending whole weights, because {receiver.name} did not take a delta: {error}")
        elif snapshot.base:
            log.warning(f"sending whole weights, because {receiver.name} has restarted or fallen behind")
        if size > status.room:
            raise ReelError(
                f"the weights need {decimal(size)}, and {receiver.name} has room for {decimal(status.room)}; "
                "make room there, or give it another folder"
            )
        return await receiver.put(self._counted(snapshot.whole()), size)

    def _counted(self, message: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in message:
            self._bytes_sent += len(chunk)
            yield chunk
