"""Write translated settings as YAML, with comments that account for each of the original keys."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import yaml

from reelrl.config.load import FIELDS, nest
from reelrl.config.yaml_text import Dumper
from reelrl.launch_scripts.translation import Translation


def settings_of(translation: Translation) -> dict[str, Any]:
    """Return the translated settings as nested dicts, in the schema's order."""
    return nest({key: translation.settings[key] for key in FIELDS if key in translation.settings})


def as_yaml(translation: Translation) -> str:
    """Return the YAML text, with each setting's source keys beside it and the ignored keys at the end."""
    trainer = translation.trainer
    lines = [f"# Translated from {trainer}. A setting that names no key has {trainer}'s default."]
    lines += [line for note in translation.notes for line in _comment(f"Note: {note}.")]
    lines += _section(settings_of(translation), "", translation.sources)
    by_reason = defaultdict(list)
    for key, reason in translation.ignored.items():
        by_reason[reason].append(key)
    for reason, keys in by_reason.items():
        lines += ["", *_comment(f"Without effect, since {reason}:"), *(f"#   {key}" for key in keys)]
    if translation.dropped:
        lines += [
            "",
            "# Dropped on request, which may change the result:",
            *(f"#   {key}" for key in translation.dropped),
        ]
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 120, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def _section(values: dict[str, Any], prefix: str, sources: dict[str, list[str]]) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, value in values.items():
        if prefix + name not in FIELDS:
            yield f"{indent}{name}:"
            yield from _section(value, f"{prefix}{name}.", sources)
        else:
            written = yaml.dump(
                [value], Dumper=Dumper, default_flow_style=True, sort_keys=False, width=1 << 30, allow_unicode=True
            ).strip()[1:-1]
            keys = ", ".join(sources[prefix + name])
            yield f"{indent}{name}: {json.dumps(value) if chr(10) in written else written}" + f"  # {keys}" * bool(keys)
