"""Let the `meta` device play a GPU: count its memory, and catch what a GPU would refuse or make the host wait for."""

import traceback
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from reelrl.errors import ReelError

aten = torch.ops.aten
COPIES = (aten._to_copy.default, aten.copy_.default)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # these take indices from the host
ONE_DTYPE = [aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.convolution, aten.index_copy]
ONE_DTYPE += [aten.index_add, aten.index_add_, aten.scatter_add_, aten._scaled_dot_product_flash_attention_for_cpu]
SMALL_BYTES = 1 << 16  # a copy to the host up to this size is filled with ones, since Python may go on to read it


class DeviceError(ReelError):
    """An operation would fail on a GPU."""


@dataclass
class _Allocation:
    size: int
    on_host: bool


class MetaDevice(TorchDispatchMode):
    """A MetaDevice sees every operation. CPU tensors are real, apart from large copies from the device.

    Those copies count as host memory. They are never written, so they take none here.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peaks, self.host_peak, self.syncs = dict[str, int](), 0, Counter[tuple[str, str]]()
        self._phase, self._used, self._host_used = "", 0, 0
        self._allocations = weakref.WeakKeyDictionary[UntypedStorage, _Allocation]()
        self._layouts: dict[Hashable, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow all operations, and the storages that FSDP2 resizes, which no operation shows."""
        resize = UntypedStorage.resize_

        def resize_and_count(storage: UntypedStorage, size: int) -> Any:
            if allocation := self._allocations.get(storage):
                self._count(allocation, size)
            return resize(storage, size)

        with self, patch.object(UntypedStorage, "resize_", resize_and_count):
            yield

    def begin(self, phase: str) -> None:
        """Record peaks and host syncs under this name from now on."""
        self._phase = phase
        self.peaks[phase] = max(self._used, self.peaks.get(phase, 0))

    def count_as_host(self, tensors: Iterable[Tensor]) -> None:
        """Move tensors to the host's account, where the real code offloads them in a way that `meta` has not."""
        for allocation in (self._allocations[tensor.untyped_storage()] for tensor in tensors):
            size = allocation.size
            self._count(allocation, 0)
            allocation.on_host = True
            self._count(allocation, size)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local shards
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        tensors = list(_tensors((*args, *kwargs.values())))
        on_device = any(tensor.is_meta for tensor in tensors)
        if op in COPIES:
            result = self._copy(op, args, kwargs)
        elif on_device:
            result = self._on_device(op, args, kwargs, tensors)
        elif not op.is_view and any(tensor.untyped_storage() in self._allocations for tensor in tensors):
            result = self._on_host_copies(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        for tensor in _tensors((result,)):
            if tensor.is_meta:
                self._track(tensor)
        return result

    def _copy(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        is_new = op is aten._to_copy.default
        source, target = (args[0], kwargs.get("device", args[0].device)) if is_new else (args[1], args[0].device)
        if source.device.type != target.type and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            self._record_sync("a blocking copy")
        if target.type == "meta":
            return self._run(op, args, kwargs)
        if not source.is_meta and source.untyped_storage() not in self._allocations:
            return op(*args, **kwargs)
        return self._host_tensor(source, kwargs.get("dtype") or source.dtype) if is_new else args[0]

    def _on_device(self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        if op is aten._local_scalar_dense.default:
            self._record_sync("reading a value")
            return torch.ones((), dtype=args[0].dtype).item()
        if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            if op.overloadpacket not in INDEXING or not args[0].is_meta:
                raise DeviceError(f"{op} gets tensors on the GPU and on the CPU, at {_caller()}")
            self._record_sync("indexing with a CPU tensor")
        if op.overloadpacket in ONE_DTYPE and len(dtypes := {t.dtype for t in tensors if t.is_floating_point()}) > 1:
            raise DeviceError(f"{op} gets {' and '.join(sorted(map(str, dtypes)))}, at {_caller()}")
        try:
            return self._run(op, args, kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
                raise DeviceError(f"{op} makes the host wait for the GPU's values, at {_caller()}") from error
            raise

    def _on_host_copies(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Skip work on copies that have no values, such as an offloaded optimizer's step."""
        if op._schema.is_mutable:
            return args[0] if op._schema.returns else None
        args, kwargs = tree_map_only(Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), (args, kwargs))
        return tree_map_only(Tensor, lambda tensor: self._host_tensor(tensor, tensor.dtype), op(*args, **kwargs))

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation on `meta` tensors. Their kernels are often slow, so the results' shapes are cached."""
        if op.is_view or op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op._schema.is_mutable and not op._schema.returns:  # such as fused Adam, which allocates nothing
            return None
        key = op, _signature(args), _signature(tuple(kwargs.items()))
        if (layout := self._layouts.get(key)) is not None:
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta") if layout else args[0]
        result = op(*args, **kwargs)
        if result is args[0]:
            self._layouts[key] = ()
        elif isinstance(result, Tensor) and result.is_meta and result.untyped_storage() not in self._allocations:
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result

    def _host_tensor(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        if like.nbytes <= SMALL_BYTES:
            return torch.ones(like.shape, dtype=dtype)
        self._track(tensor := torch.empty(like.shape, dtype=dtype))
        return tensor

    def _track(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._allocations:
            allocation = self._allocations[storage] = _Allocation(0, tensor.is_cpu)
            self._count(allocation, storage.nbytes())
            weakref.finalize(storage, self._count, allocation, 0)

    def _count(self, allocation: _Allocation, size: int) -> None:
        change, allocation.size = size - allocation.size, size
        if allocation.on_host:
            self._host_used += change
            self.host_peak = max(self.host_peak, self._host_used)
        else:
            self._used += change
            self.begin(self._phase)

    def _record_sync(self, cause: str) -> None:
        self.syncs[self._phase, f"{cause} at {_caller()}"] += 1


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _caller() -> str:
    """Return the file and line of the innermost caller outside torch and this file."""
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if path != Path(__file__) and not path.is_relative_to(Path(torch.__file__).parent):
            return f"{path.parent.name}/{path.name}:{line}"
    return "an unknown place"
