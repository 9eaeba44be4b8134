"""Parse YAML and keep its values as they were typed, for a schema to convert.

YAML's own rules would turn the revision `0123456` into 42798, the name `1.10` into 1.1, and the name `no` into False.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml

from reelrl.errors import InputError, brief
from reelrl.files import MAX_NESTING, text_encoding

_TEXT = "tag:yaml.org,2002:str"
_OCTAL_OR_TIME = re.compile(r"[-+]?0[\d_]+|.*:.*")
# YAML 1.1 reads 1e-3 as text. A longer exponent is more likely part of a hash.
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,2}$")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_FLOAT = "tag:yaml.org,2002:float"
AtKey = Callable[[str], bool]  # says whether a rule holds under a dotted key


class Dumper(yaml.SafeDumper):
    """This dumper also quotes text such as `1e5`, which `parse_yaml` may read as a number."""


Dumper.add_implicit_resolver(_FLOAT, _EXPONENT, list("-+0123456789"))


class _Loader(yaml.SafeLoader):
    """This loader reads scalars as text, and refuses a duplicate key and unbounded nesting, which PyYAML accepts."""

    def __init__(self, text: str | bytes, is_typed: AtKey, has_exponents: AtKey) -> None:
        super().__init__(text)
        self._is_typed, self._has_exponents = is_typed, has_exponents
        self._path: list[Any] = []  # for each open node: its key's node, its index in a list, or None for a key

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        key = ".".join(step.value for step in self._path if isinstance(step, yaml.ScalarNode))
        if kind is yaml.ScalarNode and implicit[0] and _EXPONENT.match(value) and self._has_exponents(key):
            tag = _FLOAT
        name = tag.rpartition(":")[2]
        if name in ("bool", "int", "float") and self._path[-1] is not None and not _OCTAL_OR_TIME.fullmatch(value):
            return tag if self._is_typed(key) else _TEXT
        return tag if name in ("map", "seq", "merge", "null") else _TEXT

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._path.append(index)
        if len(self._path) > MAX_NESTING:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_NESTING} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._path.pop()
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def dump_yaml(values: Any) -> str:
    """Return a document that `parse_yaml` reads back as these values."""
    return yaml.dump(values, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def parse_word(text: str) -> Any:
    """Return a word from the command line as a number or a boolean if it is plainly one, and else as it is."""
    if _PLAIN_NUMBER.fullmatch(text) or text in ("true", "false", "True", "False"):
        return yaml.safe_load(text)
    return float(text) if _EXPONENT.match(text) else text


def parse_yaml(text: str | bytes, origin: str, is_typed: AtKey, has_exponents: AtKey = lambda key: False) -> Any:
    """Parse a document. Numbers and booleans are converted only under the dotted keys that `is_typed` accepts.

    Under those that `has_exponents` accepts too, `1e-3` is a number, as it is to OmegaConf.
    """
    try:
        return _Loader(text, is_typed, has_exponents).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}; {_remedy(text)}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin} is not readable YAML ({brief(error)}); save it as UTF-8 text") from error


def _remedy(text: str | bytes) -> str:
    """Return advice for invalid YAML. PyYAML's errors don't mention the characters that pasting brings along."""
    text = text if isinstance(text, str) else text.decode(text_encoding(text), "replace")
    remedies = {
        "```": "remove the ``` lines",
        "\xa0": "replace its no-break spaces",
        "\t": "use spaces, and no tabs",
        "${": "put a value that holds ${...} in quotes",
    }
    return next((remedy for mark, remedy in remedies.items() if mark in text), "correct the YAML")
