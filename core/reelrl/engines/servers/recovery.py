"""Keep a batch of rollouts going when a server is lost, without any collective call.

Each rank keeps its requests away from a lost server until that server reports the current weights again. The rank that
owns the server brings this about, and watches it too, since only other ranks may have requests open on it.
"""

import asyncio
import logging
import time
from collections.abc import Iterable

from reelrl.config.schema import ServerSettings
from reelrl.engines.base import EngineLost
from reelrl.engines.servers.pool import POLL_S, ServerPool
from reelrl.engines.servers.server import Server
from reelrl.engines.servers.weight_sync import WeightSync
from reelrl.errors import ReelError

WATCH_S = 2.0
log = logging.getLogger(__name__)


class ServerRecovery:
    """ServerRecovery tracks which servers can sample the current batch, and brings back those that can't."""

    def __init__(self, pool: ServerPool, weight_sync: WeightSync, settings: ServerSettings) -> None:
        self._pool, self._weight_sync, self._settings = pool, weight_sync, settings
        self.restarts = 0  # how often a server that this rank owns was lost
        # Each task ends when its server is back, or with the reason why it is given up until the next weights.
        self._lost: dict[Server, asyncio.Task[ReelError | None]] = {}
        self._checks: dict[Server, asyncio.Task[None]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._restoring: dict[Server, asyncio.Task[bool]] = {}

    async def start(self, down: Iterable[Server]) -> None:
        """Begin to watch the servers, which all have the current weights but those that are `down`."""
        self._lost = {server: asyncio.create_task(self._recover(server)) for server in down}
        self._watchers = [asyncio.create_task(self._watch(server)) for server in self._pool.owned]

    async def stop(self) -> None:
        """Stop watching. A server that is loading weights may finish, since it would otherwise stay paused."""
        tasks = [*self._watchers, *self._checks.values(), *self._lost.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, *self._restoring.values(), return_exceptions=True)
        self._watchers, self._checks, self._lost, self._restoring = [], {}, {}, {}

    async def stop_and_count(self) -> None:
        """Stop watching, and count the servers of this rank that have gone down unnoticed."""
        unnoticed = [server for server in self._pool.owned if not self.is_lost(server)]
        await self.stop()
        errors = await asyncio.gather(*(server.client.health_error(server.health_route) for server in unnoticed))
        self.restarts += sum(map(bool, errors))

    def is_lost(self, server: Server) -> bool:
        return server in self._lost

    async def check(self, servers: Iterable[Server]) -> None:
        """Ask these servers for their weights' version, and take those that lack the current one for lost."""
        checks = []
        for server in servers:
            if server not in self._checks or self._checks[server].done():  # requests that fail together ask once
                self._checks[server] = asyncio.create_task(self._check(server))
            checks.append(self._checks[server])
        await asyncio.wait(checks)

    async def wait_for_any(self) -> None:
        """Return as soon as a server can sample. If all have been given up, raise the first one's reason."""
        while all(map(self.is_lost, self._pool.servers)):
            if not (pending := [task for task in self._lost.values() if not task.done()]):
                raise next(filter(None, (task.result() for task in self._lost.values())))
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    async def _watch(self, server: Server) -> None:
        while True:
            await asyncio.sleep(WATCH_S)
            await self.check([server])

    async def _check(self, server: Server) -> None:
        if not self.is_lost(server) and (problem := await self._problem(server)):
            self._lost[server] = asyncio.create_task(self._recover(server))
            if server in self._pool.owned:
                self.restarts += 1
                log.warning(f"{problem}; its open requests go to another server, or wait for it")

    async def _problem(self, server: Server) -> str | None:
        """Return why the server can't sample this batch, or None if it can."""
        try:
            await server.client.get(server.health_route)
            held = await server.weight_version()
        except ReelError as error:
            return str(error)
        return None if held == self._weight_sync.label else f"{server.url} has lost this run's weights"

    async def _recover(self, server: Server) -> ReelError | None:
        server.media.forget()
        try:
            await (self._bring_back(server) if server in self._pool.owned else self._wait_for_owner(server))
        except ReelError as error:
            if server in self._pool.owned and len(self._pool.servers) > 1:
                log.warning(f"sampling goes on without {server.url}: {error}")
            return error
        del self._lost[server]
        return None

    async def _bring_back(self, server: Server) -> None:
        for _ in range(self._settings.restarts + 1):
            try:
                await self._pool.revive(server)
                self._restoring[server] = asyncio.create_task(self._weight_sync.restore(server))
                if await asyncio.shield(self._restoring[server]):
                    return
                raise ReelError(f"{server.url} is back, and can't get its weights within a batch; run this again")
            except EngineLost as error:
                lost = error
        raise restarts_used_up(lost, self._settings)

    async def _wait_for_owner(self, server: Server) -> None:
        """Poll the server. It gets `server.wait_s` to come up, and as long again to load the weights."""
        seconds, has_come_up = self._settings.wait_s, False
        deadline = time.monotonic() + seconds
        while problem := await self._problem(server):
            if not has_come_up and not await server.client.health_error(server.health_route):
                has_come_up, deadline = True, time.monotonic() + WATCH_S + seconds
            if time.monotonic() > deadline:
                raise ReelError(f"{problem}, and was not back in {seconds:g} s; see its log, and run this again")
            await asyncio.sleep(POLL_S)


def restarts_used_up(error: EngineLost, settings: ServerSettings) -> ReelError:
    """Return the error that ends a run whose servers are lost again and again."""
    return ReelError(
        f"{error}, and server.restarts={settings.restarts} is used up; see the server's log, and run this again"
    )
