"""Sample from a pool of servers, which are brought to the trainer's weights first."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from statistics import fmean
from typing import Any, TypeVar

from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import GAP, Request, Sampling
from reelrl.engines.servers.agreement import Audit, check_replies
from reelrl.engines.servers.http import ServerLost
from reelrl.engines.servers.parking import parked
from reelrl.engines.servers.pieces import Piece, cut
from reelrl.engines.servers.pool import Pool
from reelrl.engines.servers.server import Ask, Packed, Reply, Server
from reelrl.engines.servers.weights import WeightSync
from reelrl.errors import ReelError
from reelrl.models.model import Policy
from reelrl.types import Episode, Prompt, StopReason

_T = TypeVar("_T")
log = logging.getLogger(__name__)


class ServerEngine:
    def __init__(self, policy: Policy, pool: Pool, ranks: Ranks, settings: Settings) -> None:
        self._policy, self._pool, self._ranks, self._settings = policy, pool, ranks, settings
        self._weights = WeightSync(policy, pool, ranks, settings)
        self._gaps: list[tuple[str, float]] = []
        self._sync_s, self._losses = 0.0, 0
        self._begin_batch()

    def _begin_batch(self) -> None:
        """Prompts are known by their identity, and kept here, so that no other can take it."""
        self._homes: dict[int, Server] = {}
        self._packed: dict[int, tuple[Prompt, list[tuple[Piece, Any]]]] = {}
        servers, turn = self._pool.servers, self._ranks.rank % len(self._pool.servers)
        self._load = dict.fromkeys(servers[turn:] + servers[:turn], 0)  # ranks begin at different ones
        self._audit = Audit(self._policy, self._settings)

    def keeping_prompts(self) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self, work: Callable[[], _T]) -> _T:
        restarts = self._settings.server.restarts
        for attempt in range(restarts + 1):
            try:
                with self._turn():
                    result = work()
                self._gaps += [(GAP + m, gap) for own in self._ranks.together(self._audit.gaps) for m, gap in own]
                return result
            except ServerLost as error:
                lost = error
                if attempt < restarts:
                    log.warning(f"{error}; sampling this batch again ({attempt + 1} of {restarts})")
                    self._losses += 1
            finally:
                self._begin_batch()
        raise ReelError(f"{lost}, and server.restarts={restarts} is used up; see the server's log, and run this again")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The servers' turn, with the current weights."""
        pool, ranks, started = self._pool, self._ranks, time.perf_counter()
        with ExitStack() as stack:
            with self._weights.offered():
                if pool.takes_turns:
                    stack.enter_context(parked(self._policy.device))
                    stack.callback(ranks.together, pool.sleep)
                    ranks.world.gather(None)  # all have made room
                ranks.together(pool.revive, may_stop=True)
                ranks.together(self._weights.deliver)
            self._sync_s += time.perf_counter() - started
            yield

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Episode]]:
        asks = [self._ask(request, sampling) for request in requests]
        replies = self._pool.loop.each(self._sample(server, ask) for server, ask in asks)
        turns = [list(map(_turn, own)) for own in replies]
        for (server, _), request, own in zip(asks, requests, turns, strict=True):
            self._audit.add(server, request, own, sampling.temperature)
        return turns

    def _ask(self, request: Request, sampling: Sampling) -> tuple[Server, Ask]:
        """A group stays on one server through all its turns, for that server's prefix cache."""
        prompt, history, budget = request.prompt, request.history, request.budget or sampling.max_new_tokens
        if (server := self._homes.get(id(prompt))) is None:
            server = self._homes[id(prompt)] = min(self._load, key=self._load.__getitem__)
            self._load[server] += len(prompt) + len(request.seeds) * budget
        parts = [
            (0, prompt),
            *((len(prompt) + seen.start, seen.encoded) for seen in (history.shown if history else ())),
        ]
        for _, part in parts:
            if id(part) not in self._packed:
                self._packed[id(part)] = part, [(piece, server.pack(piece)) for piece in cut(self._policy.family, part)]
        media = [Packed(p, at + p.start, payload) for at, part in parts for p, payload in self._packed[id(part)][1]]
        ids = prompt.ids + (history.ids if history else [])
        return server, Ask(ids, media, request.seeds, budget, sampling, self._policy.stop_ids)

    async def _sample(self, server: Server, ask: Ask) -> list[Reply]:
        try:
            replies = await server.sample(ask)
        except (KeyError, TypeError, IndexError) as error:
            raise ReelError(f"{server.url} does not answer as {server.title} does; {server.missing_route}") from error
        check_replies(server, ask, replies, self._weights.version)
        return replies

    def report(self, measured: dict[str, float]) -> dict[str, float]:
        """The update compares all tokens that it trains on. With raw log-probs, only the audit's gaps count."""
        sent, self._weights.bytes_sent = sum(self._ranks.world.gather(self._weights.bytes_sent)), 0
        own = {"comm/weight_bytes": sent, "time/weight_sync_s": self._sync_s, "engine/restarts": self._losses}
        in_update = {key: gap for key, gap in measured.items() if key.startswith(GAP)}
        gaps = dict(sorted(self._gaps + ([] if self._pool.raw else list(in_update.items()))))
        self._gaps, self._sync_s, self._losses = [], 0.0, 0
        return {key: value for key, value in measured.items() if key not in in_update} | gaps | own


def _turn(reply: Reply) -> Episode:
    """Servers give no entropy. The mean of the samples' negative log-probs estimates it."""
    reason = StopReason.END if reply.finish == "stop" else StopReason.LENGTH
    return Episode(reply.ids, [True] * len(reply.ids), reply.logprobs, -fmean(reply.logprobs or [0.0]), reason)
