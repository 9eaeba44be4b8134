"""Quantise activations, and their gradients, to a few bits in Hadamard-rotated tiles.

A few channels of a hidden state are far larger than the rest, and would take up a tile's whole range. The rotation
spreads them over the tile. Each tile is sent as its integers and one bfloat16 scale.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from reelrl.compress.token_info import TokenInfo
from reelrl.config.schema import ActivationSettings

SCALE_BYTES = 2


def hadamard(size: int) -> Tensor:
    """Return Sylvester's Hadamard matrix for a power of two, scaled so that it is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5


class Quantizer:
    """The Quantizer codec rounds each token's hidden state on the way forward, and its gradient on the way back."""

    def __init__(self, settings: ActivationSettings, width: int, device: torch.device) -> None:
        self._tile = min(settings.tile, 1 << (width - 1).bit_length())  # at most the width, as a power of two
        self._levels_per_sign = 2 ** (settings.bits - 1)
        self._padding, self._rotation = -width % self._tile, hadamard(self._tile).to(device)
        self._bytes = (width + self._padding) // self._tile * (self._tile * settings.bits / 8 + SCALE_BYTES)

    def bytes_per_token(self, element_size: int) -> float:
        return self._bytes

    def __call__(self, block: int, hidden: Tensor, tokens: TokenInfo, step: int) -> Tensor:
        return _RoundBothWays.apply(hidden, self)

    def round_trip(self, rows: Tensor) -> Tensor:
        """Return what is left of the rows [T, H] after they have been quantised and restored."""
        levels = self._levels_per_sign
        tiles = pad(rows.float(), (0, self._padding)).unflatten(-1, (-1, self._tile)) @ self._rotation
        scale = (tiles.abs().amax(-1, keepdim=True) / levels).bfloat16().float()
        integers = (tiles / scale.masked_fill(scale == 0, 1)).floor_().clamp_(-levels, levels - 1)
        restored = integers.add_(0.5).mul_(scale) @ self._rotation  # the middle of each integer's interval
        return restored.flatten(-2)[..., : rows.shape[-1]].to(rows.dtype)


class _RoundBothWays(torch.autograd.Function):
    """Rounding has no useful derivative, so the gradient passes straight through, and is then rounded itself."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, quantizer: Quantizer) -> Tensor:
        context.quantizer = quantizer
        return quantizer.round_trip(hidden).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.quantizer.round_trip(gradient), None
