"""This module lists verl's keys and their defaults, as of verl 0.9.1."""

from reelrl.launch_scripts.translation import Renames

ACTOR, MODEL, ROLLOUT, REF = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout", "ref"))
COMM = f"{ACTOR}.comm_eff"

# Our setting, and verl's default, for the keys that only have another name here.
RENAMED: Renames = {
    "data.shuffle": ("data.shuffle", True),
    f"{MODEL}.enable_gradient_checkpointing": ("model.activation_checkpointing", True),
    f"{MODEL}.enable_activation_offload": ("model.offload_activations", False),
    f"{ACTOR}.freeze_vision_tower": ("model.freeze_vision", False),
    f"{ACTOR}.fsdp_config.optimizer_offload": ("model.offload_optimizer", False),
    f"{REF}.fsdp_config.param_offload": ("model.offload_reference", False),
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
}
RENAMED_CRITIC: Renames = {
    "critic.optim.lr": ("critic.lr", 1e-5),
    "critic.optim.weight_decay": ("critic.weight_decay", 0.01),
    "critic.cliprange_value": ("critic.clip", 0.5),
    "algorithm.gamma": ("critic.gamma", 1.0),
    "algorithm.lam": ("critic.lam", 1.0),
}
PATHS: Renames = {
    f"{MODEL}.path": ("model.path", "~/models/deepseek-llm-7b-chat"),
    "data.train_files": ("data.train", ["~/data/rlhf/gsm8k/train.parquet"]),
    "data.val_files": ("data.val", ["~/data/rlhf/gsm8k/test.parquet"]),
}
