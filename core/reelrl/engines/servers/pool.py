"""Start, monitor and restart the servers that a run samples from."""

import asyncio
import logging
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from reelrl.config import Settings
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import EngineLost
from reelrl.engines.limits import Limit
from reelrl.engines.servers.processes import Placement, ServerProcess, start_servers
from reelrl.engines.servers.server import Server
from reelrl.engines.servers.sglang import Sglang
from reelrl.engines.servers.vllm import Vllm
from reelrl.errors import InputError, Interrupted, ReelError, count
from reelrl.event_loop import EventLoop
from reelrl.models.families import Family
from reelrl.models.loading import choose_device

KINDS: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang}
POLL_S = 0.5
log = logging.getLogger(__name__)


def run_problems(family: Family, settings: Settings, media: set[str], placement: Placement) -> list[str]:
    """List the reasons why the engine can't take the run, as far as they can be known without a server."""
    reasons = [KINDS[settings.rollout.engine].unsupported_reason(family, settings, media)]
    if settings.server.transport == "broadcast" and placement.is_colocated:
        reasons.append("NCCL can't broadcast to the sender's GPU; name server.gpus, or set server.transport=folder")
    if settings.rollout.lag and placement.is_colocated:
        reasons.append(
            "rollout.lag needs servers that sample while the trainer trains, and these take turns on its GPUs; "
            "name server.gpus or rollout.url, or set rollout.lag=0"
        )
    on_cpu = choose_device(settings.model).type == "cpu"
    if settings.server.transport == "broadcast" and settings.rollout.engine == "vllm" and on_cpu:
        reasons.append("vLLM takes a broadcast only from a GPU; set server.transport=folder")
    return [reason for reason in reasons if reason]


def raise_problems(problems: list[str]) -> None:
    """Raise one InputError that names all the problems, if there are any."""
    if problems:
        raise InputError(". Also, ".join(problems))


class ServerPool:
    """A ServerPool holds the servers in `rollout.url`, which rank 0 owns, or those that a node's first rank starts."""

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
        """Start or find the servers, and return when all are ready. `media` are the kinds in the data."""
        kind, launch = KINDS[settings.rollout.engine], Launch.from_environment() if ranks.size > 1 else Launch()
        place = placement or Placement.beside(launch, settings)
        problems = run_problems(family, settings, media, place)
        if not settings.rollout.url:  # running servers are asked first, so that all problems show at once
            raise_problems(problems)
        self._media, self._settings, self.is_colocated = media, settings, place.is_colocated
        self.stack, self.loop, self.family = stack, EventLoop(stack), family
        self._asleep: set[Server] = set()
        self._starting: set[Server] = set()  # those that were found down, and have not been inspected since
        self._processes: dict[str, ServerProcess] = {}
        self.owner = owner = 0 if settings.rollout.url else ranks.rank - launch.local_rank

        def start() -> list[tuple[str, str | None]]:
            if ranks.rank == owner and not settings.rollout.url:
                started = start_servers(stack, kind, settings, model, place, f"{socket.gethostname()}-{owner}")
                log.info(f"starting {count(len(started), f'{kind.title} server')}; see {started[0].log.parent}")
                self._processes = {process.url: process for process in started}
            return [(url, None) for url in settings.rollout.url] or [(u, p.key) for u, p in self._processes.items()]

        self.servers = [kind(url, family, settings, key) for url, key in ranks.run_and_gather(start)[owner]]
        self.owned = self.servers if ranks.rank == owner else []
        stack.callback(self._close)
        try:
            ranks.run_and_gather(
                lambda: self.loop.run_all(self._wait_for(server, 0) for server in self.owned), may_stop=True
            )
            ranks.run_and_gather(lambda: self.loop.run_all(self._inspect(server) for server in self.servers))
        except ReelError as error:
            if not problems or isinstance(error, Interrupted):
                raise
            problems.append(str(error))
        raise_problems(problems)
        for process in self._processes.values():
            process.mark_log()  # the inspection provokes errors, which must not be blamed for a later crash
        infos = [
            found for own in ranks.run_and_gather(lambda: [server.info for server in self.servers]) for found in own
        ]
        self.raw_logprobs = any(found.raw_logprobs for found in infos)
        self.takes_partial_updates = all(found.takes_partial_updates for found in infos)
        # All ranks must fit a prompt alike, since one may train on what another has sampled.
        self.limit: Limit = min((found.limit for found in infos), key=lambda limit: limit.room(0))
        ranks.run_and_gather(self.sleep)

    @property
    def has_exited_server(self) -> bool:
        return any(process.has_exited for process in self._processes.values())

    def ensure_running(self) -> None:
        """Wake this rank's servers, and restart or wait for any that are down."""
        self.loop.run_all(map(self.revive, self.owned))

    def running(self) -> list[Server]:
        """Return the servers of this rank that are up. It waits for the others only if a batch can't begin without."""
        if not self.is_colocated:
            errors = self.loop.run_all(server.client.health_error(server.health_route) for server in self.owned)
            if up := [server for server, error in zip(self.owned, errors, strict=True) if not error]:
                self.loop.run_all(map(self.revive, up))
                return up
        self.ensure_running()
        return self.owned

    def sleep(self) -> None:
        """Have this rank's servers free their GPU memory, if they share the trainer's GPUs."""

        async def put_to_sleep(server: Server) -> None:
            if server in self._starting and (process := self._processes.get(server.url)):
                return await asyncio.to_thread(process.stop)  # it would take the memory during the update
            with suppress(EngineLost):  # it holds no memory then, and the next batch restarts it
                await server.sleep()
                self._asleep.add(server)

        self.loop.run_all(
            put_to_sleep(server) for server in self.owned if self.is_colocated and server not in self._asleep
        )

    async def revive(self, server: Server) -> None:
        """Wake one of this rank's servers, or restart it or wait for it. A call that is cancelled can be made again."""
        process = self._processes.get(server.url)
        if server in self._asleep:
            self._asleep.remove(server)
            with suppress(EngineLost):
                await server.wake()
        if await server.client.health_error(server.health_route):
            if not process:
                log.warning(f"{server.url} is down; waiting up to {self._settings.server.wait_s:g} s for it")
            elif process.has_exited or server not in self._starting:
                log.warning(f"{server.url} is down ({process.last_error()}); starting it again")
                await asyncio.to_thread(process.stop)
                process.start()
            self._starting.add(server)
        if server not in self._starting:
            return
        await self._wait_for(server, self._settings.server.wait_s)
        await self._inspect(server)
        self._starting.discard(server)
        if process:
            process.mark_log()

    async def _wait_for(self, server: Server, seconds: float) -> None:
        """Wait until the server answers. One that we started always gets `server.wait_s`."""
        process = self._processes.get(server.url)
        seconds = self._settings.server.wait_s if process else seconds
        deadline = time.monotonic() + seconds
        while problem := await server.client.health_error(server.health_route):
            if process and process.has_exited:
                raise ReelError(
                    f"{server.title} ended as it started ({process.last_error()}); "
                    f"see {process.log}, and check server.python"
                )
            if process and time.monotonic() > deadline:
                raise ReelError(
                    f"{server.title} was not ready in {seconds:g} s; see {process.log}, or raise server.wait_s"
                )
            if time.monotonic() > deadline:
                state = f"{server.url} has been down for {seconds:g} s" if seconds else problem
                raise ReelError(f"{state}; start it, or correct rollout.url, and run this again")
            await asyncio.sleep(POLL_S)

    async def _inspect(self, server: Server) -> None:
        try:
            server.release = await server.read_release()
            if reason := server.releases.refusal(server.release):
                raise InputError(f"{server.url} runs {reason}")
            server.info = await server.read_info()
        except (KeyError, TypeError, IndexError) as error:
            raise InputError(
                f"{server.url} is not {server.title}; correct rollout.engine, or {server.missing_route_hint}"
            ) from error
        if (ours := self.family.config.architectures) and server.info.architecture not in (None, *ours):
            raise InputError(
                f"{server.url} serves a {server.info.architecture}, and model.path is a {ours[0]}; "
                "start it on that model"
            )
        if reason := server.misconfiguration(self._media):
            raise InputError(f"{server.url} {reason}")
        if self.family.sees_media:
            await server.media.detect()

    def _close(self) -> None:
        async def disconnect(server: Server) -> None:
            with suppress(ReelError, TimeoutError):
                await asyncio.wait_for(server.destroy_group(), 10)
            await server.client.close()

        self.loop.run_all(map(disconnect, self.servers))
