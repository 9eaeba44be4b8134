"""From verl's keys to our settings. Where the command is silent, verl's defaults are written out."""

import re
from typing import Any, get_args

from reelrl.config.load import settings_from
from reelrl.config.schema import Aggregation
from reelrl.from_verl.account import Account
from reelrl.from_verl.comm_eff import compression
from reelrl.from_verl.keys import ACTOR, MODEL, RENAMED, RENAMED_CRITIC, ROLLOUT

ESTIMATORS = {"gae": "ppo", "ppo": "ppo", "grpo": "grpo", "grpo_vectorized": "grpo"}
ESTIMATORS |= {"rloo": "rloo", "rloo_vectorized": "rloo"}
COLUMNS = {"prompt_key": "prompt", "image_key": "images", "video_key": "videos", "reward_fn_key": "source"}
# What qwen-vl-utils, through which verl reads media, allows.
IMAGE_TOKENS, FRAME_TOKENS, FRAMES = 16384, 768, 768
ENDLESS_REFILLS = 100


def translate(given: dict[str, Any]) -> Account:
    account = Account(given)
    _rename(account, RENAMED)
    for part in (_lora, _data, _reward, _rollout, _objective, _schedule, _critic, _run, compression):
        part(account)
    account.close()
    if not account.unsupported:
        origins = {key: f"verl's {' and '.join(keys) or 'defaults'}" for key, keys in account.sources.items()}
        settings_from(account.settings, origins)
    return account


def _rename(account: Account, table: dict[str, tuple[str, Any]]) -> None:
    for key, (setting, default) in table.items():
        account.set(setting, account.get(key, default))


def _lora(account: Account) -> None:
    account.set("model.lora.rank", rank := account.get(f"{MODEL}.lora_rank", 0))
    if not rank:
        return
    account.set("model.lora.alpha", account.get(f"{MODEL}.lora_alpha", 16))

    def pattern(key: str, default: Any) -> str:
        """peft takes a list of names, or one regular expression."""
        names, is_list = account.get(key, default, list), isinstance(account.given.get(key), list)
        if not names or names == ["all-linear"]:
            return ""
        return rf"(.*\.)?({'|'.join(re.escape(str(name)) for name in names)})" if is_list else str(names[0])

    wanted, unwanted = pattern(f"{MODEL}.target_modules", "all-linear"), pattern(f"{MODEL}.exclude_modules", None)
    targets = f"^{unwanted and f'(?!({unwanted})$)'}{wanted and f'({wanted})$'}"
    account.set("model.lora.targets", targets if wanted or unwanted else None)


def _data(account: Account) -> None:
    for key, role in COLUMNS.items():
        usual = "data_source" if role == "source" else role
        if (name := account.get(f"data.{key}", usual)) != usual:
            account.set(f"data.columns.{role}", name)
        account.ignore(f"data.{key}", "that column is read by default")
    token = (2 * account.get("data.image_patch_size", 14)) ** 2
    account.set("data.image.max_pixels", IMAGE_TOKENS * token, {"data.video.max_pixels": FRAME_TOKENS * token})
    account.set("data.video.max_frames", FRAMES)
    # With room for the whole reply, a prompt fits just when it is within verl's limit.
    reply = account.get("data.max_response_length", 512)
    account.set("rollout.min_room", reply)
    account.set("rollout.context", account.get("data.max_prompt_length", 512) + reply)
    if account.get("data.filter_overlong_prompts", False):
        account.set("rollout.overlong", "skip")
    else:
        if account.get("data.truncation", "error") != "error":
            account.refuse(
                "data.truncation",
                "a prompt is never cut; to leave long ones out, add data.filter_overlong_prompts=True",
            )
        account.set("rollout.overlong", "stop")
    if (seed := account.get("data.seed", None, int)) is not None:
        account.set("train.seed", seed)
    account.ignore("data.seed", "train.seed is 0")


def _reward(account: Account) -> None:
    for section in ("custom_reward_function", "reward.custom_reward_function"):  # as before 0.8, and since
        if path := account.get(f"{section}.path", None, str):
            name = account.get(f"{section}.name", "compute_score" if "." in section else None, str)
            module = path.removeprefix("file://")
            module = module.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else module
            account.set("reward.function", f"{module}:{name or 'compute_score'}")
        account.ignore(f"{section}.path", "it names no function")
    if "reward.function" not in account.settings:
        account.notes.append(
            "verl picks a reward by data_source, and reelrl by the ground truth's form, with less regard to format. "
            "For verl's own, install it, and set reward.function=verl.utils.reward_score:default_compute_score"
        )


def _rollout(account: Account) -> None:
    engines = {None: "embedded", "hf": "embedded", "vllm": "vllm", "sglang": "sglang"}
    account.set("rollout.engine", engine := account.choose(f"{ROLLOUT}.name", None, engines))
    if engine != "embedded":
        account.set("rollout.tensor_parallel", account.get(f"{ROLLOUT}.tensor_model_parallel_size", 2))
        account.notes.append(
            f"{engine} runs in an environment of its own: set server.python, or rollout.engine=embedded"
        )
    account.set("rollout.top_k", max(0, account.get(f"{ROLLOUT}.top_k", -1)))
    account.set("eval.top_p", account.get(f"{ROLLOUT}.val_kwargs.top_p", 1.0))
    account.set("eval.temperature", temperature := account.get(f"{ROLLOUT}.val_kwargs.temperature", 0.0))
    samples = account.get(f"{ROLLOUT}.val_kwargs.n", 1)
    account.set("eval.samples", samples if temperature else 1)  # greedy replies are all the same
    for key, ours in (("prompt_length", "data.max_prompt_length"), ("response_length", "data.max_response_length")):
        _follow(account, f"{ROLLOUT}.{key}", account.given.get(ours, 512), ours)


def _follow(account: Account, key: str, value: Any, leader: str, default: Any = None) -> None:
    """For a key that has no setting of its own here. Its default is `value`, unless another is given."""
    if account.given.get(key, value if default is None else default) != value:
        account.defaults.setdefault(key, default)
        account.refuse(key, f"it can't differ from {leader} here; make them equal")
    account.ignore(key, f"it equals {leader}")


def _objective(account: Account) -> None:
    estimator = account.choose("algorithm.adv_estimator", "gae", ESTIMATORS)
    if estimator == "grpo" and not account.get("algorithm.norm_adv_by_std_in_grpo", True):
        estimator = "dr_grpo"
    account.set("objective.advantage", estimator)
    if estimator != "ppo" and account.settings["rollout.samples"] == 1:
        account.notes.append("a group of one has nothing to compare with: raise rollout.samples")
    losses = {"vanilla": "clipped", "gspo": "gspo"}
    account.set("objective.loss", account.choose(f"{ACTOR}.policy_loss.loss_mode", "vanilla", losses))
    aggregations = {name: name for name in get_args(Aggregation)}
    account.set("objective.aggregation", account.choose(f"{ACTOR}.loss_agg_mode", "token-mean", aggregations))
    for side in ("low", "high"):
        clip = account.get(f"{ACTOR}.clip_ratio_{side}", 0.2, float)
        account.set(f"objective.clip_{side}", account.get(f"{ACTOR}.clip_ratio", 0.2) if clip is None else clip)
    account.ignore(f"{ACTOR}.clip_ratio", "verl itself reads it only where clip_ratio_low or clip_ratio_high is null")
    coefficient = 0.0
    if account.get(f"{ACTOR}.use_kl_loss", False):
        account.choose(f"{ACTOR}.kl_loss_type", "low_var_kl", dict.fromkeys(("low_var_kl", "k3")))
        coefficient = account.get(f"{ACTOR}.kl_loss_coef", 0.001)
    account.set("objective.kl_coef", coefficient)
    account.ignore(f"{ACTOR}.kl_loss_*", "use_kl_loss is false")
    correction = "algorithm.rollout_correction"
    if account.choose(f"{correction}.rollout_is", None, {None: False, "token": True}):
        account.set("objective.importance_cap", account.get(f"{correction}.rollout_is_threshold", 2.0))
    account.ignore(f"{correction}.rollout_is", "no importance weights are used")
    if account.get("algorithm.filter_groups.enable", False):
        metrics = dict.fromkeys(("reward", "score", "seq_reward", "seq_final_reward"))
        if account.given.get("algorithm.filter_groups.metric") == "acc":
            account.refuse("algorithm.filter_groups.metric", "groups are judged by their rewards; set it to score")
        account.choose("algorithm.filter_groups.metric", "reward", metrics)
        batches = account.get("algorithm.filter_groups.max_num_gen_batches", 0)
        account.set("train.refill_rounds", batches - 1 if batches > 0 else ENDLESS_REFILLS)
    account.ignore("algorithm.filter_groups.*", "groups are not filtered")


def _longest_gradient(account: Account, section: str) -> float:
    """verl has two names for it, of which its versions read one or the other."""
    old, new = account.get(f"{section}.grad_clip", 1.0), account.get(f"{section}.optim.clip_grad", 1.0)
    return new if f"{section}.optim.clip_grad" in account.given else old


def _schedule(account: Account) -> None:
    account.set("train.max_grad_norm", _longest_gradient(account, ACTOR))
    if account.get(f"{ACTOR}.use_dynamic_bsz", False):
        account.set("train.micro_batch_tokens", account.get(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384))
    account.ignore(f"{ACTOR}.use_dynamic_bsz", "micro-batches are always cut by tokens")
    if (steps := account.get("trainer.total_training_steps", None, int)) is not None:
        account.set("train.steps", steps)
    account.ignore("trainer.total_training_steps", "the epochs decide")
    optim, schedules = f"{ACTOR}.optim", {"constant": "constant", "cosine": "cosine"}
    if (warmup := account.get(f"{optim}.lr_warmup_steps", -1, int) or 0) <= 0:
        if (ratio := account.get(f"{optim}.lr_warmup_steps_ratio", 0.0)) and steps is None:
            account.refuse(
                f"{optim}.lr_warmup_steps_ratio", "the steps are not known; add trainer.total_training_steps"
            )
        warmup = int(ratio * (steps or 0))
    account.set("train.warmup_steps", warmup)
    schedule = account.choose(f"{optim}.lr_scheduler_type", "constant", schedules)
    account.set("train.schedule", account.choose(f"{optim}.warmup_style", None, {None: schedule} | schedules))
    if account.settings["train.schedule"] == "cosine":
        account.set("train.min_lr_ratio", account.get(f"{optim}.min_lr_ratio", 0.0, float) or 0.0)


def _critic(account: Account) -> None:
    ours = account.settings
    if ours["objective.advantage"] != "ppo":
        if account.get("trainer.critic_warmup", 0) > 1:
            account.refuse("trainer.critic_warmup", "without a critic those steps would learn nothing; set it to 0")
        account.ignore("trainer.critic_warmup", "there is no critic")
        account.ignore("critic.*", "there is no critic")
        return
    if account.get("critic.enable", None, bool) is False:
        account.refuse("critic.enable", "GAE needs the critic; remove it, or set algorithm.adv_estimator=grpo")
    # verl trains the policy from the step of this number on.
    account.set("critic.warmup_steps", max(0, account.get("trainer.critic_warmup", 0) - 1))
    _rename(account, RENAMED_CRITIC)
    account.set("critic.max_grad_norm", _longest_gradient(account, "critic"))
    for key in ("model.path", "model.tokenizer_path"):
        if account.given.get(f"critic.{key}") is not None:
            _follow(account, f"critic.{key}", ours["model.path"], "the actor's model")
    _follow(
        account,
        "critic.ppo_mini_batch_size",
        ours["train.mini_batch_prompts"],
        "the actor's",
    )
    _follow(account, "critic.ppo_epochs", ours["train.epochs_per_step"], "the actor's")
    _follow(account, "critic.loss_agg_mode", ours["objective.aggregation"], "the actor's")
    _follow(account, "critic.shuffle", False, "the actor's")
    _follow(account, "critic.optim.betas", ours["train.betas"], "the actor's", [0.9, 0.999])
    _follow(account, "critic.model.lora_rank", ours["model.lora.rank"], "the actor's", 0)
    if ours["model.lora.rank"]:
        for key, default in (("lora_alpha", 16), ("target_modules", "all-linear")):
            _follow(
                account, f"critic.model.{key}", account.given.get(f"{MODEL}.{key}", default), "the actor's", default
            )
    if ours["model.freeze_vision"]:
        account.notes.append("the critic's vision tower is frozen too, which verl's is not")


def _run(account: Account) -> None:
    account.set("train.save_freq", max(0, account.get("trainer.save_freq", -1)))
    account.set("train.test_freq", max(0, account.get("trainer.test_freq", -1)))
    for name, loss in (("save", "no checkpoint is saved"), ("test", "nothing is validated, not even before training")):
        if not account.settings[f"train.{name}_freq"]:
            account.notes.append(f"without trainer.{name}_freq, {loss}")
    account.set("train.keep_checkpoints", account.get("trainer.max_actor_ckpt_to_keep", None, int) or 0)
    if "trainer.default_local_dir" in account.given:
        account.set("run.dir", account.get("trainer.default_local_dir", ""))
    loggers = account.get("trainer.logger", ["console", "wandb"])
    account.set("run.trackers", [name for name in loggers if name in ("wandb", "tensorboard")])
    if others := [str(name) for name in loggers if name not in ("wandb", "tensorboard", "console", "file")]:
        account.notes.append(f"nothing is sent to {', '.join(others)}; the metrics are in the run's metrics.jsonl")
    if account.given.get("trainer.resume_mode") == "disable":
        account.ignore("trainer.resume_mode", "the same command always resumes; for a new start, change run.dir")
