"""Which column holds what. The layouts that people use differ mostly in these names."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from reelrl.config.schema import ColumnSettings
from reelrl.errors import InputError

FLAT_QUESTIONS = ("question", "query", "instruction", "input")
# For each role, the first of these names that a row fills is taken.
NAMES = {
    "prompt": ("prompt", "messages", "conversations", "conversation", "problem", *FLAT_QUESTIONS),
    "answer": ("ground_truth", "answer", "solution", "answers", "answer_key", "target", "targets", "label"),
    "reply": ("response", "completion", "output", "text", "content"),
    "images": ("images", "image", "image_path", "image_paths", "image_url"),
    "videos": ("videos", "video", "video_path", "video_paths", "video_url", "video_filename"),
    "source": ("data_source",),
    "id": ("id", "problem_id", "doc_id", "question_id", "uid"),
    "system": ("system", "system_prompt"),
}
_ROLES = {name: role for role, names in NAMES.items() for name in names}


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", column).strip().lower())


def mapped_columns(settings: ColumnSettings) -> dict[str, list[str]]:
    """The columns that the settings name, by role."""
    return {role: names if isinstance(names, list) else [names] for role, names in vars(settings).items() if names}


class Columns:
    """The names for one file. A mapped column that the file has replaces the usual names of its role."""

    def __init__(self, settings: ColumnSettings, present: Iterable[str] | None = None) -> None:
        self.mapped = {role: list(map(plain_name, names)) for role, names in mapped_columns(settings).items()}
        if present is not None:
            known = set(map(plain_name, present))
            self.mapped = {r: ns for r, ns in self.mapped.items() if any(has_column(known, name) for name in ns)}
        taken = {name: role for role, names in self.mapped.items() for name in names}
        self._roles = {name: role for name, role in _ROLES.items() if present is None or role not in self.mapped}
        self._roles |= taken
        self._names = {r: [n for n in ns if self._roles.get(n) == r] for r, ns in NAMES.items()} | self.mapped

    def role_of(self, column: str) -> str | None:
        return self._roles.get(plain_name(column))

    def filled(self, role: str, row: dict[str, Any]) -> dict[str, Any]:
        """The row's values for a role, best first. The row's keys are plain names."""
        values = ((name, row[name] if name in row else _nested(row, name)) for name in self._names[role])
        return {name: value for name, value in values if value is not None and value != "" and value != []}

    def needed_for(self, role: str, column: str) -> bool:
        return any(has_column({plain_name(column)}, name) for name in self._names[role])


def has_column(known: set[str], name: str) -> bool:
    return name in known or name.partition(".")[0] in known


def _nested(row: dict[str, Any], name: str) -> Any:
    if "." not in name:
        return None
    value: Any = row
    for key in name.split("."):
        value = {plain_name(k): item for k, item in value.items()}.get(key) if isinstance(value, dict) else None
    return value


def by_plain_name(row: dict[str, Any]) -> dict[str, Any]:
    plain = {plain_name(column): value for column, value in row.items()}
    if len(plain) < len(row):
        twins = [column for column in row if sum(plain_name(c) == plain_name(column) for c in row) > 1]
        raise InputError(f"it has both {twins[0]!r} and {twins[1]!r}; rename one")
    return plain
