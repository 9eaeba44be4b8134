"""Build the module that DeepSpeed wraps. This is private to the ZeRO back end.

Every pass runs each block once, so DeepSpeed can gather and reduce the blocks as usual. The vision tower runs as often
as a rank's media need it, which differs between ranks and would hang the collectives. So the model keeps plain copies
of all weights outside the blocks. Their gradients add up locally, and reach DeepSpeed once in each optimizer step,
through a _GradientProxy.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from reelrl.trainer.backend import GradientAccumulator, Tensors, always_run_backward

PROXY_ELEMENTS = 1 << 28


class _Inject(torch.autograd.Function):
    """This function is a loss of 0 whose gradient is given."""

    @staticmethod
    def forward(context: Any, weight: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        context.gradient = gradient
        return weight.new_zeros(())

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        return context.gradient().mul_(scale).to(scale.dtype), None


class _GradientProxy(nn.Module):
    """A _GradientProxy holds DeepSpeed's copies of some plain weights."""

    def __init__(self, plain: Tensors, accumulator: GradientAccumulator) -> None:
        super().__init__()
        self.plain, self._accumulator = plain, accumulator
        for index, weight in enumerate(plain.values()):  # directly on the module that is called, where ZeRO-3 looks
            self.register_parameter(f"w{index}", nn.Parameter(weight.detach().clone()))

    def forward(self, copy_to_model: bool = False) -> Tensor:
        """Return a loss that has the plain weights' gradients, or give those weights DeepSpeed's values."""
        losses = []
        for (name, plain), weight in zip(self.plain.items(), self.parameters(), strict=True):
            if copy_to_model:
                plain.detach().copy_(weight)
            losses.append(_Inject.apply(weight, lambda name=name: self._accumulator.take(name)))
        return torch.stack([loss.float() for loss in losses]).sum()


class ZeroModule(nn.Module):
    """A ZeroModule holds the model's own blocks, and proxies for the other weights that train."""

    def __init__(self, trained: Tensors, blocks: nn.ModuleList) -> None:
        super().__init__()
        inside = set(blocks.parameters())
        others = {name: weight for name, weight in trained.items() if weight not in inside}
        accumulator = GradientAccumulator(others)
        proxies = [_GradientProxy(part, accumulator) for part in _parts(others)]
        self.blocks, self.proxies = blocks, nn.ModuleList(proxies)
        copies = {name: copy for proxy in proxies for name, copy in zip(proxy.plain, proxy.parameters(), strict=True)}
        self.trained: dict[str, Any] = trained | copies  # DeepSpeed's weights, by the model's names and in its order
        always_run_backward(blocks)

    def forward(self) -> None:
        """Do nothing, since the model calls the blocks itself."""

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Give the plain weights the values that DeepSpeed's copies now have."""
        for proxy in self.proxies:
            proxy(copy_to_model=True)


def _parts(weights: Tensors) -> Iterator[Tensors]:
    part: Tensors = {}
    for name, weight in weights.items():
        if part and sum(held.numel() for held in part.values()) + weight.numel() > PROXY_ELEMENTS:
            yield part
            part = {}
        part[name] = weight
    if part:
        yield part
