"""Decode many samples of several prompts together, a token at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer

from reelrl.engines.prefix_cache import PrefixState
from reelrl.models.attention import LINEAR, SLIDING, layer_types
from reelrl.models.policy import Policy

# These models use plain softmax attention, and pass their keyword arguments on to it.
PLAIN_ATTENTION = ("llama", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_5_text")
GROWTH = 128  # tokens by which the replies' KV cache grows at a time


class Decoder:
    """The Decoder holds the KV cache of one batch, and never waits for the device."""

    def __init__(self, policy: Policy, prefixes: Sequence[PrefixState], copies: Sequence[int]) -> None:
        """Start `copies[i]` samples from prefix i."""
        self._policy, config = policy, policy.model.config
        on_host = torch.tensor([i for i, count in enumerate(copies) for _ in range(count)])
        lengths, positions = torch.tensor([(prefix.span.end, prefix.span.next_position) for prefix in prefixes]).T
        visible = torch.arange(int(lengths.max()), 0, -1) <= lengths[:, None]
        self._shared = (
            SharedPrompts(on_host, visible, policy.device) if max(copies) > 1 and _can_share(policy) else None
        )
        self._is_padded = not visible.all()
        owners, visible, self._positions = policy.to_device((on_host, visible, positions[on_host]))
        self.logits = policy.head.logits(torch.cat([prefix.last_hidden for prefix in prefixes]))[owners]
        self._visible, self._cache = visible[owners], DynamicCache(config=config)
        for index, kind in enumerate(layer_types(config)):
            first, second = (_stacked(own) for own in zip(*(prefix.layers[index] for prefix in prefixes), strict=True))
            if kind == LINEAR:
                self._cache.update_conv_state(first[owners], index)
                self._cache.update_recurrent_state(second[owners], index)
            elif self._shared:
                self._shared.layers[index], self._cache.layers[index] = (first, second), _ReplyCache()
            else:
                self._cache.update(first[owners], second[owners], index)

    @torch.inference_mode()
    def keep(self, rows: list[int]) -> Tensor:
        """Drop all samples but those in `rows`, and return that index on the device."""
        index = self._policy.to_device(on_host := torch.tensor(rows))
        self._cache.reorder_cache(index)
        self._positions, self._visible = self._positions[index], self._visible[index]
        if self._shared:
            self._shared.keep(on_host)
        return index

    @torch.inference_mode()
    def advance(self, tokens: Tensor) -> None:
        """Feed each sample its next token, and compute `logits` for the one after."""
        past: dict[str, Any] = {"cache": self._cache}
        if self._shared:
            past["custom_attention"] = self._shared
        elif self._is_padded:
            past["attention_mask"] = self._visible = pad(self._visible, (0, 1), value=True)
        hidden = self._policy.run_decoder(tokens[:, None], self._positions[None, :, None], **past)
        self.logits, self._positions = self._policy.head.logits(hidden[:, 0]), self._positions + 1


def _can_share(policy: Policy) -> bool:
    """Return whether to use `SharedPrompts`. Below float32, the fused kernels keep the scores more exactly."""
    config = policy.model.get_decoder().config
    return policy.dtype == torch.float32 and config.model_type in PLAIN_ATTENTION and SLIDING not in layer_types(config)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack the prompts' states, with the shorter ones padded on the left."""
    longest = max(tensor.shape[-2] for tensor in tensors)
    return tensors[0] if len(tensors) == 1 else torch.cat([pad(t, (0, 0, longest - t.shape[-2], 0)) for t in tensors])


class _ReplyCache(DynamicLayer):
    """This cache layer holds the keys and values of the replies alone, with room to grow in place."""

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
    """SharedPrompts holds one copy of each prompt's keys and values, which all its samples read in one product.

    Shapes: B samples, G prompts of P tokens with up to N samples each, K key heads of Q queries each, D channels.
    """

    def __init__(self, owners: Tensor, visible: Tensor, device: torch.device) -> None:
        """Take each sample's prompt [B], and which places of each prompt are not padding [G, P], both on the CPU."""
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # [G, K, P, D]
        self._device = device
        self._padding = None if visible.all() else (~visible[:, None, None]).to(device, non_blocking=True)
        self._arrange(owners)

    def _arrange(self, owners: Tensor) -> None:
        counts = owners.bincount()
        self._owners, self._grid = owners, (len(counts), int(counts.max()))
        slots = owners * self._grid[1] + torch.arange(len(owners)) - (counts.cumsum(0) - counts)[owners]
        self._slots = None if counts.min() == counts.max() else slots.to(self._device, non_blocking=True)

    def keep(self, rows: Tensor) -> None:
        """Drop all samples but these, and the prompts that no sample is left for."""
        alive, owners = self._owners[rows].unique(return_inverse=True)
        if len(alive) < self._grid[0]:
            alive = alive.to(self._device, non_blocking=True)
            self.layers = {index: (keys[alive], values[alive]) for index, (keys, values) in self.layers.items()}
            self._padding = None if self._padding is None else self._padding[alive]
        self._arrange(owners)

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """Reshape [B, K, Q, X] to [G, K, N * Q, X]."""
        if self._slots is not None:
            rows = rows.new_zeros(self._grid[0] * self._grid[1], *rows.shape[1:]).index_copy_(0, self._slots, rows)
        return rows.unflatten(0, self._grid).transpose(1, 2).flatten(2, 3)

    def _by_sample(self, grid: Tensor) -> Tensor:
        rows = grid.unflatten(2, (self._grid[1], -1)).transpose(1, 2).flatten(0, 1)
        return rows if self._slots is None else rows[self._slots]

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Map a query [B, K * Q, 1, D], and the replies' keys and values [B, K, T, D], to [B, 1, K * Q, D]."""
        prompt_keys, prompt_values = self.layers[layer]
        query = (query * scale).reshape(*keys.shape[:2], -1, query.shape[-1])
        scores = self._by_prompt(query) @ prompt_keys.mT
        if self._padding is not None:
            scores.masked_fill_(self._padding, -torch.inf)
        weights = torch.cat([self._by_sample(scores), query @ keys.mT], -1).softmax(-1)
        on_prompt, on_reply = weights.split([prompt_keys.shape[2], keys.shape[2]], -1)
        output = self._by_sample(self._by_prompt(on_prompt) @ prompt_values) + on_reply @ values
        return output.flatten(1, 2)[:, None]
