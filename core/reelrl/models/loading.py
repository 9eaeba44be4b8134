"""Load a model's weights, and decide which of them train."""

import copy
import re
from typing import Any

import torch
from safetensors import SafetensorError

from reelrl.config.schema import ModelSettings
from reelrl.errors import InputError, brief
from reelrl.models.cpu import tune_for_cpu
from reelrl.models.families import Family
from reelrl.models.lora import Adapters
from reelrl.models.source import ModelSource


def choose_device(settings: ModelSettings) -> torch.device:
    """Resolve `model.device`. A dry run sets it to `meta`, which users can't."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise InputError("model.device is cuda, and torch finds no GPU; check the driver, or set model.device=cpu")
    if settings.device != "auto":
        return torch.device(settings.device)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_dtype(settings: ModelSettings, on_gpu: bool = False) -> str:
    """Resolve `model.dtype` to the name of a torch dtype. `on_gpu` plans for a GPU that need not be here."""
    if settings.dtype != "auto":
        return settings.dtype
    return "bfloat16" if on_gpu or choose_device(settings).type == "cuda" else "float32"


def load_model(source: ModelSource, family: Family, settings: ModelSettings) -> Any:
    """Load the model on its device, frozen. In eval mode, the trainer's log-probs are the sampler's."""
    device = choose_device(settings)
    options = {
        "dtype": getattr(torch, choose_dtype(settings)),
        "attn_implementation": None if settings.attention == "sdpa" else settings.attention,  # eager if it has no SDPA
    }
    if device.type == "meta":
        with device:
            model = family.auto_class.from_config(copy.deepcopy(family.config), **options)
        model.generation_config.eos_token_id = 0  # config.json alone need not name one
        return model.eval().requires_grad_(False)
    try:
        model, report = family.auto_class.from_pretrained(
            source.folder,
            **options,
            # Each weight goes from the file to the GPU, so the host never holds the model.
            device_map=torch.cuda.current_device() if device.type == "cuda" else None,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # they would be code from the Hub
            output_loading_info=True,
        )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"model.path: {source.name} does not load ({brief(error)}); check its files and model.attention"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model.path: {source.name} lacks {len(missing)} weights, such as {missing[0]}; copy it again")
    if device.type == "cpu":
        tune_for_cpu(model)
    return model.eval().requires_grad_(False)


def tower_names(model: Any) -> set[str]:
    """Return the names of the weights outside the language model: the vision encoder and its projector."""
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return {name for name, weight in model.named_parameters() if weight not in language}


def make_trainable(model: Any, settings: ModelSettings, seed: int) -> Adapters | None:
    """Turn on the gradients that the settings ask for, and return the LoRA adapters if there are any."""

    def frozen_names() -> set[str]:
        return tower_names(model) if settings.freeze_vision else set()

    adapters = Adapters(model, settings.lora, frozen_names(), seed) if settings.lora.enabled else None
    frozen = frozen_names()
    candidates = {n: p for n, p in model.named_parameters() if n not in frozen and (not adapters or p.requires_grad)}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in candidates and re.search(settings.trainable or "", name) is not None)
    if not candidates:
        raise InputError(f"{settings.lora.adapter} adapts only the vision tower; set model.freeze_vision=false")
    if not any(parameter.requires_grad for parameter in candidates.values()):
        raise InputError(
            f"model.trainable = {settings.trainable} matches no weight that may train; names look like "
            f"{list(candidates)[len(candidates) // 2]}, and the tower's need model.freeze_vision=false"
        )
    return adapters
