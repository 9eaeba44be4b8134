"""The signed-EMA merger moves each element of a gradient towards the sign of the anchor's moving average M.

G ← alpha G + (1 - alpha) |G| sign(M)
"""

import torch

from reelrl.distributed.group import RankGroup
from reelrl.trainer.backend import Tensors

MIN_NORM = 1e-12


def merge(gradients: Tensors, ema: Tensors, names: list[str], alpha: float, shards: RankGroup) -> int:
    """Correct the gradients in place, and return how many passed unchanged because their M is still 0."""
    squares = [float(ema[name].norm()) ** 2 if name in ema else 0.0 for name in names]
    norms = torch.tensor(shards.all_gather_object(squares), dtype=torch.float64).sum(0).sqrt()
    merged = [name for name, norm in zip(names, norms.tolist(), strict=True) if norm > MIN_NORM]
    for name in merged:
        gradient = gradients[name]
        guided = gradient.abs().mul_(ema[name].to(gradient.device).sign())
        gradient.mul_(alpha).add_(guided, alpha=1 - alpha)
    return len(names) - len(merged)
