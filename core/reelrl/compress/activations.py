"""Put a codec between the pipeline stages while passes run, and count what it does. Nothing is really sent."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reelrl.batching.micro_batch import MicroBatch
from reelrl.compress.boundaries import Codec, boundaries
from reelrl.compress.mask import Mask
from reelrl.compress.projector import Projector
from reelrl.compress.token_info import TokenInfo
from reelrl.config.schema import ActivationSettings
from reelrl.errors import InputError
from reelrl.models.policy import Policy

DEFAULT_SHARE = 0.05


class ActivationCompression:
    """ActivationCompression installs forward hooks on the blocks that end a stage."""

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
        self.counts: dict[str, Any] = Counter()  # numbers, and tensors that stay on the device until the step ends

    @contextmanager
    def hooked(self, policy: Policy, step: int, *, compress: bool, observe: bool) -> Iterator[None]:
        """Apply the codec (`compress`), and show the hidden states to the projector (`observe`), in the passes inside.

        A hook runs outside activation checkpointing, so it sees each forward pass once.
        """
        with ExitStack() as stack:
            stack.enter_context(policy.register_forward_pre_hook(self._describe_tokens))
            for block in self._boundaries:
                hook = partial(self._cross_boundary, block, step, compress, observe)
                stack.enter_context(policy.blocks[block].register_forward_hook(hook))
            yield

    def _describe_tokens(self, policy: Any, arguments: tuple[MicroBatch]) -> None:
        (batch,) = arguments
        is_padding = not batch.tree.examples[0].completions
        self._tokens = None if is_padding else TokenInfo.of(batch.tree, policy.family.placeholder_ids, policy.device)

    def _cross_boundary(self, block: int, step: int, compress: bool, observe: bool, *call: Any) -> Any:
        if (tokens := self._tokens) is None:
            return None
        output = call[-1]
        hidden: Tensor = output if isinstance(output, Tensor) else output[0]
        sent = hidden.flatten(0, 1)
        received = self._codec(block, sent, tokens, step) if compress else sent
        with torch.no_grad():
            rows = sent[tokens.counted].float()
            if observe and self.projector:
                self.projector.observe(block, rows)
            if compress:
                lost, size = (received[tokens.counted] - rows).square().sum(-1), rows.square().sum(-1)
                for kind, chosen in (("visual", tokens.is_visual), ("text", ~tokens.is_visual)):
                    self.counts[f"error/{kind}"] += ((lost / size.clamp(min=1e-30)).sqrt() * chosen).sum()
                    self.counts[f"tokens/{kind}"] += chosen.sum()
        crossings = len(rows) * hidden.element_size() * (2 if torch.is_grad_enabled() else 1)  # forward and backward
        self.counts["bytes"] += crossings * (self._codec.sent_per_token if compress else self._width)
        self.counts["dense"] += crossings * self._width
        received = received.view_as(hidden)
        return received if isinstance(output, Tensor) else (received, *output[1:])
