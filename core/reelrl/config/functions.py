"""List the user's own functions that the settings name."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from reelrl.config.load import settings_in
from reelrl.config.schema import Settings
from reelrl.errors import InputError

FUNCTION_KEYS = (
    "objective.advantage",
    "objective.loss",
    "env.function",
    "reward.function",
    "reward.functions",
    "tools.use",
)
# A run that stopped on a failing reward or tool has to be able to go on with a corrected one.
CORRECTABLE = ("reward.function", "tools.use")


def named_functions(settings: Settings) -> dict[str, list[str]]:
    """Return each setting's `file.py:name` and `module:name` values. All rewards count under `reward.function`."""
    named = {
        "objective.advantage": [settings.objective.advantage],
        "objective.loss": [settings.objective.loss],
        "env.function": [settings.env.function or ""],
        "reward.function": [entry.function for entry in settings.reward.all_functions],
        "tools.use": settings.tools.use,
    }
    return {key: specs for key, values in named.items() if (specs := [value for value in values if ":" in value])}


def functions_in_file(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each setting and function that a YAML file names. Another trainer's settings have none."""
    with suppress(InputError):
        for key, value in settings_in(path).items():
            entries = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else ()
            for entry in entries if key in FUNCTION_KEYS else ():
                spec = str(entry.get("function") if isinstance(entry, dict) else entry)
                if ":" in spec and "$" not in spec:
                    yield key, spec
