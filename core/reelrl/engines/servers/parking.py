"""Move all that the trainer holds on its GPU to host memory while a server uses that GPU."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def parked(device: torch.device) -> Iterator[None]:
    """Only the storages move, so that weights, shards and moments stay the objects that any back end knows."""
    copies = []
    try:
        for storage in storages(device):
            copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
            storage.resize_(0)
        torch.cuda.empty_cache()
        yield
    finally:
        while copies:
            storage, copy = copies.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)


def storages(device: torch.device) -> list[torch.UntypedStorage]:
    gc.collect()
    tensors = (found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter))
    held = (t.untyped_storage() for t in tensors if t.device.type == device.type and t.layout == torch.strided)
    return list({storage.data_ptr(): storage for storage in held if storage.nbytes() and storage.resizable()}.values())
