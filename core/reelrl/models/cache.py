"""A prompt's cache that gradients flow through.

transformers' caches grow, and overwrite linear-attention states in place. That breaks autograd, and gives wrong
results when activation checkpointing runs a layer again. These layers leave their past as it is, and
can record the state that they reach beside it. So a pass can be repeated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer, get_layer_types_and_kwargs

# For each layer: keys and values [1, heads, P, dim], or a linear layer's convolution and recurrent states.
State = list[tuple[Tensor, Tensor]]
LINEAR = "linear_attention"


@dataclass(frozen=True)
class Prefix:
    """All that a reply needs of its prompt."""

    state: State
    last_hidden: Tensor  # [1, H], which predicts the reply's first token
    next_position: Tensor  # [..., 1, 1]
    length: int

    def with_each(self, change: Callable[[Tensor], Tensor]) -> "Prefix":
        """Of the tensors that gradients flow through."""
        state = [(change(first), change(second)) for first, second in self.state]
        return replace(self, state=state, last_hidden=change(self.last_hidden))


def layer_types(config: Any) -> list[str]:
    return get_layer_types_and_kwargs(config.get_text_config(decoder=True))[0]


def can_share(config: Any) -> bool:
    """Whether the model keeps all that it knows of a prompt in layers of the kinds below."""
    known = {"full_attention", "sliding_attention"} | ({LINEAR} if config.model_type.startswith("qwen3_5") else set())
    return set(layer_types(config)) <= known


def _each_row(state: Tensor, rows: int) -> Tensor:
    return state.expand(rows, *state.shape[1:])


class _Attention(DynamicLayer):
    def __init__(self, past: tuple[Tensor, Tensor] | None, rows: int, records: bool) -> None:
        super().__init__()
        self.records = records
        self.past = past and (_each_row(past[0], rows), _each_row(past[1], rows))
        self.recorded: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.past:
            keys, values = torch.cat([self.past[0], keys], dim=-2), torch.cat([self.past[1], values], dim=-2)
        if self.records:
            self.recorded = self.recorded or [keys, values]
        return keys, values

    def get_seq_length(self) -> int:
        return self.past[0].shape[-2] if self.past else 0


class _Linear(LinearAttentionLayer):
    def __init__(self, past: tuple[Tensor, Tensor] | None, rows: int, length: int, records: bool) -> None:
        super().__init__()
        self.reads, self.length, self.records = past is not None, length, records
        self.recorded: list[Tensor] = []
        self.record_past = True  # which also keeps the model off its in-place convolution
        if past:
            self.has_previous_state[0] = True
            self.conv_states[0], self.recurrent_states[0] = (_each_row(state, rows).contiguous() for state in past)

    def update_conv_state(self, inputs: Tensor, state_idx: int = 0, *, conv_kernel_size: int, **kwargs: Any) -> Tensor:
        if self.reads:
            inputs = torch.cat([self.conv_states[0], inputs], dim=-1)
        if self.records:
            tail = inputs[..., -conv_kernel_size:]
            self.recorded = self.recorded or [pad(tail, (conv_kernel_size - tail.shape[-1], 0)).clone()]
        return inputs

    def update_recurrent_state(self, state: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        if len(self.recorded) == 1:
            self.recorded.append(state)
        return state

    def get_seq_length(self) -> int:
        return self.length


def prefix_cache(config: Any, state: State | None = None, rows: int = 1, length: int = 0, records: bool = False) -> Any:
    """An empty cache that records a prompt, or one from which `rows` replies read the state of `length` tokens."""
    types = layer_types(config)
    pasts: Sequence[tuple[Tensor, Tensor] | None] = state or [None] * len(types)
    pairs, records = zip(types, pasts, strict=True), records or not state
    return Cache(
        [
            _Linear(past, rows, length, records) if kind == LINEAR else _Attention(past, rows, records)
            for kind, past in pairs
        ]
    )


def recorded_state(cache: Any) -> State:
    return [(layer.recorded[0], layer.recorded[1]) for layer in cache.layers]
