"""Translate verl's keys into reelrl settings. For keys that the command omits, verl's defaults are written out."""

from pathlib import Path
from typing import Any

from reelrl.launch_scripts import rules
from reelrl.launch_scripts.overrides import read_overrides
from reelrl.launch_scripts.shell.command import VERL, Command
from reelrl.launch_scripts.translation import Translation
from reelrl.launch_scripts.verl.comm_eff import compression
from reelrl.launch_scripts.verl.keys import ACTOR, MODEL, PATHS, RENAMED, RENAMED_CRITIC, ROLLOUT
from reelrl.launch_scripts.verl.objective import objective
from reelrl.launch_scripts.verl.reward import FUNCTION_SECTIONS, reward

_COLUMNS = {"prompt_key": "prompt", "image_key": "images", "video_key": "videos", "reward_fn_key": "source"}
_TRUNCATIONS = {"error": "stop", "left": "truncate_left", "right": "truncate_right", "middle": "truncate_middle"}
_FRAME_TOKENS = 768  # the limit of qwen-vl-utils, with which verl reads videos


def translate(command: Command) -> Translation:
    """Translate a verl command, and validate the resulting settings unless a key is unsupported."""
    given = read_overrides(command.words)
    folder = command.folder_with(*(given.get(f"{section}.path") for section in FUNCTION_SECTIONS))
    return translate_keys(given, folder)


def translate_keys(given: dict[str, Any], folder: Path = Path()) -> Translation:
    """Translate verl's keys, whose relative paths start from `folder`."""
    translation = Translation(VERL.trainer, given, folder)
    for key, (setting, default) in PATHS.items():
        translation.set(setting, translation.located(translation.get(key, default)))
    translation.rename(RENAMED)
    for part in (_lora, _data, _prompts, reward, _rollout, objective, _schedule, _critic, _run, compression):
        part(translation)
    translation.close(Path(__file__).with_name("untranslated.yaml"))
    return translation


def _lora(translation: Translation) -> None:
    def modules(key: str, default: Any) -> Any:
        names = translation.get(f"{MODEL}.{key}", default, list)
        return str(names[0]) if names and not isinstance(translation.given.get(f"{MODEL}.{key}"), list) else names

    adapter = translation.get(f"{MODEL}.lora_adapter_path", None, str)
    translation.set_if("model.lora.adapter", translation.located(adapter))
    if adapter:
        for key in ("lora_rank", "lora_alpha", "target_modules", "exclude_modules"):
            translation.ignore(f"{MODEL}.{key}", "the adapter brings its own, as in verl")
        return
    translation.set("model.lora.rank", rank := translation.get(f"{MODEL}.lora_rank", 0))
    if rank:
        translation.set("model.lora.alpha", translation.get(f"{MODEL}.lora_alpha", 16))
        targets = rules.lora_targets(modules("target_modules", "all-linear"), modules("exclude_modules", None))
        translation.set("model.lora.targets", targets)


def _data(translation: Translation) -> None:
    for key, role in _COLUMNS.items():
        usual = "data_source" if role == "source" else role
        if (name := translation.get(f"data.{key}", usual)) != usual:
            translation.set(f"data.columns.{role}", name)
        translation.ignore(f"data.{key}", "that column is read by default")
    token = (2 * translation.get("data.image_patch_size", 14)) ** 2
    frames = {"data.video.max_pixels": _FRAME_TOKENS * token}
    translation.set("data.image.max_pixels", rules.IMAGE_TOKENS * token, frames)
    translation.set("data.video.max_frames", rules.MAX_FRAMES)
    for split in ("train", "val"):
        rows = translation.get(f"data.{split}_max_samples", -1, int) or 0
        translation.set_if(f"data.max_{split}_rows", rows if rows > 0 else None)
    translation.set_if("train.seed", translation.get("data.seed", None, int))


def _prompts(translation: Translation) -> None:
    rules.lengths(translation)
    translation.set_if("data.chat_template_kwargs", translation.get_section("data.apply_chat_template_kwargs"))
    if translation.get("data.filter_overlong_prompts", False):
        translation.set("rollout.overlong", "skip")
    else:
        translation.set("rollout.overlong", translation.choose("data.truncation", "error", _TRUNCATIONS))


def _rollout(translation: Translation) -> None:
    engines = {None: "embedded", "hf": "embedded", "vllm": "vllm", "sglang": "sglang"}
    translation.set("rollout.engine", engine := translation.choose(f"{ROLLOUT}.name", None, engines))
    if engine != "embedded":
        rules.server(translation, engine, f"{ROLLOUT}.tensor_model_parallel_size")
    translation.set("rollout.top_k", max(0, translation.get(f"{ROLLOUT}.top_k", -1)))
    translation.set("eval.top_p", translation.get(f"{ROLLOUT}.val_kwargs.top_p", 1.0))
    translation.set("eval.temperature", temperature := translation.get(f"{ROLLOUT}.val_kwargs.temperature", 0.0))
    samples = translation.get(f"{ROLLOUT}.val_kwargs.n", 1)
    translation.set("eval.samples", samples if temperature else 1)  # greedy replies are all the same
    for key, ours in (("prompt_length", "data.max_prompt_length"), ("response_length", "data.max_response_length")):
        translation.require_equal(f"{ROLLOUT}.{key}", translation.given.get(ours, 512), ours)


def _max_grad_norm(translation: Translation, section: str) -> float:
    """Return the gradient clipping norm, which verl reads from one of two keys depending on its version."""
    old, new = translation.get(f"{section}.grad_clip", 1.0), translation.get(f"{section}.optim.clip_grad", 1.0)
    return new if f"{section}.optim.clip_grad" in translation.given else old


def _schedule(translation: Translation) -> None:
    translation.set("train.max_grad_norm", _max_grad_norm(translation, ACTOR))
    if translation.get(f"{ACTOR}.use_dynamic_bsz", False):
        translation.set("train.micro_batch_tokens", translation.get(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384))
    translation.ignore(f"{ACTOR}.use_dynamic_bsz", "micro-batches are always sized by tokens")
    translation.set_if("train.steps", translation.get("trainer.total_training_steps", None, int))
    optim, schedules = f"{ACTOR}.optim", {"constant": "constant", "cosine": "cosine"}
    translation.set("train.warmup_steps", steps := max(0, translation.get(f"{optim}.lr_warmup_steps", -1, int) or 0))
    if not steps:
        translation.set_if("train.warmup_ratio", translation.get(f"{optim}.lr_warmup_steps_ratio", 0.0) or None)
    schedule = translation.choose(f"{optim}.lr_scheduler_type", "constant", schedules)
    translation.set("train.schedule", translation.choose(f"{optim}.warmup_style", None, {None: schedule} | schedules))
    if translation.settings["train.schedule"] == "cosine":
        translation.set("train.min_lr_ratio", translation.get(f"{optim}.min_lr_ratio", 0.0, float) or 0.0)


def _critic(translation: Translation) -> None:
    ours = translation.settings
    if not rules.critic_warmup(translation):
        translation.ignore("critic.*", "there is no critic")
        return
    if translation.get("critic.enable", None, bool) is False:
        translation.refuse("critic.enable", "GAE needs the critic; remove it, or set algorithm.adv_estimator=grpo")
    translation.rename(RENAMED_CRITIC)
    translation.set("critic.max_grad_norm", _max_grad_norm(translation, "critic"))
    for key in ("model.path", "model.tokenizer_path"):
        if translation.given.get(f"critic.{key}") is not None:
            actor = translation.given.get(f"{MODEL}.path", ours["model.path"])
            translation.require_equal(f"critic.{key}", actor, "the actor's model")
    translation.require_equal("critic.ppo_mini_batch_size", ours["train.mini_batch_prompts"], "the actor's")
    translation.require_equal("critic.ppo_epochs", ours["train.epochs_per_step"], "the actor's")
    translation.require_equal("critic.loss_agg_mode", ours["objective.aggregation"], "the actor's")
    translation.require_equal("critic.shuffle", False, "the actor's")
    translation.require_equal("critic.optim.betas", ours["train.betas"], "the actor's", [0.9, 0.999])
    translation.require_equal("critic.model.lora_rank", ours.get("model.lora.rank", 0), "the actor's", 0)
    if "model.lora.adapter" in ours:
        translation.refuse(f"{MODEL}.lora_adapter_path", "the critic would start from it too; merge it into the model")
    if ours.get("model.lora.rank"):
        for key, default in (("lora_alpha", 16), ("target_modules", "all-linear")):
            translation.require_equal(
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
    rules.names_and_trackers(translation, "verl_examples", "gsm8k", "trainer.default_local_dir")
    if translation.given.get("trainer.resume_mode") == "disable":
        translation.ignore("trainer.resume_mode", "the same command always resumes; for a new start, change run.dir")
