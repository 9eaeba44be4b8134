"""Combine defaults, YAML files and `key=value` arguments into Settings."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, JsonValue, ValidationError
from pydantic.fields import FieldInfo

from reelrl.config.moved_run import follow_moved_run
from reelrl.config.schema import OPERATIONAL, Section, Settings
from reelrl.config.variables import expand_variables
from reelrl.config.yaml_text import parse_word, parse_yaml
from reelrl.errors import InputError, suggest
from reelrl.files import first_validation_error
from reelrl.masking import MASK, find_secrets, mask_options, remember_secrets

_Model = TypeVar("_Model", bound=BaseModel)


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, info in section.model_fields.items():
        if isinstance(info.default, Section):
            yield from _fields(type(info.default), f"{prefix}{name}.")
        else:
            yield prefix + name, info


FIELDS = dict(_fields(Settings))
_SECTIONS = {key.rsplit(".", up)[0] for key in FIELDS for up in (1, 2)}
_MAPS = [key for key, info in FIELDS.items() if get_origin(info.annotation) is dict]
_JSON_PREFIXES = tuple(f"{key}." for key in _MAPS if get_args(FIELDS[key].annotation)[1] is JsonValue)
_JSON_PREFIXES += ("reward.functions.kwargs.",)
_KWARGS_PREFIXES = tuple(prefix for prefix in _JSON_PREFIXES if prefix.endswith("kwargs."))
_DATA_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".csv", ".tsv")
_COMMAND_LINE = "the command line"


def load_settings(arguments: Sequence[str] = (), *, allow_masks: bool = False) -> Settings:
    """Load the settings: first the YAML files in order, then the `key=value` overrides in order.

    `allow_masks` is for a command that uses none of the secrets that a run's `config.yaml` lacks.
    """
    files = [argument for argument in arguments if _names_file(argument)]
    overrides = [argument for argument in arguments if argument not in files]
    return _combine([*files, *overrides], _COMMAND_LINE, allow_masks)


def load_layers(layers: Sequence[str | dict[str, Any]]) -> Settings:
    """Load the settings from the Python API's layers: YAML files, `key=value` and dicts, in the order given."""
    return _combine(layers, "the call's arguments", allow_masks=False)


def _combine(arguments: Sequence[str | dict[str, Any]], given_in: str, allow_masks: bool) -> Settings:
    """Apply the layers in order. `given_in` is what messages call the place of those that are not files."""
    files, layers = list[str](), []
    for argument in arguments:
        if isinstance(argument, str) and _names_file(argument):
            files.append(argument)
            layers.append((argument, _read_file(_settings_file(argument), argument)))
        else:
            overrides = _read_argument(argument) if isinstance(argument, str) else argument
            layers.append((given_in, list(_flatten(overrides, given_in))))
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in layers:
        for key, value in layer:
            merge = key in _MAPS and isinstance(value, dict) and value and isinstance(values.get(key), dict)
            values[key] = values[key] | value if merge else value
            origins[key] = origin
    if not allow_masks:
        _refuse_masks(values, origins)
    settings = settings_from(dict(_without_unset(values)), origins)
    for name in files:
        settings = follow_moved_run(settings, _settings_file(name), [key for key in origins if origins[key] != name])
    return settings


def _names_file(argument: str) -> bool:
    """Return whether an argument is a YAML file or a run's folder, whose name may hold `=` too."""
    return "=" not in argument or _is_file(argument) or _is_file(f"{argument}/config.yaml")


def _read_file(path: Path, origin: str) -> list[tuple[str, Any]]:
    """Return a file's settings with environment variables expanded. A run's own record is final, and has none."""
    pairs = list(_flatten(read_yaml(path), origin))
    if path.name == "config.yaml" and path.with_name("run.json").is_file():
        return pairs
    return [(key, expand_variables(key, value, origin)) for key, value in pairs]


def _without_unset(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Drop the nulls of settings that can't be null, so that their defaults apply, and of entries such as a weight."""
    for key, value in values.items():
        if key in _MAPS and isinstance(value, dict) and not _is_typed(key):
            yield key, {name: item for name, item in value.items() if item is not None}
        elif value is not None or type(None) in get_args(FIELDS[key].annotation):
            yield key, value


def settings_from(values: dict[str, Any], origins: dict[str, str]) -> Settings:
    """Validate a dict of dotted keys. `origins` says where each key came from, for error messages."""
    try:
        settings = Settings.model_validate(nest(values))
    except ValidationError as error:
        raise InputError(_explain(error, origins)) from error
    remember_secrets(find_secrets(settings.model_dump(mode="json")))
    return settings


def masked_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON values with their secrets masked, which is how they are written and shown."""
    return dict(mask_options(settings.model_dump(mode="json")))


def _refuse_masks(values: dict[str, Any], origins: dict[str, str]) -> None:
    """Raise InputError if a setting was read from a run's record, where a mask stands in place of its secret."""
    masked = []
    for key, value in values.items():
        entries = {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
        masked += [(name, origins[key]) for name, item in entries.items() if MASK in str(item)]
    if masked:
        raise InputError(
            f"secrets are never saved, so {masked[0][1]} has only {MASK} in their place; give these again in full: "
            + " ".join(f"{name}=..." for name, _ in masked)
        )


def experiment_changes(saved: dict[str, Any], settings: Settings) -> list[str]:
    """List the settings that differ from a saved dump and may not change on resume, as `key (old -> new)`."""
    old, new = flat_settings(Settings.model_validate(saved)), flat_settings(settings)
    fixed = [key for key, info in FIELDS.items() if OPERATIONAL not in info.metadata]
    return [f"{key} ({old[key]} -> {new[key]})" for key in fixed if old[key] != new[key]]


def flat_settings(settings: Settings) -> dict[str, Any]:
    """Return every setting's JSON value by its dotted key. Secrets are masked, so a new key changes no experiment."""
    return dict(_flatten(masked_settings(settings), "the settings"))


def settings_in(path: Path) -> dict[str, Any]:
    """Return what a YAML file sets, by dotted key, before it is validated."""
    return dict(_flatten(read_yaml(path), str(path)))


def _settings_file(argument: str) -> Path:
    """Return the YAML file that an argument names, or explain the likely typo. A run folder means its config."""
    path = Path(argument)
    if _is_file(str(path / "config.yaml")):
        return path / "config.yaml"
    if path.suffix.lower() in _DATA_SUFFIXES:
        raise InputError(
            f"{path} is data, but a settings file is expected here; give several data files as one folder or "
            "quoted glob, and training data as data.train=PATH"
        )
    if _is_file(argument):
        return path
    if argument in FIELDS:
        raise InputError(f"{argument} has no value; write {argument}=VALUE, with no spaces")
    for ending in ("yaml", "yml"):
        if _is_file(other := f"{path.parent / path.stem}.{ending}"):
            raise InputError(f"{path} does not exist; did you mean {other}?")
    return path


def _is_file(argument: str) -> bool:
    try:
        return Path(argument).is_file()
    except OSError:  # too long to be a file name
        return False


def _is_typed(key: str) -> bool:
    """Return whether YAML converts the numbers and booleans at a key: in free-form JSON, and for a whole number."""
    return f"{key}.".startswith(_JSON_PREFIXES) or (key in FIELDS and isinstance(FIELDS[key].default, int))


def _is_kwarg(key: str) -> bool:
    """Return whether a key lies in a function's keyword arguments, which have no schema to convert them."""
    return f"{key}.".startswith(_KWARGS_PREFIXES)


def read_yaml(path: Path, example: str = "train.steps: 10") -> dict[str, Any]:
    """Read a YAML mapping. `example` is a valid line to show in error messages."""
    try:
        content = parse_yaml(path.read_bytes(), str(path), _is_typed, _is_kwarg)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a YAML file, with lines such as `{example}`") from error
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{path} holds no settings; write them as `key: value`, such as `{example}`")
    return content or {}


def read_document(path: Path, model: type[_Model], example: str, nulls_are_unset: bool = False) -> _Model:
    """Read a YAML file other than settings, such as release.yaml, into a model whose `format` is 1."""
    content = read_yaml(path, example)
    try:
        return model.model_validate({k: v for k, v in content.items() if v is not None or not nulls_are_unset})
    except ValidationError as error:
        problem = error.errors()[0]
        where, message = first_validation_error(error)
        if problem["type"] == "extra_forbidden":
            inner = get_args(model.model_fields[str(problem["loc"][0])].annotation)[-1] if problem["loc"][1:] else model
            hint = suggest(str(problem["loc"][-1]), inner.model_fields)
            raise InputError(f"{path} has the unknown key {where}; {hint}") from error
        if where == "format":
            raise InputError(
                f"{path} has format {problem['input']}, and this reelrl reads 1; upgrade reelrl"
            ) from error
        raise InputError(f"{path}: {where} is not valid ({message}); correct it") from error


def _read_argument(argument: str) -> dict[str, Any]:
    """Parse one override. Scalars stay text for the schema to convert: YAML would read the name `007` as 7."""
    key, text = argument.split("=", 1)
    is_text = key in FIELDS and isinstance(FIELDS[key].default, str | None) and key != "reward.clamp"
    if text in ("", "null"):
        return {key: None}
    if text[0] in "[{" and not is_text:
        value = parse_yaml(text, key, lambda at: _is_typed(f"{key}.{at}"), lambda at: _is_kwarg(f"{key}.{at}"))
        return {key: value}
    return {key: parse_word(text) if _is_kwarg(key) and key not in FIELDS else text}


def _flatten(layer: dict[str, Any], origin: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) pairs. Dots mean nesting, except in the keys of dict settings such as data.weights."""
    for name, value in layer.items():
        key = f"{prefix}{name}"
        if key in FIELDS:
            yield key, value
        elif parent := next((parent for parent in _MAPS if key.startswith(f"{parent}.")), None):
            yield parent, {key.removeprefix(f"{parent}."): value}
        elif key not in _SECTIONS:
            raise InputError(f"unknown setting {key} in {origin}; {_nearest(key)}")
        elif isinstance(value, dict):
            yield from _flatten(value, origin, f"{key}.")
        elif value is not None:
            example = next(setting for setting in FIELDS if setting.startswith(f"{key}."))
            raise InputError(f"{key} in {origin} is a section, not a setting; set a key in it, such as {example}")


def _nearest(key: str) -> str:
    misplaced = [known for known in FIELDS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    if misplaced:
        return f"did you mean {' or '.join(misplaced)}?"
    sections = sorted(section for section in _SECTIONS if "." not in section)
    if (section := key.partition(".")[0]) in sections:
        otherwise = f"docs/settings.md lists those of {section}"
    else:
        otherwise = (
            f"a setting starts with one of {', '.join(sections)}. `reelrl from-verl` translates verl's keys "
            "and `reelrl from-easyr1` EasyR1's; docs/coming-from.md has TRL's"
        )
    return suggest(key, FIELDS if "." in key else sections, otherwise)


def nest(values: dict[str, Any]) -> dict[str, Any]:
    """Turn a dict of dotted keys into nested dicts."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def _explain(error: ValidationError, origins: dict[str, str]) -> str:
    where, message = first_validation_error(error)
    message = message.replace("Input should", "it should")
    key = next((key for key in origins if f"{where}.".startswith(f"{key}.")), None)
    if key is None:  # a rule across settings, whose message names them
        return message
    value = error.errors()[0]["input"]
    shown = "" if isinstance(value, list | dict) else f" = {mask_options(value)!r}"
    return f"{where}{shown} in {origins[key]} is not valid: {message}"
