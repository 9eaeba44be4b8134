"""Decode many samples of several prompts together, a token at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer

from reelrl.models.attention import PREFIX_SDPA
from reelrl.models.cache import LINEAR, Prefix, layer_types
from reelrl.models.model import Policy

# Their attention is a plain softmax, and gets the model's keywords.
PLAIN_ATTENTION = ("llama", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_5_text")
GROWTH = 128  # tokens


class Decoder:
    """`copies[i]` samples go on from prefix i."""

    def __init__(self, policy: Policy, prefixes: Sequence[Prefix], copies: Sequence[int]) -> None:
        self._policy, config, device = policy, policy.model.config, policy.device
        owners = torch.tensor([i for i, count in enumerate(copies) for _ in range(count)], device=device)
        self.logits = policy.head.logits(torch.cat([prefix.last_hidden for prefix in prefixes]))[owners]
        self._positions = torch.cat([prefix.next_position for prefix in prefixes], dim=-2)[..., owners, :]
        lengths = torch.tensor([prefix.length for prefix in prefixes], device=device)
        visible = torch.arange(int(lengths.max()), 0, -1, device=device) <= lengths[:, None]
        self._shared = SharedPrompts(owners, visible) if max(copies) > 1 and _can_share(policy) else None
        self._visible, self._cache = visible[owners], DynamicCache(config=config)
        for index, kind in enumerate(layer_types(config)):
            first, second = (_stacked(own) for own in zip(*(prefix.state[index] for prefix in prefixes), strict=True))
            if kind == LINEAR:
                self._cache.update_conv_state(first[owners], index)
                self._cache.update_recurrent_state(second[owners], index)
            elif self._shared:
                self._shared.layers[index], self._cache.layers[index] = (first, second), _Replies()
            else:
                self._cache.update(first[owners], second[owners], index)

    @torch.inference_mode()
    def keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._positions, self._visible = self._positions[..., rows, :], self._visible[rows]
        if self._shared:
            self._shared.keep(rows)

    @torch.inference_mode()
    def advance(self, tokens: Tensor) -> None:
        if self._shared:
            past: dict[str, Any] = {"shared_prompts": self._shared}
        else:
            self._visible = pad(self._visible, (0, 1), value=True)
            past = {"attention_mask": self._visible}
        hidden = self._policy.hidden(input_ids=tokens[:, None], position_ids=self._positions, cache=self._cache, **past)
        self.logits, self._positions = self._policy.head.logits(hidden[:, 0]), self._positions + 1


def _can_share(policy: Policy) -> bool:
    """Below float32, the fused kernels keep the scores more exactly than `SharedPrompts` would."""
    config = policy.model.get_decoder().config
    return (
        policy.model.dtype == torch.float32
        and config._attn_implementation == PREFIX_SDPA
        and config.model_type in PLAIN_ATTENTION
        and "sliding_attention" not in layer_types(config)
    )


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Shorter prompts are padded on the left."""
    longest = max(tensor.shape[-2] for tensor in tensors)
    return tensors[0] if len(tensors) == 1 else torch.cat([pad(t, (0, 0, longest - t.shape[-2], 0)) for t in tensors])


class _Replies(DynamicLayer):
    """The keys and values of the replies alone, with room to grow in place."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[Tensor] = []
        self._length = 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._length % GROWTH == 0:
            self._buffers = [pad(b, (0, 0, 0, GROWTH)) for b in self._buffers or (keys[:, :, :0], values[:, :, :0])]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, self._length] = new[:, :, 0]
        self._length += 1
        return self._buffers[0][:, :, : self._length], self._buffers[1][:, :, : self._length]

    def get_seq_length(self) -> int:
        return self._length

    def reorder_cache(self, rows: Tensor) -> None:
        self._buffers = [buffer[rows] for buffer in self._buffers]


class SharedPrompts:
    """One copy of each prompt's keys and values, which all its samples read in one product.

    Shapes: B samples, G prompts of P tokens with up to N samples each, K key heads of Q queries each, D channels.
    """

    def __init__(self, owners: Tensor, visible: Tensor) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # [G, K, P, D]
        self._hidden = None if visible.all() else ~visible[:, None, None]
        self._arrange(owners)

    def _arrange(self, owners: Tensor) -> None:
        counts = owners.bincount()
        self._owners, self._grid = owners, (len(counts), int(counts.max()))
        places = torch.arange(len(owners), device=owners.device) - (counts.cumsum(0) - counts)[owners]
        self._slots = None if counts.min() == counts.max() else owners * self._grid[1] + places

    def keep(self, rows: Tensor) -> None:
        alive, owners = self._owners[rows].unique(return_inverse=True)
        if len(alive) < self._grid[0]:
            self.layers = {index: (keys[alive], values[alive]) for index, (keys, values) in self.layers.items()}
            self._hidden = None if self._hidden is None else self._hidden[alive]
        self._arrange(owners)

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """[B, K, Q, X] -> [G, K, N * Q, X]"""
        if self._slots is not None:
            rows = rows.new_zeros(self._grid[0] * self._grid[1], *rows.shape[1:]).index_copy_(0, self._slots, rows)
        return rows.unflatten(0, self._grid).transpose(1, 2).flatten(2, 3)

    def _by_sample(self, grid: Tensor) -> Tensor:
        rows = grid.unflatten(2, (self._grid[1], -1)).transpose(1, 2).flatten(0, 1)
        return rows if self._slots is None else rows[self._slots]

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """From a query [B, K * Q, 1, D], and the replies' keys and values [B, K, T, D], to [B, 1, K * Q, D]."""
        prompt_keys, prompt_values = self.layers[layer]
        query = (query * scale).reshape(*keys.shape[:2], -1, query.shape[-1])
        scores = self._by_prompt(query) @ prompt_keys.mT
        if self._hidden is not None:
            scores.masked_fill_(self._hidden, -torch.inf)
        weights = torch.cat([self._by_sample(scores), query @ keys.mT], -1).softmax(-1)
        on_prompt, on_reply = weights.split([prompt_keys.shape[2], keys.shape[2]], -1)
        output = self._by_sample(self._by_prompt(on_prompt) @ prompt_values) + on_reply @ values
        return output.flatten(1, 2)[:, None]
