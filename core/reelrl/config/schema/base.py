"""Define what all sections of the settings share: their base class, and the types of common values."""

import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

# Marks a setting that may change when a run resumes. All others define the experiment.
OPERATIONAL = "operational"


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from error
    return pattern


def server_address(url: str, route: str, example: str) -> str:
    """Return the address with its scheme, and without the route that clients add themselves."""
    found = re.fullmatch(rf"(https?://)?([\w.-]+|\[[\w:]+\])(:\d{{1,5}})?(/[\w./-]*?)??({route})?/?", url.strip())
    if not found or int((found[3] or ":0")[1:]) > 65535:
        raise ValueError(f"not a server's address; give one such as {example}")
    return (found[1] or "http://") + found[2] + (found[3] or "") + (found[4] or "").rstrip("/")


def name_or_function(*names: str) -> AfterValidator:
    """Return a validator that takes one of these names, or a function as `file.py:name` or `module:name`."""

    def check(value: str) -> str:
        if value not in names and ":" not in value:
            raise ValueError(f"not built in; give {', '.join(names)}, or your own function as file.py:name")
        return value

    return AfterValidator(check)


def split_at_commas(value: object) -> object:
    """Read a list that may be given as text with commas, or as one number."""
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value or []


Pattern = Annotated[str, AfterValidator(_compiles)]


Fraction = Annotated[float, Field(ge=0, le=1)]


Beta = Annotated[float, Field(ge=0, lt=1)]


Paths = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]


Names = Annotated[list[str], BeforeValidator(split_at_commas)]


class Section(BaseModel):
    """A Section is a group of settings. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )
