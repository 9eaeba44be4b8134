"""Read this process's place among the ranks from torchrun's variables, without importing torch."""

import os
from dataclasses import dataclass
from typing import Self

from reelrl.config.schema import ParallelSettings
from reelrl.errors import InputError, count, require_extra


@dataclass(frozen=True)
class Launch:
    """A Launch holds this process's rank and the world size, overall and on its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        if "RANK" not in os.environ:  # some schedulers set WORLD_SIZE alone, to the number of nodes
            return cls()
        try:
            return cls(*(int(os.environ.get(name, default)) for name, default in names.items()))
        except ValueError as error:
            raise InputError(f"one of {', '.join(names)} is not a number; unset them, and use torchrun") from error

    def replicas(self, settings: ParallelSettings, on_gpu: bool) -> int:
        if settings.backend != "fsdp2":
            return 1
        return settings.replicas or (max(1, self.size // self.local_size) if on_gpu else self.size)

    def partitions(self, settings: ParallelSettings, on_gpu: bool) -> list[list[list[int]]]:
        """Return how the ranks fall into each kind of group that `Ranks` has. Neighbours share a node."""
        everyone, shards = list(range(self.size)), self.size // self.replicas(settings, on_gpu)

        def runs(length: int) -> list[list[int]]:
            return [everyone[start : start + length] for start in everyone[::length]]

        return [[everyone], runs(shards), [everyone[start::shards] for start in range(shards)], runs(settings.sequence)]

    def check(self, settings: ParallelSettings) -> None:
        if settings.replicas and self.size % settings.replicas:
            raise InputError(
                f"parallel.replicas is {settings.replicas}, which does not divide the {self.size} ranks; "
                "change it, or start more ranks with torchrun"
            )
        if self.size % settings.sequence:
            divisors = ", ".join(str(size) for size in range(1, self.size + 1) if not self.size % size)
            raise InputError(
                f"parallel.sequence is {settings.sequence}, which does not divide the {count(self.size, 'rank')}; "
                f"set it to one of {divisors}, or start a multiple of {settings.sequence} ranks with torchrun"
            )
        if settings.backend != "fsdp2" and self.size == 1:
            raise InputError(f"parallel.backend={settings.backend} shards over ranks; start two or more with torchrun")
        if settings.backend != "fsdp2":
            require_extra("train,deepspeed", "ZeRO", "deepspeed")


def torchrun_on_this_node(ranks: int) -> list[str]:
    """Return the arguments with which Python starts this many ranks on loopback. The program's own come after them."""
    return ["-m", "reelrl.cli.torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]


def row_span(rows: int, shard: int, shards: int) -> range:
    """Return the rows of a tensor that a shard holds, as `torch.chunk` and FSDP2 split them."""
    size = -(-rows // shards)
    return range(min(rows, shard * size), min(rows, (shard + 1) * size))
