"""Bring each receiver up to date, with a delta where it can take one, and otherwise with whole weights."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import cycle
from pathlib import Path
from typing import Any, cast

from rich.filesize import decimal

from reelrl.config import Settings
from reelrl.config.schema import ServerSettings
from reelrl.engines.base import EngineLost
from reelrl.engines.servers.delta.encoding import BadMessage
from reelrl.engines.servers.delta.receiver import ROUTE
from reelrl.engines.servers.delta.snapshot import Snapshot
from reelrl.engines.servers.delta.store import StoreStatus, WeightStore
from reelrl.engines.servers.http import Client, RequestRefused, retrying
from reelrl.engines.servers.pool import ServerPool
from reelrl.engines.servers.server import Buckets, Server
from reelrl.errors import InputError, ReelError

POLL_S = 0.5
HINT = "in server.receiver, give the address that `reelrl serve` or `reelrl receive` prints"
log = logging.getLogger(__name__)


class LocalReceiver:
    """A LocalReceiver is a store in the trainer's process, for servers that can read the trainer's disk."""

    name = "the folder in server.weights_dir"

    def __init__(self, store: WeightStore) -> None:
        self._store = store

    async def status(self, wait_s: float) -> StoreStatus:
        return self._store.status()

    async def put(self, message: Iterable[bytes], model_bytes: int) -> StoreStatus:
        return await asyncio.to_thread(self._store.apply, message)


class _Upload:
    """An _Upload is a request's content for httpx. It is produced in a thread, while it is sent."""

    def __init__(self, message: Iterable[bytes]) -> None:
        self._chunks, self.headers = iter(message), {"Content-Type": "application/octet-stream"}

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await asyncio.to_thread(next, self._chunks, b""):
            yield chunk


class RemoteReceiver(Client):
    """A RemoteReceiver is the client for a receiver beside the servers."""

    def __init__(self, url: str, settings: ServerSettings) -> None:
        super().__init__(url, settings, HINT)
        self.name = f"the receiver {url}"

    async def status(self, wait_s: float) -> StoreStatus:
        """Ask what the receiver holds. If it is down, wait this long for it."""
        deadline = time.monotonic() + wait_s
        if problem := await self.health_error(ROUTE):
            if wait_s:
                log.warning(f"{self.name} is down; waiting up to {wait_s:g} s for it")
            while problem and time.monotonic() < deadline:
                await asyncio.sleep(POLL_S)
                problem = await self.health_error(ROUTE)
            if problem:
                raise ReelError(f"the receiver {problem}; start it, or correct server.receiver, and run this again")
        try:
            return StoreStatus(**await self.get(ROUTE))
        except TypeError as error:
            raise InputError(f"{self.url} is no receiver; {HINT}") from error

    async def put(self, message: Iterable[bytes], model_bytes: int) -> StoreStatus:
        seconds = self._settings.timeout_s * max(1, model_bytes / 1e9)
        return StoreStatus(**await self._send("PUT", ROUTE, cast(Any, _Upload(message)), 0, seconds))


Receiver = LocalReceiver | RemoteReceiver


def check_receivers(pool: ServerPool, settings: Settings) -> dict[str, RemoteReceiver]:
    """Raise unless all in `server.receiver` answer, and return each server's. Servers may share one."""
    named = settings.server.receiver
    clients = {url: RemoteReceiver(url, settings.server) for url in named}
    pool.stack.callback(lambda: pool.loop.run_all(client.close() for client in clients.values()))
    pool.loop.run_all(client.status(0) for client in clients.values())
    return {server: clients[url] for server, url in zip(settings.rollout.url, cycle(named))}


class DeltaSender:
    """The DeltaSender updates each receiver once for each version, however many servers load from it."""

    def __init__(self, pool: ServerPool, settings: Settings, folder: Path, count_bytes: Callable[[int], None]) -> None:
        """Check the receivers of the servers that this rank owns. If none is named, keep the files in `folder`."""
        self._settings, self._count_bytes = settings.server, count_bytes
        self._config = pool.family.config.to_json_string()
        self._snapshot: Snapshot | None = None
        self._locks = defaultdict[Receiver, asyncio.Lock](asyncio.Lock)
        self._receivers: Mapping[str, Receiver] = {}  # by the server's address
        if pool.owned and settings.server.receiver:
            self._receivers = check_receivers(pool, settings)
        elif pool.owned:
            local = LocalReceiver(WeightStore(pool.stack, folder))
            self._receivers = {server.url: local for server in pool.owned}

    def stage(self, version: str, buckets: Buckets) -> None:
        """Take the trainer's weights: all of them the first time, and after that those that training changes."""
        if self._snapshot:
            self._snapshot.advance(version, buckets)
        else:
            self._snapshot = Snapshot(version, self._config, buckets)

    async def update(self, server: Server) -> Path:
        """Give the staged weights to the server's receiver, and return their folder, as the server sees it."""
        async with self._locks[receiver := self._receivers[server.url]]:
            status: StoreStatus = await retrying(EngineLost, self._settings.retries + 1)(self._send, receiver)
        assert status.folder
        return Path(status.folder)

    async def _send(self, receiver: Receiver) -> StoreStatus:
        snapshot = self._snapshot
        assert snapshot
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
            self._count_bytes(len(chunk))
            yield chunk
