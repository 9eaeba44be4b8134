"""This module lists verl's keys and their defaults, as of verl 0.9.1."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

ACTOR, MODEL, ROLLOUT, REF = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout", "ref"))
COMM = f"{ACTOR}.comm_eff"

# Our setting, and verl's default, for the keys that only have another name here.
RENAMED: dict[str, tuple[str, Any]] = {
    f"{MODEL}.path": ("model.path", "~/models/deepseek-llm-7b-chat"),
    f"{MODEL}.enable_gradient_checkpointing": ("model.activation_checkpointing", True),
    f"{MODEL}.enable_activation_offload": ("model.offload_activations", False),
    f"{ACTOR}.freeze_vision_tower": ("model.freeze_vision", False),
    f"{ACTOR}.fsdp_config.optimizer_offload": ("model.offload_optimizer", False),
    f"{REF}.fsdp_config.param_offload": ("model.offload_reference", False),
    "data.train_files": ("data.train", ["~/data/rlhf/gsm8k/train.parquet"]),
    "data.val_files": ("data.val", ["~/data/rlhf/gsm8k/test.parquet"]),
    "data.max_response_length": ("rollout.max_new_tokens", 512),
    f"{ROLLOUT}.n": ("rollout.samples", 1),
    f"{ROLLOUT}.temperature": ("rollout.temperature", 1.0),
    f"{ROLLOUT}.top_p": ("rollout.top_p", 1.0),
    f"{ROLLOUT}.gpu_memory_utilization": ("server.memory", 0.5),
    f"{ACTOR}.clip_ratio_c": ("objective.dual_clip", 3.0),
    f"{ACTOR}.entropy_coeff": ("objective.entropy_coef", 0.0),
    "data.train_batch_size": ("train.prompts_per_step", 1024),
    f"{ACTOR}.ppo_mini_batch_size": ("train.mini_batch_prompts", 256),
    f"{ACTOR}.ppo_epochs": ("train.epochs_per_step", 1),
    f"{ACTOR}.optim.lr": ("train.lr", 1e-6),
    f"{ACTOR}.optim.betas": ("train.betas", [0.9, 0.999]),
    f"{ACTOR}.optim.weight_decay": ("train.weight_decay", 0.01),
    "trainer.total_epochs": ("train.data_epochs", 30),
    "trainer.project_name": ("run.project", "verl_examples"),
    "trainer.experiment_name": ("run.experiment", "gsm8k"),
}
RENAMED_CRITIC: dict[str, tuple[str, Any]] = {
    "critic.optim.lr": ("critic.lr", 1e-5),
    "critic.optim.weight_decay": ("critic.weight_decay", 0.01),
    "critic.cliprange_value": ("critic.clip", 0.5),
    "algorithm.gamma": ("critic.gamma", 1.0),
    "algorithm.lam": ("critic.lam", 1.0),
}


@cache
def _entries() -> list[dict[str, Any]]:
    return yaml.safe_load(Path(__file__).with_name("untranslated.yaml").read_bytes())


def untranslated(key: str) -> dict[str, Any] | None:
    """Return a key's entry in untranslated.yaml, or None.

    An entry gives the `reason` why the key has no effect, or the `values` at which it has none and a `remedy`.
    """
    return next((entry for entry in _entries() if any(fnmatchcase(key, own) for own in entry["keys"].split())), None)
