"""PowerSGD (Vogels et al., arXiv 1905.13727), with error feedback and a warm start, across the replicas.

    A = G + E;  P = orth(sum(A Q));  Q = mean(AᵀP);  Ĝ = P Qᵀ;  E = A - Ĝ

Under sharding, each shard of a matrix is a matrix of its own.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from reelrl.compress.saved import Piece, Share
from reelrl.distributed.checkpoint_shards import Pieces
from reelrl.parallel.backend import Tensors
from reelrl.types import derive_seed

MIN_SAVING = 2  # a matrix that would shrink by less goes dense, as in PyTorch's hook


def orthonormal(matrix: Tensor) -> Tensor:
    """Householder QR gives a whole basis even for zeros, where Gram-Schmidt would give NaN."""
    return torch.linalg.qr(matrix).Q


class PowerSgd:
    def __init__(self, shapes: dict[str, torch.Size], share: Share, rank: int, seed: int) -> None:
        self._share, self._rank, self._seed = share, rank, seed
        self._names = [
            name
            for name, shape in shapes.items()
            if len(shape) > 1
            and MIN_SAVING * rank * (shape[0] + shape[1:].numel()) < shape.numel()
            and share.spans[name]
        ]
        self.errors: Tensors = {}
        self.bases: Tensors = {}  # Q

    def sync(self, gradients: Tensors) -> None:
        """Replace each replica's part of the gradient by an estimate of their sum."""
        replicas = self._share.ranks.replicas
        matrices = {name: gradients[name].view(len(gradients[name]), -1) for name in self._names}
        for name, matrix in matrices.items():
            matrix.mul_(replicas.size)  # so that the sum is a mean, as in the paper
            if name in self.errors:
                matrix.add_(self.errors[name].to(matrix.device).view_as(matrix))
        left = {name: matrix @ orthonormal(self._basis(name, matrix)) for name, matrix in matrices.items()}
        sent = [*left.values(), *(gradient for name, gradient in gradients.items() if name not in matrices)]
        replicas.sum(sent)
        is_finite = bool(torch.stack([tensor.isfinite().all() for tensor in sent]).all())
        if not all(self._share.ranks.shards.gather(is_finite)):  # the step is dropped, and must leave no trace
            for gradient in gradients.values():
                gradient.fill_(torch.nan)
            return
        left = {name: orthonormal(columns) for name, columns in left.items()}
        right = {name: matrix.T @ left[name] for name, matrix in matrices.items()}
        replicas.sum(list(right.values()))
        for name, matrix in matrices.items():
            basis = right[name].div_(replicas.size)
            estimate = left[name] @ basis.T
            self.errors[name] = matrix.sub_(estimate).view_as(gradients[name])
            gradients[name] = estimate.view_as(gradients[name])
            self.bases[name] = torch.where(basis.any(0), basis, self.bases[name])  # zeros would forget the warm start

    def _basis(self, name: str, matrix: Tensor) -> Tensor:
        shape = (matrix.shape[1], min(self._rank, *matrix.shape))
        if name not in self.bases or self.bases[name].shape != shape:
            generator = torch.Generator().manual_seed(derive_seed(self._seed, "powersgd", name))
            self.bases[name] = torch.randn(shape, generator=generator)
        self.bases[name] = self.bases[name].to(matrix.device)
        return self.bases[name]

    def save(self) -> Iterator[Piece]:
        ranks = self._share.ranks
        yield from self._share.pieces(f"error/{ranks.replicas.index}", self.errors, same_in_replicas=False)
        if not ranks.replicas.index:
            yield from ((f"basis/{ranks.shards.index}/{name}", basis, 0) for name, basis in self.bases.items())

    def restore(self, pieces: Pieces, replicas: int, shards: int) -> None:
        """From a run on that many. Only the errors' mean reaches the weights, so another count shares it."""
        ranks = self._share.ranks
        sources = [ranks.replicas.index] if replicas == ranks.replicas.size else range(replicas)
        for source in sources:
            for name, error in self._share.read(pieces, f"error/{source}").items():
                self.errors[name] = self.errors[name].add_(error) if name in self.errors else error
        self.errors = {name: error.div_(len(sources)) for name, error in self.errors.items() if name in self._names}
        prefix = f"basis/{ranks.shards.index * shards // ranks.shards.size}/"
        self.bases = {name.removeprefix(prefix): pieces.read(name) for name in pieces.names if name.startswith(prefix)}
