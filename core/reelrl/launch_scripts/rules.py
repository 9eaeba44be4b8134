"""Translate the keys that verl and EasyR1 have in common."""

import re
from collections.abc import Sequence

from reelrl.launch_scripts.translation import Translation

KL_ESTIMATORS = {"kl": "k1", "abs": "abs", "mse": "k2", "low_var_kl": "k3"}
MAX_FRAMES = 768  # the limit of qwen-vl-utils, with which both read videos
IMAGE_TOKENS = 16384  # its limit for an image
_UNLIMITED_REFILLS = 100


def lengths(translation: Translation) -> None:
    """Translate the limits of the prompt and the reply, which always has room for its whole length."""
    translation.set("data.max_prompt_tokens", translation.get("data.max_prompt_length", 512))
    reply = translation.get("data.max_response_length", 512)
    translation.set("rollout.max_new_tokens", reply, {"rollout.min_room": reply})
    prompt = translation.get("data.max_prompt_length", 512)
    translation.set("rollout.context", prompt + translation.get("data.max_response_length", 512))


def server(translation: Translation, engine: str, tensor_parallel_key: str) -> None:
    """Translate the size of a vLLM or SGLang server."""
    translation.set("rollout.tensor_parallel", size := translation.get(tensor_parallel_key, 2))
    embedded = "rollout.engine=embedded" + " rollout.tensor_parallel=1" * (size != 1)
    translation.notes.append(f"{engine} runs in an environment of its own: set server.python, or {embedded}")


def lora_targets(wanted: str | Sequence[str] | None, unwanted: str | Sequence[str] | None) -> str | None:
    """Join peft's `target_modules` and `exclude_modules`, each a list of names or a regular expression, into one."""

    def pattern(modules: str | Sequence[str] | None) -> str:
        if not modules or modules in ("all-linear", ["all-linear"]):
            return ""
        return modules if isinstance(modules, str) else rf"(.*\.)?({'|'.join(re.escape(str(m)) for m in modules)})"

    included, excluded = pattern(wanted), pattern(unwanted)
    return f"^{excluded and f'(?!({excluded})$)'}{included and f'({included})$'}" if included or excluded else None


def advantage(translation: Translation, name: str) -> None:
    """Set the advantage, with the discount of the one that has no critic and still uses it."""
    translation.set("objective.advantage", name)
    if name == "reinforce_plus_plus":
        translation.set("objective.advantage_kwargs", {"gamma": translation.get("algorithm.gamma", 1.0)})


def refill_rounds(batches: int) -> int:
    """Return the refills that go with a limit on a step's sampled batches, of which 0 or less means no limit."""
    return max(1, batches - 1) if batches > 0 else _UNLIMITED_REFILLS


def critic_warmup(translation: Translation) -> bool:
    """Translate the steps in which only the critic trains, and return whether there is a critic."""
    steps = max(0, translation.get("trainer.critic_warmup", 0) - 1)  # the policy trains from the step of this number on
    if translation.settings["objective.advantage"] == "ppo":
        translation.set("critic.warmup_steps", steps)
        return True
    if steps:
        translation.refuse("trainer.critic_warmup", "without a critic those steps would learn nothing; set it to 0")
    translation.ignore("trainer.critic_warmup", "there is no critic")
    return False


def names_and_trackers(translation: Translation, project: str, experiment: str, folder_key: str) -> None:
    """Translate the run's names, with the trainer's defaults `project` and `experiment`, its folder and its loggers."""
    translation.set("run.project", translation.get_name("trainer.project_name", project))
    translation.set("run.experiment", translation.get_name("trainer.experiment_name", experiment))
    if folder_key in translation.given:
        translation.set_if("run.dir", translation.get_name(folder_key, None))
    loggers = translation.get("trainer.logger", ["console", "wandb"])
    translation.set("run.trackers", [name for name in loggers if name in ("wandb", "tensorboard")])
    if others := [str(name) for name in loggers if name not in ("wandb", "tensorboard", "console", "file")]:
        translation.notes.append(f"nothing is sent to {', '.join(others)}; the metrics are in the run's metrics.jsonl")
