"""Bring the servers to the trainer's weights, through a folder or by broadcast."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from reelrl.config import Settings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.servers.http import Refused, ServerLost
from reelrl.engines.servers.pool import Pool
from reelrl.engines.servers.server import Server
from reelrl.errors import ReelError, brief
from reelrl.models.model import Policy
from reelrl.models.served import served_weights


def weights_folder(settings: Settings) -> Path:
    return Path(settings.server.weights_dir or settings.run.folder / "servers").expanduser().absolute()


class WeightSync:
    def __init__(self, policy: Policy, pool: Pool, ranks: Ranks, settings: Settings) -> None:
        self._policy, self._pool, self._ranks, self._settings = policy, pool, ranks, settings
        self._run = ranks.first(lambda: f"reelrl-{uuid.uuid4().hex[:12]}")
        self._whole = True
        self.bytes_sent = 0  # by this rank, counted for each server

    @property
    def version(self) -> str:
        return f"{self._run}-{self._policy.revision}"

    @contextmanager
    def offered(self) -> Iterator[None]:
        """For `deliver`. A folder is written here, while the trainer's weights are still on its GPUs."""
        pool, ranks = self._pool, self._ranks
        held = [v for own in ranks.together(lambda: pool.loop.each(map(_version, pool.owned))) for v in own]
        # A server that holds none of this run's versions may hold anything, in the frozen weights too.
        self._whole = not all(version.startswith(self._run) for version in held)
        self._folder = weights_folder(self._settings) / self.version
        try:
            if self._settings.server.transport == "folder" and set(held) != {self.version}:
                ranks.first(self._write)
                ranks.together(lambda: self._write() if pool.owned and not self._folder.exists() else None)
            yield
        finally:
            if pool.owned:
                shutil.rmtree(self._folder, ignore_errors=True)

    def deliver(self) -> None:
        """To this rank's servers, which must be awake."""
        loop = self._pool.loop
        if self._settings.server.transport == "folder":
            loop.each(map(self._update, self._pool.owned))
        else:  # two of NCCL's groups must not use a GPU at one time
            for server in self._pool.owned:
                loop.wait(self._update(server))

    async def _update(self, server: Server) -> None:
        if (held := await server.weight_version()) == self.version:
            return
        is_new = not held.startswith(self._run)
        if is_new and not self._whole:
            raise ServerLost(f"{server.url} has just lost this run's weights")
        if self._settings.server.transport == "folder":
            await self._load(server)
        else:
            await self._broadcast(server, is_new)
        if (held := await server.weight_version()) != self.version:
            raise ServerLost(f"{server.url} was sent the weights {self.version}, and says that it has {held}")

    async def _load(self, server: Server) -> None:
        try:
            await server.load(self._folder, self.version)
        except (Refused, ServerLost) as error:
            raise type(error)(
                f"{error}; it must have been started on model.path's model, "
                f"and be able to read {self._folder.parent} (server.weights_dir)"
            ) from error
        self.bytes_sent += sum(path.stat().st_size for path in self._folder.glob("*.safetensors"))

    async def _broadcast(self, server: Server, is_new: bool) -> None:
        def counted() -> Iterator[dict[str, Tensor]]:
            for bucket in served_weights(self._policy, is_new):
                self.bytes_sent += sum(tensor.nbytes for tensor in bucket.values())
                yield bucket

        if is_new:
            with suppress(ReelError):  # after a restart, it knows nothing of the group
                await server.leave()
        await server.receive(counted(), self.version)

    def _write(self) -> None:
        try:
            self._folder.mkdir(parents=True)
            self._policy.model.config.save_pretrained(self._folder)
            for number, bucket in enumerate(served_weights(self._policy, self._whole)):
                tensors = {name: tensor.cpu() for name, tensor in bucket.items()}
                save_file(tensors, self._folder / f"model-{number:05d}.safetensors", {"format": "pt"})
        except (OSError, SafetensorError) as error:
            raise ReelError(
                f"the servers' weights can't be written to {self._folder} ({brief(error)}); "
                "make room there, or change server.weights_dir"
            ) from error


async def _version(server: Server) -> str:
    try:
        return await server.weight_version()
    except ServerLost:
        return ""
