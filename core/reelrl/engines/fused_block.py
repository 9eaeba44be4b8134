"""Decode through a Llama-shaped block on a CPU with few operations.

With one token in each row, all but the four matrix products work on tiny tensors, and so their time is that of calling
them. These blocks compute what transformers' own do, up to rounding, in fewer calls.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

Product = Callable[[Tensor], Tensor]
LLAMA_SHAPED = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3VLText")}


def fused_blocks(decoder: Any, products: Mapping[nn.Module, Product]) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return a new forward pass for each block that has this shape, no adapters, and all its weights in `products`.

    `products` has each joined product under its first layer.
    """
    forwards, rotation = dict[nn.Module, Callable[..., Tensor]](), _Rotation()
    for block in decoder.modules():
        if type(block).__name__ in LLAMA_SHAPED and decoder.config.hidden_act == "silu":
            firsts = block.self_attn.q_proj, block.self_attn.o_proj, block.mlp.gate_proj, block.mlp.down_proj
            has_adapters = any(hasattr(layer, "base_layer") for layer in block.modules())
            if not has_adapters and all(layer in products for layer in firsts):
                forwards[block] = _FusedBlock(block, [products[layer] for layer in firsts], rotation).forward
    return forwards


class _Norm:
    """A _Norm is RMSNorm, written as  x * weight * sqrt(N) / hypot(|x|, sqrt(N * epsilon))  for N channels."""

    def __init__(self, norm: Any, weight: Tensor) -> None:
        size = weight.shape[-1]
        self._gain = weight.detach().float() * math.sqrt(size)
        self._floor = torch.tensor(math.sqrt(size * norm.variance_epsilon))

    def __call__(self, inputs: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32).hypot_(self._floor)
        outputs = (inputs / length).mul_(self._gain)
        return outputs if outputs.dtype == inputs.dtype else outputs.to(inputs.dtype)


class _Rotation:
    """The _Rotation applies rotary positions. It prepares their cosines and sines once for all blocks of a step."""

    _given: tuple[Tensor, Tensor] | None = None

    def __call__(self, heads: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
        """Rotate heads [B, N, 2, D / 2] by the model's own cosines and sines [B, 1, D]."""
        if position_embeddings is not self._given:
            self._given = position_embeddings
            self._cos, sin = (part.unflatten(-1, (2, -1)) for part in position_embeddings)
            self._sin = sin * sin.new_tensor([[-1], [1]])
        return heads.flip(2).mul_(self._sin).addcmul_(heads, self._cos)


class _FusedBlock:
    """A _FusedBlock runs one transformer block, attention and MLP, for one new token in each row."""

    def __init__(self, block: Any, products: list[Product], rotation: _Rotation) -> None:
        attention, config = block.self_attn, block.self_attn.config
        self._own_forward, self._rotate = block.forward, rotation
        self._qkv, self._output, self._gate_up, self._down = products
        self._index, self._scale, self._head_size = attention.layer_idx, attention.scaling, attention.head_dim
        self._heads = [config.num_attention_heads, config.num_key_value_heads]
        self._norms = [_Norm(norm, norm.weight) for norm in (block.input_layernorm, block.post_attention_layernorm)]
        self._head_norm = None
        if hasattr(attention, "q_norm"):  # Qwen3 normalises each head of the queries and the keys
            weights = zip((attention.q_norm.weight, attention.k_norm.weight), self._heads, strict=True)
            self._head_norm = _Norm(attention.q_norm, torch.cat([weight.expand(n, -1) for weight, n in weights]))

    def forward(self, hidden: Tensor, **options: Any) -> Tensor:
        """Map [B, 1, H] to the same shape. Longer inputs take the block's own forward pass."""
        if hidden.shape[1] > 1:
            return self._own_forward(hidden, **options)
        rows, size, (before_attention, before_mlp) = hidden.shape[0], self._head_size, self._norms
        heads = self._qkv(before_attention(hidden)).view(rows, -1, 1, size)
        rotated, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norm:
            rotated = self._head_norm(rotated.squeeze(2))
        rotated = self._rotate(rotated.view(rows, -1, 2, size // 2), options["position_embeddings"])
        query, key = rotated.view(rows, -1, 1, size).split_with_sizes(self._heads, 1)
        attended = options["custom_attention"].attend(self._index, query, key, value, self._scale)
        hidden = self._output(attended.view(rows, 1, -1)).add_(hidden)
        gate, up = self._gate_up(before_mlp(hidden)).chunk(2, -1)
        return self._down(silu(gate).mul_(up)).add_(hidden)
