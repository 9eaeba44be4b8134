"""Adapt a run's settings to Harbor tasks."""

import logging
from functools import cache
from typing import Any

from reelrl.config import Settings
from reelrl.errors import InputError

# With `rollout.repeatable`, every agent's clock would run while the engine waits for the slowest sandbox.
_AGENT_DEFAULTS: dict[str, dict[str, Any]] = {"rollout": {"max_turns": 20, "repeatable": False}, "tools": {"use": []}}
_warn_once = cache(logging.getLogger(__name__).warning)


def with_agent_defaults(settings: Settings) -> Settings:
    """Return the settings with the values that an agent needs, for those that the user has not set."""
    if settings.env.function:
        raise InputError("the data is Harbor tasks, which harbor.agent runs; unset env.function")
    if settings.data.system_prompt or settings.data.format_prompt:
        _warn_once("data.system_prompt and data.format_prompt don't apply to tasks, whose agent writes the prompt")
    if settings.reward.overlong_buffer.len or settings.reward.clamp or settings.reward.all_functions:
        _warn_once("the reward settings don't apply to tasks, whose verifier gives the reward")
    if "use" in settings.tools.model_fields_set and settings.tools.use:
        _warn_once("tools.use does not apply to tasks, whose agent brings its own tools")
    for name, defaults in _AGENT_DEFAULTS.items():
        section = getattr(settings, name)
        unset = {key: value for key, value in defaults.items() if key not in section.model_fields_set}
        settings = settings.model_copy(update={name: section.model_copy(update=unset)})
    if settings.rollout.max_turns == 1:
        _warn_once("rollout.max_turns is 1, so the agent never sees what its commands print; raise it")
    return settings
