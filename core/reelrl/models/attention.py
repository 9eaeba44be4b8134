"""The attention function that a language model gets on the shared-prefix path, registered with transformers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

SHARED_PREFIX_ATTENTION = "reelrl_sdpa"
LINEAR, SLIDING = "linear_attention", "sliding_attention"
MASK_ELEMENTS = 1 << 24  # queries go in blocks that keep a mask about this small


def layer_types(config: Any) -> list[str]:
    """Return the kind of attention in each of the language model's layers."""
    return get_layer_types_and_kwargs(config.get_text_config(decoder=True))[0]


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Run SDPA with grouped key heads, and an additive mask. Without a mask it is causal."""
    # On a GPU, only flash attention takes grouped heads. Where it can't run, SDPA would compute all scores at once.
    is_grouped = query.is_cpu or (mask is None and query.dtype != torch.float32)
    if not is_grouped:
        key, value = (repeat_kv(states, query.shape[1] // states.shape[1]) for states in (key, value))
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    )


class BranchAttention(torch.autograd.Function):
    """BranchAttention lets a run of tokens attend causally to itself, and to all its ancestors, on a CPU.

    That takes two calls of flash attention and no mask. Their outputs are merged by their log-sum-exps.
    """

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, *layout: Any) -> Tensor:
        """Take the run's queries, all keys and values, the ancestors' indices, the run's start and the scale."""
        ancestors, start, scale = context.layout = layout
        flash, own = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, slice(start, start + query.shape[2])
        far, far_sum = flash(query, key.index_select(2, ancestors), value.index_select(2, ancestors), scale=scale)
        near, near_sum = flash(query, key[:, :, own], value[:, :, own], is_causal=True, scale=scale)
        output = far.float().lerp_(near.float(), (near_sum - far_sum).sigmoid()[..., None]).to(query.dtype)
        context.save_for_backward(query, key, value, output, far_sum.logaddexp(near_sum))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and log-sum-exp, flash attention's backward pass is right for a part of the keys."""
        (query, key, value, *merged), (ancestors, start, scale) = context.saved_tensors, context.layout
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        sums = [torch.zeros_like(states) for states in (query, key, value)]
        for index, is_causal in ((ancestors, False), (torch.arange(start, start + query.shape[2]), True)):
            keys, values = key.index_select(2, index), value.index_select(2, index)
            parts = flash(gradient, query, keys, values, *merged, 0.0, is_causal, scale=scale)
            sums[0] += parts[0]
            sums[1].index_copy_(2, index, parts[1])
            sums[2].index_copy_(2, index, parts[2])
        return *sums, None, None, None


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Hand over to the token tree's or the decoder's own attention, if the model was called with one."""
    if custom := options.get("custom_attention"):
        return custom.attend(module.layer_idx, query, key, value, options.get("scaling")), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


AttentionInterface.register(SHARED_PREFIX_ATTENTION, _attention)
AttentionMaskInterface.register(SHARED_PREFIX_ATTENTION, sdpa_mask)
