"""Build the inputs of the model's own forward pass, in which each sample runs whole, behind its own prompt."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from reelrl.errors import InputError
from reelrl.models.features import Features
from reelrl.types import KINDS, Span

if TYPE_CHECKING:
    from reelrl.models.policy import Policy


def unshared_inputs(policy: "Policy", spans: Sequence[Span], ids: Tensor) -> dict[str, Any]:
    """Return the inputs for rows of ids [B, T] that all start with `spans`. With media after the prompt, B is 1."""
    prompt, *later = spans
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    # The tower takes each span alone, because their tiles may differ in size.
    needs_features = any(span.media for span in later) or (prompt.media and prompt.media.features)
    for key, tensor in _media_inputs(policy, prompt, with_pixels=not needs_features).items():
        tensor = torch.cat([tensor] * len(ids))
        if key.endswith(("token_type_ids", "cross_attention_mask")):  # a reply is text, as the prompt's end is
            tensor = torch.cat([tensor, tensor[:, -1:].expand(-1, ids.shape[1] - prompt.end, *tensor.shape[2:])], dim=1)
        inputs[key] = tensor
    for span in later:
        for key, tensor in _media_inputs(policy, span, with_pixels=False).items():
            if key.endswith("token_type_ids"):
                inputs.setdefault(key, torch.zeros_like(ids))[:, span.start : span.end] = tensor
            else:
                inputs[key] = _append(key, inputs[key], tensor) if key in inputs else tensor
    if policy.family.pixel_keys and needs_features:
        inputs["mm_encoder_outputs"] = _join([policy.features(span.media) for span in spans if span.media])
    return inputs


def _media_inputs(policy: "Policy", span: Span, with_pixels: bool) -> dict[str, Tensor]:
    inputs = span.media.inputs if span.media else {}
    wanted = {key: tensor for key, tensor in inputs.items() if with_pixels or key not in policy.family.pixel_keys}
    inputs = policy.family.normalise(policy.to_device(wanted))
    return {key: value.to(policy.dtype) if key.startswith("pixel_values") else value for key, value in inputs.items()}


def _append(key: str, earlier: Tensor, tensor: Tensor) -> Tensor:
    if earlier.shape[1:] != tensor.shape[1:]:
        raise InputError(
            f"this model's {key} for a tool's image can't be joined to the prompt's; "
            "set rollout.max_turns=1, or use a Qwen or SmolVLM model"
        )
    return torch.cat([earlier, tensor])


def _join(parts: Sequence[Features]) -> dict[str, Any]:
    """Join the tower's outputs as one call on all the media would give them."""
    joined: dict[str, Any] = {}
    for kind in KINDS:
        if outputs := [part[kind] for part in parts if kind in part]:
            fields = {"pooler_output": [medium for output in outputs for medium in output.pooler_output]}
            if "deepstack_features" in outputs[0]:
                layers = zip(*(output.deepstack_features for output in outputs), strict=True)
                fields["deepstack_features"] = [[medium for part in layer for medium in part] for layer in layers]
            joined[kind] = type(outputs[0])(**fields)
    return joined
