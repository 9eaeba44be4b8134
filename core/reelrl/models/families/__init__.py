"""Model families differ in how a question is encoded, and in how the vision tower and the positions are run."""

from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
)

from reelrl.errors import InputError, brief
from reelrl.models.chat import find_templates
from reelrl.models.families.base import Family
from reelrl.models.families.qwen import Qwen3VL, Qwen25VL
from reelrl.models.families.smolvlm import SmolVLM
from reelrl.models.families.text import TextOnly
from reelrl.models.source import ModelSource

__all__ = ["Family", "family_class", "load_bare_family", "load_family"]

_BY_MODEL_TYPE: dict[str, type[Family]] = {
    "smolvlm": SmolVLM,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_5": Qwen3VL,
}


def family_class(config: Any) -> type[Family]:
    """Return the family that a transformers configuration belongs to, or raise ValueError if there is none."""
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return _BY_MODEL_TYPE.get(config.model_type, Family)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
        return TextOnly
    raise ValueError(f"{config.model_type} is not a decoder-only text or image-text model")


def load_bare_family(source: ModelSource) -> Family:
    """Load a model's config.json alone. That family knows the model's shapes, and has no processor."""
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        return family_class(config)(config, None)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"model.path: {source.name} can't be used ({brief(error)}); check its config.json") from error


def load_family(source: ModelSource, template_kwargs: Mapping[str, Any] | None = None) -> Family:
    """Load everything about a model but its weights. Its chat template will get `template_kwargs` as variables."""
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        family = family_class(config)
        loader = AutoProcessor if family.sees_media else AutoTokenizer
        processor = loader.from_pretrained(source.folder, trust_remote_code=False)
        if family.sees_media and not hasattr(processor, "image_processor"):
            raise ValueError("it has no image processor")
        templates = find_templates(processor, source.folder)
    except (OSError, ValueError, KeyError, TypeError, ImportError, TemplateError) as error:
        raise InputError(f"model.path: {source.name} can't be used ({brief(error)}); check its files") from error
    templates = templates if source.chat_template is None else {"default": source.chat_template}
    if not templates:
        raise InputError(f"model.path: {source.name} has no chat template; give one in model.chat_template")
    for holder in (processor, getattr(processor, "tokenizer", processor)):  # an export saves both, into the same files
        holder.chat_template = templates if len(templates) > 1 else templates["default"]
    loaded = family(config, processor)
    loaded.template_kwargs = template_kwargs or {}
    if source.chat_template is not None or template_kwargs:
        loaded.template.check("data.chat_template_kwargs" if source.chat_template is None else "model.chat_template")
    return loaded
