"""Run the part of a context that is not cached through the model, in chunks of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from reelrl.batching.tree import join_positions, span_positions
from reelrl.engines.cached_attention import PrefillAttention
from reelrl.engines.kv_cache import Extent, KVCache
from reelrl.models.attention import LINEAR, layer_types
from reelrl.models.policy import Policy
from reelrl.types import Span

CHUNK = 8192  # tokens in one pass

# The convolution's and the delta rule's state [rows, ...] in each recurrent layer, by the layer's index.
RecurrentStates = dict[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Prefix:
    """A Prefix is what the model has computed for the first tokens of a context."""

    extents: list[Extent] = field(default_factory=list)
    states: RecurrentStates = field(default_factory=dict)
    last_hidden: Tensor | None = None  # [1, H], which predicts the next token; only a prefill keeps it

    @property
    def length(self) -> int:
        return sum(extent.length for extent in self.extents)


def prefill(policy: Policy, cache: KVCache, past: Prefix, context: Span) -> Prefix:
    """Run the tokens of `context` that follow `past`, and hold slots for them. `past` stays as it is."""
    extents, states, end = past.extents + cache.allocate(context.end - past.length), past.states, past.length
    slots = policy.to_device(torch.cat([torch.arange(extent.start, extent.end) for extent in extents]))
    kinds = layer_types(policy.model.config)
    for inputs, positions in _chunks(policy, [span for span in context.path if span.end > end], end):
        layers = {i: _RecordingLayer(states.get(i), end) for i, kind in enumerate(kinds) if kind == LINEAR}
        end += positions.shape[-1]
        hidden = run_cached(policy, inputs, positions, PrefillAttention(policy, cache, slots[:end]), layers)
        states = {index: (layer.final[0], layer.final[1]) for index, layer in layers.items()}
    return Prefix(extents, states, hidden)


def run_cached(
    policy: Policy, inputs: dict[str, Any], positions: Tensor, attention: Any, recurrent: dict[int, Any]
) -> Tensor:
    """Run the language model at positions [axes, B, T], and return the last token's output [B, H].

    `attention` stores and reads the keys and values, and `recurrent` has a cache layer for each recurrent layer.
    """
    decoder = policy.model.get_decoder()
    count = decoder.config.num_hidden_layers
    output = decoder(
        **inputs,
        position_ids=policy.family.position_ids(positions),
        attention_mask=positions.new_empty(1, 1, 1, 1, dtype=torch.bool),  # so that transformers builds none
        custom_attention=attention,
        cache=Cache([recurrent.get(index) or _EmptyLayer() for index in range(count)]) if recurrent else None,
        use_cache=bool(recurrent),
    )
    return output.last_hidden_state[:, -1].clone()


def _chunks(policy: Policy, spans: Sequence[Span], start: int) -> Iterator[tuple[dict[str, Any], Tensor]]:
    """Yield the language model's inputs and positions for the spans' tokens from `start` on."""
    first = spans[0].start
    ids = torch.tensor([[token for span in spans for token in span.tokens]])
    ids, positions = policy.to_device((ids, join_positions([span_positions(span) for span in spans])))
    inputs: dict[str, Any] = {"input_ids": ids}
    if placed := [(span.start - first, span, policy.features(span.media)) for span in spans if span.media]:
        inputs = policy.family.embed_media(policy.model.get_input_embeddings()(ids), placed)
    places, deepstack = inputs.pop("visual_pos_masks", None), inputs.pop("deepstack_visual_embeds", None)
    if deepstack:  # to count a chunk's placeholders would be a host read, so its text gets features of zero
        feature_at = torch.full_like(ids[0], -1).index_copy_(0, places, torch.arange(len(places), device=ids.device))
    for begin in range(start - first, ids.shape[1], CHUNK):
        chunk: dict[str, Any] = {name: tensor[:, begin : begin + CHUNK] for name, tensor in inputs.items()}
        if deepstack:
            index = feature_at[begin : begin + CHUNK]
            chunk["visual_pos_masks"] = torch.arange(len(index), device=ids.device)
            chunk["deepstack_visual_embeds"] = [layer[index].masked_fill_(index[:, None] < 0, 0) for layer in deepstack]
        yield chunk, positions[:, None, begin : begin + CHUNK]


class _EmptyLayer(DynamicLayer):
    """This cache layer keeps nothing, and stands for an attention layer between recurrent ones."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


class _RecordingLayer(LinearAttentionLayer):
    """This cache layer records a new recurrent state beside the past one, which transformers would overwrite."""

    def __init__(self, past: tuple[Tensor, Tensor] | None, length: int) -> None:
        super().__init__()
        self._past, self._length = past, length
        self.final: list[Tensor] = []
        self.record_past = True  # which keeps the model off its in-place convolution
        if past:
            self.has_previous_state[0] = True
            self.conv_states[0], self.recurrent_states[0] = past

    def update_conv_state(self, inputs: Tensor, state_idx: int = 0, *, conv_kernel_size: int, **kwargs: Any) -> Tensor:
        if self._past:
            inputs = torch.cat([self._past[0], inputs], dim=-1)
        tail = inputs[..., -conv_kernel_size:]
        self.final = [pad(tail, (conv_kernel_size - tail.shape[-1], 0)).clone()]
        return inputs

    def update_recurrent_state(self, state: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        self.final.append(state)
        return state

    def get_seq_length(self) -> int:
        return self._length
