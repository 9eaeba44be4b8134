"""The server engine samples from a pool of vLLM or SGLang servers."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from statistics import fmean

from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import EngineLost, SamplingParams, WeightUpdate
from reelrl.engines.servers.media_cache import Payload
from reelrl.engines.servers.media_items import MediaItem, media_items
from reelrl.engines.servers.pool import ServerPool
from reelrl.engines.servers.recovery import ServerRecovery, restarts_used_up
from reelrl.engines.servers.server import GenerateRequest, GenerateResponse, SerializedMedia, Server
from reelrl.engines.servers.weight_sync import WeightSync
from reelrl.errors import Diverged, ReelError
from reelrl.types import Completion, Span, StopReason

NOT_FINITE = -9999.0  # how vLLM writes NaN
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedReplies:
    """ServedReplies are one server's completions of one context, whose log-probs the trainer can check."""

    server: Server
    completions: list[Completion]
    temperature: float


class ServerEngine:
    """The ServerEngine sends each request as soon as it is made, and leaves the batching to the servers."""

    def __init__(
        self,
        pool: ServerPool,
        ranks: Ranks,
        settings: Settings,
        stop_ids: list[int],
        offload_trainer: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Use the pool's servers. Where they share the trainer's GPUs, they run inside `offload_trainer`."""
        self.pool, self._ranks, self._stop_ids, self._offload_trainer = pool, ranks, stop_ids, offload_trainer
        self.weight_sync = WeightSync(pool, ranks, settings)
        self.sync_seconds = 0.0
        self._recovery, self._settings = ServerRecovery(pool, self.weight_sync, settings.server), settings.server
        pool.stack.callback(lambda: pool.loop.run(self._recovery.stop()))
        self._served: dict[tuple[Server, Span, float], ServedReplies] = {}
        self._awake, self._version, self._group_size = ExitStack(), 0, settings.rollout.samples
        self._reset()

    @property
    def served(self) -> list[ServedReplies]:
        """Return what the servers have sampled since the last `load_weights`."""
        return list(self._served.values())

    @property
    def restarts(self) -> int:
        """Return how often a server that this rank owns was lost. The caller resets it."""
        return self._recovery.restarts

    @restarts.setter
    def restarts(self, value: int) -> None:
        self._recovery.restarts = value

    def _reset(self) -> None:
        servers, first = self.pool.servers, self._ranks.rank % len(self.pool.servers)
        self._load = dict.fromkeys(servers[first:] + servers[:first], 0)  # ranks begin at different servers
        self._server_of: dict[Span, Server] = {}  # by prompt, and by an episode's first reply
        for server in servers:
            server.media.forget()
        self._moved: dict[tuple[Span, Server], Server] = {}  # by prompt, and the server that was lost
        self._first_turns = Counter[Span]()  # by prompt
        self._serialized: dict[tuple[Server, Span], asyncio.Task[list[tuple[MediaItem, Payload]]]] = {}
        self._unsent: dict[tuple[Server, Span, SamplingParams], tuple[list[int], asyncio.Task[list[Completion]]]] = {}

    def load_weights(self, update: WeightUpdate) -> None:
        pool, started = self.pool, time.perf_counter()
        pool.loop.run(self._recovery.stop_and_count())
        self._version, self._served = update.version, {}
        for attempt in range(self._settings.restarts + 1):
            try:
                updated = self._update_servers(update)
                break
            except EngineLost as error:  # which all ranks raise together
                self._awake.close()
                if attempt == self._settings.restarts:
                    raise restarts_used_up(error, self._settings) from error
                log.warning(f"{error}; sending the weights again")
                self.restarts += self._ranks.rank == 0
        pool.loop.run(self._recovery.start(server for server in pool.servers if server.url not in updated))
        self.sync_seconds += time.perf_counter() - started

    def _update_servers(self, update: WeightUpdate) -> list[str]:
        """Send the weights to the servers that are up, and return the addresses of this rank's among them."""
        pool, ranks, running = self.pool, self._ranks, list[Server]()
        with self.weight_sync.staged(update):
            if pool.is_colocated:
                self._awake.enter_context(self._offload_trainer())
                self._awake.callback(ranks.run_and_gather, pool.sleep)
                ranks.world.all_gather_object(None)  # all ranks have made room
            ranks.run_and_gather(lambda: running.extend(pool.running()), may_stop=True)
            ranks.run_and_gather(lambda: self.weight_sync.send(running))
        return ranks.run_and_gather(lambda: [server.url for server in running])[pool.owner]

    def sleep(self) -> None:
        if self.pool.is_colocated:  # other servers keep their weights, and may be asked for more
            self.pool.loop.run(self._recovery.stop())
        self._reset()
        self._awake.close()

    def count_episodes(self, change: int) -> None:
        """Do nothing, since the servers form their own batches."""

    async def generate(self, context: Span, params: SamplingParams, seed: int) -> Completion:
        """Sample one reply. Where the server can, the first turns that a group asks for at once share a request."""
        server = self._route(context, params)
        if context.parent or not server.batches_samples:
            return (await self._send(server, context, params, [seed]))[0]
        if (key := (server, context, params)) not in self._unsent:
            self._unsent[key] = [], asyncio.create_task(self._send_group(key))
        seeds, sent = self._unsent[key]
        seeds.append(seed)
        sample = len(seeds) - 1
        return (await sent)[sample]

    def _route(self, context: Span, params: SamplingParams) -> Server:
        """Give each group to the least loaded server, and keep it there through all its turns, for the prefix cache.

        Groups may have equal prompts, so every `rollout.samples` first turns of a prompt count as a new group.
        """
        prompt, *later = context.path
        if later and later[0] in self._server_of:
            return self._server_of[later[0]]
        if self._first_turns[prompt] % self._group_size == 0:
            self._server_of[prompt] = self._least_loaded()
            self._load[self._server_of[prompt]] += context.end
        self._first_turns[prompt] += 1
        self._load[self._server_of[prompt]] += params.max_new_tokens
        return self._server_of[prompt]

    def _least_loaded(self) -> Server:
        return min(self._load, key=lambda server: (self._recovery.is_lost(server), self._load[server]))

    async def _replacement(self, server: Server, prompt: Span) -> Server:
        """Return the server, or if it is lost the one to which the prompt's group moves. It may wait for one."""
        await self._recovery.wait_for_any()
        if not self._recovery.is_lost(server):
            return server
        if self._recovery.is_lost(self._moved.get((prompt, server), server)):
            self._moved[prompt, server] = other = self._least_loaded()
            self._load[other] += prompt.end
        return self._moved[prompt, server]

    async def _send_group(self, key: tuple[Server, Span, SamplingParams]) -> list[Completion]:
        seeds, _ = self._unsent.pop(key)
        return await self._send(*key, seeds)

    async def _send(self, server: Server, context: Span, params: SamplingParams, seeds: list[int]) -> list[Completion]:
        """Send a request until a server answers it from the current weights, or `server.restarts` is used up."""
        for _ in range(self._settings.restarts + 1):
            server = await self._replacement(server, context.path[0])
            try:
                return await self._send_once(server, context, params, seeds)
            except EngineLost as error:
                lost = error
            await self._recovery.check(self.pool.servers)  # all, since a node takes several with it
        raise restarts_used_up(lost, self._settings) from lost

    async def _send_once(
        self, server: Server, context: Span, params: SamplingParams, seeds: list[int]
    ) -> list[Completion]:
        media = [
            SerializedMedia(item, span.start + item.start, payload)
            for span in context.path
            if span.media
            for item, payload in await self._serialize(server, span)
        ]
        request = GenerateRequest(context.all_tokens, media, seeds, params, self._stop_ids)
        try:
            responses = await server.sample(request)
        except (KeyError, TypeError, IndexError) as error:
            raise ReelError(
                f"{server.url} does not answer as {server.title} does; {server.missing_route_hint}"
            ) from error
        _check_responses(server, request, responses, self.weight_sync.label)
        completions = [self._completion(context, response) for response in responses]
        if not context.parent:
            self._server_of |= {completion.span: server for completion in completions}
        key = server, context, params.temperature  # ReMax also decodes the same prompts greedily
        served = self._served.setdefault(key, ServedReplies(server, [], params.temperature))
        served.completions.extend(completions)
        return completions

    def _serialize(self, server: Server, span: Span) -> asyncio.Task[list[tuple[MediaItem, Payload]]]:
        """Serialise a span's media once, for all the turns that follow it."""

        def serialize() -> list[tuple[MediaItem, Payload]]:
            return [(item, server.serialize(item)) for item in media_items(server.family, span)]

        if (server, span) not in self._serialized:
            self._serialized[server, span] = asyncio.create_task(self.pool.loop.compute(serialize))
        return self._serialized[server, span]

    def _completion(self, context: Span, response: GenerateResponse) -> Completion:
        """Servers give no entropy. The mean of the sampled tokens' negative log-probs estimates it."""
        reason = StopReason.END if response.finish == "stop" else StopReason.LENGTH
        entropy = -fmean(response.logprobs or [0.0])
        return Completion(Span(context, tuple(response.ids)), tuple(response.logprobs), reason, entropy, self._version)


def _check_responses(
    server: Server, request: GenerateRequest, responses: Sequence[GenerateResponse], version: str
) -> None:
    """Make sure that the server answered the prompt that it was sent, from the current weights."""
    for response in responses:
        if response.finish not in ("stop", "length"):
            raise EngineLost(f"{server.url} gave up a request ({response.finish})")
        if other := response.versions - {version}:
            raise EngineLost(f"{server.url} answered from the weights {min(other)}, and not from {version}")
        if response.prompt_length != len(request.ids):
            raise ReelError(
                f"{server.url} made {response.prompt_length} tokens of a prompt that has {len(request.ids)} in the "
                "trainer, so it resizes or expands media itself; start it with `reelrl serve`"
            )
        if response.prompt_ids not in (None, request.ids):
            raise ReelError(f"{server.url} changed a prompt's ids by encoding them again; start it with `reelrl serve`")
    fits = all(len(response.ids) == len(response.logprobs) <= request.params.max_new_tokens for response in responses)
    if not fits or len(responses) != len(request.seeds):
        raise ReelError(f"{server.url} gave other numbers of samples, ids or log-probs than asked; see its log")
    if not all(value is not None and value > NOT_FINITE for response in responses for value in response.logprobs):
        raise Diverged(f"{server.url} gives log-probs that are not finite; lower train.lr and start again")
