"""Count the floating-point operations of training passes, and find a device's peak rate, for the MFU."""

import re
from functools import cache
from time import perf_counter

import torch

from reelrl.batching.micro_batch import MicroBatch
from reelrl.models.attention import LINEAR, SLIDING, layer_types
from reelrl.models.cpu import product
from reelrl.models.policy import Policy

# NVIDIA's figures for dense bfloat16 products, in TFLOP/s. The first name that the device's name contains counts.
BFLOAT16_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


class FlopCounter:
    """A FlopCounter counts the matrix products of the language model's forward and backward passes.

    A shared prompt counts once. The vision tower, recomputation and the recurrence of linear attention do not count.
    """

    def __init__(self, policy: Policy) -> None:
        """Measure the model, which must not be sharded yet."""
        config = policy.model.config.get_text_config()
        self._per_token = sum(
            _per_row(weight) * (getattr(config, "num_experts_per_tok", 1) / len(weight) if weight.ndim == 3 else 1)
            for name, weight in policy.blocks.named_parameters()
            if weight.ndim == 2 or (weight.ndim == 3 and "experts" in name)
        )
        self._per_label = _per_row(policy.model.get_output_embeddings().weight)
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * config.head_dim if getattr(config, "head_dim", None) else config.hidden_size
        self._per_pair = 12 * width  # two products forward, and four backward
        kinds = [kind for kind in layer_types(policy.model.config) if kind != LINEAR]
        self._windows = [config.sliding_window if kind == SLIDING else None for kind in kinds]

    def __call__(self, batch: MicroBatch) -> float:
        """Return the operations of one micro-batch. This reads nothing from the device."""
        keys = batch.tree.offsets + 1  # a token attends to its ancestors, and to itself
        pairs = sum(
            self._windows.count(window) * int((keys.clamp(max=window) if window else keys).sum())
            for window in set(self._windows)
        )
        return self._per_token * batch.tree.length + self._per_label * sum(batch.lengths) + self._per_pair * pairs


def _per_row(weight: torch.Tensor) -> int:
    """Return the operations of one input row: its output, its own gradient and, if that trains, the weight's."""
    return 2 * weight.numel() * (2 + weight.requires_grad)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the maker's figure for a GPU that is known, and otherwise the measured rate of a matrix product."""
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu and dtype == torch.bfloat16 else ""
    if peak := next((peak for known, peak in BFLOAT16_PEAKS.items() if re.search(rf"{known}\b", name)), None):
        return peak * 1e12
    size, times = 4096 if on_gpu else 512, list[float]()
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(dtype)
    while len(times) < 2 or (len(times) < 5 and sum(times) < 0.2):
        started = perf_counter()
        float((torch.mm if on_gpu else product)(matrix, matrix)[0, 0])  # reading a value waits for the device
        times.append(perf_counter() - started)
    return 2 * size**3 / min(times)
