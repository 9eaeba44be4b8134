"""Drop random channels of the activations. They follow from a hash, so no indices would have to be sent."""

import torch
from torch import Tensor

from reelrl.compress.token_info import TokenInfo, as_int64
from reelrl.config.schema import ActivationSettings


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
        self.sent_per_token = round((1 - settings.drop) * width)

    def _uniforms(self, block: int, tokens: TokenInfo, step: int, width: int) -> Tensor:
        """Return a uniform number in [0, 1) for each token and channel, [T, H]."""
        state = tokens.seeds.new_zeros(())
        channels = torch.arange(width, device=state.device)
        for key in (self._settings.seed, block, step, tokens.seeds[..., None], tokens.offsets[..., None], channels):
            state = splitmix64(state ^ key)
        return _shift(state, 11).double() / 2**53

    def __call__(self, block: int, hidden: Tensor, tokens: TokenInfo, step: int) -> Tensor:
        settings, draws = self._settings, self._uniforms(block, tokens, step, hidden.shape[-1])
        if settings.exact_k:
            keep = torch.zeros_like(draws, dtype=torch.bool).scatter_(-1, draws.topk(self.sent_per_token).indices, True)
        else:
            keep = draws >= settings.drop
        return hidden * keep / (1 - settings.drop) if settings.rescale else hidden * keep
