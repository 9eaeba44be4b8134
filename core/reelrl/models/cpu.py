"""Speed up passes on a CPU, for the same results up to rounding."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

# The trainer sets this attribute on a weight whose `.grad` no sharding engine watches, so that we may add to it.
ADDS_IN_PLACE = "adds_in_place"
FEW_ROWS, MANY_ROWS = 4, 128
LARGE_WEIGHT = 1 << 16  # numbers; below it, a call of oneDNN costs more than it saves
# torch's own float32 products go to MKL, which is slow for few rows, and on AMD's cores.
ONEDNN = torch.backends.mkl.is_available() and getattr(torch.ops.mkldnn, "_linear_pointwise", None)
PLAIN_NORMS = {f"{name}RMSNorm" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3VLText")}


def tune_for_cpu(model: nn.Module) -> None:
    """Replace the forward pass of the model's linear layers, embeddings and norms."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_linear, module)  # type: ignore[method-assign]
        elif type(module) is nn.Embedding:
            module.forward = partial(_embedding, module)  # type: ignore[method-assign]
        elif type(module).__name__ in PLAIN_NORMS:
            module.forward = partial(_norm, module, module.forward)


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if not torch.is_grad_enabled():
        return product(inputs, weight, bias)
    return (_Linear.apply if _adds_in_place(weight) else linear)(inputs, weight, bias)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute what `linear` does, without a gradient."""
    if inputs.dtype != torch.float32 or not inputs.numel():
        return linear(inputs, weight, bias)
    if inputs.numel() <= FEW_ROWS * weight.shape[1]:  # faster with the weight on the left
        outputs = weight.mm(inputs.reshape(-1, weight.shape[1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
        return outputs if bias is None else outputs.add_(bias)
    has_many_rows = inputs.numel() >= MANY_ROWS * weight.shape[1]
    if ONEDNN and weight.numel() >= LARGE_WEIGHT and not (has_many_rows and is_intel()):
        return ONEDNN.default(inputs, weight, bias, "none", [], "")
    return linear(inputs, weight, bias)


@cache
def is_intel() -> bool:
    """Return whether this is a CPU for which MKL uses its best kernels."""
    return "Intel" in torch.cpu.get_capabilities()["cpu_name"]


def _embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    if torch.is_grad_enabled() and _adds_in_place(layer.weight):
        return _Embedding.apply(ids, layer.weight, layer.padding_idx)
    return nn.Embedding.forward(layer, ids)


def _norm(layer: Any, own_forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if inputs.dtype != torch.float32:  # transformers rounds between its steps
        return own_forward(inputs)
    return _RMSNorm.apply(inputs, layer.weight, layer.variance_epsilon)


def _adds_in_place(weight: Tensor) -> bool:
    """Return whether to add to `.grad` directly, where autograd would allocate a whole gradient in each pass."""
    return weight.requires_grad and getattr(weight, ADDS_IN_PLACE, False)


def _sum_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs)
        context.weight = weight
        return product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (inputs,), weight, wanted = context.saved_tensors, context.weight, context.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        _sum_of(weight).addmm_(rows.T, inputs.reshape(-1, weight.shape[1]))
        return product(gradient, weight.T) if wanted[0] else None, None, rows.sum(0) if wanted[2] else None


class _RMSNorm(torch.autograd.Function):
    """This is y = w n with n = x / rms(x), in fewer passes over memory than autograd takes, and saving only x.

    With h = w dy:  dx = (h - n mean(h n)) / rms(x).
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
        context.save_for_backward(inputs, weight, scale := squares.div_(len(weight)).add_(epsilon).rsqrt_())
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, scale = context.saved_tensors
        products = (gradient * inputs).reshape(-1, len(weight))
        of_weight = scale.flatten() @ products if context.needs_input_grad[1] else None
        mean = (products @ weight).view_as(scale).mul_(scale.square()).div_(-len(weight))
        return (
            torch.mul(gradient, weight, out=products.view_as(inputs)).addcmul_(inputs, mean).mul_(scale),
            of_weight,
            None,
        )


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        context.ids, context.weight, context.padding = ids.flatten(), weight, -1 if padding is None else padding
        return embedding(ids, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        learns = context.ids != context.padding
        _sum_of(context.weight).index_add_(0, context.ids[learns], gradient.reshape(len(learns), -1)[learns])
        return None, None, None
