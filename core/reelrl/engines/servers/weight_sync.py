"""Send the trainer's weights to the servers: through a folder, by broadcast, or as deltas."""

import asyncio
import logging
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import EngineLost, WeightUpdate
from reelrl.engines.servers.delta.encoding import BadMessage
from reelrl.engines.servers.delta.sender import DeltaSender
from reelrl.engines.servers.http import RequestRefused
from reelrl.engines.servers.pool import ServerPool
from reelrl.engines.servers.server import Buckets, Server
from reelrl.errors import ReelError, brief
from reelrl.models.loading import choose_device

POLL_S = 0.1
log = logging.getLogger(__name__)


def weights_folder(settings: Settings) -> Path:
    """Return the folder through which weights reach the servers."""
    return Path(settings.server.weights_dir or settings.run.folder / "servers").expanduser().absolute()


class WeightSync:
    """WeightSync sends each server what it lacks: what training changes, or after a restart all weights.

    A rank that owns servers keeps a copy of the model in host memory, so that it can restore one without the trainer.
    """

    def __init__(self, pool: ServerPool, ranks: Ranks, settings: Settings) -> None:
        self._pool, self._ranks, self._settings = pool, ranks, settings
        self._run_id = ranks.run_on_rank0(lambda: f"reelrl-{uuid.uuid4().hex[:12]}")
        self.label = ""  # the version as the servers know it, which also names the run
        self.bytes_sent = 0  # by this rank, counted for each server, or for each receiver of deltas
        # With its index, since the event loop's thread does not share this thread's current GPU.
        self._device = torch.empty(0, device=choose_device(settings.model)).device
        self._sends_all, self._is_copying = True, False
        self._whole: list[dict[str, Tensor]] = []  # the copy of the model, for the folder and the broadcast
        self._buckets: list[dict[str, Tensor]] = []  # those of its tensors that `send` sends
        self._locks = defaultdict[Server, asyncio.Lock](asyncio.Lock)
        self._restored: set[Server] = set()  # since their last broadcast
        self._deltas: DeltaSender | None = None
        if settings.server.transport == "delta":
            self._deltas = ranks.run_on_each(lambda: DeltaSender(pool, settings, weights_folder(settings), self._count))

    @contextmanager
    def staged(self, update: WeightUpdate) -> Iterator[None]:
        """Copy the weights to host memory for `send`, so that the trainer can then be offloaded."""
        label = f"{self._run_id}-{update.version}"
        self._folder, self._is_copying = weights_folder(self._settings) / label, True
        try:
            (self._stage_delta if self._deltas else self._stage_tensors)(update, label)
            self.label, self._is_copying = label, False
            yield
        finally:
            self._is_copying = False
            if self._pool.owned:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _stage_delta(self, update: WeightUpdate, label: str) -> None:
        assert self._deltas
        if label != self.label:
            buckets = update.merged_buckets(not self.label)
            if self._pool.owned:
                self._deltas.stage(label, buckets)
            for _ in buckets:  # the other ranks only take part in gathering
                pass

    def _stage_tensors(self, update: WeightUpdate, label: str) -> None:
        pool, ranks = self._pool, self._ranks
        held = [v for own in ranks.run_and_gather(lambda: pool.loop.run_all(map(_version, pool.owned))) for v in own]
        if set(held) == {label}:
            return
        # A server that holds none of this run's versions may hold anything, in the frozen weights too.
        self._sends_all = not (pool.takes_partial_updates and all(version.startswith(self._run_id) for version in held))
        self._whole, self._buckets = [] if self._sends_all else self._whole, []
        home = {name: bucket for bucket in self._whole for name in bucket}
        for bucket in update.merged_buckets(self._sends_all):
            if pool.owned:
                self._buckets.append(copy := {name: t.detach().to("cpu", copy=True) for name, t in bucket.items()})
                for name in () if self._sends_all else copy:
                    home[name][name] = copy[name]
        self._whole = self._whole or self._buckets
        if self._settings.server.transport == "folder":
            ranks.run_on_rank0(lambda: self._write(self._folder, self._buckets))
            ranks.run_and_gather(
                lambda: self._write(self._folder, self._buckets) if pool.owned and not self._folder.exists() else None
            )

    def send(self, servers: Sequence[Server]) -> None:
        """Send the staged weights to these of this rank's servers, which must be awake."""
        loop = self._pool.loop
        if self._settings.server.transport == "broadcast":  # two of NCCL's groups must not use a GPU at one time
            for server in servers:
                loop.run(self._update(server))
        else:
            loop.run_all(map(self._update, servers))

    async def restore(self, server: Server) -> bool:
        """Give one of this rank's servers the current weights between two `send`s, and return whether it took them.

        This needs neither the trainer nor another rank. A broadcast can't run beside training, so a folder stands in.
        """
        async with self._locks[server]:
            while self._is_copying:
                await asyncio.sleep(POLL_S)
            label, whole = self.label, [dict(bucket) for bucket in self._whole]
            if await server.weight_version() == label:
                return True
            try:
                await (self._load_delta(server, label) if self._deltas else self._load_whole(server, whole, label))
            except (RequestRefused, BadMessage) as error:
                log.warning(f"{server.url} has to wait for the next weights: {error}")
                return False
            self._restored.add(server)
            await _require_version(server, label)
            return True

    async def _update(self, server: Server) -> None:
        async with self._locks[server]:
            if (held := await server.weight_version()) == self.label:
                return
            is_new = not held.startswith(self._run_id)
            if self._deltas:
                await self._load_delta(server, self.label)
            elif self._settings.server.transport == "broadcast":
                await self._broadcast(server, is_new)
            elif is_new and not (self._sends_all and self._folder.exists()):  # it has restarted since the staging
                await self._load_whole(server, self._whole, self.label)
            else:
                await self._load(server, self._folder, self.label)
                self._count(_size(self._folder))
            await _require_version(server, self.label)

    async def _load(self, server: Server, folder: Path, label: str) -> None:
        try:
            await server.load_from_folder(folder, label)
        except (RequestRefused, EngineLost) as error:
            readable = f"{weights_folder(self._settings)} (server.weights_dir)"
            readable += ", or else have a receiver beside it (server.receiver)" if self._deltas else ""
            raise type(error)(
                f"{error}; it must have been started on model.path's model, and be able to read "
                + (f"its receiver's {folder.parent}" if self._settings.server.receiver else readable)
            ) from error

    async def _load_delta(self, server: Server, label: str) -> None:
        assert self._deltas
        await self._load(server, await self._deltas.update(server), label)

    async def _load_whole(self, server: Server, whole: Buckets, label: str) -> None:
        folder = weights_folder(self._settings) / f"{label}-{uuid.uuid4().hex[:12]}"
        try:
            await asyncio.to_thread(self._write, folder, whole)
            await self._load(server, folder, label)
            self._count(_size(folder))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    async def _broadcast(self, server: Server, is_new: bool) -> None:
        def counted() -> Iterator[dict[str, Tensor]]:
            for bucket in self._whole if is_new else self._buckets:
                self._count(sum(tensor.nbytes for tensor in bucket.values()))
                yield {name: tensor.to(self._device) for name, tensor in bucket.items()}

        if is_new or server in self._restored:
            self._restored.discard(server)
            with suppress(ReelError):  # after a restart, it knows nothing of the group
                await server.destroy_group()
        await server.load_from_broadcast(counted(), self.label)

    def _count(self, sent: int) -> None:
        self.bytes_sent += sent

    def _write(self, folder: Path, buckets: Buckets) -> None:
        try:
            folder.mkdir(parents=True)
            self._pool.family.config.save_pretrained(folder)
            for number, bucket in enumerate(buckets):
                save_file(bucket, folder / f"model-{number:05d}.safetensors", {"format": "pt"})
        except (OSError, SafetensorError) as error:
            raise ReelError(
                f"the servers' weights can't be written to {folder} ({brief(error)}); "
                "make room there, or change server.weights_dir"
            ) from error


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


async def _version(server: Server) -> str:
    try:
        return await server.weight_version()
    except EngineLost:
        return ""


async def _require_version(server: Server, label: str) -> None:
    if (held := await server.weight_version()) != label:
        raise EngineLost(f"{server.url} was sent the weights {label}, and says that it has {held}")
