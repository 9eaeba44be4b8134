"""Run the embedded engine's CUDA path on a CPU, with FlashAttention and graph capture written from their contracts."""

from contextlib import ExitStack, contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reelrl.engines import cached_attention, decoding, scheduler


def _attend(query, key, value, scale, is_causal=False):
    key, value = (states.repeat_interleave(query.shape[-3] // key.shape[-3], -3) for states in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores += torch.full_like(scores, -torch.inf).triu(1 + key.shape[-2] - query.shape[-2])
    return (scores.softmax(-1) @ value.float()).to(query.dtype), scores.logsumexp(-1)


def _dense_flash(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    unused = torch.empty(0)
    return *_attend(query, key, value, scale, is_causal), unused, unused, 0, 0, unused, unused, unused


def _varlen_flash(query, key, value, cum_q, cum_k, max_q, max_k, dropout, is_causal, debug, *, scale=None, seqused_k):
    assert all(index.dtype == torch.int32 and index.is_contiguous() for index in (cum_q, cum_k, seqused_k))
    assert len(cum_q) == len(cum_k) == len(seqused_k) + 1 and query.shape[1:] == key.shape[1:] and not is_causal
    output, logsumexp = torch.full_like(query, torch.nan), torch.full((query.shape[1], len(query)), torch.nan)
    for (first, last), start, length in zip(pairwise(cum_q.tolist()), cum_k.tolist(), seqused_k.tolist(), strict=False):
        assert 0 <= last - first <= max_q and length <= max_k and start + length <= len(key)
        if last > first:
            states = query[first:last], key[start : start + length], value[start : start + length]
            found, logsumexp[:, first:last] = _attend(*(each.transpose(0, 1) for each in states), scale)
            output[first:last] = found.transpose(0, 1)
    return output, logsumexp, torch.empty(0), torch.empty(0), torch.empty(0)


class _Graph(TorchDispatchMode):
    """Like a CUDA graph, this replays the operators that it saw on the same memory, and none of the Python code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if not isinstance(old, torch.Tensor):
                    assert old == new, f"the host read a value with {function}"
                elif old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def fake_cuda(interval=4):
    """Yield the list of the graphs that are captured."""
    graphs = []

    def run_and_capture(step, memory):
        graphs.append(graph := _Graph())
        with graph:
            output = step()
        return output, lambda: graph.replay() or output

    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("_flash_attention_forward", _varlen_flash, "CPU")
        library.impl("_scaled_dot_product_flash_attention", _dense_flash, "CPU")
        for module, name, replacement in [
            (cached_attention, "can_use_flash", lambda _: True),
            (decoding, "can_use_flash", lambda _: True),
            (decoding, "can_capture", lambda _: True),
            (decoding, "run_and_capture", run_and_capture),
            (torch.cuda, "graph_pool_handle", object),
        ]:
            stack.enter_context(patch.object(module, name, replacement))
        stack.enter_context(patch.dict(scheduler.SYNC_INTERVAL, cpu=interval))
        yield graphs
