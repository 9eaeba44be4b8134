"""Project activations as PowerSGD does: X̂ = (X Q) Qᵀ, with an orthonormal Q [H, r] at each boundary."""

import torch
from torch import Tensor

from reelrl.compress.powersgd import orthonormalize
from reelrl.compress.token_info import TokenInfo
from reelrl.distributed.group import RankGroup
from reelrl.types import derive_seed


class Projector:
    """The Projector codec sends each hidden state's coordinates in a basis that follows the data."""

    def __init__(self, blocks: list[int], width: int, rank: int, seed: int, device: torch.device) -> None:
        self._rank, self.is_fitted = rank, False
        self.bases = {}
        for block in blocks:
            generator = torch.Generator().manual_seed(derive_seed(seed, "projector", block))
            self.bases[block] = orthonormalize(torch.randn(width, rank, generator=generator)).to(device)
        self._sums: dict[int, Tensor] = {}  # by block, since the last refit

    def bytes_per_token(self, element_size: int) -> float:
        return self._rank * element_size

    def __call__(self, block: int, hidden: Tensor, tokens: TokenInfo, step: int) -> Tensor:
        basis = self.bases[block]
        return (hidden.float() @ basis @ basis.T).to(hidden.dtype)

    def observe(self, block: int, rows: Tensor) -> None:
        """Accumulate XᵀX Q for the hidden states X [N, H]. Before the first fit, accumulate XᵀX itself."""
        self._sums[block] = self._total(block).addmm_(rows.T, rows @ self.bases[block] if self.is_fitted else rows)

    def _total(self, block: int) -> Tensor:
        width, rank = (basis := self.bases[block]).shape
        return self._sums[block] if block in self._sums else basis.new_zeros(width, rank if self.is_fitted else width)

    def refit(self, world: RankGroup) -> bool:
        """Set Q to orth(Σ XᵀX Q) over all ranks, and return whether there was data.

        The first fit takes the top eigenvectors exactly, since a random Q would lose nearly all of the signal.
        """
        totals = [self._total(block) for block in self.bases]
        self._sums = {}
        world.all_reduce(totals)
        if not all(total.any() and total.isfinite().all() for total in totals):
            return False
        for block, total in zip(self.bases, totals, strict=True):
            basis = (
                orthonormalize(total)
                if self.is_fitted
                else torch.linalg.eigh(total.double())[1][:, -self._rank :].flip(1)
            )
            self.bases[block] = basis.float().contiguous()
        self.is_fitted = True
        return True
