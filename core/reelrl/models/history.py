"""The model's inputs for what follows a prompt, with any media that tools have put into it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reelrl.errors import InputError
from reelrl.models.cache import Prefix, prefix_cache, recorded_state
from reelrl.models.model import Policy
from reelrl.types import KINDS, Episode, Observation, Prompt


def padded(policy: Policy, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
    """Ids and loss mask, [B, T]. A sampled placeholder has no medium behind it: it is read as filler, without loss."""
    filler = policy.stop_ids[0]
    ids = pad_sequence([torch.tensor(episode.ids) for episode in episodes], True, filler).to(policy.device)
    mask = pad_sequence([torch.tensor(episode.mask) for episode in episodes], True).to(policy.device)
    stray = policy.is_placeholder(ids)
    for row, episode in enumerate(episodes):
        for seen in episode.shown:
            stray[row, seen.start : seen.end] = False
    return ids.masked_fill(stray, filler), mask & ~stray


def after_prefix(policy: Policy, prefix: Prefix, ids: Tensor, shown: Sequence[Sequence[Observation]]) -> dict[str, Any]:
    """The model's inputs for rows of ids [B, T] that go on from one prompt, each with its own observations."""
    positions = prefix.next_position + torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    features = []
    for row, observations in enumerate(shown):
        for seen in observations:
            features.append(policy.features(seen.encoded))
            # An observation starts and ends with text, so its positions are those that it has alone, shifted.
            own = policy.family.positions(policy.model, policy.without_pixels(seen.encoded.inputs))[..., 0, :]
            positions[..., row, seen.start : seen.end] = positions[..., row, seen.start, None] + own
            positions[..., row, seen.end :] += own.max() + 1 - own.shape[-1]
    return {"input_ids": ids, "position_ids": positions} | ({"mm_encoder_outputs": _join(features)} if features else {})


def extend(policy: Policy, prefix: Prefix, episode: Episode) -> Prefix:
    """The prefix for an episode's next turn. The prompt's own is left as it is."""
    inputs = after_prefix(policy, prefix, padded(policy, [episode])[0], [episode.shown])
    cache = prefix_cache(policy.model.config, prefix.state, 1, prefix.length, records=True)
    hidden, next_position = policy.hidden(**inputs, cache=cache), inputs["position_ids"][..., -1:] + 1
    return Prefix(recorded_state(cache), hidden[:, -1].clone(), next_position, prefix.length + len(episode.ids))


def whole_inputs(policy: Policy, prompt: Prompt, ids: Tensor, shown: Sequence[Observation]) -> dict[str, Any]:
    """The inputs for the plain path. With observations, `ids` is one row."""
    inputs: dict[str, Any] = _behind_copies(policy, prompt, ids)
    family = policy.family
    if shown and family.pixel_keys:  # the tower takes each part alone: their tiles may differ in size
        parts = [prompt, *(seen.encoded for seen in shown)]
        features = [part.features or family.features(policy.model, policy.on_device(part.inputs)) for part in parts]
        inputs = policy.without_pixels(inputs) | {"mm_encoder_outputs": _join(policy.on_device(features))}
    for seen in shown:
        for key, tensor in policy.without_pixels(seen.encoded.inputs).items():
            if key.endswith("token_type_ids"):
                types = inputs.setdefault(key, torch.zeros_like(inputs["input_ids"]))
                types[:, len(prompt) + seen.start : len(prompt) + seen.end] = tensor
            elif key != "input_ids":
                tensor = tensor.to(policy.model.dtype) if key.startswith("pixel_values") else tensor
                if key in inputs and inputs[key].shape[1:] != tensor.shape[1:]:
                    raise InputError(
                        f"this model's {key} for a tool's image can't be joined to the prompt's; "
                        "set rollout.max_turns=1, or use a Qwen or SmolVLM model"
                    )
                inputs[key] = torch.cat([inputs[key], tensor]) if key in inputs else tensor
    return inputs


def _behind_copies(policy: Policy, prompt: Prompt, replies: Tensor) -> dict[str, Tensor]:
    """The processor's output for each of B replies [B, T] behind its own copy of the prompt."""
    rows, length = replies.shape
    inputs = {}
    for key, tensor in policy.on_device(prompt.inputs).items():
        tensor = torch.cat([tensor] * rows)
        if key == "input_ids":
            tensor = torch.cat([tensor, replies], dim=1)
        elif key.endswith(("token_type_ids", "cross_attention_mask")):  # a reply is text, as the prompt's end is
            tensor = torch.cat([tensor, tensor[:, -1:].expand(-1, length, *tensor.shape[2:])], dim=1)
        inputs[key] = tensor.to(policy.model.dtype) if key.startswith("pixel_values") else tensor
    return inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}


def _join(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The tower's outputs, as one call on all the media would give them."""
    joined: dict[str, Any] = {}
    for kind in KINDS:
        if outputs := [part[kind] for part in parts if kind in part]:
            fields = {"pooler_output": [medium for output in outputs for medium in output.pooler_output]}
            if "deepstack_features" in outputs[0]:
                layers = zip(*(output.deepstack_features for output in outputs), strict=True)
                fields["deepstack_features"] = [[medium for part in layer for medium in part] for layer in layers]
            joined[kind] = type(outputs[0])(**fields)
    return joined
