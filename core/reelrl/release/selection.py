"""What packing is told about a data set, whose format it does not know."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DataSelection:
    """What a data manifest selects, by path from its folder."""

    files: list[str]
    validation_media: list[str]  # those of the files that only validation rows use
    layout: str  # Markdown, for DATA_LAYOUT.md


SelectData = Callable[[Path], DataSelection | None]  # None for a folder that has no manifest of ours
