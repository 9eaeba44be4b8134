"""Run `export` from start to end."""

from functools import partial
from pathlib import Path

from reelrl.config import Settings
from reelrl.errors import InputError
from reelrl.files import atomic, check_space, read_json, remove_folder, write_json
from reelrl.models.source import find_model
from reelrl.runs.checkpoint import STATE, Checkpoint, newest_checkpoint

RECORD = "reelrl_export.json"


def export(
    path: Path, out: Path, model: str | None, dtype: str | None, shard_bytes: int, adapter: str | None = None
) -> dict[str, object]:
    """Export a checkpoint, or a run's newest, and return its record.

    `model` and `adapter` are where those that it started from are now, if they have moved.
    """
    checkpoint = (None if (path / STATE).exists() else newest_checkpoint(path / "checkpoints")) or Checkpoint.read(path)
    on_cpu = {"device": "cpu", "dtype": "float32", "attention": "sdpa", "activation_checkpointing": False}
    changes = {"model": checkpoint.settings["model"] | on_cpu | ({"path": model} if model else {})}
    changes["model"]["lora"] = changes["model"]["lora"] | ({"adapter": adapter} if adapter else {})
    settings = Settings.model_validate(changes | {"train": {"seed": checkpoint.settings["train"]["seed"]}})
    _check_replaceable(out)
    source = find_model(settings.model)
    checkpoint.check_model(source.digest, source.name)
    check_space(out, 2 * sum(file.stat().st_size for file in source.folder.glob("*.safetensors")))  # one is temporary

    import torch

    from reelrl.models.export import write_export
    from reelrl.models.families import load_family
    from reelrl.models.streaming import StoredModel
    from reelrl.trainer.checkpointing import open_trained_weights

    family = load_family(source, checkpoint.settings["data"].get("chat_template_kwargs"))
    stored = family.config.dtype or family.config.get_text_config().dtype or torch.float32
    dtype = dtype or str(stored).removeprefix("torch.")
    start, trained = StoredModel(source, family), partial(open_trained_weights, checkpoint)
    with atomic(out) as scratch:
        gap = write_export(start, settings, trained, scratch, getattr(torch, dtype), shard_bytes)
        record = {"step": checkpoint.progress.step, "dtype": dtype, "logprob_gap": gap, "digests": checkpoint.digests}
        write_json(scratch / RECORD, record | {"files": sorted(file.name for file in scratch.iterdir())})
        if out.exists():
            remove_folder(out)
    return record


def _check_replaceable(out: Path) -> None:
    """Refuse to replace a folder that holds anything but an earlier export."""
    ours = {RECORD, *read_json(out / RECORD).get("files", ())} if (out / RECORD).is_file() else set()
    if out.is_file() or (out.exists() and {file.name for file in out.iterdir()} - ours):
        raise InputError(f"{out} holds other files than an export's; choose a new folder")
