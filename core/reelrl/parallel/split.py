"""Part a model into what a sharding engine runs and what it only stores.

Every pass runs each block once, so the engine can gather and reduce those as usual. The other weights (embeddings,
output layer, a vision tower) run as often as a rank's rows need them, which differs between ranks and would hang the
collectives. So the model keeps plain copies of them, whose gradients add up locally and enter the engine once for each
step, through a Carrier.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from reelrl.parallel.backend import Tensors
from reelrl.parallel.masters import Sums

CARRIER_ELEMENTS = 1 << 28


class _Inject(torch.autograd.Function):
    """A loss of 0 whose gradient is given."""

    @staticmethod
    def forward(context: Any, weight: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        context.gradient = gradient
        return weight.new_zeros(())

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        return context.gradient().mul_(scale).to(scale.dtype), None


class Carrier(nn.Module):
    def __init__(self, plain: Tensors, sums: Sums) -> None:
        super().__init__()
        self.plain, self._sums = plain, sums
        for index, weight in enumerate(plain.values()):  # directly on the module that is called, where ZeRO-3 looks
            self.register_parameter(f"w{index}", nn.Parameter(weight.detach().clone()))

    def forward(self, publish: bool = False) -> Tensor:
        """A loss that has the plain copies' gradients. With `publish`, those copies get the engine's values instead."""
        losses = []
        for (name, plain), weight in zip(self.plain.items(), self.parameters(), strict=True):
            if publish:
                plain.detach().copy_(weight)
            losses.append(_Inject.apply(weight, lambda name=name: self._sums.take(name)))
        return torch.stack([loss.float() for loss in losses]).sum()


class Split(nn.Module):
    """The module that the engine wraps: copies of the blocks, and the Carriers."""

    def __init__(self, model: nn.Module, blocks: nn.ModuleList, prepare: Callable[[nn.Module], None]) -> None:
        """`prepare` gets each unit as it is made, and can shard it before the next takes memory."""
        super().__init__()
        self.names = {weight: name for name, weight in model.named_parameters()}
        self.shapes = {name: weight.shape for weight, name in self.names.items() if weight.requires_grad}
        self._places = (blocks, list(blocks))  # in a tuple, so that they are not registered as submodules
        self.blocks, self.carriers = nn.ModuleList(), nn.ModuleList()
        for block in blocks:
            shared = {id(module.config): module.config for module in block.modules() if hasattr(module, "config")}
            self.blocks.append(deepcopy(block, shared))
            prepare(self.blocks[-1])
            _release(block)
        inside = set(blocks.parameters())
        others: Tensors = {n: w for w, n in self.names.items() if w.requires_grad and w not in inside}
        sums = Sums(others)
        for part in _parts(others):
            self.carriers.append(Carrier(part, sums))
            prepare(self.carriers[-1])
        self.blocks[0].register_forward_pre_hook(_require_gradient, prepend=True)

    def forward(self) -> None:
        """The model calls the blocks itself."""

    def by_block(self) -> Iterator[tuple[Any, list[tuple[nn.Parameter, nn.Parameter]]]]:
        """Each of the engine's blocks, with (the model's plain weight, the engine's) for its weights."""
        for plain, block in zip(self._places[1], self.blocks, strict=True):
            yield block, list(zip(plain.parameters(), block.parameters(), strict=True))

    def trained(self) -> dict[str, Any]:
        """The engine's weights, by the model's names and in its order."""
        found = {self.names[plain]: weight for _, pairs in self.by_block() for plain, weight in pairs}
        for carrier in self.carriers:
            assert isinstance(carrier, Carrier)
            found |= zip(carrier.plain, carrier.parameters(), strict=True)
        return {name: found[name] for name in self.shapes}

    @torch.no_grad()
    def publish_carried(self) -> None:
        for carrier in self.carriers:
            carrier(publish=True)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Put the engine's blocks in the model, and free the plain ones. The caller fills those again."""
        places, plain_blocks = self._places
        for index, block in enumerate(self.blocks):
            _release(places[index])
            places[index] = block
        try:
            yield
        finally:
            for index, block in enumerate(plain_blocks):
                places[index] = block


def _release(block: nn.Module) -> None:
    for weight in block.parameters():
        weight.data = weight.new_empty(0)


def _parts(weights: Tensors) -> Iterator[Tensors]:
    part: Tensors = {}
    for name, weight in weights.items():
        if part and sum(held.numel() for held in part.values()) + weight.numel() > CARRIER_ELEMENTS:
            yield part
            part = {}
        part[name] = weight
    if part:
        yield part


def _require_gradient(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Otherwise a backward pass would reach frozen blocks only on the ranks whose rows use a trained tower."""
    hidden, *others = arguments
    if torch.is_grad_enabled() and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    return (hidden, *others)
