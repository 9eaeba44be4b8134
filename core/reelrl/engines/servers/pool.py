"""The servers of a run: those that this rank samples from, and those that it looks after."""

import asyncio
import logging
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from reelrl.config import Settings
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.engines.limits import Limit
from reelrl.engines.servers.http import Loop, ServerLost
from reelrl.engines.servers.processes import Placement, Process, start_servers
from reelrl.engines.servers.server import Server
from reelrl.engines.servers.sglang import Sglang
from reelrl.engines.servers.vllm import Vllm
from reelrl.errors import InputError, ReelError, count
from reelrl.models.families import Family
from reelrl.models.weights import choose_device

KINDS: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang}
POLL_S = 0.5
log = logging.getLogger(__name__)


def check_run(family: Family, settings: Settings, media: set[str], placement: Placement) -> None:
    """All that can be said without a server."""
    if reason := KINDS[settings.rollout.engine].refusal(family, settings, media):
        raise InputError(reason)
    if settings.server.transport == "broadcast" and placement.takes_turns:
        raise InputError("NCCL can't broadcast to the sender's GPU; name server.gpus, or set server.transport=folder")
    on_cpu = choose_device(settings.model).type == "cpu"
    if settings.server.transport == "broadcast" and settings.rollout.engine == "vllm" and on_cpu:
        raise InputError("vLLM takes a broadcast only from a GPU; set server.transport=folder")


class Pool:
    """Running servers serve all ranks, and rank 0 looks after them. Otherwise each node's first rank starts its own."""

    def __init__(
        self,
        stack: ExitStack,
        model: Path,
        family: Family,
        media: set[str],
        ranks: Ranks,
        settings: Settings,
        placement: Placement | None = None,
    ) -> None:
        """Returns when all are ready. `media` are the kinds in the data."""
        kind, launch = KINDS[settings.rollout.engine], Launch.from_environment() if ranks.size > 1 else Launch()
        place = placement or Placement.beside(launch, settings)
        check_run(family, settings, media, place)
        self._family, self._media, self._settings, self.takes_turns = family, media, settings, place.takes_turns
        self._asleep: set[Server] = set()
        self._processes: dict[str, Process] = {}
        owner = 0 if settings.rollout.url else ranks.rank - launch.local_rank

        def start() -> list[tuple[str, str | None]]:
            if ranks.rank == owner and not settings.rollout.url:
                started = start_servers(stack, kind, settings, model, place, f"{socket.gethostname()}-{owner}")
                log.info(f"starting {count(len(started), f'{kind.title} server')}; see {started[0].log.parent}")
                self._processes = {process.url: process for process in started}
            return [(url, None) for url in settings.rollout.url] or [(u, p.key) for u, p in self._processes.items()]

        self.servers = [kind(url, family, settings, key) for url, key in ranks.together(start)[owner]]
        self.owned = self.servers if ranks.rank == owner else []
        self.loop = Loop()
        stack.callback(self._close)
        ranks.together(lambda: self.loop.each(self._wait_for(server, 0) for server in self.owned), may_stop=True)
        ranks.together(lambda: self.loop.each(self._inspect(server) for server in self.servers))
        facts = [found for own in ranks.together(lambda: [server.facts for server in self.servers]) for found in own]
        self.raw = any(found.raw for found in facts)
        # All ranks must fit a prompt alike, since one may train on what another has sampled.
        self.limit: Limit = min((found.limit for found in facts), key=lambda limit: limit.room(0))
        ranks.together(self.sleep)

    @property
    def has_ended_server(self) -> bool:
        return any(process.has_ended for process in self._processes.values())

    def revive(self) -> None:
        """Have this rank's servers up and awake."""
        self.loop.each(map(self._revive, self.owned))

    def sleep(self) -> None:
        async def lull(server: Server) -> None:
            with suppress(ServerLost):  # it holds no memory then, and the next turn finds it out
                await server.sleep()
                self._asleep.add(server)

        self.loop.each(lull(server) for server in self.owned if self.takes_turns and server not in self._asleep)

    async def _revive(self, server: Server) -> None:
        process = self._processes.get(server.url)
        if server in self._asleep:
            self._asleep.remove(server)
            with suppress(ServerLost):
                await server.wake()
        if not await server.client.fault(server.health):
            return
        if process:
            log.warning(f"{server.url} is down ({process.last_words()}); starting it again")
            await asyncio.to_thread(process.start)
        else:
            log.warning(f"{server.url} is down; waiting up to {self._settings.server.wait_s:g} s for it")
        await self._wait_for(server, self._settings.server.wait_s)
        await self._inspect(server)

    async def _wait_for(self, server: Server, seconds: float) -> None:
        """One that we started always gets its time."""
        process = self._processes.get(server.url)
        seconds = self._settings.server.wait_s if process else seconds
        deadline = time.monotonic() + seconds
        while fault := await server.client.fault(server.health):
            if process and process.has_ended:
                raise ReelError(
                    f"{server.title} ended as it started ({process.last_words()}); "
                    f"see {process.log}, and check server.python"
                )
            if process and time.monotonic() > deadline:
                raise ReelError(
                    f"{server.title} was not ready in {seconds:g} s; see {process.log}, or raise server.wait_s"
                )
            if time.monotonic() > deadline:
                state = f"{server.url} has been down for {seconds:g} s" if seconds else fault
                raise ReelError(f"{state}; start it, or correct rollout.url, and run this again")
            await asyncio.sleep(POLL_S)

    async def _inspect(self, server: Server) -> None:
        try:
            server.facts = await server.read_facts()
        except (KeyError, TypeError, IndexError) as error:
            raise InputError(
                f"{server.url} is not {server.title}; correct rollout.engine, or {server.missing_route}"
            ) from error
        if (ours := self._family.config.architectures) and server.facts.architecture not in (None, *ours):
            raise InputError(
                f"{server.url} serves a {server.facts.architecture}, and model.path is a {ours[0]}; "
                "start it on that model"
            )
        if reason := server.unfit(self._media):
            raise InputError(f"{server.url} {reason}")

    def _close(self) -> None:
        async def part(server: Server) -> None:
            with suppress(ReelError, TimeoutError):
                await asyncio.wait_for(server.leave(), 10)
            await server.client.close()

        self.loop.each(map(part, self.servers))
        self.loop.close()
