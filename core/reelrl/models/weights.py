"""Load a model's weights, and decide which of them train."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from reelrl.config.schema import LoraSettings, ModelSettings
from reelrl.errors import InputError, brief
from reelrl.models.attention import PREFIX_SDPA
from reelrl.models.cpu import tune_for_cpu
from reelrl.models.families import Family
from reelrl.models.source import ModelSource


def choose_device(settings: ModelSettings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise InputError("model.device is cuda, and torch finds no GPU; check the driver, or set model.device=cpu")
    return torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(settings: ModelSettings) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    return "bfloat16" if choose_device(settings).type == "cuda" else "float32"


def load_weights(source: ModelSource, family: Family, settings: ModelSettings, shared_prefix: bool) -> Any:
    """The model on the CPU. It stays in eval mode: dropout would part the trainer's log-probs from the sampler's."""
    try:
        model, report = family.auto_class.from_pretrained(
            source.folder,
            dtype=getattr(torch, choose_dtype(settings)),
            attn_implementation=None if settings.attention == "sdpa" else settings.attention,  # eager if it has no SDPA
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"model.path: {source.name} does not load ({brief(error)}); check its files and model.attention"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model.path: {source.name} lacks {len(missing)} weights, such as {missing[0]}; copy it again")
    decoder = model.get_decoder()
    if shared_prefix and decoder.config._attn_implementation == "sdpa" and decoder._can_set_attn_implementation():
        decoder.set_attn_implementation(PREFIX_SDPA)
    if choose_device(settings).type != "cuda":
        tune_for_cpu(model)
    return model.eval().requires_grad_(False)


def tower_names(model: Any) -> set[str]:
    """The weights outside the language model: the vision encoder and its projector."""
    language = {id(p) for module in (model.get_decoder(), model.get_output_embeddings()) for p in module.parameters()}
    return {name for name, parameter in model.named_parameters() if id(parameter) not in language}


def make_trainable(model: Any, settings: ModelSettings, seed: int) -> Any | None:
    """Turn on the gradients that the settings ask for. With LoRA, returns peft's wrapper around the changed model."""
    adapted = _add_adapters(model, settings.lora, settings.freeze_vision, seed) if settings.lora.rank else None
    frozen = tower_names(model) if settings.freeze_vision else set()
    candidates = {n: p for n, p in model.named_parameters() if n not in frozen and (not adapted or p.requires_grad)}
    for name, parameter in candidates.items():
        parameter.requires_grad_(re.search(settings.trainable or "", name) is not None)
    if not any(parameter.requires_grad for parameter in candidates.values()):
        raise InputError(
            f"model.trainable = {settings.trainable} matches no weight that may train; names look like "
            f"{list(candidates)[len(candidates) // 2]}, and the tower's need model.freeze_vision=false"
        )
    if settings.activation_checkpointing:
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(_checkpointed, module.forward)
    return adapted


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers' own checkpointing drops the cache, which holds the prompt."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _add_adapters(model: Any, settings: LoraSettings, freeze_vision: bool, seed: int) -> Any:
    from peft import LoraConfig, get_peft_model

    frozen = tower_names(model) if freeze_vision else set()
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and f"{name}.weight" not in frozen
    ]
    targets = [name for name in layers if re.search(settings.targets or "", name)]
    if not targets:
        raise InputError(f"model.lora.targets = {settings.targets} matches no layer; names look like {layers[-1]}")
    torch.manual_seed(seed)
    config = LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules="|".join(map(re.escape, targets)))
    return get_peft_model(model, config).eval()
