"""Speed up passes on a CPU, for the same results up to rounding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

# The trainer sets this attribute on a weight whose `.grad` no sharding engine watches, so that we may add to it.
ADDS_IN_PLACE = "adds_in_place"
FEW_ROWS = 4
LARGE_WEIGHT = 1 << 16  # numbers; below it, a call of oneDNN costs more than it saves
# torch's own float32 products go to MKL, which is slow for few rows, and on AMD's cores.
_ONEDNN = torch.backends.mkl.is_available() and getattr(torch.ops.mkldnn, "_linear_pointwise", None)
# The layers of one module that read the same input, in the order in which transformers' models call them.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
PACKED_ROWS = 8  # oneDNN chooses a layout for this many rows, and it serves any number
PACKED_BYTES = 1 << 30  # that may be packed even if the gradients, which take their place in the update, are smaller


def tune_for_cpu(model: nn.Module) -> None:
    """Replace the forward pass of the model's linear and embedding layers."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_linear, module)  # type: ignore[method-assign]
        elif type(module) is nn.Embedding:
            module.forward = partial(_embedding, module)  # type: ignore[method-assign]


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
    if _ONEDNN and weight.numel() >= LARGE_WEIGHT:
        return _ONEDNN.default(inputs, weight, bias, "none", [], "")
    return linear(inputs, weight, bias)


def _embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    if torch.is_grad_enabled() and _adds_in_place(layer.weight):
        return _Embedding.apply(ids, layer.weight, layer.padding_idx)
    return nn.Embedding.forward(layer, ids)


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


class PackedWeights:
    """PackedWeights copies a language model's linear layers into oneDNN's layout, in which few rows multiply fastest.

    The copies do not follow the weights, so they serve one weight version.
    """

    def __init__(self) -> None:
        self._forwards: dict[nn.Module, Callable[[Tensor], Tensor]] | None = None

    def pack(self, model: Any) -> None:
        """Make the copies, unless they exist. Layers that read the same input become one product."""
        if self._forwards is not None:
            return
        self._forwards = {}
        room = max(PACKED_BYTES, sum(weight.nbytes for weight in model.parameters() if weight.requires_grad))
        for layers in _by_input(model) if _can_pack(model.dtype) else ():
            size = sum(layer.weight.numel() for layer in layers)
            if size >= LARGE_WEIGHT and (room := room - size * model.dtype.itemsize) >= 0:
                packed = _PackedProduct(layers)
                self._forwards |= {layer: partial(packed.output, index) for index, layer in enumerate(layers)}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the layers multiply by the copies, which gives no gradients."""
        originals = {layer: layer.forward for layer in self._forwards or ()}
        try:
            for layer, forward in (self._forwards or {}).items():
                vars(layer)["forward"] = forward
            yield
        finally:
            for layer, forward in originals.items():
                vars(layer)["forward"] = forward


def _can_pack(dtype: torch.dtype) -> bool:
    is_bfloat16 = dtype == torch.bfloat16
    return bool(_ONEDNN) and (torch.ops.mkldnn._is_mkldnn_bf16_supported() if is_bfloat16 else dtype == torch.float32)


def _by_input(model: Any) -> Iterator[list[nn.Linear]]:
    """Yield the language model's linear layers, those with the same input together. LoRA's base layers count."""
    if type(head := model.get_output_embeddings()) is nn.Linear:
        yield [head]
    for module in model.get_decoder().modules():
        children = {name: getattr(child, "base_layer", child) for name, child in module.named_children()}
        layers = {name: child for name, child in children.items() if type(child) is nn.Linear and name != "base_layer"}
        for names in SIBLINGS:
            if all(name in layers for name in names) and len({layers[name].in_features for name in names}) == 1:
                yield [layers.pop(name) for name in names]
        yield from ([layer] for layer in layers.values())


class _PackedProduct:
    """A _PackedProduct computes the outputs of all its layers when the first is called, and keeps the others'."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), PACKED_ROWS)
        self._sizes, self._bias = [layer.out_features for layer in layers], None
        if any(layer.bias is not None for layer in layers):
            self._bias = torch.cat([weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers])
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._outputs:
            outputs = torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self._bias, "none", [], "")
            if len(self._sizes) == 1:
                return outputs
            self._outputs = dict(enumerate(outputs.split_with_sizes(self._sizes, -1)))
        output = self._outputs.pop(index)
        self._inputs = inputs if self._outputs else None
        return output
