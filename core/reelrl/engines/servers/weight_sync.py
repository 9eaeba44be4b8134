"""Send the trainer's weights to the servers, through a folder or by broadcast."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import EngineLost, WeightUpdate
from reelrl.engines.servers.http import RequestRefused
from reelrl.engines.servers.pool import ServerPool
from reelrl.engines.servers.server import Server
from reelrl.errors import ReelError, brief
from reelrl.models.loading import choose_device


def weights_folder(settings: Settings) -> Path:
    """Return the folder through which weights reach the servers."""
    return Path(settings.server.weights_dir or settings.run.folder / "servers").expanduser().absolute()


class WeightSync:
    """WeightSync sends each server what it lacks: what training changes, or after a restart all weights."""

    def __init__(self, pool: ServerPool, ranks: Ranks, settings: Settings) -> None:
        self._pool, self._ranks, self._settings = pool, ranks, settings
        self._run_id = ranks.run_on_rank0(lambda: f"reelrl-{uuid.uuid4().hex[:12]}")
        self.label = ""  # the version as the servers know it, which also names the run
        self.bytes_sent = 0  # by this rank, counted for each server
        # With its index, since the event loop's thread does not share this thread's current GPU.
        self._device = torch.empty(0, device=choose_device(settings.model)).device
        self._sends_all = True
        self._buckets: list[dict[str, Tensor]] = []

    @contextmanager
    def staged(self, update: WeightUpdate) -> Iterator[None]:
        """Copy the weights to host memory for `send`, so that the trainer can then be offloaded."""
        pool, ranks, self.label = self._pool, self._ranks, f"{self._run_id}-{update.version}"
        held = [v for own in ranks.run_and_gather(lambda: pool.loop.run_all(map(_version, pool.owned))) for v in own]
        # A server that holds none of this run's versions may hold anything, in the frozen weights too.
        self._sends_all = not (pool.takes_partial_updates and all(version.startswith(self._run_id) for version in held))
        self._folder = weights_folder(self._settings) / self.label
        try:
            if set(held) != {self.label}:
                for bucket in update.merged_buckets(self._sends_all):
                    self._buckets += [{name: tensor.cpu() for name, tensor in bucket.items()}] if pool.owned else []
                if self._settings.server.transport == "folder":
                    ranks.run_on_rank0(self._write)
                    ranks.run_and_gather(lambda: self._write() if pool.owned and not self._folder.exists() else None)
            yield
        finally:
            self._buckets = []
            if pool.owned:
                shutil.rmtree(self._folder, ignore_errors=True)

    def send(self) -> None:
        """Send the staged weights to this rank's servers, which must be awake."""
        loop = self._pool.loop
        if self._settings.server.transport == "folder":
            loop.run_all(map(self._update, self._pool.owned))
        else:  # two of NCCL's groups must not use a GPU at one time
            for server in self._pool.owned:
                loop.run(self._update(server))

    async def _update(self, server: Server) -> None:
        if (held := await server.weight_version()) == self.label:
            return
        is_new = not held.startswith(self._run_id)
        if is_new and not self._sends_all:
            raise EngineLost(f"{server.url} has just lost this run's weights")
        if self._settings.server.transport == "folder":
            await self._load(server)
        else:
            await self._broadcast(server, is_new)
        if (held := await server.weight_version()) != self.label:
            raise EngineLost(f"{server.url} was sent the weights {self.label}, and says that it has {held}")

    async def _load(self, server: Server) -> None:
        try:
            await server.load_from_folder(self._folder, self.label)
        except (RequestRefused, EngineLost) as error:
            raise type(error)(
                f"{error}; it must have been started on model.path's model, "
                f"and be able to read {self._folder.parent} (server.weights_dir)"
            ) from error
        self.bytes_sent += sum(path.stat().st_size for path in self._folder.glob("*.safetensors"))

    async def _broadcast(self, server: Server, is_new: bool) -> None:
        def counted() -> Iterator[dict[str, Tensor]]:
            for bucket in self._buckets:
                self.bytes_sent += sum(tensor.nbytes for tensor in bucket.values())
                yield {name: tensor.to(self._device) for name, tensor in bucket.items()}

        if is_new:
            with suppress(ReelError):  # after a restart, it knows nothing of the group
                await server.destroy_group()
        await server.load_from_broadcast(counted(), self.label)

    def _write(self) -> None:
        try:
            self._folder.mkdir(parents=True)
            self._pool.family.config.save_pretrained(self._folder)
            for number, bucket in enumerate(self._buckets):
                save_file(bucket, self._folder / f"model-{number:05d}.safetensors", {"format": "pt"})
        except (OSError, SafetensorError) as error:
            raise ReelError(
                f"the servers' weights can't be written to {self._folder} ({brief(error)}); "
                "make room there, or change server.weights_dir"
            ) from error


async def _version(server: Server) -> str:
    try:
        return await server.weight_version()
    except EngineLost:
        return ""
