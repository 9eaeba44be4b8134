"""Run a model in float32 on the CPU with only one weight in memory at a time, so that a large one can be exported."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from reelrl.config.schema import ModelSettings
from reelrl.models.families import Family
from reelrl.models.loading import load_model
from reelrl.models.source import ModelSource

Weights = Mapping[str, Callable[[], Tensor]]  # by name, a function that reads the weight


class StoredModel:
    """A StoredModel is a model in the dtype of its files. Its weights map those files, and so take no memory."""

    def __init__(self, source: ModelSource, family: Family) -> None:
        files = [load_file(path) for path in sorted(source.folder.glob("*.safetensors"))]
        stored = {name: tensor for file in files for name, tensor in file.items() if tensor.is_floating_point()}
        dtype = max(stored.values(), key=Tensor.numel).dtype
        settings = ModelSettings(device="cpu").model_copy(update={"dtype": str(dtype).removeprefix("torch.")})
        self.family, self.model = family, load_model(source, family, settings)
        self.weights: dict[str, Callable[[], Tensor]] = {}
        for name, weight in self.model.named_parameters():
            was_rounded = name in stored and stored[name].dtype != dtype  # Qwen3.5 keeps a few in float32
            self.weights[name] = (stored[name] if was_rounded else weight.detach()).detach

    def without_weights(self) -> Any:
        """Return the same model in float32, with NaN in place of each weight until `StreamedWeights` fills it in."""

        def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
            return weight if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)

        with register_module_parameter_registration_hook(to_meta):  # the buffers stay real
            model = self.family.auto_class.from_config(copy.deepcopy(self.model.config), dtype=torch.float32)
        for weight in model.parameters():
            placeholder = torch.tensor(torch.nan).expand(weight.shape)
            torch.utils.swap_tensors(weight, nn.Parameter(placeholder, requires_grad=False))
        saved = self.model.state_dict()
        model.load_state_dict({name: saved[name] for name, _ in model.named_buffers() if name in saved}, strict=False)
        return model.eval()


class StreamedWeights(TorchDispatchMode):
    """In this mode, each operation on one of the model's weights gets the float32 values that `weights` reads."""

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        super().__init__()
        self._readers = {weight: weights[name] for name, weight in model.named_parameters()}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fill = partial(tree_map_only, nn.Parameter, lambda weight: self._readers[weight]().float())
        return function(*fill(args), **fill(kwargs or {}))
