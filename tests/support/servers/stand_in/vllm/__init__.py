"""SGLang imports one function from vLLM on CPU, and never calls it.

Where Triton's interpreter runs Qwen3.5's kernels, that import also replaces the one that it can't run.
"""

import os

import torch
from torch.nn.functional import normalize


def _prefill(q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    """Apply the gated delta rule token by token, to SGLang's own states of shape [heads, values, keys]."""
    q, k = (normalize(x[0], dim=-1).repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    output = torch.zeros_like(v)
    for slot, start, end in zip(initial_state_indices.tolist(), cu_seqlens, cu_seqlens[1:], strict=False):
        state = initial_state[slot]
        for t in range(start, end):
            state *= g[0, t].exp()[:, None, None]
            error = beta[0, t][:, None] * (v[0, t] - torch.einsum("hvk,hk->hv", state, k[t]))
            state += torch.einsum("hv,hk->hvk", error, k[t])
            output[0, t] = torch.einsum("hvk,hk->hv", state, q[t]) / q.shape[-1] ** 0.5
    return output, None, None


if os.environ.get("TRITON_INTERPRET"):
    from contextlib import nullcontext

    import triton.language as tl
    from sglang.kernels.ops.attention.fla import fused_recurrent
    from sglang.srt.layers.attention.linear.kernels import gdn_triton

    gdn_triton.chunk_gated_delta_rule, torch.cpu.device = _prefill, nullcontext
    fused_recurrent.exp = lambda x: tl.exp(x)  # the interpreter replaces `tl.exp` later, which an alias would miss
