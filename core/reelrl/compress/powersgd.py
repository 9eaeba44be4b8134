"""Sum gradients over the replicas with PowerSGD (arXiv 1905.13727), with error feedback and a warm start.

    A = G + E;  P = orth(sum(A Q));  Q = mean(AᵀP);  Ĝ = P Qᵀ;  E = error_decay (A - Ĝ)

Under sharding, each shard of a matrix is a matrix of its own.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from reelrl.compress.sharding import RowSharding
from reelrl.distributed.checkpoint_shards import Shard, ShardReader
from reelrl.trainer.backend import Tensors
from reelrl.types import derive_seed

MIN_SAVING = 2  # a matrix that would shrink by a smaller factor is sent whole, as in PyTorch's hook


def orthonormalize(matrix: Tensor) -> Tensor:
    """Orthonormalise the columns. Householder QR gives a basis even for zeros, where Gram-Schmidt gives NaN."""
    return torch.linalg.qr(matrix).Q


class PowerSgd:
    """PowerSgd keeps each matrix's error feedback and basis from one optimizer step to the next."""

    def __init__(
        self,
        shapes: dict[str, torch.Size],
        sharding: RowSharding,
        rank: int,
        seed: int,
        factor_dtype: torch.dtype | None = None,
        *,
        error_decay: float = 1.0,
    ) -> None:
        """`factor_dtype` is the dtype in which the factors travel, if that is not float32."""
        self._sharding, self._rank, self._seed = sharding, rank, seed
        self._factor_dtype, self._error_decay = factor_dtype, error_decay
        self._names = [
            name
            for name, shape in shapes.items()
            if len(shape) > 1
            and MIN_SAVING * rank * (shape[0] + shape[1:].numel()) < shape.numel()
            and sharding.rows[name]
        ]
        self.errors: Tensors = {}  # E
        self.bases: Tensors = {}  # Q

    def sync(self, gradients: Tensors) -> None:
        """Replace each replica's part of the gradient by an estimate of their sum."""
        replicas = self._sharding.ranks.replicas
        matrices = {name: gradients[name].view(len(gradients[name]), -1) for name in self._names}
        for name, matrix in matrices.items():
            matrix.mul_(replicas.size)  # so that the sum is a mean, as in the paper
            if name in self.errors:
                matrix.add_(self.errors[name].to(matrix.device).view_as(matrix))
        left = {name: matrix @ orthonormalize(self._basis(name, matrix)) for name, matrix in matrices.items()}
        whole = [gradient for name, gradient in gradients.items() if name not in matrices]
        sent = [*left.values(), *whole]
        if self._factor_dtype:  # what is sent whole has no error feedback to make up for rounding
            replicas.all_reduce(list(left.values()), self._factor_dtype)
            replicas.all_reduce(whole)
        else:
            replicas.all_reduce(sent)
        is_finite = bool(torch.stack([tensor.isfinite().all() for tensor in sent]).all())
        if not all(
            self._sharding.ranks.shards.all_gather_object(is_finite)
        ):  # the step is dropped, and must leave no trace
            for gradient in gradients.values():
                gradient.fill_(torch.nan)
            return
        left = {name: orthonormalize(columns) for name, columns in left.items()}
        right = {name: matrix.T @ left[name] for name, matrix in matrices.items()}
        replicas.all_reduce(list(right.values()), self._factor_dtype)
        for name, matrix in matrices.items():
            basis = right[name].div_(replicas.size)
            estimate = left[name] @ basis.T
            if self._error_decay:
                self.errors[name] = matrix.sub_(estimate).mul_(self._error_decay).view_as(gradients[name])
            gradients[name] = estimate.view_as(gradients[name])
            self.bases[name] = torch.where(basis.any(0), basis, self.bases[name])  # zeros would forget the warm start

    def _basis(self, name: str, matrix: Tensor) -> Tensor:
        """Return the matrix's Q. It starts random, and the same on all replicas."""
        shape = (matrix.shape[1], min(self._rank, *matrix.shape))
        if name not in self.bases or self.bases[name].shape != shape:
            generator = torch.Generator().manual_seed(derive_seed(self._seed, "powersgd", name))
            self.bases[name] = torch.randn(shape, generator=generator)
        self.bases[name] = self.bases[name].to(matrix.device)
        return self.bases[name]

    def save(self, prefix: str = "") -> Iterator[Shard]:
        """Yield this rank's part of a checkpoint. Each replica has its own errors, and all have the same bases."""
        ranks = self._sharding.ranks
        yield from self._sharding.shards(f"{prefix}error/{ranks.replicas.index}", self.errors, same_in_replicas=False)
        if not ranks.replicas.index:
            yield from ((f"{prefix}basis/{ranks.shards.index}/{name}", basis, 0) for name, basis in self.bases.items())

    def restore(self, reader: ShardReader, replicas: int, shards: int, prefix: str = "") -> None:
        """Load the state of a run with that layout. If the number of replicas differs, each gets the mean error."""
        ranks = self._sharding.ranks
        sources = [ranks.replicas.index] if replicas == ranks.replicas.size else range(replicas)
        for source in sources:
            for name, error in self._sharding.read(reader, f"{prefix}error/{source}").items():
                self.errors[name] = self.errors[name].add_(error) if name in self.errors else error
        self.errors = {name: error.div_(len(sources)) for name, error in self.errors.items() if name in self._names}
        prefix += f"basis/{ranks.shards.index * shards // ranks.shards.size}/"
        self.bases = {name.removeprefix(prefix): reader.read(name) for name in reader.names if name.startswith(prefix)}
