"""An Account as a YAML file of settings, whose comments say what became of each key."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import yaml

from reelrl.config.load import FIELDS, nest
from reelrl.from_verl.account import Account


def settings_of(account: Account) -> dict[str, Any]:
    return nest({key: account.settings[key] for key in FIELDS if key in account.settings})


def as_yaml(account: Account) -> str:
    lines = ["# From a verl command. A setting that names no key of it has verl's default."]
    lines += [line for note in account.notes for line in _comment(f"Note: {note}.")]
    lines += _section(settings_of(account), "", account.sources)
    by_reason = defaultdict(list)
    for key, reason in account.ignored.items():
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
