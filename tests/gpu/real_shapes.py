"""Randomly initialised models with the shapes of Qwen3-VL-8B and Qwen3.5-9B, and fewer language layers."""

from pathlib import Path

import torch
from tokenizers.models import BPE
from transformers import AutoModelForImageTextToText

import tiny
from full_size import DEEPSTACK, TEXT, TOWER

# A trained weight takes about 20 bytes with Adam, and Qwen3.5's embedding and output layer alone have 2 billion.
# Four layers hold all three of Qwen3-VL's deepstack inputs, and one period of Qwen3.5's linear and full attention.
LAYERS = 4
FAMILIES = ["qwen3_vl", "qwen3_5"]


def build(name: str, folder: Path, device: str) -> str:
    """Save the model in bfloat16 in `folder`, and return a line that describes it. On the CPU it has tiny widths."""
    config, processor = configure(name, real_widths=device == "cuda")
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("q_norm.weight"):  # attention that is spread evenly would hide a wrong mask or position
                weight.add_(1)
    model.save_pretrained(folder, max_shard_size="1GB")  # a job hashes the files in parallel
    processor.save_pretrained(folder)
    text = config.text_config
    return (
        f"{name}: {model.num_parameters():,} random weights; {LAYERS} of {TEXT[name]['num_hidden_layers']} layers, "
        f"width {text.hidden_size}, {text.num_attention_heads} heads of {text.head_dim}, "
        f"vocabulary {text.vocab_size:,}, tower of {config.vision_config.depth} layers"
    )


def configure(name: str, real_widths: bool) -> tuple:
    """Return the model's configuration and its processor."""
    text = TEXT[name] if real_widths else {"vocab_size": 2048, "max_position_embeddings": 262_144}
    text = text | {"num_hidden_layers": LAYERS}
    if name == "qwen3_5":
        text["layer_types"] = ["linear_attention"] * (LAYERS - 1) + ["full_attention"]
    config, processor = tiny.configure(name, **text)
    if real_widths:
        config.vision_config.update(TOWER | DEEPSTACK[name])
    # Every id needs a text. Otherwise most replies would decode to nothing, tie in reward, and skip the update.
    vocabulary = processor.tokenizer.get_vocab()
    vocabulary |= {f"{i:x}" + "." * (1 + i % 7): i for i in range(len(vocabulary), text["vocab_size"])}
    processor.tokenizer.backend_tokenizer.model = BPE(vocabulary, [])
    return config, processor
