"""Translate EasyR1's keys into reelrl settings. For keys that are not given, its dataclasses' defaults are written out.

The keys and defaults are those of EasyR1 0.3.3.dev0.
"""

from pathlib import Path

from reelrl.data.sources import is_hub_name
from reelrl.launch_scripts import rules
from reelrl.launch_scripts.easyr1.config import FORMAT_PROMPT, FUNCTION, read_keys
from reelrl.launch_scripts.shell.command import EASYR1, Command
from reelrl.launch_scripts.translation import Renames, Translation

ACTOR, CRITIC, ROLLOUT = (f"worker.{part}" for part in ("actor", "critic", "rollout"))
_RENAMED: Renames = {
    f"{ACTOR}.model.enable_gradient_checkpointing": ("model.activation_checkpointing", True),
    f"{ACTOR}.model.freeze_vision_tower": ("model.freeze_vision", False),
    f"{ACTOR}.offload.offload_optimizer": ("model.offload_optimizer", False),
    "data.prompt_key": ("data.columns.prompt", "prompt"),
    "data.answer_key": ("data.columns.answer", "answer"),
    "data.video_fps": ("data.video.fps", 2.0),
    "data.shuffle": ("data.shuffle", True),
    "data.seed": ("train.seed", 1),
    "data.rollout_batch_size": ("train.prompts_per_step", 512),
    f"{ROLLOUT}.n": ("rollout.samples", 1),
    f"{ROLLOUT}.temperature": ("rollout.temperature", 1.0),
    f"{ROLLOUT}.top_p": ("rollout.top_p", 1.0),
    f"{ROLLOUT}.gpu_memory_utilization": ("server.memory", 0.6),
    f"{ACTOR}.clip_ratio_low": ("objective.clip_low", 0.2),
    f"{ACTOR}.clip_ratio_high": ("objective.clip_high", 0.3),
    f"{ACTOR}.clip_ratio_dual": ("objective.dual_clip", 3.0),
    f"{ACTOR}.global_batch_size": ("train.mini_batch_prompts", 256),
    f"{ACTOR}.ppo_epochs": ("train.epochs_per_step", 1),
    f"{ACTOR}.max_grad_norm": ("train.max_grad_norm", 1.0),
    f"{ACTOR}.optim.lr": ("train.lr", 1e-6),
    f"{ACTOR}.optim.betas": ("train.betas", [0.9, 0.999]),
    f"{ACTOR}.optim.weight_decay": ("train.weight_decay", 0.01),
}
_RENAMED_CRITIC: Renames = {
    f"{CRITIC}.optim.lr": ("critic.lr", 1e-6),
    f"{CRITIC}.optim.weight_decay": ("critic.weight_decay", 0.01),
    f"{CRITIC}.max_grad_norm": ("critic.max_grad_norm", 1.0),
    f"{CRITIC}.cliprange_value": ("critic.clip", 0.5),
    "algorithm.gamma": ("critic.gamma", 1.0),
    "algorithm.lam": ("critic.lam", 1.0),
}
_ADVANTAGES = {"gae": "ppo"} | {name: name for name in ("grpo", "rloo", "reinforce_plus_plus", "remax")}
_LOSSES = {"default": "clipped", "gspo": "gspo_token", "gspo_token": "gspo_token", "cispo": "cispo", "sapo": "sapo"}
_AGGREGATIONS = {"token": "token-mean", "seq": "seq-mean-token-mean"}
_NEVER = 1_000_000_000  # a number of steps that no run reaches


def translate(command: Command, config_text: str | None = None) -> Translation:
    """Translate an EasyR1 command or config, and validate the resulting settings unless a key is unsupported."""
    translation = Translation(EASYR1.trainer, *read_keys(command, config_text))
    translation.rename(_RENAMED)
    for part in (_model, _files, _prompts, _reward, _rollout, _objective, _kl, _filter, _schedule, _critic, _run):
        part(translation)
    translation.close(Path(__file__).with_name("untranslated.yaml"))
    return translation


def _model(translation: Translation) -> None:
    path, lora = translation.get(f"{ACTOR}.model.model_path", None, str), f"{ACTOR}.model.lora"
    translation.set_if("model.path", translation.located(path))
    if translation.given.get(f"{ACTOR}.model.tokenizer_path"):
        translation.require_equal(f"{ACTOR}.model.tokenizer_path", path, "the model's path")
    offloads = [
        translation.get(f"worker.ref.{key}", False) for key in ("fsdp.enable_cpu_offload", "offload.offload_params")
    ]
    translation.set("model.offload_reference", any(offloads))
    translation.set("model.lora.rank", rank := translation.get(f"{lora}.rank", 0))
    if rank:
        translation.set("model.lora.alpha", translation.get(f"{lora}.alpha", 64))
        wanted = translation.get(f"{lora}.target_modules", "all-linear").replace(",", " ").split()
        unwanted = translation.get(f"{lora}.exclude_modules", None, str)
        translation.set("model.lora.targets", rules.lora_targets(wanted, unwanted))


def _files(translation: Translation) -> None:
    """Translate `name@split`. Without a split, EasyR1 takes a Hub data set's `train`, even for validation."""
    for role in ("train", "val"):
        name, _, split = translation.get(f"data.{role}_files", "").partition("@")
        if is_hub_name(name := translation.located(name)):
            name = f"{name}@{split or 'train'}"
        elif split and not Path(name).suffix:
            translation.notes.append(f"@{split} is left off the folder {name}: its files' names tell the splits apart")
        translation.set_if(f"data.{role}", [name] if name else [])
    translation.set_if("data.media_root", translation.located(translation.get("data.image_dir", None, str)))
    for key, role in (("image_key", "images"), ("video_key", "videos")):
        if (column := translation.get(f"data.{key}", role)) != role:
            translation.set(f"data.columns.{role}", column)
        translation.ignore(f"data.{key}", "that column is read by default")


def _prompts(translation: Translation) -> None:
    rules.lengths(translation)
    skips = translation.get("data.filter_overlong_prompts", True)
    translation.set("rollout.overlong", "skip" if skips else "truncate_right")
    for key, setting in ((FORMAT_PROMPT, "data.format_prompt"), ("data.override_chat_template", "model.chat_template")):
        translation.set_if(setting, translation.located(translation.get(key, None, str)))
    # Where a bound is null, that of Qwen's processor applies.
    for key, default, unbounded in (("min_pixels", 512**2, 56**2), ("max_pixels", 2048**2, rules.IMAGE_TOKENS * 28**2)):
        pixels = translation.get(f"data.{key}", default, int) or unbounded
        translation.set(f"data.image.{key}", pixels, {f"data.video.{key}": pixels})
    translation.set("data.video.max_frames", rules.MAX_FRAMES)


def _reward(translation: Translation) -> None:
    if not (function := translation.get(FUNCTION, None, str)):
        translation.refuse(FUNCTION, "EasyR1 has no reward of its own; give file.py:name")
        return
    # The config that EasyR1 saves with a run has the name in a key of its own.
    path, _, name = function.rpartition(":") if ":" in function else (function, "", None)
    name = name or translation.get(f"{FUNCTION}_name", None, str) or "main"
    translation.set("reward.function", f"{translation.located(path)}:{name}")
    translation.set_if("reward.kwargs", translation.get_section(f"{FUNCTION}_kwargs"))
    translation.set("reward.special_tokens", not translation.get("worker.reward.skip_special_tokens", True))


def _rollout(translation: Translation) -> None:
    ours, validation = translation.settings, f"{ROLLOUT}.val_override_config"
    translation.set("rollout.engine", translation.choose(f"{ROLLOUT}.name", "vllm", {"vllm": "vllm"}))
    rules.server(translation, "vllm", f"{ROLLOUT}.tensor_parallel_size")
    translation.set("rollout.top_k", max(0, translation.get(f"{ROLLOUT}.top_k", -1)))
    for name in ("temperature", "top_p"):
        translation.set(f"eval.{name}", translation.get(f"{validation}.{name}", float(ours[f"rollout.{name}"])))
    samples = translation.get(f"{validation}.n", 1)
    translation.set("eval.samples", samples if ours["eval.temperature"] else 1)  # greedy replies are all the same
    translation.set_if("eval.max_new_tokens", translation.get(f"{validation}.max_tokens", None, int))
    if ours["rollout.top_k"] and ours["eval.temperature"] and f"{validation}.top_k" not in translation.given:
        translation.notes.append("validation samples without the top-k that EasyR1 would carry over from training")


def _objective(translation: Translation) -> None:
    advantage = translation.choose("algorithm.adv_estimator", "grpo", _ADVANTAGES, plugin="objective.advantage")
    rules.advantage(translation, advantage)
    loss = translation.choose(f"{ACTOR}.loss_type", "default", _LOSSES, plugin="objective.loss")
    translation.set("objective.loss", loss)
    if loss == "sapo":
        positive, negative = (
            translation.get(f"{ACTOR}.tau_positive", 1.0),
            translation.get(f"{ACTOR}.tau_negative", 1.05),
        )
        translation.set("objective.loss_kwargs", {"tau_pos": positive, "tau_neg": negative})
    translation.set(
        "objective.aggregation", mode := translation.choose(f"{ACTOR}.loss_avg_mode", "token", _AGGREGATIONS)
    )
    if mode != "token-mean":
        translation.notes.append(
            "all replies weigh the same here, and in EasyR1 only those of a micro-batch, which weighs by its tokens"
        )


def _kl(translation: Translation) -> None:
    """Translate the one KL term, which EasyR1 puts in the reward unless `use_kl_loss` is set."""
    if translation.get("algorithm.disable_kl", False):
        translation.set("objective.kl_coef", 0.0)
        for pattern in ("algorithm.kl_*", "algorithm.use_kl_loss"):
            translation.ignore(pattern, "disable_kl is set")
        return
    term = "kl" if translation.get("algorithm.use_kl_loss", False) else "kl_reward"
    if term == "kl_reward":
        translation.choose("algorithm.kl_type", "fixed", {"fixed": "fixed"})
        if translation.settings["objective.advantage"] == "remax":
            translation.notes.append(
                "in ReMax a token pays the KL penalty of the rest of its reply, and in EasyR1 that of all of it"
            )
    translation.set(f"objective.{term}_coef", translation.get("algorithm.kl_coef", 1e-3))
    translation.set(
        f"objective.{term}_estimator", translation.choose("algorithm.kl_penalty", "kl", rules.KL_ESTIMATORS)
    )


def _filter(translation: Translation) -> None:
    if translation.get("algorithm.online_filtering", False):
        translation.set("train.refill_rounds", rules.refill_rounds(translation.get("trainer.max_try_make_batch", 20)))
        translation.set("train.filter_low", translation.get("algorithm.filter_low", 0.01))
        translation.set("train.filter_high", translation.get("algorithm.filter_high", 0.99))
        part = translation.get("algorithm.filter_key", "overall")
        translation.set("train.filter_part", None if part == "overall" else part)
    for pattern in ("algorithm.online_filtering", "algorithm.filter_*", "trainer.max_try_make_batch"):
        translation.ignore(pattern, "groups are not filtered")


def _schedule(translation: Translation) -> None:
    optim = f"{ACTOR}.optim"
    translation.set_if("train.steps", steps := translation.get("trainer.max_steps", None, int))
    if steps is None:
        translation.set("train.data_epochs", translation.get("trainer.total_epochs", 15))
    translation.ignore("trainer.total_epochs", "max_steps decides, as in EasyR1")
    translation.set_if("train.warmup_steps", warmup := translation.get(f"{optim}.lr_warmup_steps", None, int))
    if warmup is None:
        translation.set("train.warmup_ratio", translation.get(f"{optim}.lr_warmup_ratio", 0.0))
    translation.ignore(f"{optim}.lr_warmup_ratio", "lr_warmup_steps decides")
    schedule = translation.choose(
        f"{optim}.lr_scheduler_type", "constant", {"constant": "constant", "cosine": "cosine"}
    )
    translation.set("train.schedule", schedule)
    if schedule == "cosine":
        translation.set("train.min_lr_ratio", translation.get(f"{optim}.min_lr_ratio", None, float) or 0.0)


def _critic(translation: Translation) -> None:
    if not rules.critic_warmup(translation):
        translation.ignore(f"{CRITIC}.*", "there is no critic")
        return
    translation.rename(_RENAMED_CRITIC)
    same = {"global_batch_size": 256, "ppo_epochs": 1, "loss_avg_mode": "token", "optim.betas": [0.9, 0.999]}
    for key, default in (
        same | {"model.model_path": None, "model.lora.rank": 0, "model.freeze_vision_tower": False}
    ).items():
        actor = translation.given.get(f"{ACTOR}.{key}", default)
        translation.require_equal(f"{CRITIC}.{key}", actor, "the actor's", default)
    if translation.settings["model.lora.rank"]:
        for key, default in {"alpha": 64, "target_modules": "all-linear", "exclude_modules": None}.items():
            actor = translation.given.get(f"{ACTOR}.model.lora.{key}", default)
            translation.require_equal(f"{CRITIC}.model.lora.{key}", actor, "the actor's", default)


def _run(translation: Translation) -> None:
    for key, setting in (("save_freq", "save_freq"), ("val_freq", "test_freq")):
        steps = translation.get(f"trainer.{key}", -1)
        translation.set(
            f"train.{setting}", steps if steps > 0 else _NEVER
        )  # EasyR1 still does both after the last step
    translation.set("train.keep_checkpoints", max(0, translation.get("trainer.save_limit", -1)))
    rules.names_and_trackers(translation, "easy_r1", "demo", "trainer.save_checkpoint_path")
