"""Drop random channels of the activations. They follow from a hash, so no indices would have to be sent."""

import torch
from torch import Tensor

from reelrl.compress.token_info import TokenInfo, as_int64
from reelrl.config.schema import ActivationSettings

CHUNK = 4096  # tokens that are hashed at a time, since each channel of each takes several 64-bit numbers


def _shift(value: Tensor, bits: int) -> Tensor:
    """Shift right without the sign, since torch has no arithmetic on unsigned 64-bit numbers."""
    return (value >> bits) & ((1 << (64 - bits)) - 1)


def splitmix64(value: Tensor) -> Tensor:
    """Apply the splitmix64 hash to each element of an int64 tensor."""
    value = value + as_int64(0x9E3779B97F4A7C15)
    value = (value ^ _shift(value, 30)) * as_int64(0xBF58476D1CE4E5B9)
    value = (value ^ _shift(value, 27)) * as_int64(0x94D049BB133111EB)
    return value ^ _shift(value, 31)


class Mask:
    """The Mask codec keeps a random share of each token's channels."""

    def __init__(self, settings: ActivationSettings, width: int) -> None:
        self._settings = settings
        self._count = round((1 - settings.drop) * width)

    def bytes_per_token(self, element_size: int) -> float:
        return self._count * element_size

    def _kept(self, block: int, step: int, seeds: Tensor, offsets: Tensor, width: int) -> Tensor:
        """Return which channels [T, H] these tokens keep."""
        state, channels = seeds.new_zeros(()), torch.arange(width, device=seeds.device)
        for key in (self._settings.seed, block, step, seeds[..., None], offsets[..., None], channels):
            state = splitmix64(state ^ key)
        draws = _shift(state, 11).double() / 2**53
        if not self._settings.exact_k:
            return draws >= self._settings.drop
        return torch.zeros_like(draws, dtype=torch.bool).scatter_(-1, draws.topk(self._count).indices, True)

    def __call__(self, block: int, hidden: Tensor, tokens: TokenInfo, step: int) -> Tensor:
        chunks = zip(tokens.seeds.split(CHUNK, -1), tokens.offsets.split(CHUNK, -1), strict=True)
        keep = torch.cat([self._kept(block, step, *chunk, hidden.shape[-1]) for chunk in chunks], -2)
        return hidden * keep / (1 - self._settings.drop) if self._settings.rescale else hidden * keep
