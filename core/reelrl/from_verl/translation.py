"""Track whether each key of a verl command was translated, ignored or unsupported."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from reelrl.config.load import FIELDS
from reelrl.from_verl.keys import untranslated
from reelrl.from_verl.words import UNKNOWN, unknown_reason

_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", list: "a list"}


@dataclass
class Translation:
    """A Translation holds the settings made from a verl command, and the outcome for each of the command's keys.

    Rules read verl's keys with `get` or `choose`, then call `set`, which credits the keys just read to that setting.
    """

    given: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    sources: dict[str, list[str]] = field(default_factory=dict)  # for each setting, the given keys behind it
    ignored: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # verl's default for each key that was read
    _pending: list[str] = field(default_factory=list)

    def get(self, key: str, default: Any, kind: type | None = None) -> Any:
        """Return a key's value, or verl's default, and credit the key to the next `set`.

        The value must have the default's type. If `kind` is given, it must have that type or be null. Any other value
        marks the key as unsupported.
        """
        self.defaults[key], value, wanted = default, self.given.get(key, default), kind or type(default)
        self._pending += [key] * (key in self.given)
        if why := next(
            filter(None, map(unknown_reason, map(str, value if isinstance(value, list) else [value]))), None
        ):
            self.unsupported[key] = f"{why}; export what decides it, or add {key}=VALUE after the file's name"
        elif value is None and kind:
            return None
        elif wanted is list and value is not None:
            return value if isinstance(value, list) else [value]
        elif type(value) is wanted or (type(value) is int and wanted is float):
            return value
        elif wanted is str and type(value) in (int, float):
            return str(value)
        else:
            self.refuse(key, f"give {_KINDS[wanted]}")
        return default

    def choose(self, key: str, default: Any, choices: Mapping[Any, Any]) -> Any:
        """Return our name for a key's value. A value outside `choices` marks the key as unsupported."""
        if (value := self.get(key, default, str)) in choices:
            return choices[value]
        self.refuse(key, f"choose from {', '.join(str(choice) for choice in choices if choice)}")
        return next(iter(choices.values()))

    def set(self, setting: str, value: Any, also: Mapping[str, Any] | None = None) -> None:
        """Store a setting, and those in `also`, with the keys read since the last `set` as their sources."""
        for name, own in {setting: value, **(also or {})}.items():
            self.settings[name], self.sources[name] = own, list(dict.fromkeys(self._pending))
        self._pending = []

    def refuse(self, key: str, remedy: str) -> None:
        """Mark a key as unsupported, with its value and the remedy."""
        value = self.given.get(key, self.defaults.get(key))
        shown = UNKNOWN.sub("...", value) if isinstance(value, str) else json.dumps(value)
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

    def close(self) -> None:
        """Classify the remaining keys: any that is not known to be harmless is unsupported."""
        for key in self.open_keys:
            entry = None if key.startswith("~") or self._likely_intended(key) else untranslated(key)
            if not entry:
                self.unsupported[key] = f"it is not known here, and may change the result; {self._remedy(key)}"
            elif "values" in entry and self.given[key] not in entry["values"]:
                self.refuse(key, unknown_reason(str(self.given[key])) or entry["remedy"])
            else:
                self.ignored[key] = entry.get("reason", "reelrl behaves this way already")

    def _likely_intended(self, key: str) -> str | None:
        """Return the known key in the same section that this one seems to misspell."""
        section, _, name = key.rpartition(".")
        beside = {other.rpartition(".")[2]: other for other in self.defaults if other.rpartition(".")[0] == section}
        return next((beside[near] for near in difflib.get_close_matches(name, beside, 1, 0.93) if near != name), None)

    def _remedy(self, key: str) -> str:
        if key in FIELDS:
            return "it is a setting of reelrl's, so give it to `reelrl train`"
        near = self._likely_intended(key) or next(iter(difflib.get_close_matches(key, self.defaults, 1, 0.93)), None)
        return f"did you mean {near}?" if near else "remove it if it does not"
