"""The meta device counts memory, and finds what a GPU would refuse or make the host wait for."""

import pytest
import torch

from reelrl.dry_run.meta_device import DeviceError, MetaDevice


@pytest.fixture
def device():
    found = MetaDevice()
    with found.watching():
        found.begin("test")
        yield found


def on_gpu(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_memory_is_counted_once_for_each_storage_until_it_is_freed(device):
    first = on_gpu(1000)
    view, second = first[:10], first + 1
    del first, second
    device.begin("later")
    assert device.peaks == {"test": 8000, "later": 4000}
    view.untyped_storage().resize_(0)
    device.begin("resized")
    assert device.peaks["resized"] == 0


def test_a_copy_to_the_host_counts_there_and_takes_no_real_memory(device):
    copies = [on_gpu(1 << 28).to("cpu", non_blocking=True) for _ in range(100)]
    copies[0].add_(copies[1])
    assert (device.host_peak, device.peaks["test"], device.syncs) == (100 << 30, 1 << 30, {})


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda: torch.cat([on_gpu(3), torch.ones(3)]), "on the GPU and on the CPU"),
        (lambda: on_gpu(3).index_select(0, torch.tensor([1])), "on the GPU and on the CPU"),
        (lambda: on_gpu(3, 3) @ on_gpu(3, 3, dtype=torch.bfloat16), "torch.bfloat16 and torch.float32"),
        (lambda: on_gpu(3).nonzero(), "makes the host wait"),
        (lambda: on_gpu(3)[on_gpu(3, dtype=torch.bool)], "makes the host wait"),
    ],
)
def test_what_a_gpu_would_not_run_is_refused_with_its_line(device, operation, message):
    with pytest.raises(DeviceError, match=rf"{message}.* at dry_run/test_meta_device.py:\d+"):
        operation()


@pytest.mark.parametrize(
    ("operation", "syncs"),
    [
        (lambda: float(on_gpu()), 1),
        (lambda: on_gpu(3).tolist(), 1),
        (lambda: torch.ones(3).to("meta"), 1),
        (lambda: on_gpu(3)[torch.tensor([1])], 1),
        (lambda: torch.ones(3).to("meta", non_blocking=True) * torch.tensor(2.0), 0),
    ],
)
def test_host_syncs_are_counted(device, operation, syncs):
    operation()
    assert device.syncs.total() == syncs
