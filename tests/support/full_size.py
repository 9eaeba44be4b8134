"""The config.json files of models that are shaped like Qwen3.5-9B and Qwen3-VL-8B, with no weights or tokenizer."""

from transformers import Qwen3_5Config, Qwen3VLConfig

TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": 4096,
}
_ROPE = {"rope_type": "default", "mrope_interleaved": True}
_BOTH = {"hidden_size": 4096, "intermediate_size": 12_288, "max_position_embeddings": 262_144}
TEXT = {
    "qwen3_vl": _BOTH
    | {
        "num_hidden_layers": 36,
        "vocab_size": 151_936,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_parameters": _ROPE | {"rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    },
    "qwen3_5": _BOTH
    | {
        "num_hidden_layers": 32,
        "vocab_size": 248_320,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": _ROPE | {"rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
    },
}
DEEPSTACK = {"qwen3_vl": {"deepstack_visual_indexes": [8, 16, 24]}, "qwen3_5": {}}
WINDOWS = {4_000: (2_000, 2_000), 32_000: (30_000, 2_000), 108_000: (40_000, 68_000)}  # prompt and reply tokens


def write_config(name, folder):
    """Write the model's config.json into the folder, and return the folder."""
    kind = {"qwen3_vl": Qwen3VLConfig, "qwen3_5": Qwen3_5Config}[name]
    kind(text_config=TEXT[name], vision_config=TOWER | DEEPSTACK[name], tie_word_embeddings=False).save_pretrained(
        folder
    )
    return folder
