"""This module defines release.yaml, which says what goes into a release. Every key is optional."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from reelrl.config.load import read_document
from reelrl.release.apply_fixes import FIX_ID
from reelrl.release.listing import InsidePath

SPEC = "release.yaml"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class EnvironmentSpec(_Strict):
    """An EnvironmentSpec says which Python environment to record, and how to restore it."""

    python: str | None = None  # by default the interpreter that runs `pack`
    install_source: bool = False
    wheels: bool = False


class TransferStep(_Strict):
    """A TransferStep is a titled shell command that is appended to TRANSFER.md."""

    title: str
    run: str


class ReleaseSpec(_Strict):
    """A ReleaseSpec holds the contents of release.yaml."""

    format: Annotated[int, Field(ge=1, le=1)] = 1
    name: str = "release"
    description: str = ""
    license: str | None = None
    exclude: list[str] = []
    allow_secrets: list[str] = []
    allow_imports: list[str] = []
    extra_data: list[InsidePath] = []
    checkpoints: list[InsidePath] = []
    pinned: InsidePath | None = None
    environments: dict[Annotated[str, Field(pattern=f"^{FIX_ID}$")], EnvironmentSpec] = {}
    steps: list[TransferStep] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_document(path, cls, "name: my-release", nulls_are_unset=True)
