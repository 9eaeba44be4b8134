"""release.yaml: what goes into a release. Every key is optional."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from reelrl.config.load import read_yaml
from reelrl.errors import InputError, suggest
from reelrl.release.apply_fixes import FIX_ID
from reelrl.release.listing import InsidePath

SPEC = "release.yaml"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Environment(_Strict):
    python: str | None = None  # by default the one that packs
    install_source: bool = False
    wheels: bool = False


class Step(_Strict):
    title: str
    run: str


class Spec(_Strict):
    format: Annotated[int, Field(ge=1, le=1)] = 1
    name: str = "release"
    description: str = ""
    license: str | None = None
    exclude: list[str] = []
    allow_secrets: list[str] = []
    extra_data: list[InsidePath] = []
    checkpoints: list[InsidePath] = []
    pinned: InsidePath | None = None
    environments: dict[Annotated[str, Field(pattern=f"^{FIX_ID}$")], Environment] = {}
    steps: list[Step] = []

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate({key: value for key, value in read_yaml(path).items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                inner = {"environments": Environment.model_fields, "steps": Step.model_fields}
                hint = suggest(str(problem["loc"][-1]), inner.get(str(problem["loc"][0]), cls.model_fields))
                raise InputError(f"{path} has the unknown key {where}; {hint}") from error
            if where == "format":
                raise InputError(
                    f"{path} has format {problem['input']}, and this reelrl reads 1; upgrade reelrl"
                ) from error
            raise InputError(f"{path}: {where} is not valid ({problem['msg']}); correct it") from error
