"""Run collectives among some of the ranks."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_ELEMENTS = 1 << 24
_T = TypeVar("_T")


class RankGroup:
    """A RankGroup is a set of ranks with its collectives. A group of one needs no process group."""

    def __init__(self, tensors: Any = None, objects: Any = None) -> None:
        """Take the process groups for tensors and for objects, which go over gloo to keep them off the GPUs."""
        self.tensors, self._objects = tensors, objects
        self.size = dist.get_world_size(tensors) if tensors else 1
        self.index = dist.get_rank(tensors) if tensors else 0
        self.bytes_summed = 0  # all that this rank has handed to `all_reduce`
        self.bytes_pickled = 0  # all that it has handed to the collectives for objects

    def all_gather_object(self, value: _T) -> list[_T]:
        """Return each rank's value. This rank's own is not copied."""
        if self.size == 1:
            return [value]
        pickles = [b""] * self.size
        dist.all_gather_object(pickles, pickle.dumps(value), self._objects)
        self.bytes_pickled += max(map(len, pickles))  # torch pads each rank's part to the longest
        return [value if index == self.index else pickle.loads(each) for index, each in enumerate(pickles)]

    def broadcast_object(self, value: Any, source: int) -> Any:
        """Return the value that the rank with the index `source` gives."""
        if self.size == 1:
            return value
        pickles = [pickle.dumps(value) if source == self.index else b""]
        self.bytes_pickled += len(pickles[0])
        dist.broadcast_object_list(pickles, group=self._objects, group_src=source)
        return value if source == self.index else pickle.loads(pickles[0])

    def all_reduce(self, tensors: Sequence[Tensor], wire: torch.dtype | None = None) -> None:
        """Sum the tensors over the ranks in place, in few collectives. The numbers travel as the dtype `wire`."""
        for bucket in _buckets(tensors) if self.size > 1 or wire else ():
            is_direct = len(bucket) == 1 and bucket[0].is_contiguous()
            flat = (bucket[0].view(-1) if is_direct else torch.cat([t.flatten() for t in bucket])).to(dtype=wire)
            if self.size > 1:
                self.bytes_summed += flat.nbytes
                dist.all_reduce(flat, group=self.tensors)
            if wire or not is_direct:
                for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                    tensor.copy_(part.view_as(tensor))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        if bucket and size + tensor.numel() > BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket
