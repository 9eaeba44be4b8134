"""Decoding multiplies a few rows by each large weight, which CPU BLAS does faster with the weight on the left."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

FEW_ROWS = 32


def tune_for_cpu(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.forward = partial(_linear, module)  # type: ignore[method-assign]


def _linear(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled() or inputs.numel() > FEW_ROWS * layer.in_features or inputs.dtype != torch.float32:
        return linear(inputs, layer.weight, layer.bias)
    outputs = linear(layer.weight, inputs.reshape(-1, layer.in_features)).T.contiguous()
    outputs = outputs.view(*inputs.shape[:-1], layer.out_features)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
