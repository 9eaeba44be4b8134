"""Make one process the first rank of a cluster that does not exist. Its collectives move no data."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # gives the collectives kernels for `meta` tensors
import torch.testing._internal.distributed.fake_pg  # registers the back end "fake"
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from reelrl.config.schema import ParallelSettings
from reelrl.distributed.group import RankGroup
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks

SDPA = "SDPA's fused kernels"  # the stand-in's name in reports


class _IdleGroup(RankGroup):
    """In an _IdleGroup the other ranks have no micro-batches, and agree with this rank on everything else."""

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value, *[0 if type(value) is int else value] * (self.size - 1)]

    def broadcast_object(self, value: Any, source: int) -> Any:
        return value


@contextmanager
def fake_cluster(launch: Launch, settings: ParallelSettings, on_gpu: bool) -> Iterator[Ranks]:
    """Yield the first rank's groups, and meanwhile let FSDP2, Adam and SDPA treat `meta` as an accelerator."""
    with ExitStack() as stack:
        dist.init_process_group("fake", rank=0, world_size=launch.size, store=dist.HashStore())
        stack.callback(dist.destroy_process_group)
        # FSDP2 takes its streams and events from `torch.<device type>`. The CPU's do nothing.
        handle = SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: None})
        stack.enter_context(patch.object(torch, "meta", handle, create=True))
        stack.enter_context(patch.object(FSDPParamGroup, "_validate_no_meta_params", lambda group: None))
        optimizers = sys.modules["torch.optim.optimizer"]
        stack.enter_context(patch.object(optimizers, "_get_fused_kernels_supported_devices", lambda: ["meta", "cpu"]))
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("scaled_dot_product_attention", _fused_attention, "AutogradMeta")
        own = (partition[0] for partition in launch.partitions(settings, on_gpu))
        yield Ranks([_IdleGroup(dist.new_group(members) if len(members) > 1 else None) for members in own])


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
) -> Tensor:
    """Hold what a flash kernel holds. On `meta` tensors SDPA would build the whole matrix of scores."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=attn_mask)[0]
