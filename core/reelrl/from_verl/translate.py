"""Translate verl's keys into reelrl settings. For keys that the command omits, verl's defaults are written out."""

import re
from typing import Any, get_args

from reelrl.config.load import settings_from
from reelrl.config.schema import Aggregation
from reelrl.from_verl.comm_eff import compression
from reelrl.from_verl.keys import ACTOR, MODEL, RENAMED, RENAMED_CRITIC, ROLLOUT
from reelrl.from_verl.translation import Translation

ESTIMATORS = {"gae": "ppo", "ppo": "ppo", "grpo": "grpo", "grpo_vectorized": "grpo"}
ESTIMATORS |= {"rloo": "rloo", "rloo_vectorized": "rloo"}
COLUMNS = {"prompt_key": "prompt", "image_key": "images", "video_key": "videos", "reward_fn_key": "source"}
# These are the limits of qwen-vl-utils, with which verl reads media.
IMAGE_TOKENS, FRAME_TOKENS, FRAMES = 16384, 768, 768
MAX_REFILL_ROUNDS = 100


def translate(given: dict[str, Any]) -> Translation:
    """Translate parsed overrides, and validate the resulting settings unless a key is unsupported."""
    translation = Translation(given)
    _rename(translation, RENAMED)
    for part in (_lora, _data, _reward, _rollout, _objective, _schedule, _critic, _run, compression):
        part(translation)
    translation.close()
    if not translation.unsupported:
        origins = {key: f"verl's {' and '.join(keys) or 'defaults'}" for key, keys in translation.sources.items()}
        settings_from(translation.settings, origins)
    return translation


def _rename(translation: Translation, table: dict[str, tuple[str, Any]]) -> None:
    for key, (setting, default) in table.items():
        translation.set(setting, translation.get(key, default))


def _lora(translation: Translation) -> None:
    translation.set("model.lora.rank", rank := translation.get(f"{MODEL}.lora_rank", 0))
    if not rank:
        return
    translation.set("model.lora.alpha", translation.get(f"{MODEL}.lora_alpha", 16))

    def pattern(key: str, default: Any) -> str:
        """Return a regular expression for a peft module option, which is a list of names or one expression."""
        names, is_list = translation.get(key, default, list), isinstance(translation.given.get(key), list)
        if not names or names == ["all-linear"]:
            return ""
        return rf"(.*\.)?({'|'.join(re.escape(str(name)) for name in names)})" if is_list else str(names[0])

    wanted, unwanted = pattern(f"{MODEL}.target_modules", "all-linear"), pattern(f"{MODEL}.exclude_modules", None)
    targets = f"^{unwanted and f'(?!({unwanted})$)'}{wanted and f'({wanted})$'}"
    translation.set("model.lora.targets", targets if wanted or unwanted else None)


def _data(translation: Translation) -> None:
    for key, role in COLUMNS.items():
        usual = "data_source" if role == "source" else role
        if (name := translation.get(f"data.{key}", usual)) != usual:
            translation.set(f"data.columns.{role}", name)
        translation.ignore(f"data.{key}", "that column is read by default")
    token = (2 * translation.get("data.image_patch_size", 14)) ** 2
    translation.set("data.image.max_pixels", IMAGE_TOKENS * token, {"data.video.max_pixels": FRAME_TOKENS * token})
    translation.set("data.video.max_frames", FRAMES)
    # With room for the whole reply, a prompt fits exactly when it is within verl's limit.
    reply = translation.get("data.max_response_length", 512)
    translation.set("rollout.min_room", reply)
    translation.set("rollout.context", translation.get("data.max_prompt_length", 512) + reply)
    if translation.get("data.filter_overlong_prompts", False):
        translation.set("rollout.overlong", "skip")
    else:
        if translation.get("data.truncation", "error") != "error":
            translation.refuse(
                "data.truncation",
                "prompts are never truncated; to leave long ones out, add data.filter_overlong_prompts=True",
            )
        translation.set("rollout.overlong", "stop")
    if (seed := translation.get("data.seed", None, int)) is not None:
        translation.set("train.seed", seed)
    translation.ignore("data.seed", "train.seed is 0")


def _reward(translation: Translation) -> None:
    for section in ("custom_reward_function", "reward.custom_reward_function"):  # before and since verl 0.8
        if path := translation.get(f"{section}.path", None, str):
            name = translation.get(f"{section}.name", "compute_score" if "." in section else None, str)
            module = path.removeprefix("file://")
            module = module.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else module
            translation.set("reward.function", f"{module}:{name or 'compute_score'}")
        translation.ignore(f"{section}.path", "it names no function")
    if "reward.function" not in translation.settings:
        translation.notes.append(
            "verl picks a reward by data_source, and reelrl by the ground truth's form, with less regard to format. "
            "For verl's own, install it, and set reward.function=verl.utils.reward_score:default_compute_score"
        )


def _rollout(translation: Translation) -> None:
    engines = {None: "embedded", "hf": "embedded", "vllm": "vllm", "sglang": "sglang"}
    translation.set("rollout.engine", engine := translation.choose(f"{ROLLOUT}.name", None, engines))
    if engine != "embedded":
        translation.set("rollout.tensor_parallel", translation.get(f"{ROLLOUT}.tensor_model_parallel_size", 2))
        translation.notes.append(
            f"{engine} runs in an environment of its own: set server.python, or rollout.engine=embedded"
        )
    translation.set("rollout.top_k", max(0, translation.get(f"{ROLLOUT}.top_k", -1)))
    translation.set("eval.top_p", translation.get(f"{ROLLOUT}.val_kwargs.top_p", 1.0))
    translation.set("eval.temperature", temperature := translation.get(f"{ROLLOUT}.val_kwargs.temperature", 0.0))
    samples = translation.get(f"{ROLLOUT}.val_kwargs.n", 1)
    translation.set("eval.samples", samples if temperature else 1)  # greedy replies are all the same
    for key, ours in (("prompt_length", "data.max_prompt_length"), ("response_length", "data.max_response_length")):
        _require_equal(translation, f"{ROLLOUT}.{key}", translation.given.get(ours, 512), ours)


def _require_equal(translation: Translation, key: str, value: Any, leader: str, default: Any = None) -> None:
    """Require a key that has no setting here to equal `value`, which is also its default unless one is given."""
    if translation.given.get(key, value if default is None else default) != value:
        translation.defaults.setdefault(key, default)
        translation.refuse(key, f"it can't differ from {leader} here; make them equal")
    translation.ignore(key, f"it equals {leader}")


def _objective(translation: Translation) -> None:
    estimator = translation.choose("algorithm.adv_estimator", "gae", ESTIMATORS)
    if estimator == "grpo" and not translation.get("algorithm.norm_adv_by_std_in_grpo", True):
        estimator = "dr_grpo"
    translation.set("objective.advantage", estimator)
    if estimator != "ppo" and translation.settings["rollout.samples"] == 1:
        translation.notes.append("a group of one has nothing to compare with: raise rollout.samples")
    losses = {"vanilla": "clipped", "gspo": "gspo"}
    translation.set("objective.loss", translation.choose(f"{ACTOR}.policy_loss.loss_mode", "vanilla", losses))
    aggregations = {name: name for name in get_args(Aggregation)}
    translation.set("objective.aggregation", translation.choose(f"{ACTOR}.loss_agg_mode", "token-mean", aggregations))
    for side in ("low", "high"):
        clip = translation.get(f"{ACTOR}.clip_ratio_{side}", 0.2, float)
        translation.set(f"objective.clip_{side}", translation.get(f"{ACTOR}.clip_ratio", 0.2) if clip is None else clip)
    translation.ignore(
        f"{ACTOR}.clip_ratio", "verl itself reads it only where clip_ratio_low or clip_ratio_high is null"
    )
    coefficient = 0.0
    if translation.get(f"{ACTOR}.use_kl_loss", False):
        translation.choose(f"{ACTOR}.kl_loss_type", "low_var_kl", dict.fromkeys(("low_var_kl", "k3")))
        coefficient = translation.get(f"{ACTOR}.kl_loss_coef", 0.001)
    translation.set("objective.kl_coef", coefficient)
    translation.ignore(f"{ACTOR}.kl_loss_*", "use_kl_loss is false")
    correction = "algorithm.rollout_correction"
    if translation.choose(f"{correction}.rollout_is", None, {None: False, "token": True}):
        translation.set("objective.importance_cap", translation.get(f"{correction}.rollout_is_threshold", 2.0))
    translation.ignore(f"{correction}.rollout_is", "no importance weights are used")
    if translation.get("algorithm.filter_groups.enable", False):
        metrics = dict.fromkeys(("reward", "score", "seq_reward", "seq_final_reward"))
        if translation.given.get("algorithm.filter_groups.metric") == "acc":
            translation.refuse("algorithm.filter_groups.metric", "groups are judged by their rewards; set it to score")
        translation.choose("algorithm.filter_groups.metric", "reward", metrics)
        batches = translation.get("algorithm.filter_groups.max_num_gen_batches", 0)
        translation.set("train.refill_rounds", batches - 1 if batches > 0 else MAX_REFILL_ROUNDS)
    translation.ignore("algorithm.filter_groups.*", "groups are not filtered")


def _max_grad_norm(translation: Translation, section: str) -> float:
    """Return the gradient clipping norm, which verl reads from one of two keys depending on its version."""
    old, new = translation.get(f"{section}.grad_clip", 1.0), translation.get(f"{section}.optim.clip_grad", 1.0)
    return new if f"{section}.optim.clip_grad" in translation.given else old


def _schedule(translation: Translation) -> None:
    translation.set("train.max_grad_norm", _max_grad_norm(translation, ACTOR))
    if translation.get(f"{ACTOR}.use_dynamic_bsz", False):
        translation.set("train.micro_batch_tokens", translation.get(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384))
    translation.ignore(f"{ACTOR}.use_dynamic_bsz", "micro-batches are always sized by tokens")
    if (steps := translation.get("trainer.total_training_steps", None, int)) is not None:
        translation.set("train.steps", steps)
    translation.ignore("trainer.total_training_steps", "the epochs decide")
    optim, schedules = f"{ACTOR}.optim", {"constant": "constant", "cosine": "cosine"}
    if (warmup := translation.get(f"{optim}.lr_warmup_steps", -1, int) or 0) <= 0:
        if (ratio := translation.get(f"{optim}.lr_warmup_steps_ratio", 0.0)) and steps is None:
            translation.refuse(
                f"{optim}.lr_warmup_steps_ratio", "the steps are not known; add trainer.total_training_steps"
            )
        warmup = int(ratio * (steps or 0))
    translation.set("train.warmup_steps", warmup)
    schedule = translation.choose(f"{optim}.lr_scheduler_type", "constant", schedules)
    translation.set("train.schedule", translation.choose(f"{optim}.warmup_style", None, {None: schedule} | schedules))
    if translation.settings["train.schedule"] == "cosine":
        translation.set("train.min_lr_ratio", translation.get(f"{optim}.min_lr_ratio", 0.0, float) or 0.0)


def _critic(translation: Translation) -> None:
    ours = translation.settings
    if ours["objective.advantage"] != "ppo":
        if translation.get("trainer.critic_warmup", 0) > 1:
            translation.refuse("trainer.critic_warmup", "without a critic those steps would learn nothing; set it to 0")
        translation.ignore("trainer.critic_warmup", "there is no critic")
        translation.ignore("critic.*", "there is no critic")
        return
    if translation.get("critic.enable", None, bool) is False:
        translation.refuse("critic.enable", "GAE needs the critic; remove it, or set algorithm.adv_estimator=grpo")
    # verl trains the policy from the step of this number on.
    translation.set("critic.warmup_steps", max(0, translation.get("trainer.critic_warmup", 0) - 1))
    _rename(translation, RENAMED_CRITIC)
    translation.set("critic.max_grad_norm", _max_grad_norm(translation, "critic"))
    for key in ("model.path", "model.tokenizer_path"):
        if translation.given.get(f"critic.{key}") is not None:
            _require_equal(translation, f"critic.{key}", ours["model.path"], "the actor's model")
    _require_equal(
        translation,
        "critic.ppo_mini_batch_size",
        ours["train.mini_batch_prompts"],
        "the actor's",
    )
    _require_equal(translation, "critic.ppo_epochs", ours["train.epochs_per_step"], "the actor's")
    _require_equal(translation, "critic.loss_agg_mode", ours["objective.aggregation"], "the actor's")
    _require_equal(translation, "critic.shuffle", False, "the actor's")
    _require_equal(translation, "critic.optim.betas", ours["train.betas"], "the actor's", [0.9, 0.999])
    _require_equal(translation, "critic.model.lora_rank", ours["model.lora.rank"], "the actor's", 0)
    if ours["model.lora.rank"]:
        for key, default in (("lora_alpha", 16), ("target_modules", "all-linear")):
            _require_equal(
                translation,
                f"critic.model.{key}",
                translation.given.get(f"{MODEL}.{key}", default),
                "the actor's",
                default,
            )
    if ours["model.freeze_vision"]:
        translation.notes.append("the critic's vision tower is frozen too, which verl's is not")


def _run(translation: Translation) -> None:
    translation.set("train.save_freq", max(0, translation.get("trainer.save_freq", -1)))
    translation.set("train.test_freq", max(0, translation.get("trainer.test_freq", -1)))
    for name, loss in (("save", "no checkpoint is saved"), ("test", "nothing is validated, not even before training")):
        if not translation.settings[f"train.{name}_freq"]:
            translation.notes.append(f"without trainer.{name}_freq, {loss}")
    translation.set("train.keep_checkpoints", translation.get("trainer.max_actor_ckpt_to_keep", None, int) or 0)
    if "trainer.default_local_dir" in translation.given:
        translation.set("run.dir", translation.get("trainer.default_local_dir", ""))
    loggers = translation.get("trainer.logger", ["console", "wandb"])
    translation.set("run.trackers", [name for name in loggers if name in ("wandb", "tensorboard")])
    if others := [str(name) for name in loggers if name not in ("wandb", "tensorboard", "console", "file")]:
        translation.notes.append(f"nothing is sent to {', '.join(others)}; the metrics are in the run's metrics.jsonl")
    if translation.given.get("trainer.resume_mode") == "disable":
        translation.ignore("trainer.resume_mode", "the same command always resumes; for a new start, change run.dir")
