"""Call NCCL directly, since torch can't make a communicator from a unique id (pytorch issue 38019)."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

_DTYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # ncclDataType_t in nccl.h
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


@cache
def _library() -> ctypes.CDLL:
    """Return the NCCL that torch has loaded."""
    library = ctypes.CDLL("libnccl.so.2")
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed: {_library().ncclGetErrorString(status).decode()}")


def unique_id() -> bytes:
    """Return the id with which all ranks of a new communicator find each other."""
    _call("ncclGetUniqueId", ctypes.byref(created := _UniqueId()))
    return bytes(created)


class Communicator:
    """A Communicator is rank 0 of an NCCL group. Its collectives run in place, on the current GPU and stream."""

    def __init__(self, size: int, group_id: bytes) -> None:
        """Wait until the other ranks have joined."""
        self._handle = ctypes.c_void_p()
        _call("ncclCommInitRank", ctypes.byref(self._handle), size, _UniqueId.from_buffer_copy(group_id), 0)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum a contiguous tensor over the ranks."""
        self._run("ncclAllReduce", tensor, _SUM)

    def broadcast(self, tensor: Tensor) -> None:
        """Send a tensor to the other ranks."""
        self._run("ncclBroadcast", tensor.contiguous(), 0)

    def _run(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        data, stream = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        count = ctypes.c_size_t(tensor.numel())
        _call(name, data, data, count, _DTYPES[tensor.dtype], operation_or_root, self._handle, stream)

    def close(self) -> None:
        """Free the communicator, without waiting for ranks that may be gone."""
        _call("ncclCommAbort", self._handle)
