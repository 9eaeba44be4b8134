"""A back end spreads the weights and the optimizer's state over the ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]
STATE = ("weight", "exp_avg", "exp_avg_sq")  # of each trained weight, in float32
ReadRows = Callable[[str, str, range], Tensor]  # (one of STATE, a weight's name, rows) from a checkpoint


@dataclass(frozen=True)
class OptimizerConfig:
    """These are the optimizer's settings, apart from the learning rate."""

    betas: tuple[float, float]
    weight_decay: float
    max_norm: float

    def build(self, weights: list[Tensor]) -> torch.optim.AdamW:
        return torch.optim.AdamW(weights, 0.0, self.betas, weight_decay=self.weight_decay, fused=True)


class Backend(Protocol):
    """A Backend is what the trainer needs of whole weights, FSDP2 or ZeRO. All its methods may run collectives."""

    shapes: dict[str, torch.Size]  # of the trained weights

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Add a micro-batch's gradient. `is_last` marks the last one before an optimizer step."""

    def release_weights(self) -> None:
        """Free whatever forward passes without a backward pass have gathered."""

    def step(self, lr: float, reduce_gradients: Callable[[Tensors], None]) -> float:
        """Clip and apply the gradient, unless it is not finite, and return its norm before clipping.

        A back end that can have replicas first passes this rank's rows of its replica's gradient to `reduce_gradients`.
        """

    def full_tensor(self, weight: Tensor) -> Tensor:
        """Return one of the model's weights whole, in the precision of the passes."""

    def device_tensors(self) -> Iterable[Tensor]:
        """Return this rank's master weights and optimizer state."""

    def state(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """Yield this rank's rows of one of STATE, for each weight."""

    def restore(self, read: ReadRows, updates: int) -> None:
        """Load the weights, and Adam's moments after this many optimizer steps."""


class GradientAccumulator:
    """A GradientAccumulator adds gradients up in float32, since bfloat16 would round each micro-batch away."""

    def __init__(self, weights: Tensors) -> None:
        self._weights = weights
        self._sums: Tensors = {}
        for name, weight in weights.items():
            if weight.dtype != torch.float32:
                weight.register_post_accumulate_grad_hook(partial(self._accumulate, self._sums, name))

    @staticmethod  # a hook that held `self` would keep the weights alive in a cycle
    def _accumulate(sums: Tensors, name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        sums[name] = sums[name].add_(weight.grad) if name in sums else weight.grad.float()
        weight.grad = None

    def take(self, name: str) -> Tensor:
        """Return and clear a weight's gradient. One that no pass reached is 0, so skipping a pass changes nothing."""
        weight = self._weights[name]
        gradient, weight.grad = self._sums.pop(name, weight.grad), None
        return torch.zeros_like(weight, dtype=torch.float32) if gradient is None else gradient


def always_run_backward(blocks: nn.ModuleList) -> None:
    """Make every backward pass go through all blocks, and so through their collectives.

    Otherwise it would reach frozen blocks only on those ranks whose micro-batch uses a trained vision tower.
    """

    def require_gradient(block: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, *others = arguments
        if torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        return (hidden, *others)

    blocks[0].register_forward_pre_hook(require_gradient, prepend=True)
