"""This module holds the options and the library setup that several commands share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from reelrl.errors import require_extra

TRAIN_EXTRA = ("torch", "torchvision", "transformers", "peft", "num2words", "msgpack")
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.yaml ...] [key=value ...]", help="Files, then overrides; the last wins.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, default=str))


def prepare_libraries() -> None:
    """Prepare the libraries for a command that loads a model."""
    prepare_torch()
    quiet_libraries()


def prepare_torch() -> None:
    """Check that the train extra is installed, and set the variables that torch reads on import."""
    require_extra("train", "a model", *TRAIN_EXTRA)
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # default: 1,024 kernels of 1 MB each
        os.environ.setdefault(cache, "128")
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare large CPU tensors most page faults


def quiet_libraries() -> None:
    """Turn off the Hugging Face libraries' warnings and progress bars, unless the environment asks for them."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
