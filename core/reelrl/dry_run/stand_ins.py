"""Stand-ins for the GPU's kernels on `meta` tensors. They compute nothing, and allocate what the kernels allocate.

Each checks devices and dtypes, saves for the backward pass what its kernel saves, and holds the kernel's temporaries
while it makes its results. The sizes follow the source of fla-core 0.6.2 and of torch 2.14's FlexAttention.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from reelrl.config import Settings
from reelrl.models.attention import LINEAR, layer_types
from reelrl.models.delta_rule import CHUNK, PackedSequences, segment_tokens
from reelrl.models.kernels import FLA_KERNELS, Kernels, suits_fla, suits_flex

# The float32 numbers that the plain delta rule holds, for each token of a segment and each of its K + V + CHUNK.
PLAIN_FORWARD, PLAIN_BACKWARD = 6, 9


def stand_in_kernels(config: Any, dtype: torch.dtype, settings: Settings, with_fla: bool = True) -> Kernels:
    """Return stand-ins for the kernels that a GPU would get. Their `names` say which kernels they stand in for."""
    kernels = Kernels()
    if with_fla and suits_fla(config, dtype):
        kernels = Kernels(_FlaDeltaRule.apply, _FlaConvolution.apply, _fla_gated_norm, names=FLA_KERNELS.names)
    elif LINEAR in layer_types(config):  # it would run on meta tensors, but with a Python loop over the chunks
        kernels = Kernels(_PlainDeltaRule.apply, names=("the plain gated delta rule",))
    if suits_flex(config, dtype, settings):
        kernels = replace(kernels, flex_attention=_FlexAttention.apply, names=(*kernels.names, "FlexAttention"))
    return kernels


def _check(name: str, same_dtype: list[Tensor], *others: Tensor | None) -> None:
    """Raise where the kernel would: on tensors of several devices, or on operands of several dtypes."""
    if len(devices := {str(tensor.device) for tensor in (*same_dtype, *others) if tensor is not None}) > 1:
        raise RuntimeError(f"{name} got tensors on different devices: {', '.join(sorted(devices))}")
    if len(dtypes := {str(tensor.dtype) for tensor in same_dtype}) > 1:
        raise RuntimeError(f"{name} got operands of different dtypes: {', '.join(sorted(dtypes))}")


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _floats(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.new_empty(shape, dtype=torch.float32)


def _final_state(key: Tensor, value: Tensor, state: Tensor | None, rows: PackedSequences) -> Tensor:
    final = _floats(key, len(rows.lengths), value.shape[1], key.shape[2], value.shape[2])
    if sum(rows.lengths) != len(key) or (state is not None and state.shape != final.shape):
        raise RuntimeError("the gated delta rule got tokens or states that do not match its sequences")
    return final


class _FlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: Any) -> Tensor:
        _check("FlexAttention", [query, key, value], mask.kv_indices, mask.q_indices)
        if mask.seq_lengths != (query.shape[2], key.shape[2]) or query.shape[1] % key.shape[1]:
            raise RuntimeError("FlexAttention got a block mask or key heads that do not match its queries")
        output, log_sum_exp = torch.empty_like(query), _floats(query, *query.shape[:3])
        _largest_scores = _like(log_sum_exp)
        context.save_for_backward(query, key, value, output, log_sum_exp)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, _, log_sum_exp = context.saved_tensors
        _row_sums = _like(log_sum_exp)
        return *map(torch.empty_like, inputs), None, None


class _FlaDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        query, key, value, decay, beta, state, rows = arguments
        _check(FLA_KERNELS.names[0], [query, key, value], decay, beta, state, rows.cu_seqlens, rows.chunk_indices)
        _inputs = query.contiguous(), key.contiguous()
        query, key, value, (tokens, heads, _) = _like(query), _like(key), value.contiguous(), value.shape
        norms, total_decay = _floats(key, 2, *key.shape[:2]), _floats(key, tokens, heads)
        inverse, context.chunks = key.new_empty(tokens, heads, CHUNK), len(rows.chunk_indices)
        _temporaries = _FlaDeltaRule.recomputed(key, value, context.chunks)
        context.save_for_backward(query, key, value, total_decay, beta, state, norms, inverse)
        return _like(value), _final_state(key, value, state, rows)

    @staticmethod
    def recomputed(key: Tensor, value: Tensor, chunks: int) -> list[Tensor]:
        """Allocate what fla-core calls w, h, u and v_new: the writes, and the state at the start of each chunk."""
        (tokens, heads, value_size), key_size = value.shape, key.shape[2]
        shapes = (tokens, heads, key_size), (chunks, heads, key_size, value_size), value.shape, value.shape
        return [key.new_empty(shape) for shape in shapes]

    @staticmethod
    def backward(context: Any, gradient: Tensor, final_gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, decay, beta, state, *_ = context.saved_tensors
        gradient = gradient.contiguous()
        readers, states, *_writes = _FlaDeltaRule.recomputed(key, value, context.chunks)
        # These are the gradients of h and v_new, and those of the queries and keys for each value head.
        _temporaries = [_like(tensor) for tensor in (states, value, readers, readers)]
        return *map(_like, (query, key, value, decay, beta)), None if state is None else _like(state), None


class _PlainDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        query, key, value, decay, beta, state, rows = arguments
        _check("the plain gated delta rule", [value], query, key, decay, beta, state, rows.padded[1])
        tokens, segment = sum(index.numel() for index, _ in rows.padded[0]), segment_tokens(key, value)
        padded = [tensor.new_empty(tokens, *tensor.shape[1:]) for tensor in (query, key, value, decay, beta)]
        final = _final_state(key, value, state, rows)
        context.tokens, context.has_state = len(key), state is not None
        context.working = min(tokens, segment) * value.shape[1] * (key.shape[2] + value.shape[2] + CHUNK)
        # A single segment keeps its intermediate results. Several keep only the state between each two.
        kept = _floats(key, PLAIN_FORWARD * context.working if tokens <= segment else 0)
        context.save_for_backward(*padded, _floats(key, max(len(final), tokens // segment), *final.shape[1:]), kept)
        _temporaries = _floats(key, PLAIN_FORWARD * context.working - len(kept)), _like(padded[2])
        return _like(value), final

    @staticmethod
    def backward(context: Any, gradient: Tensor, final_gradient: Tensor) -> tuple[Tensor | None, ...]:
        *padded, _, kept = context.saved_tensors
        _temporaries = _floats(kept, PLAIN_BACKWARD * context.working - len(kept)), _like(padded[2])
        gradients = [tensor.new_empty(context.tokens, *tensor.shape[1:]) for tensor in padded]
        return *gradients, _like(final_gradient) if context.has_state else None, None


class _FlaConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        _check(FLA_KERNELS.names[1], [inputs], weight, bias)
        if inputs.shape[1] != len(weight):
            raise RuntimeError(f"{FLA_KERNELS.names[1]} got {inputs.shape[1]} channels and {len(weight)} weights")
        context.save_for_backward(inputs, weight, bias)
        return _like(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias = context.saved_tensors
        _before_activation, _weight_gradients = _like(inputs), _floats(weight, -(-len(inputs) // CHUNK), *weight.shape)
        return _like(inputs), _like(weight), None if bias is None else _like(bias), None


def _fla_gated_norm(norm: Any, inputs: Tensor, gate: Tensor) -> Tensor:
    return _FlaGatedNorm.apply(inputs, gate, norm.weight)


class _FlaGatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        _check(FLA_KERNELS.names[2], [inputs], gate, weight)
        context.save_for_backward(inputs.contiguous(), gate.contiguous(), weight, _floats(inputs, len(inputs)))
        return _like(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient.contiguous()
        return tuple(map(_like, context.saved_tensors[:3]))
