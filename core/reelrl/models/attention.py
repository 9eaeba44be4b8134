"""SDPA for replies that attend to a cached prompt, without a [T, P + T] mask.

transformers builds that mask whenever queries follow a cache. At 16k + 16k tokens it takes 2 GB for each row of
each layer, and on CUDA it rules out the flash kernel. Here the mask is left out where it is only causal.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

PREFIX_SDPA = "reelrl_sdpa"
MASK_ELEMENTS = 1 << 24  # the CPU kernel needs a real mask; queries go in blocks that keep it this small


def _mask(**arguments: Any) -> Tensor | None:
    is_causal = arguments.get("mask_function") is causal_mask_function and arguments.get("attention_mask") is None
    return None if is_causal and arguments.get("allow_is_causal_skip", True) else sdpa_mask(**arguments)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if shared := options.get("shared_prompts"):
        return shared.attend(module.layer_idx, query, key, value, options["scaling"]), None
    queries, keys = query.shape[2], key.shape[2]
    if attention_mask is not None or queries in (1, keys):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling")
    if query.is_cuda:
        key, value = (repeat_kv(states, query.shape[1] // states.shape[1]) for states in (key, value))
        output = scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys), scale=scale)
    elif queries * keys <= MASK_ELEMENTS:
        output = _block(query, key, value, keys - queries, scale)
    else:
        size = max(1, MASK_ELEMENTS // keys)
        blocks = [
            checkpoint(_block, block, key, value, keys - queries + i * size, scale, use_reentrant=False)
            for i, block in enumerate(query.split(size, dim=2))
        ]
        output = torch.cat(blocks, dim=2)
    return output.transpose(1, 2).contiguous(), None


def _block(query: Tensor, key: Tensor, value: Tensor, start: int, scale: float | None) -> Tensor:
    """Causal attention for the queries whose first is token number `start`."""
    end = start + query.shape[2]
    mask = query.new_full((query.shape[2], end), -torch.inf).triu_(start + 1)
    return scaled_dot_product_attention(query, key[:, :, :end], value[:, :, :end], mask, scale=scale, enable_gqa=True)


AttentionInterface.register(PREFIX_SDPA, _attention)
AttentionMaskInterface.register(PREFIX_SDPA, _mask)
