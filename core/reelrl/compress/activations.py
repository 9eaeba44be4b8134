"""Simulate compressed pipeline parallelism: apply a codec between the stages, and count its error and its bytes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reelrl.batching.micro_batch import MicroBatch
from reelrl.compress.boundaries import Codec, stage_boundaries
from reelrl.compress.mask import Mask
from reelrl.compress.projector import Projector
from reelrl.compress.quantizer import Quantizer
from reelrl.compress.token_info import TokenInfo
from reelrl.config.schema import ActivationSettings
from reelrl.errors import InputError
from reelrl.models.policy import Policy

DEFAULT_RANK_FRACTION = 0.05  # of the hidden size


class ActivationCompression:
    """ActivationCompression installs forward hooks on the blocks that end a stage."""

    def __init__(self, policy: Policy, settings: ActivationSettings) -> None:
        self._width = width = policy.model.config.get_text_config().hidden_size
        self._boundaries = stage_boundaries(len(policy.blocks), settings.pp_size)
        if not self._boundaries:
            raise InputError("a model with one block has no pipeline stages; set compress.activations.method=none")
        self.projector = None
        if settings.method == "powersgd":
            if (rank := settings.rank or max(1, round(DEFAULT_RANK_FRACTION * width))) > width:
                raise InputError(f"compress.activations.rank is {rank}, above the hidden size; give at most {width}")
            self.projector = Projector(self._boundaries, width, rank, settings.seed, policy.device)
        self._codec: Codec = self.projector or (
            Quantizer(settings, width, policy.device) if settings.method == "quantize" else Mask(settings, width)
        )
        self._chosen_tokens = settings.tokens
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
        """Prepare for a micro-batch's forward pass. A padding micro-batch is neither compressed nor counted."""
        (batch,) = arguments
        is_padding = not batch.tree.examples[0].completions
        self._tokens = None if is_padding else TokenInfo.of(batch, policy.family.placeholder_ids, policy.device)

    def _cross_boundary(self, block: int, step: int, compress: bool, observe: bool, *call: Any) -> Any:
        """Replace a block's output with what the next stage would receive, and update the counts."""
        if (tokens := self._tokens) is None:
            return None
        output = call[-1]
        hidden: Tensor = output if isinstance(output, Tensor) else output[0]
        sent = hidden.flatten(0, 1)
        received = self._codec(block, sent, tokens, step) if compress else sent
        is_chosen = {"text": ~tokens.is_visual, "visual": tokens.is_visual}.get(self._chosen_tokens)
        if is_chosen is not None:
            received = torch.where(is_chosen[:, None], received, sent)
        with torch.no_grad():
            rows, is_visual = sent[tokens.counted].float(), tokens.is_visual[tokens.counted]
            is_coded = None if is_chosen is None else is_chosen[tokens.counted]
            if observe and self.projector:
                self.projector.observe(block, rows if is_coded is None else rows * is_coded[:, None])
            if compress:
                squared_error = (received[tokens.counted] - rows).square().sum(-1)
                relative_error = (squared_error / rows.square().sum(-1).clamp(min=1e-30)).sqrt()
                for kind, chosen in (("visual", is_visual), ("text", ~is_visual)):
                    self.counts[f"error/{kind}"] += (relative_error * chosen).sum()
                    self.counts[f"tokens/{kind}"] += chosen.sum()
        directions = 2 if torch.is_grad_enabled() else 1  # the gradient crosses the boundary too
        whole = self._width * hidden.element_size()
        saved = (whole - self._codec.bytes_per_token(hidden.element_size())) * compress
        coded = len(rows) if is_coded is None else is_coded.sum(dtype=torch.float64)
        self.counts["bytes"] += directions * (len(rows) * whole - coded * saved)
        self.counts["dense"] += directions * len(rows) * whole
        received = received.view_as(hidden)
        return received if isinstance(output, Tensor) else (received, *output[1:])
