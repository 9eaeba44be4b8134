"""This module defines how a dataset tells `pack`, which knows no data format, which files to include."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DataSelection:
    """A DataSelection lists the files that a data manifest selects, relative to its folder."""

    files: list[str]
    validation_media: list[str]  # those of the files that only validation rows use
    layout: str  # Markdown, for DATA_LAYOUT.md


SelectData = Callable[[Path], DataSelection | None]  # None for a folder that has no manifest of ours
