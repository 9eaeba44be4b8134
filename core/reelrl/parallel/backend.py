"""What the optimizer needs of a way to spread weights over the ranks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
STATE = ("weight", "exp_avg", "exp_avg_sq")  # of each trained weight, in float32
ReadRows = Callable[[str, str, range], Tensor]  # (one of STATE, a weight's name, rows) from a checkpoint


@dataclass(frozen=True)
class AdamW:
    betas: tuple[float, float]
    weight_decay: float
    max_norm: float

    def build(self, weights: list[Tensor]) -> torch.optim.AdamW:
        return torch.optim.AdamW(weights, 0.0, self.betas, weight_decay=self.weight_decay, fused=True)


class Backend(Protocol):
    """The model is whole on every rank, and needs no collectives, except inside `training`."""

    shapes: dict[str, torch.Size]  # of the trained weights
    lockstep: bool  # whether the ranks that share a copy must run the blocks equally often

    def training(self) -> AbstractContextManager[None]:
        """For backward passes and steps."""
        ...

    def backward(self, loss: Tensor) -> None: ...

    def step(self, lr: float, adjust: Callable[[Tensors], None]) -> float:
        """Clip and apply the gradient, unless it is not finite. Returns its norm before clipping.

        A back end that can have replicas first gives `adjust` this rank's rows of its replica's gradient.
        """
        ...

    def state(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """This rank's rows of one of STATE, for each weight."""
        ...

    def restore(self, read: ReadRows, updates: int) -> None: ...
