"""Map column names to roles, such as prompt, answer or images. Data layouts differ mostly in these names."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from reelrl.config.schema import ColumnSettings
from reelrl.errors import InputError

FLAT_QUESTIONS = ("question", "query", "instruction", "input")
TASK_COLUMNS = ("task_path", "task_dir", "task_folder", "harbor_task_path")  # of an index of Harbor tasks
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
def normalize_name(column: str) -> str:
    """Normalize a column name: NFKC, lower case, and underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", column).strip().lower())


def mapped_columns(settings: ColumnSettings) -> dict[str, list[str]]:
    """Return the column names that `data.columns` sets, by role."""
    return {role: names if isinstance(names, list) else [names] for role, names in vars(settings).items() if names}


class Columns:
    """Columns resolves each role to the column names of one file.

    A column that is set in `data.columns`, and is present in the file, replaces the default names of its role.
    """

    def __init__(self, settings: ColumnSettings, present: Iterable[str] | None = None) -> None:
        self.mapped = {role: list(map(normalize_name, names)) for role, names in mapped_columns(settings).items()}
        if present is not None:
            known = set(map(normalize_name, present))
            self.mapped = {r: ns for r, ns in self.mapped.items() if any(has_column(known, name) for name in ns)}
        mapped_roles = {name: role for role, names in self.mapped.items() for name in names}
        self._roles = {name: role for name, role in _ROLES.items() if present is None or role not in self.mapped}
        self._roles |= mapped_roles
        self._names = {r: [n for n in ns if self._roles.get(n) == r] for r, ns in NAMES.items()} | self.mapped

    def role_of(self, column: str) -> str | None:
        """Return the role that a column fills, or None if it has none."""
        return self._roles.get(normalize_name(column))

    def filled(self, role: str, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row's non-empty values for a role, in order of priority. The row's keys must be normalized."""
        values = ((name, row[name] if name in row else _nested(row, name)) for name in self._names[role])
        return {name: value for name, value in values if value is not None and value != "" and value != []}

    def needed_for(self, role: str, column: str) -> bool:
        """Return whether a role reads this column, or a field nested in it."""
        return any(has_column({normalize_name(column)}, name) for name in self._names[role])


def has_column(known: set[str], name: str) -> bool:
    """Return whether `name`, or the struct that a dotted name points into, is a known column."""
    return name in known or name.partition(".")[0] in known


def _nested(row: dict[str, Any], name: str) -> Any:
    if "." not in name:
        return None
    value: Any = row
    for key in name.split("."):
        value = {normalize_name(k): item for k, item in value.items()}.get(key) if isinstance(value, dict) else None
    return value


def by_plain_name(row: dict[str, Any]) -> dict[str, Any]:
    """Return the row with normalized keys. Raise InputError if two columns normalize to the same name."""
    plain = {normalize_name(column): value for column, value in row.items()}
    if len(plain) < len(row):
        clashing = [column for column in row if sum(normalize_name(c) == normalize_name(column) for c in row) > 1]
        raise InputError(f"it has both {clashing[0]!r} and {clashing[1]!r}; rename one")
    return plain
