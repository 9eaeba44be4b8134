"""Count the bytes of the tensors that a piece of code makes."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """Counts, on one device, all bytes that were allocated, those that are still held, and the most held at once."""

    def __init__(self, device):
        super().__init__()
        self.device, self.total, self.held, self.peak = device, 0, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        for storage in self._storages(results) - self._storages((args, kwargs)):
            self.total, self.held = self.total + storage.nbytes(), self.held + storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return results

    def _storages(self, values):
        tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
        return {tensor.untyped_storage() for tensor in tensors if tensor.device == self.device}

    def _free(self, size):
        self.held -= size
