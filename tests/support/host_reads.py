"""Find, on a CPU, the calls that would make the host wait for a GPU."""

import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# These return values to Python, or a tensor whose shape depends on the values.
READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
READS |= {"equal", "allclose", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


class HostReads(TorchFunctionMode):
    """This mode lists the reads of tensors that would be on the device, each as (function, caller).

    Those tensors are the model's, the ones that are made on or moved to a named device, and all that derive from them.
    """

    def __init__(self, model):
        super().__init__()
        self.reads = []
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.on_device = True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__
        given = tree_leaves((args, kwargs))
        on_device = [leaf for leaf in given if getattr(leaf, "on_device", False)]
        indices = tree_leaves(args[1]) if name == "__getitem__" else []
        is_masked = any(getattr(index, "on_device", False) and index.dtype == torch.bool for index in indices)
        if is_masked or (on_device and name in READS):
            self.reads.append((name, traceback.extract_stack(limit=2)[0].name))
        elif on_device or any(isinstance(leaf, torch.device) for leaf in given):
            if name == "to" and not on_device:
                result = result.clone()  # the original stays on the host
            for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
                tensor.on_device = True
        return result
