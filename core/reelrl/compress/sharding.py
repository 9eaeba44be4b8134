"""Save and load tensors that are sharded by rows, as the trained weights are."""

from collections.abc import Iterator
from dataclasses import dataclass

from reelrl.distributed.checkpoint_shards import Shard, ShardReader
from reelrl.distributed.ranks import Ranks
from reelrl.trainer.backend import Tensors


@dataclass(frozen=True)
class RowSharding:
    """A RowSharding says which rows of each trained weight this rank holds."""

    ranks: Ranks
    rows: dict[str, range]

    def shards(self, prefix: str, tensors: Tensors, *, same_in_replicas: bool = True) -> Iterator[Shard]:
        """Yield what this rank has to write. Replicas that hold the same tensors share the writing among them."""
        replicas = self.ranks.replicas
        for number, (name, tensor) in enumerate(tensors.items()):
            if not same_in_replicas or number % replicas.size == replicas.index:
                yield f"{prefix}/{name}", tensor, self.rows[name].start

    def read(self, reader: ShardReader, prefix: str) -> Tensors:
        """Return this rank's rows of the tensors that were saved under the prefix."""
        saved = set(reader.names)
        return {
            name: reader.read(f"{prefix}/{name}", rows)
            for name, rows in self.rows.items()
            if f"{prefix}/{name}" in saved
        }
