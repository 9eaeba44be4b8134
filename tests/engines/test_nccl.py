"""The calls of NCCL that vLLM's broadcast makes, as far as they run without a GPU."""

import pytest
import torch

from reelrl.engines.servers import nccl


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="needs a CUDA build of torch")
def test_nccl_gets_the_arguments_and_gives_its_own_errors(monkeypatch):
    """A group of no ranks is refused where there is a GPU, and any group where there is none."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with pytest.raises(RuntimeError, match=r"ncclCommInitRank failed: (invalid argument|unhandled cuda error)"):
        nccl.Communicator(0, bytes(128))
