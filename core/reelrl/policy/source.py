"""Find a model's files, here or on the Hub, without importing torch."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from reelrl.config.schema import ModelSettings
from reelrl.errors import InputError, brief
from reelrl.files import file_digests, joint_digest

# No pickled weights and no Python: a model's files are data.
PATTERNS = ("*.safetensors", "*.json", "*.jinja", "*.txt", "*.model")


@dataclass(frozen=True)
class ModelSource:
    name: str
    folder: Path

    @cached_property
    def digest(self) -> str:
        """Identifies the weights, configuration and tokenizer, wherever they lie."""
        paths = sorted(path for pattern in PATTERNS for path in self.folder.glob(pattern))
        return joint_digest(f"{path.name} {digest}" for path, digest in zip(paths, file_digests(paths), strict=True))


def find_model(settings: ModelSettings) -> ModelSource:
    if not settings.path:
        raise InputError("model.path is not set; give a transformers folder or a Hub name")
    folder = Path(settings.path).expanduser()
    if not folder.exists():
        folder = _download(settings.path, settings.revision)
    if not (folder / "config.json").is_file():
        raise InputError(f"model.path: {settings.path} has no config.json; give a transformers model's folder")
    for name in _weight_files(folder):
        if not (folder / name).is_file():
            raise InputError(f"model.path: {folder / name} does not exist; copy it, or save the model as safetensors")
    return ModelSource(settings.path, folder)


def _download(name: str, revision: str | None) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"model.path: {name} does not exist; check the path")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(PATTERNS), ignore_patterns=["*/*"]))
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise InputError(
            f"model.path: {name} is no folder here, and the Hub did not give it ({brief(error)}); "
            "check the name, the network and HF_TOKEN"
        ) from error


def _weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return ["model.safetensors"]
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({brief(error)}); copy it again") from error
