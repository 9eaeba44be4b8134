"""Mask secrets in all that reelrl writes or prints.

`mask` is for any text, a model's replies included, so it changes only what is certainly secret. `files.write_text`, the
run's log and the standard streams call it. `mask_options` is for settings, command lines and servers' logs, where a
name such as `--api-key` also marks a value as secret.

The servers' supervisor loads this file by its path, so it imports only the standard library.
"""

import html
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, TextIO
from urllib.parse import unquote

MASK = "__MASKED__"  # needs no quoting in a URL, YAML, JSON, a regular expression or the shell
TOKEN_FORMATS = {
    "a Hugging Face token": r"\bhf_[A-Za-z0-9]{30,}\b",
    "an AWS key": r"\b(?:AKIA|ASIA)(?![A-Z0-9]*EXAMPLE)[A-Z0-9]{16}\b",
    "a GitHub token": r"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{40,})",
    "an API key": r"\b(?:sk-(?=[\w-]*\d)[\w-]{32,}|xox[abpr]-[\w-]{20,}|AIza[\w-]{35})",
}
_Hide = Callable[[str], str]  # takes a secret, and returns what stands in its place

# How the name of a secret ends, as in `api_key`, `accessToken` or `X-Amz-Signature`.
_NAME = (
    r"(?:(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(?:api|access|auth|secret)?(?:key|token)|secret|pass(?:word|wd|phrase)?|pwd|sig(?:nature)?|hmac|"
    r"credentials?|auth(?:orization)?|cookie|jwt))"
)
# A function's keyword arguments have ordinary names such as `answer_key` and `eos_token`, so only these count there.
_KWARG_NAME = (
    r"(?:(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(?:api|access|auth|secret|private|openai|wandb)[_-]?key|(?:api|access|auth|bearer|hf|hub|github)[_-]?token|"
    r"secret|pass(?:word|wd|phrase)|credentials?|authorization))"
)
_KWARGS = re.compile(r"[\w.+]*kwargs\b|reward\.functions\b")  # how a key, or a `key=value`, that holds those starts
_URL = re.compile(r"""://[^\s"\\<>]+""")
_NOT_A_PORT = r"(?!\d+[/?#,])"
_USER = re.compile(rf"(?<=://)(?!git@)(?P<secret>[^/?#]+|[^/?#:\[]*:{_NOT_A_PORT}[^@]+)(?=@)")
_QUERY = re.compile(r"(?<=[?&;#])(?P<name>[\w.%-]+)=(?P<secret>[^&#]*[^&#'),.;])")
_QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'"""


def _option_patterns(name: str) -> list[re.Pattern[str]]:
    """Return the ways in which settings and commands hold a secret, given the pattern of its name."""
    patterns = (
        # An address that is the whole value may lack its scheme, and its password may hold spaces and quotes.
        rf"^(?:[\w.]+=)?(?:\w+://)?(?P<secret>[^\s/:@=]*:(?![\s/]){_NOT_A_PORT}[^/]*)(?=@[\w\[])",
        rf"^[\w.-]*{name}=(?P<secret>.+)",
        # A flag may take several values, as vLLM's --api-key does, so all up to the next flag is masked.
        rf"""--[\w.-]*{_NAME}(?:=|["']?[\s,]+(?![\s"']*--))(?P<secret>.+?)(?=[\s,]+["']?--|\s*$)""",
        rf"""(?:{name}["']\s*:\s*|[{{,]\s*[\w-]*{name}:\s*|{name}=|(?i:api-key):\s*)"""
        rf"""(?P<secret>{_QUOTED}|\[[^\]]*\]|[^\s,}}&"']+)""",
        r"\b(?:Bearer|(?i:authorization):\s*\w+) (?P<secret>[\w.~+/=-]+)",
        rf"(?P<secret>{'|'.join(TOKEN_FORMATS.values())})",
    )
    return [re.compile(pattern, re.DOTALL) for pattern in patterns]


_OPTIONS = {name: _option_patterns(name) for name in (_NAME, _KWARG_NAME)}
_known: list[str] = []  # longest first, so that a secret that contains another is masked whole


def mask(text: str) -> str:
    """Return the text without the remembered secrets, and without the passwords and signatures of its URLs."""
    for secret in _known:
        text = text.replace(secret, MASK)
    return _mask_urls(text, lambda name, value: _is_secret_name(name), lambda secret: MASK)


def mask_url(url: str) -> str:
    """Return a media URL without its user and its query's values, since each service has its own names for those."""
    address, question_mark, query = mask_options(url).partition("?")
    return address + question_mark + re.sub(r"(^|&)([\w.%-]+=(?=[^&=]))?[^&]+", rf"\1\2{MASK}", query)


def mask_options(value: Any) -> Any:
    """Return a copy of a JSON value, such as the settings or a command's words, with its secrets masked."""
    return _mask_value(value, lambda secret: MASK, mask)


def find_secrets(value: Any) -> set[str]:
    """Return the secrets in a JSON value, but only those that can't be taken for ordinary text or for a number."""
    found: set[str] = set()

    def collect(secret: str) -> str:
        found.update(part for word in secret.split() for part in (word, word.partition(":")[2]))
        return MASK

    _mask_value(value, collect, str)
    words = {word.strip("\"'[],") for word in found}
    return {w for w in words if len(w) >= 8 and not re.search(rf"^[a-z]{{,11}}$|^[\d.e+-]+$|^<|{MASK}", w)}


def remember_secrets(secrets: Iterable[str]) -> None:
    """Make `mask` hide these wherever they turn up from now on, such as in an error that a server echoes."""
    forms = {form for secret in secrets for form in _spellings(secret)}
    _known[:] = sorted({*_known, *forms}, key=lambda secret: (-len(secret), secret))


def _spellings(secret: str) -> set[str]:
    plain = {secret, unquote(secret)}
    return {form for text in plain for form in (text, json.dumps(text)[1:-1], html.escape(text))}


def _is_secret_name(name: str, names: str = _NAME) -> bool:
    return bool(re.search(rf"{names}$", name))


def _is_secret_parameter(name: str, value: str) -> bool:
    return _is_secret_name(name) or bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w%~=+/-]{20,}", value))


def _substitute(pattern: re.Pattern[str], text: str, hide: _Hide) -> str:
    """Replace the `secret` group of each match."""
    return pattern.sub(lambda found: text[found.start() : found.start("secret")] + hide(found["secret"]), text)


def _mask_urls(text: str, is_secret: Callable[[str, str], bool], hide: _Hide) -> str:
    def parameter(found: re.Match[str]) -> str:
        return f"{found['name']}={hide(found['secret'])}" if is_secret(found["name"], found["secret"]) else found[0]

    return _URL.sub(lambda url: _QUERY.sub(parameter, _substitute(_USER, url[0], hide)), text)


def _mask_value(
    value: Any, hide: _Hide, finish: Callable[[str], str], name: str = "", is_secret: bool = False, names: str = _NAME
) -> Any:
    """Walk a JSON value. `name` is its key, and `is_secret` says that a key or a flag above it names a secret.

    `names` is the pattern of such names.
    """
    if isinstance(value, dict):
        entries = {}
        for key, item in value.items():
            inner = _KWARG_NAME if _KWARGS.match(str(key)) else names
            is_named = is_secret or _is_secret_name(str(key), inner)
            entries[key] = _mask_value(item, hide, finish, str(key), is_named, inner)
        return entries
    if isinstance(value, list):
        masked, follows_flag = [], False
        for item in value:
            is_flag = isinstance(item, str) and item.startswith("--")
            masked.append(_mask_value(item, hide, finish, name, is_secret or (follows_flag and not is_flag), names))
            follows_flag = "=" not in item and _is_secret_name(item) if is_flag else follows_flag
        return masked
    if is_secret and type(value) in (str, int) and value != "":
        return hide(str(value))
    return finish(_mask_text(value, hide, name, names)) if isinstance(value, str) else value


def _mask_text(text: str, hide: _Hide, name: str, names: str) -> str:
    assigned = re.fullmatch(r"([\w.]+key_env=)(.+)", text)
    if assigned or name.endswith("key_env"):  # it should name a variable, but a key is easily pasted in its place
        prefix, variable = assigned.groups() if assigned else ("", text)
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+\d?", variable):
            return prefix + hide(variable)
        hide(os.environ.get(variable, ""))
    text = _mask_urls(text, _is_secret_parameter, hide)
    for pattern in _OPTIONS[_KWARG_NAME if _KWARGS.match(text) else names]:
        text = _substitute(pattern, text, hide)
    return text


class _MaskedStream:
    """A _MaskedStream masks what is written to a text stream, and is that stream in all else."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(mask(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def mask_standard_streams() -> None:
    """Mask all that this process prints from now on, tracebacks and other libraries' messages included."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and not isinstance(stream, _MaskedStream):
            setattr(sys, name, _MaskedStream(stream))
