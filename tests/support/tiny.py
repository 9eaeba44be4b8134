"""Tiny random models, saved as transformers folders with the real processor classes. Nothing is downloaded."""

import json
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
TEXT_MODELS = ["llama", "gpt2", "mistral", "gemma2"]
OTHER_MODELS = ["llava", "gemma3"]

QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{% endif %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLS = [call("image_zoom_in_tool", bbox_2d=[10 * i, 0, 1000, 500 + 10 * i]) for i in range(45)]
CALLS += [call("crop_video", start_time=i / 50, end_time=1 + i / 20) for i in range(45)]


def build(name, folder, vision_options=None, calls=CALLS, **text_options):
    """Save the model called `name` in `folder`. `text_options` change its language model's configuration.

    With `+tools` after its name, a quarter of its tokens are whole tool calls that end the turn, or other `calls`.
    """
    name, _, has_calls = name.partition("+")
    config, processor = _BUILDERS[name](name, text_options)
    if vision_options:
        config.vision_config.update(vision_options)
    if has_calls:
        processor.tokenizer.add_tokens(calls)
        config.text_config.vocab_size = len(processor.tokenizer)
    torch.manual_seed(0)
    auto = tf.AutoModelForCausalLM if name in TEXT_MODELS else tf.AutoModelForImageTextToText
    model = auto.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # a fresh model barely uses its context, which would hide a wrong position
            weight.add_(torch.randn_like(weight) * (0.6 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1))
    if has_calls:
        ends = processor.tokenizer.convert_tokens_to_ids([processor.tokenizer.eos_token, *calls])
        model.generation_config.eos_token_id = ends
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def configure(name, **text_options):
    """Return the configuration and the processor of the model called `name`, without building its weights."""
    return _BUILDERS[name](name, text_options)


def _tokenizer(named=None, others=()):
    """One token for each byte, and the special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(named or {}).values(), *others])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=named or {}
    )


def _text(tokenizer, **options):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    } | options


def _qwen(name, options):
    tokenizer = _tokenizer(QWEN_TOKENS)
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in QWEN_TOKENS.items()}
    templates = Path(find_spec("trl").origin).parent / "chat_templates"
    template = (templates / f"{name.replace('qwen3_5', 'qwen3_5_nothink')}.jinja").read_text()
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
    if name == "qwen2_5_vl":
        vision |= {"fullatt_block_indexes": [1], "window_size": 56, "tokens_per_second": 2}
        text = _text(tokenizer, **{"rope_parameters": rope} | options)
        parts = tf.Qwen2VLImageProcessor(), tokenizer, tf.Qwen2VLVideoProcessor()
        return (
            tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids),
            tf.Qwen2_5_VLProcessor(*parts, chat_template=template),
        )
    vision |= {"num_position_embeddings": 16, "patch_size": 16}
    rope |= {"mrope_interleaved": True}
    if name == "qwen3_vl":
        text = _text(tokenizer, **{"rope_parameters": rope, "head_dim": 8} | options)
        config = tf.Qwen3VLConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]}, **ids)
    else:
        hybrid = {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "head_dim": 32,
            "rope_parameters": rope | {"partial_rotary_factor": 0.25},
        }
        config = tf.Qwen3_5Config(text_config=_text(tokenizer, **hybrid | options), vision_config=vision, **ids)
    parts = tf.Qwen2VLImageProcessor(patch_size=16), tokenizer, tf.Qwen3VLVideoProcessor()
    return config, tf.Qwen3VLProcessor(*parts, chat_template=template)


def _smolvlm(name, options):
    named = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    }
    tokenizer = _tokenizer(named, [f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)])
    config = tf.SmolVLMConfig(
        text_config={"model_type": "llama"} | _text(tokenizer, **options),
        vision_config=VISION | {"image_size": 64, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    images = tf.SmolVLMImageProcessor(size={"longest_edge": 256}, max_image_size={"longest_edge": 64})
    template = TEMPLATE.replace("IMAGE", "<image>")
    return config, tf.SmolVLMProcessor(images, tokenizer, tf.SmolVLMVideoProcessor(), 16, chat_template=template)


def _llava(name, options):
    tokenizer = _tokenizer({"image_token": "<image>"})
    config = tf.LlavaConfig(
        text_config={"model_type": "llama"} | _text(tokenizer, **options),
        vision_config={"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8} | VISION,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return config, tf.LlavaProcessor(
        images,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    )


def _gemma3(name, options):
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = _tokenizer(named)
    ids = {f"{key}_index": tokenizer.convert_tokens_to_ids(token) for key, token in named.items()}
    config = tf.Gemma3Config(
        text_config=_text(tokenizer, head_dim=8, sliding_window=16, **options),
        vision_config=VISION | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        **ids,
    )
    images = tf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    template = TEMPLATE.replace("IMAGE", "<start_of_image>")
    return config, tf.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)


def _text_only(name, options):
    tokenizer = _tokenizer()
    tokenizer.chat_template = TEMPLATE
    special = {"mistral": {"sliding_window": 16}, "gemma2": {"sliding_window": 16, "head_dim": 8}}.get(name, {})
    return tf.AutoConfig.for_model(name, **_text(tokenizer, **special | options)), tokenizer


_BUILDERS = {"smolvlm": _smolvlm, "llava": _llava, "gemma3": _gemma3}
_BUILDERS |= dict.fromkeys(FAMILIES[1:], _qwen) | dict.fromkeys(TEXT_MODELS, _text_only)
