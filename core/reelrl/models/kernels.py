"""Choose the kernels that run a token tree: FlexAttention and fla-core on a GPU, and plain PyTorch elsewhere."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.torch_version import TorchVersion

from reelrl.config import Settings
from reelrl.errors import brief
from reelrl.models.attention import LINEAR, layer_types
from reelrl.models.delta_rule import CHUNK, PackedSequences, causal_convolution, gated_delta_rule, gated_norm

FLEX_HEAD_SIZES = (16, 32, 64, 128, 256)
FLA_LARGEST_HEAD = 256
FLA_TRITON = "3.7.1"  # fla-core reports wrong gradients on Hopper, and bad memory accesses on Blackwell, before it


@dataclass(frozen=True)
class Kernels:
    """Kernels holds the functions that the layers call on a token tree. The defaults are plain PyTorch."""

    delta_rule: Callable[..., tuple[Tensor, Tensor]] = gated_delta_rule
    convolution: Callable[..., Tensor] = causal_convolution
    gated_norm: Callable[..., Tensor] = gated_norm
    flex_attention: Callable[..., Tensor] | None = None  # without it, attention runs as blocks of SDPA
    names: tuple[str, ...] = ()  # of those that are not the defaults, for reports


def choose_kernels(device: torch.device, dtype: torch.dtype, config: Any, settings: Settings) -> Kernels:
    """Return the fastest kernels that suit the model, and that can run here."""
    kernels = Kernels()
    if device.type != "cuda" or triton_problem():
        return kernels
    if suits_fla(config, dtype) and not fla_problem():
        kernels = FLA_KERNELS
    if suits_flex(config, dtype, settings):
        kernels = replace(kernels, flex_attention=compiled_flex_attention, names=(*kernels.names, "FlexAttention"))
    return kernels


def suits_flex(config: Any, dtype: torch.dtype, settings: Settings) -> bool:
    """Return whether a GPU would run this model's softmax attention with FlexAttention."""
    text = config.get_text_config()
    if dtype == torch.float32 or settings.model.attention == "eager" or not hasattr(text, "num_attention_heads"):
        return False
    return (getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads) in FLEX_HEAD_SIZES


def suits_fla(config: Any, dtype: torch.dtype) -> bool:
    """Return whether the model has gated delta nets that fla-core can run. It would round float32 to TF32."""
    text = config.get_text_config()
    if dtype == torch.float32 or LINEAR not in layer_types(config) or not hasattr(text, "linear_key_head_dim"):
        return False
    return text.linear_key_head_dim <= FLA_LARGEST_HEAD and text.hidden_act in ("silu", "swish")


def triton_problem() -> str | None:
    """Say why Triton can't compile kernels here, and what to do about it."""
    if not find_spec("triton"):
        return "Triton is not installed; install a CUDA build of torch, which brings it"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler; install gcc, or set CC to a compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h; install Python's headers, such as Debian's python3-dev"
    return None


def fla_problem() -> str | None:
    """Say why fla-core can't run here although Triton can, and what to do about it."""
    if not find_spec("fla"):
        return "fla-core is not installed; run `pip install -e '.[train,gpu]'`"
    triton = import_module("triton").__version__
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 9 and TorchVersion(triton) < FLA_TRITON:
        return f"fla-core needs Triton {FLA_TRITON} on Hopper and later GPUs, not {triton}; upgrade torch"
    try:
        for module in ("ops.gated_delta_rule", "modules.causal_conv1d", "modules.norm.fused_norm_gate"):
            import_module(f"fla.{module}")
    except (ImportError, RuntimeError) as error:
        return f"fla-core does not load ({brief(error)}); run `pip install -e '.[train,gpu]'`"
    return None


def compiled_flex_attention(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None) -> Tensor:
    """Run FlexAttention on queries, keys and values [1, heads, T, D]."""
    return _compiled_flex()(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)


@cache
def _compiled_flex() -> Callable[..., Any]:
    """Compile FlexAttention whole, so that it fails where it would fall back to scores of [T, T]."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def _fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, rows: PackedSequences
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, final = chunk_gated_delta_rule(
        *(tensor[None] for tensor in (query, key, value, decay, beta)),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=rows.cu_seqlens,
        cu_seqlens_cpu=rows.cu_seqlens_cpu,
        chunk_indices=rows.chunk_indices,  # fla-core would wait for the GPU to make them
        chunk_size=CHUNK,
    )
    return output.squeeze(0), final


def _fla_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(inputs[None], weight, bias, activation=activation)[0].squeeze(0)


def _fla_gated_norm(norm: Any, inputs: Tensor, gate: Tensor) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(inputs, gate, norm.weight, None, norm.activation, eps=norm.variance_epsilon)


FLA_KERNELS = Kernels(
    _fla_delta_rule,
    _fla_convolution,
    _fla_gated_norm,
    names=("fla-core's gated delta rule", "fla-core's causal convolution", "fla-core's gated norm"),
)
