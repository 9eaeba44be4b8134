"""Format a Translation as a YAML file of settings, whose comments give the outcome for each of verl's keys."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import yaml

from reelrl.config.load import FIELDS, nest
from reelrl.from_verl.translation import Translation


def settings_of(translation: Translation) -> dict[str, Any]:
    """Return the translated settings as nested dicts, in the schema's order."""
    return nest({key: translation.settings[key] for key in FIELDS if key in translation.settings})


def as_yaml(translation: Translation) -> str:
    """Return the YAML text, with each setting's source keys beside it and the ignored keys at the end."""
    lines = ["# From a verl command. A setting that names no key of it has verl's default."]
    lines += [line for note in translation.notes for line in _comment(f"Note: {note}.")]
    lines += _section(settings_of(translation), "", translation.sources)
    by_reason = defaultdict(list)
    for key, reason in translation.ignored.items():
        by_reason[reason].append(key)
    for reason, keys in by_reason.items():
        lines += ["", *_comment(f"Without effect, since {reason}:"), *(f"#   {key}" for key in keys)]
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 120, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def _section(values: dict[str, Any], prefix: str, sources: dict[str, list[str]]) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, value in values.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _section(value, f"{prefix}{name}.", sources)
        else:
            written = yaml.safe_dump([value], default_flow_style=True, width=1 << 30, allow_unicode=True).strip()[1:-1]
            keys = ", ".join(sources[prefix + name])
            yield f"{indent}{name}: {json.dumps(value) if chr(10) in written else written}" + f"  # {keys}" * bool(keys)
