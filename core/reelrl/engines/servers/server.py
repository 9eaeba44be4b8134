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
from reelrl.engines.servers.media_cache import MediaUploader, Payload
from reelrl.engines.servers.media_items import MediaItem
from reelrl.engines.servers.releases import Releases
from reelrl.models.families import Family

Buckets = Iterable[dict[str, Tensor]]
MAX_LOGIT_BIAS = 1024  # the most ids that vLLM takes in one request


@dataclass(frozen=True)
class ServerInfo:
    """ServerInfo is what a running server says of itself."""

    architecture: str | None  # None where it runs several by one class
    limit: Limit
    dtype: str
    workers: int  # processes that hold its weights
    raw_logprobs: bool = False  # whether it takes log-probs before the temperature and the blocking of placeholders
    takes_partial_updates: bool = True  # whether an update may leave out the weights that have not changed


@dataclass(frozen=True)
class SerializedMedia:
    """SerializedMedia is a media item with its place in a request, and the payload that carries it."""

    item: MediaItem
    start: int  # in the request's ids
    payload: Payload


@dataclass(frozen=True)
class GenerateRequest:
    """A GenerateRequest asks for one reply for each of its seeds."""

    ids: list[int]  # with the placeholders expanded
    media: list[SerializedMedia]
    seeds: Sequence[int]
    params: SamplingParams
    stop_ids: list[int]

    @property
    def payloads(self) -> list[Payload]:
        return [medium.payload for medium in self.media]


@dataclass(frozen=True)
class GenerateResponse:
    """A GenerateResponse is one reply, with what the server says of its prompt and its weights."""

    ids: list[int]
    logprobs: list[float]
    finish: str  # `stop`, `length`, or why it was aborted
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
    can_sleep: bool
    scratch: Path  # an empty folder
    key: str


class Server(ABC):
    """A Server is the client for one running server. A subclass supplies its engine's routes and bodies."""

    title: ClassVar[str]
    releases: ClassVar[Releases]
    health_route: ClassVar[str]  # a route that answers once it can sample
    missing_route_hint: ClassVar[str]  # the remedy for a 404
    stale_features_hint: ClassVar[str]  # the remedy for vision features that were cached under older weights
    batches_samples: ClassVar[bool]  # whether one HTTP request can ask for several samples of a prompt
    release: str
    info: ServerInfo
    _broadcaster: Any = None  # the trainer's end of the weight update group

    def __init__(self, url: str, family: Family, settings: Settings, key: str | None = None) -> None:
        self.url, self.family, self.settings = url, family, settings
        self.client = Client(url, settings.server, self.missing_route_hint, key)
        self.media = MediaUploader(self.client)
        self.semaphore = asyncio.Semaphore(settings.server.concurrency)
        # Should a model have more blocked ids than this, the others can be sampled, and then carry no loss.
        self.logit_bias = {str(token): -100.0 for token in family.blocked_ids[:MAX_LOGIT_BIAS]} or None

    @staticmethod
    @abstractmethod
    def command(spec: LaunchSpec, settings: Settings) -> tuple[list[str], dict[str, str]]:
        """Return the interpreter's arguments, and the variables to add to its environment."""

    @staticmethod
    @abstractmethod
    def unsupported_reason(family: Family, settings: Settings, kinds: set[str]) -> str | None:
        """Return why the engine can't take this run with media of these kinds, and the remedy, or None if it can."""

    @abstractmethod
    async def read_release(self) -> str:
        """Ask the server for its engine's version, by a route that old releases have too."""

    @abstractmethod
    async def read_info(self) -> ServerInfo:
        """Ask the server for its model and limits."""

    @abstractmethod
    def misconfiguration(self, kinds: set[str]) -> str | None:
        """Return why this server, as it was started, can't take the run, and the remedy, or None if it can."""

    @abstractmethod
    def serialize(self, item: MediaItem) -> Payload:
        """Return a media item as the payload that this server's requests carry."""

    @abstractmethod
    async def sample(self, request: GenerateRequest) -> list[GenerateResponse]:
        """Return one response for each of the request's seeds."""

    @abstractmethod
    async def weight_version(self) -> str:
        """Return the label of the weights that the server holds."""

    @abstractmethod
    async def load_from_folder(self, folder: Path, version: str) -> None:
        """Load the weights in this folder, keep all other weights, and flush the prefix and encoder caches."""

    @abstractmethod
    async def load_from_broadcast(self, buckets: Buckets, version: str) -> None:
        """Do as `load_from_folder` does, but send the weights by the engine's broadcast."""

    async def _broadcast(self, buckets: Buckets, begin_route: str) -> None:
        """Send the buckets. `begin_route` is the route that readies the server once the group is set up."""
        for number, bucket in enumerate(buckets):
            self._broadcaster = broadcaster = self._broadcaster or await self._init_group(
                next(iter(bucket.values())).device
            )
            if not number:
                await self.client.post(begin_route)
            described = list(bucket), list(map(dtype_name, bucket.values())), [list(t.shape) for t in bucket.values()]
            await broadcaster.run_during(self._announce_bucket(*described), partial(broadcaster.send, bucket.values()))

    @abstractmethod
    async def _init_group(self, device: torch.device) -> Any:
        """Set up a weight update group with the server's workers, and return the trainer's end of it."""

    @abstractmethod
    async def _announce_bucket(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
        """Ask the server to receive one bucket. It answers once the broadcast is done."""

    @abstractmethod
    async def destroy_group(self) -> None:
        """Destroy the weight update group, if there is one."""

    @abstractmethod
    async def sleep(self) -> None:
        """Free the GPUs' memory, and offload the weights to host memory."""

    @abstractmethod
    async def wake(self) -> None:
        """Move the weights back to the GPUs, and allocate the KV cache again."""


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
