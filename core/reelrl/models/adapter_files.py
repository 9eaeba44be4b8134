"""Find the PEFT adapter that a run starts from, and check that it is plain LoRA, without importing torch."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from reelrl.config.schema import LoraSettings
from reelrl.errors import InputError, brief
from reelrl.models.download import download

KEY = "model.lora.adapter"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With any of these, an adapter is more than `B @ A` added to linear layers, which is all that reelrl can merge.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("modules_to_save", "trainable_token_indices", "target_parameters", "megatron_config"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config"),
)
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base model's weights
_SHAPING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out")
_TARGETING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")


@dataclass(frozen=True)
class StoredAdapter:
    """A StoredAdapter is the local folder of a LoRA adapter, under the name that the user gave."""

    name: str
    folder: Path
    options: dict[str, Any]  # the keywords of peft's LoraConfig that say which layers it adapts, and how

    @property
    def files(self) -> list[Path]:
        return [self.folder.absolute() / name for name in (CONFIG, WEIGHTS)]


def find_adapter(settings: LoraSettings, weights: bool = True) -> StoredAdapter | None:
    """Find or download the starting adapter, if there is one. Without `weights`, only its configuration is needed."""
    if not (name := settings.adapter):
        return None
    wanted = (CONFIG, WEIGHTS) if weights else (CONFIG,)
    folder = Path(name).expanduser()
    folder = folder if folder.exists() else _download(name, settings.revision, wanted)
    for file in (file for file in wanted if not (folder / file).is_file()):
        raise InputError(f"{KEY}: {name} has no {file}; give a folder that peft's save_pretrained wrote as safetensors")
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{KEY}: {folder / CONFIG} can't be read ({brief(error)}); copy it again") from error
    if unsupported := _unsupported(config):
        raise InputError(
            f"{KEY}: {name} has {unsupported} = {config.get(unsupported)!r:.60}, and only plain LoRA can go on "
            "training; merge it with peft's merge_and_unload, and give the result as model.path"
        )
    return StoredAdapter(name, folder, {key: config[key] for key in (*_SHAPING, *_TARGETING) if key in config})


def _unsupported(config: dict[str, Any]) -> str | None:
    """Return the first key of an adapter's configuration that makes it something other than plain LoRA."""
    is_plain = {
        "peft_type": config.get("peft_type") == "LORA",
        "bias": config.get("bias", "none") == "none",
        "init_lora_weights": config.get("init_lora_weights", True) in _HARMLESS_INITS,
    }
    is_plain |= {key: not config.get(key) for key in _VARIANTS}
    return next((key for key, plain in is_plain.items() if not plain), None)


@cache  # each copy of the model gets the files that were hashed, even if the Hub changes meanwhile
def _download(name: str, revision: str | None, files: tuple[str, ...]) -> Path:
    return download(KEY, name, revision, files)
