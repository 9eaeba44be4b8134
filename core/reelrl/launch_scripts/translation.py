"""Track whether each key of another trainer's command was translated, ignored, dropped or unsupported."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from reelrl.config.load import FIELDS, nest, settings_from
from reelrl.launch_scripts.overrides import DROPPED
from reelrl.launch_scripts.shell.words import UNKNOWN, unknown_reason

Renames = Mapping[str, tuple[str, Any]]  # for each key: our setting, and the other trainer's default
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", list: "a list"}


@cache
def _read_table(path: Path) -> list[dict[str, Any]]:
    return list(yaml.safe_load(path.read_bytes()))


@dataclass
class Translation:
    """A Translation holds the settings made from a trainer's command, and the outcome for each of the command's keys.

    Rules read the keys with `get` or `choose`, then call `set`, which credits the keys just read to that setting.
    """

    trainer: str
    given: dict[str, Any]
    folder: Path = field(default_factory=Path)  # where the command's relative paths start
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    sources: dict[str, list[str]] = field(default_factory=dict)  # for each setting, the given keys behind it
    ignored: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(init=False)
    notes: list[str] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # the trainer's default for each key that was read
    _pending: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.dropped = [key for key, value in self.given.items() if value is DROPPED]
        self.given = {key: value for key, value in self.given.items() if value is not DROPPED}

    def get(self, key: str, default: Any, kind: type | None = None) -> Any:
        """Return a key's value, or the trainer's default, and credit the key to the next `set`.

        The value must have the default's type. If `kind` is given, it must have that type or be null. Any other value
        marks the key as unsupported.
        """
        self.defaults[key], value, wanted = default, self.given.get(key, default), kind or type(default)
        self._pending += [key] * (key in self.given)
        if self.why_unknown(key):
            self.refuse(key, "")
        elif value is None and kind:
            return None
        elif wanted is list and value is not None:
            return value if isinstance(value, list) else [value]
        elif type(value) is wanted or wanted is object or (type(value) is int and wanted is float):
            return value
        elif wanted is str and type(value) in (int, float):
            return str(value)
        else:
            self.refuse(key, f"give {_KINDS[wanted]}" + ", without quotes" * isinstance(value, str))
        return default

    def choose(self, key: str, default: Any, choices: Mapping[Any, Any], plugin: str = "") -> Any:
        """Return our name for a key's value. A value outside `choices` marks the key as unsupported.

        `plugin` is the setting, if there is one, that takes the user's own function in place of a choice.
        """
        if (value := self.get(key, default, str)) in choices:
            return choices[value]
        own = f"; for one of your own, convert with the nearest of these, and train with {plugin}=file.py:name" * bool(
            plugin
        )
        self.refuse(key, f"choose from {', '.join(str(choice) for choice in choices if choice)}{own}")
        return next(iter(choices.values()))

    def get_name(self, key: str, default: str | None) -> Any:
        """Return a name that changes no result. A part that can't be known, such as `$(date)`, becomes "unknown"."""
        if isinstance(value := self.given.get(key), str) and (why := unknown_reason(value)):
            self.given[key] = UNKNOWN.sub("unknown", value)
            self.notes.append(f"{key} is written as {self.given[key]}, since {why}; give each run a name of its own")
        return self.get(key, default, str) or default

    def get_section(self, section: str) -> dict[str, Any]:
        """Return the keys under a free-form section, such as a function's keyword arguments, as nested dicts."""
        if self.given.get(section) in (None, {}):
            self.ignored |= {section: "it is empty"} if section in self.given else {}
        keys = [key for key in self.given if key.startswith(f"{section}.")]
        values = nest({key.removeprefix(f"{section}."): self.get(key, None, object) for key in keys})
        self.defaults = {key: default for key, default in self.defaults.items() if key not in keys}
        return values

    def located(self, name: Any) -> Any:
        """Return a relative path as seen from here, if the command starts in another folder and finds a file there."""
        if isinstance(name, list):
            return [self.located(item) for item in name]
        if not (name and isinstance(name, str)) or self.folder.resolve() == Path.cwd():
            return name
        return str(self.folder / name) if (self.folder / name).exists() else name

    def set(self, setting: str, value: Any, also: Mapping[str, Any] | None = None) -> None:
        """Store a setting, and those in `also`, with the keys read since the last `set` as their sources."""
        for name, own in {setting: value, **(also or {})}.items():
            self.settings[name], self.sources[name] = own, list(dict.fromkeys(self._pending))
        self._pending = []

    def set_if(self, setting: str, value: Any) -> None:
        """Store a setting unless its value is None or empty, in which case the keys just read have no effect."""
        if value not in (None, "", {}, []):
            self.set(setting, value)
        for key in self._pending:
            self.ignore(key, "it is unset, or turns nothing on")

    def rename(self, table: Renames) -> None:
        """Translate the keys that only have another name here."""
        for key, (setting, default) in table.items():
            self.set(setting, self.get(key, default))

    def require_equal(self, key: str, value: Any, leader: str, default: Any = None) -> None:
        """Require a key that has no setting here to equal `value`, which is also its default unless one is given."""
        if self.given.get(key, value if default is None else default) != value:
            self.defaults.setdefault(key, default)
            self.refuse(key, f"it can't differ from {leader} here; make them equal")
        self.ignore(key, f"it equals {leader}")

    def why_unknown(self, key: str) -> str | None:
        """Return why a key's value can't be known, or None if it is known."""
        value = self.given.get(key)
        return unknown_reason(" ".join(map(str, value if isinstance(value, list) else [value])))

    def refuse(self, key: str, remedy: str) -> None:
        """Mark a key as unsupported, with its value and the remedy."""
        if why := self.why_unknown(key):
            self.unsupported[key] = f"{why}; export what decides it, or add {key}=VALUE after the file's name"
        value = self.given.get(key, self.defaults.get(key))
        shown = value if isinstance(value, str) else json.dumps(value)
        self.unsupported.setdefault(key, f"{'it' if key in self.given else 'its default'} is {shown:.80}: {remedy}")

    def ignore(self, pattern: str, reason: str) -> None:
        """Mark the unhandled keys that match a glob as having no effect."""
        self._pending = []
        self.ignored |= {key: reason for key in self.open_keys if fnmatchcase(key, pattern)}

    @property
    def open_keys(self) -> list[str]:
        """Return the given keys that no rule has handled yet."""
        done = {*self.ignored, *self.unsupported, *(key for keys in self.sources.values() for key in keys)}
        return [key for key in self.given if key not in done]

    def close(self, untranslated: Path) -> None:
        """Classify the remaining keys by a table of those that no setting stands for, and validate the settings.

        An entry of the table gives the `reason` why its keys have no effect, or the `values` at which they have none
        and a `remedy`. The first entry that matches counts, and a key that matches none is unsupported.
        """
        table = _read_table(untranslated)
        for key in self.open_keys:
            matches = (entry for entry in table if any(fnmatchcase(key, own) for own in entry["keys"].split()))
            if self._likely_intended(key) or not (entry := next(matches, None)):
                self.unsupported[key] = f"it is not known here, and may change the result; {self._remedy(key)}"
            elif "values" in entry and self.given[key] not in entry["values"]:
                self.refuse(key, entry["remedy"])
            else:
                self.ignored[key] = entry.get("reason", "reelrl behaves this way already")
        if not self.unsupported:
            origins = {
                key: f"{self.trainer}'s {' and '.join(keys) or 'defaults'}" for key, keys in self.sources.items()
            }
            settings_from(self.settings, origins)

    def _likely_intended(self, key: str) -> str | None:
        """Return the known key in the same section that this one seems to misspell."""
        section, _, name = key.rpartition(".")
        beside = {other.rpartition(".")[2]: other for other in self.defaults if other.rpartition(".")[0] == section}
        return next((beside[near] for near in difflib.get_close_matches(name, beside, 1, 0.93) if near != name), None)

    def _remedy(self, key: str) -> str:
        if key in FIELDS:
            return "it is a setting of reelrl's, so give it to `reelrl train`"
        near = self._likely_intended(key) or next(iter(difflib.get_close_matches(key, self.defaults, 1, 0.93)), None)
        return f"did you mean {near}?" if near else f"if it does not, add --drop {key}"
