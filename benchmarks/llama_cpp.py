"""Time llama.cpp's batched decoding on a model's language weights, for benchmarks/decoding.py."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch


def write_gguf(model: Any, path: Path) -> None:
    """Write a Llama-shaped language model in float32, without its tokenizer, which timing does not need."""
    decoder, writer = model.get_decoder(), gguf.GGUFWriter(path, "llama")
    config = decoder.config
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    weights = {f"model.{name}": weight for name, weight in decoder.named_parameters()}
    for name, weight in (weights | {"lm_head.weight": model.get_output_embeddings().weight}).items():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def step_seconds(program: str, model: Any, rows: int, prompt: int, tokens: int) -> float:
    """Return the mean time of a decoding step of `llama-batched-bench`, which samples nothing."""
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := Path(folder, "model.gguf"))
        options = {"-m": path, "-npp": prompt, "-ntg": tokens, "-npl": rows, "-t": torch.get_num_threads()}
        options |= {"-c": rows * (prompt + tokens), "--output-format": "jsonl"}
        command = [program, "-pps", *(str(word) for pair in options.items() for word in pair)]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))["t_tg"] / tokens
