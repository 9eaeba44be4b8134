"""Copy a language model's linear layers into a layout in which a CPU multiplies few rows fastest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reelrl.engines.fused_block import fused_blocks
from reelrl.models import cpu

# The layers of one module that read the same input, in the order in which transformers' models call them.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
PACKED_ROWS = 8  # oneDNN chooses a layout for this many rows, and it serves any number
PANEL = 32  # output channels in each panel of the layout for MKL
PACKED_BYTES = 1 << 30  # that may be packed even if the gradients, which take their place in the update, are smaller


class PackedWeights:
    """PackedWeights holds the copies. They do not follow the weights, so they serve one weight version."""

    def __init__(self) -> None:
        self._forwards: dict[nn.Module, Callable[..., Tensor]] | None = None

    def pack(self, model: Any) -> None:
        """Make the copies, unless they exist. Layers that read the same input become one product."""
        if self._forwards is not None:
            return
        self._forwards, products = {}, dict[nn.Module, Callable[..., Tensor]]()
        room = max(PACKED_BYTES, sum(weight.nbytes for weight in model.parameters() if weight.requires_grad))
        for layers in _by_input(model) if can_pack(model.dtype) else ():
            size = sum(layer.weight.numel() for layer in layers)
            if size >= cpu.LARGE_WEIGHT and (room := room - size * model.dtype.itemsize) >= 0:
                packed = _PackedProduct(layers)
                products[layers[0]] = packed.multiply
                self._forwards |= {layer: partial(packed.output, index) for index, layer in enumerate(layers)}
        self._forwards |= fused_blocks(model.get_decoder(), products)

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


def can_pack(dtype: torch.dtype) -> bool:
    """Return whether this CPU has oneDNN's products in this precision."""
    if not cpu.ONEDNN:
        return False
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else dtype == torch.float32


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
    """A _PackedProduct multiplies by the joined weights of several layers."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight
        # On Intel's cores, MKL's batched product on narrow panels is as fast as oneDNN's, and costs less to call.
        self._has_panels = weight.dtype == torch.float32 and len(weight) % PANEL == 0 and cpu.is_intel()
        if self._has_panels:
            self._weight = weight.detach().unflatten(0, (-1, PANEL)).mT.contiguous()
        else:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), PACKED_ROWS)
        self._layers = layers
        self._sizes, self._bias = [layer.out_features for layer in layers], None
        if any(layer.bias is not None for layer in layers):
            self._bias = torch.cat([weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers])
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def multiply(self, inputs: Tensor) -> Tensor:
        """Return all the layers' outputs side by side."""
        if not self._has_panels:
            return torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self._bias, "none", [], "")
        panels, width, _ = self._weight.shape
        outputs = torch.bmm(inputs.reshape(-1, width).expand(panels, -1, -1), self._weight)
        outputs = outputs.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
        return outputs if self._bias is None else outputs.add_(self._bias)

    def output(self, index: int, inputs: Tensor) -> Tensor:
        """Return one layer's output. The first call computes those of all, and keeps the others for their calls."""
        if self._has_panels and inputs.numel() >= cpu.MANY_ROWS * inputs.shape[-1]:  # as in a prefill
            return cpu.product(inputs, self._layers[index].weight, self._layers[index].bias)
        if len(self._sizes) == 1:
            return self.multiply(inputs)
        if inputs is not self._inputs or index not in self._outputs:
            self._outputs = dict(enumerate(self.multiply(inputs).split_with_sizes(self._sizes, -1)))
        output = self._outputs.pop(index)
        self._inputs = inputs if self._outputs else None
        return output
