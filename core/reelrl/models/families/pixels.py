"""Pixels stay 8-bit on the host. This module turns them into the floats that a vision tower takes."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

CHANNELS = 3
AS_BYTES = {"do_rescale": False, "do_normalize": False}  # with these options, a processor returns uint8


@dataclass(frozen=True)
class Normalisation:
    """A Normalisation maps bytes to (bytes * scale - mean) / std. It has one mean and std, or one for each channel."""

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, processor: Any) -> Self:
        """Return the constants of an image or video processor, rounded as it rounds them, so that no bit differs."""
        if not processor.do_normalize:
            return cls(processor.rescale_factor if processor.do_rescale else 1.0)
        unit = 1.0 / processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (torch.tensor(value).view(-1) * unit for value in (processor.image_mean, processor.image_std))
        return cls(1.0, tuple(mean.tolist()), tuple(std.tolist()))

    def tensors(self) -> dict[str, Tensor]:
        """Return the constants by name, shaped for pixels [N, channels, values]."""
        constants = {"scale": (self.scale,), "mean": self.mean, "std": self.std}
        return {name: torch.tensor(value).view(-1, 1) for name, value in constants.items()}

    def apply(self, pixels: Tensor) -> Tensor:
        """Normalise patches [N, channels * values] or tiles [..., channels, height, width] on their own device."""
        if pixels.dtype != torch.uint8:  # an older checkpoint's pixels are already normalised
            return pixels
        scale, mean, std = (constant.to(pixels.device, non_blocking=True) for constant in self.tensors().values())
        per_channel = pixels.shape[1] // CHANNELS if pixels.ndim == 2 else pixels.shape[-2:].numel()
        floats = pixels.to(torch.float32, memory_format=torch.contiguous_format)
        return floats.view(-1, CHANNELS, per_channel).mul_(scale).sub_(mean).div_(std).view(pixels.shape)

    def undo(self, patches: Tensor) -> Tensor:
        """Return the floats that this normalisation maps to the patches [N, channels * values]."""
        scale, mean, std = self.tensors().values()
        return ((patches.view(len(patches), CHANNELS, -1) * std + mean) / scale).flatten(1)
