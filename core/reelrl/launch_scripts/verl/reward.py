"""Translate verl's reward function, its reward manager and DAPO's length penalty."""

from reelrl.launch_scripts.translation import Translation

# verl 0.8 moved these keys under `reward`. It still reads the older ones, which win.
FUNCTION_SECTIONS = ("custom_reward_function", "reward.custom_reward_function")
_MANAGERS = {name: name for name in ("naive", "prime", "batch", "dapo", "gdpo")}
# Each holds DAPO's penalty: in verl's own reward manager, before it moved, and in the DAPO recipe.
_BUFFERS = {
    "reward.reward_kwargs.overlong_buffer_cfg": "reward.reward_kwargs.max_resp_len",
    "reward_model.reward_kwargs.overlong_buffer_cfg": "reward_model.reward_kwargs.max_resp_len",
    "reward_model.overlong_buffer": "data.max_response_length",
}


def reward(translation: Translation) -> None:
    """Score with the command's own function, or else with verl's scorer for each row's `data_source`."""
    for section in FUNCTION_SECTIONS:
        if "reward.function" not in translation.settings:
            _function(translation, section)
        translation.ignore(f"{section}.*", "it names no function, or the older key does")
    if "reward.function" not in translation.settings:
        translation.set("reward.routes", {"*": "verl"})
    older, newer = "reward_model.reward_manager", "reward.reward_manager.name"
    manager = translation.choose(older, None, _MANAGERS | {None: None}) or translation.choose(newer, "naive", _MANAGERS)
    for section, limit in _BUFFERS.items():
        if manager == "dapo" and translation.given.get(f"{section}.enable"):
            _overlong_penalty(translation, section, limit)
        translation.ignore(f"{section}.log", "each part of a reward is always logged")
        translation.ignore(f"{section}.*", "only the dapo reward manager adds the length penalty, and only if enabled")
    for key in (older, newer):
        translation.ignore(key, "the function's signature says how it is called")
    if manager == "gdpo":
        translation.notes.append(
            "verl's gdpo manager adds experiment_name to extra_info; if the function reads it, put it in the rows"
        )


def _function(translation: Translation, section: str) -> None:
    if not (path := translation.get(f"{section}.path", None, str)):
        return
    name = translation.get(f"{section}.name", "compute_score" if "." in section else None, str) or "compute_score"
    if path.startswith("pkg://"):
        module = path.removeprefix("pkg://").replace("/", ".")
    else:
        module = translation.located(path.removeprefix("file://"))
    translation.set("reward.function", f"{module}:{name}")
    translation.set_if("reward.kwargs", translation.get_section(f"{section}.reward_kwargs"))


def _overlong_penalty(translation: Translation, section: str, limit: str) -> None:
    if not translation.get(f"{section}.enable", False):
        return
    for key, setting, kind in (
        (f"{section}.len", "len", int),
        (f"{section}.penalty_factor", "penalty_factor", float),
        (limit, "max_tokens", int),
    ):
        if (value := translation.get(key, None, kind)) is None:
            translation.refuse(key, "the length penalty needs it; give a number")
        translation.set(f"reward.overlong_buffer.{setting}", value)
