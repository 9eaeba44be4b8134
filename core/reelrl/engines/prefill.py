"""Run the part of a context that is not cached through the model, in chunks of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from reelrl.batching.tree import join_positions, span_positions
from reelrl.engines.cached_attention import PrefillAttention
from reelrl.engines.kv_cache import Extent, KVCache
from reelrl.models.policy import Policy
from reelrl.models.tree_recurrence import ContinuedRecurrence, RecurrentStates
from reelrl.types import Span

CHUNK = 8192  # tokens in one pass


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
    for inputs, positions in _chunks(policy, [span for span in context.path if span.end > end], end):
        end += positions.shape[-1]
        recurrence = ContinuedRecurrence(states, positions.shape[-1], policy.device, policy.kernels)
        layers = {"custom_attention": PrefillAttention(policy, cache, slots[:end]), "tree_recurrence": recurrence}
        hidden, states = policy.run_decoder(inputs, positions, **layers)[:, -1].clone(), recurrence.states
    return Prefix(extents, states, hidden)


def _chunks(policy: Policy, spans: Sequence[Span], start: int) -> Iterator[tuple[dict[str, Any], Tensor]]:
    """Yield the language model's inputs and positions for the spans' tokens from `start` on."""
    first = spans[0].start
    ids = torch.tensor([[token for span in spans for token in span.tokens]])
    ids, positions = policy.to_device((ids, join_positions([span_positions(span) for span in spans])))
    inputs: dict[str, Any] = {"input_ids": ids}
    if placed := [(span.start - first, span) for span in spans if span.media]:
        inputs = policy.embed_media(ids, placed)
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
