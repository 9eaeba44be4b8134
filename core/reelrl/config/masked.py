"""Mask the files in which settings are recorded. Those that an earlier reelrl wrote may hold secrets in full."""

import html
import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from reelrl.config.yaml_text import dump_yaml
from reelrl.masking import find_secrets, mask, mask_options, remember_secrets

# The parts of run.json, a checkpoint's state.json and verdict.json that quote settings or command lines.
_QUOTING = ("settings", "command", "launch", "reason", "differences")
_COMMAND = re.compile(r"(?<=^    )reelrl .*|(?<=<pre>)reelrl [^<]*", re.MULTILINE)  # in verdict.md, and in a report


def remember_recorded_secrets(path: Path) -> set[str]:
    """Remember the secrets in a run.json or state.json, so that they are masked in the run's other files too."""
    record = _read_record(path.read_bytes()) if path.is_file() else {}
    remember_secrets(secrets := find_secrets([record.get(key) for key in ("settings", "command", "launch")]))
    return secrets


def masked_content(path: Path) -> bytes:
    """Return a text file of a run, a verdict or a report with its secrets masked. Without any, its bytes are kept."""
    content = path.read_bytes()
    text = content.decode(errors="surrogateescape")
    if path.suffix == ".json" and (record := _read_record(content)):
        masked = record | {key: mask_options(record[key]) for key in _QUOTING if key in record}
        if "arms" in record:
            masked["arms"] = [arm | {"commands": list(map(mask_command, arm["commands"]))} for arm in record["arms"]]
        if masked != record:
            text = json.dumps(masked, indent=1, ensure_ascii=False) + "\n"
        if path.name == "state.json":  # the rest is needed exactly, to resume
            return text.encode(errors="surrogateescape")
    elif path.suffix == ".yaml":
        text = _mask_yaml(text)
    elif path.suffix == ".md":
        text = _COMMAND.sub(lambda found: mask_command(found[0]), text)
    elif path.suffix == ".html":
        text = _COMMAND.sub(_mask_escaped_command, text)
    return mask(text).encode(errors="surrogateescape")


def mask_command(line: str) -> str:
    """Return a shell command with its secrets masked."""
    try:
        words = shlex.split(line)
    except ValueError:  # it was cut off inside a quoted word
        return str(mask_options(line))
    return line if (masked := mask_options(words)) == words else shlex.join(masked)


def _mask_escaped_command(found: re.Match[str]) -> str:
    line = html.unescape(found[0])
    return found[0] if (masked := mask_command(line)) == line else html.escape(masked)


def _mask_yaml(text: str) -> str:
    try:
        values = yaml.safe_load(text)
    except yaml.YAMLError:
        return "".join(map(mask_options, text.splitlines(keepends=True)))
    masked = mask_options(values)
    return text if masked == values else dump_yaml(masked)


def _read_record(content: bytes) -> dict[str, Any]:
    """Return a JSON file of reelrl's own, or nothing for any other file."""
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    is_ours = isinstance(record, dict) and "format" in record
    return record if is_ours and ("settings" in record or {"verdict", "arms"} <= record.keys()) else {}
