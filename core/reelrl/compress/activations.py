"""Put a codec between the stages while passes run, and count what it does. Nothing is really sent."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reelrl.compress.boundaries import Codec, boundaries
from reelrl.compress.mask import Mask
from reelrl.compress.projector import Projector
from reelrl.config.schema import ActivationSettings
from reelrl.errors import InputError
from reelrl.models.model import Policy

DEFAULT_SHARE = 0.05


class Activations:
    def __init__(self, policy: Policy, settings: ActivationSettings) -> None:
        self._width = width = policy.model.config.get_text_config().hidden_size
        self._boundaries = boundaries(len(policy.blocks), settings.pp_size)
        if not self._boundaries:
            raise InputError("the model has one block, and so no boundary; set compress.activations.method=none")
        if (rank := settings.rank or max(1, round(DEFAULT_SHARE * width))) > width and settings.method == "powersgd":
            raise InputError(f"compress.activations.rank is {rank}, above the model's width; give at most {width}")
        self.projector = None
        if settings.method == "powersgd":
            self.projector = Projector(self._boundaries, width, rank, settings.seed, policy.device)
        self._codec: Codec = self.projector or Mask(settings, width)
        self.counts: dict[str, Any] = Counter()

    @contextmanager
    def hooked(self, policy: Policy, step: int, *, compress: bool, observe: bool) -> Iterator[None]:
        """A hook runs outside activation checkpointing, so it sees each forward pass once."""
        with ExitStack() as stack:
            stack.enter_context(policy.tracking_tokens())
            for block in self._boundaries:
                cross = partial(self._cross, policy, block, step, compress, observe)
                stack.enter_context(policy.blocks[block].register_forward_hook(cross))
            yield

    def _cross(self, policy: Policy, block: int, step: int, compress: bool, observe: bool, *call: Any) -> Any:
        output, tokens = call[-1], policy.tokens
        hidden: Tensor = output if isinstance(output, Tensor) else output[0]
        assert tokens is not None
        received = self._codec(block, hidden, tokens, step) if compress else hidden
        with torch.no_grad():
            rows = hidden[tokens.counted].float()
            if observe and self.projector:
                self.projector.observe(block, rows)
            if compress:
                lost, size = (received[tokens.counted] - rows).square().sum(-1), rows.square().sum(-1)
                for kind, chosen in (("visual", visual := tokens.visual[tokens.counted]), ("text", ~visual)):
                    self.counts[f"error/{kind}"] += (lost / size.clamp(min=1e-30))[chosen].sqrt().sum()
                    self.counts[f"tokens/{kind}"] += chosen.sum()
        crossings = len(rows) * hidden.element_size() * (2 if torch.is_grad_enabled() else 1)  # forward and backward
        self.counts["bytes"] += crossings * (self._codec.kept if compress else self._width)
        self.counts["dense"] += crossings * self._width
        return received if isinstance(output, Tensor) else (received, *output[1:])
