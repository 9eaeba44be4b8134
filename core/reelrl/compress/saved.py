"""What a part of the compression puts in a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from reelrl.distributed.checkpoint_shards import Pieces
from reelrl.distributed.ranks import Ranks
from reelrl.parallel.backend import Tensors

Piece = tuple[str, Tensor, int]  # a name, some rows, and the number of the first


@dataclass(frozen=True)
class Share:
    """Which rows of each trained weight this rank holds."""

    ranks: Ranks
    spans: dict[str, range]

    def pieces(self, prefix: str, tensors: Tensors, *, same_in_replicas: bool = True) -> Iterator[Piece]:
        """Replicas that hold the same take turns to write it."""
        replicas = self.ranks.replicas
        for turn, (name, rows) in enumerate(tensors.items()):
            if not same_in_replicas or turn % replicas.size == replicas.index:
                yield f"{prefix}/{name}", rows, self.spans[name].start

    def read(self, pieces: Pieces, prefix: str) -> Tensors:
        saved = set(pieces.names)
        return {
            name: pieces.read(f"{prefix}/{name}", rows)
            for name, rows in self.spans.items()
            if f"{prefix}/{name}" in saved
        }
