"""Run a context through the model once, a span at a time, and cache the state that its replies start from."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from reelrl.batching.tree import join_positions, span_positions
from reelrl.models.attention import LINEAR, layer_types
from reelrl.models.policy import Policy
from reelrl.types import Span

# An attention layer's keys and values [1, heads, T, D], or a linear layer's convolution and recurrent states.
LayerState = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class PrefixState:
    """A PrefixState holds the KV cache and the recurrent states after a context."""

    span: Span
    layers: list[LayerState]
    last_hidden: Tensor  # [1, H], which predicts the reply's first token


class PrefixCache:
    """The PrefixCache holds up to `budget` tokens of prompts, and as many of later turns, for one weight version.

    Beyond that budget it holds the prompt that it prefilled last, for a group that is spread over several batches.
    """

    def __init__(self, policy: Policy, budget: int) -> None:
        self._policy, self._budget = policy, budget
        self._states: dict[Span, PrefixState] = {}
        self._last_prompt: PrefixState | None = None

    def get(self, context: Span, in_use: Collection[Span]) -> PrefixState:
        """Return the state after `context`. Only what follows its longest cached prefix is run.

        To make room, states that none of the contexts `in_use` starts from are evicted.
        """
        path = context.path
        state = self._longest_prefix(path) or self._store(self._prefill_prompt(path[0]), in_use)
        if later := [span for span in path if span.start >= state.span.end]:
            state = self._store(prefill(self._policy, state, later), in_use)
        return state

    def clear(self) -> None:
        self._states, self._last_prompt = {}, None

    def _prefill_prompt(self, prompt: Span) -> PrefixState:
        if not self._last_prompt or self._last_prompt.span != prompt:
            self._last_prompt = None  # free its memory before the prefill
            self._last_prompt = prefill(self._policy, None, [prompt])
        return self._last_prompt

    def _longest_prefix(self, path: list[Span]) -> PrefixState | None:
        return next((self._states[span] for span in reversed(path) if span in self._states), None)

    def _store(self, state: PrefixState, in_use: Collection[Span]) -> PrefixState:
        if state.span.end > self._budget:
            return state
        self._states[state.span] = state
        if self._is_over_budget():
            paths = [context.path for context in in_use]
            needed = {path[0] for path in paths} | {found.span for found in map(self._longest_prefix, paths) if found}
            self._states = {span: cached for span, cached in self._states.items() if span in needed}
        if self._is_over_budget():
            del self._states[state.span]
        return state

    def _is_over_budget(self) -> bool:
        prompts = sum(span.end for span in self._states if not span.parent)
        return max(prompts, sum(span.end for span in self._states) - prompts) > self._budget


def prefill(policy: Policy, past: PrefixState | None, spans: list[Span]) -> PrefixState:
    """Run the spans that follow `past`, which stays as it is, since other samples continue from it too."""
    kinds = layer_types(policy.model.config)
    pasts = past.layers if past else [None] * len(kinds)
    layers = [
        _LinearLayer(state, spans[0].start) if kind == LINEAR else _AttentionLayer(state)
        for kind, state in zip(kinds, pasts, strict=True)
    ]
    ids = torch.tensor([[token for span in spans for token in span.tokens]])
    positions = join_positions([span_positions(span) for span in spans])
    placed = [(span.start - spans[0].start, span) for span in spans]
    hidden = policy.run_decoder(ids, positions[:, None], placed, cache=Cache(layers))
    return PrefixState(spans[-1], [(layer.final[0], layer.final[1]) for layer in layers], hidden[:, -1].clone())


class _AttentionLayer(DynamicLayer):
    """This cache layer reads a past state, and records the new one beside it."""

    def __init__(self, past: LayerState | None) -> None:
        super().__init__()
        self._past = past
        self.final: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._past:
            keys, values = torch.cat([self._past[0], keys], dim=-2), torch.cat([self._past[1], values], dim=-2)
        self.final = [keys, values]
        return keys, values

    def get_seq_length(self) -> int:
        return self._past[0].shape[-2] if self._past else 0


class _LinearLayer(LinearAttentionLayer):
    """This cache layer does the same for a recurrent layer, whose state transformers would overwrite in place."""

    def __init__(self, past: LayerState | None, length: int) -> None:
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
