"""Define what the clients for vLLM and SGLang have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from reelrl.config import Settings
from reelrl.engines.base import SamplingParams
from reelrl.engines.limits import Limit
from reelrl.engines.servers.http import Client
from reelrl.engines.servers.media_items import MediaItem
from reelrl.models.families import Family

Buckets = Iterable[dict[str, Tensor]]


@dataclass(frozen=True)
class ServerInfo:
    """ServerInfo is what a running server says of itself."""

    release: str
    architecture: str | None  # None where it runs several by one class
    limit: Limit
    dtype: str
    workers: int  # processes that hold its weights
    raw_logprobs: bool = (
        False  # whether its log-probs are taken before the temperature, and before placeholders are blocked
    )


@dataclass(frozen=True)
class PackedMedia:
    """PackedMedia is a media item in the form in which a server takes it."""

    item: MediaItem
    start: int  # in the request's ids
    payload: Any


@dataclass(frozen=True)
class GenerateRequest:
    """A GenerateRequest asks for one reply for each of its seeds."""

    ids: list[int]  # with the placeholders expanded
    media: list[PackedMedia]
    seeds: Sequence[int]
    params: SamplingParams
    stop_ids: list[int]


@dataclass(frozen=True)
class GenerateResponse:
    """A GenerateResponse is one reply, with what the server says of its prompt and its weights."""

    ids: list[int]
    logprobs: list[float]
    finish: str  # `stop`, `length`, or why it was given up
    prompt_length: int
    prompt_ids: list[int] | None  # where the server returns them
    versions: set[str]  # of the weights that sampled it


@dataclass(frozen=True)
class LaunchSpec:
    """A LaunchSpec says how to start one server."""

    model: Path
    host: str
    port: int
    dtype: str
    on_gpu: bool
    sleeps: bool
    scratch: Path  # an empty folder
    key: str


class Server(ABC):
    """A Server is the client for one running server. A subclass supplies its engine's routes and bodies."""

    title: ClassVar[str]
    health: ClassVar[str]  # a route that answers once it can sample
    missing_route: ClassVar[str]
    stale_features: ClassVar[str]  # the remedy
    batches_samples: ClassVar[bool]  # whether one HTTP request can ask for several samples of a prompt
    info: ServerInfo
    _broadcaster: Any = None  # to its workers, for the broadcast

    def __init__(self, url: str, family: Family, settings: Settings, key: str | None = None) -> None:
        self.url, self.family, self.settings = url, family, settings
        self.client = Client(url, settings.server, self.missing_route, key)
        self.slots = asyncio.Semaphore(settings.server.concurrency)

    @staticmethod
    @abstractmethod
    def command(start: LaunchSpec, settings: Settings) -> tuple[list[str], dict[str, str]]:
        """Return the interpreter's arguments, and the variables to add to its environment."""

    @staticmethod
    @abstractmethod
    def unsupported_reason(family: Family, settings: Settings, kinds: set[str]) -> str | None:
        """Return why the engine can't take this run with media of these kinds, and the remedy, or None if it can."""

    @abstractmethod
    async def read_info(self) -> ServerInfo: ...

    @abstractmethod
    def misconfiguration(self, kinds: set[str]) -> str | None:
        """Return why this server, as it was started, can't take the run, and the remedy, or None if it can."""

    @abstractmethod
    def pack(self, item: MediaItem) -> Any: ...

    @abstractmethod
    async def sample(self, request: GenerateRequest) -> list[GenerateResponse]:
        """Return one response for each of the request's seeds."""

    @abstractmethod
    async def weight_version(self) -> str: ...

    @abstractmethod
    async def load(self, folder: Path, version: str) -> None:
        """Take the weights in this folder, keep all others, and forget what was computed before."""

    @abstractmethod
    async def receive(self, buckets: Buckets, version: str) -> None:
        """Do as `load` does, but take the weights by the engine's broadcast."""

    async def _broadcast(self, buckets: Buckets, opening: str) -> None:
        """Send the buckets. `opening` is the route that readies the server once the group is set up."""
        for number, bucket in enumerate(buckets):
            self._broadcaster = broadcaster = self._broadcaster or await self._join(next(iter(bucket.values())).device)
            if not number:
                await self.client.post(opening)
            described = list(bucket), list(map(dtype_name, bucket.values())), [list(t.shape) for t in bucket.values()]
            await broadcaster.alongside(self._announce(*described), partial(broadcaster.send, bucket.values()))

    @abstractmethod
    async def _join(self, device: torch.device) -> Any: ...

    @abstractmethod
    async def _announce(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None: ...

    @abstractmethod
    async def leave(self) -> None:
        """End the broadcast's group, if there is one."""

    @abstractmethod
    async def sleep(self) -> None:
        """Give up the GPUs' memory, and keep the weights in the host's."""

    @abstractmethod
    async def wake(self) -> None: ...


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
