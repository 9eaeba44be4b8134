"""Read SHA256SUMS in every format that `sha256sum` and similar tools write, and write it in the standard one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from reelrl.files import text_encoding
from reelrl.release.apply_fixes import stays_inside

SUMS, SIGNATURE = "SHA256SUMS", "SHA256SUMS.sig"
_HEX = r"(?P<digest>[0-9a-fA-F]{64})"
_PLAIN = re.compile(rf"[ \t]*(?P<escaped>\\)?{_HEX}[ \t][ *]?(?P<name>.+)", re.S)
_TAGGED = re.compile(rf"[ \t]*(?P<escaped>\\)?SHA2?-?256 ?\((?P<name>.+)\) ?= ?{_HEX}", re.S)
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
_UNESCAPES = {escaped: plain for plain, escaped in _ESCAPES.items()}


@dataclass
class ParsedChecksums:
    """ParsedChecksums holds the digests by path, and a message for each line that could not be parsed."""

    digests: dict[str, str] = field(default_factory=dict)
    malformed: list[str] = field(default_factory=list)


def parse_sums(content: bytes) -> ParsedChecksums:
    """Parse a SHA256SUMS file. Bad lines are collected instead of raised, so that the rest can be checked."""
    encoding = text_encoding(content)  # Windows PowerShell redirects into UTF-16
    # A file name need not be valid UTF-8, and surrogateescape keeps its bytes.
    text = content.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    lines = text.split("\0") if text.endswith("\0") else [line.removesuffix("\r") for line in text.split("\n")]
    sums = ParsedChecksums()
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith("#"):
            try:
                name, digest = _parse_line(line)
                if name in sums.digests:
                    raise ValueError("the file is listed twice")
                sums.digests[name] = digest
            except ValueError as error:
                sums.malformed.append(f"{SUMS} line {number}: {error}: {line[:200]!r}")
    if not sums.digests and not sums.malformed:
        sums.malformed.append(f"{SUMS} lists no files")
    return sums


def _parse_line(line: str) -> tuple[str, str]:
    if not (match := _PLAIN.fullmatch(line) or _TAGGED.fullmatch(line)):
        raise ValueError("not a SHA-256 digest and a name")
    name = match["name"]
    if match["escaped"]:
        if not set(re.findall(r"\\.?", name)) <= _UNESCAPES.keys():
            raise ValueError("an unknown escape")
        name = re.sub(r"\\.", lambda escape: _UNESCAPES[escape[0]], name)
    if "./" in name or "//" in name:  # as `find .` writes them
        name = re.sub(r"(?<![^/])(\./+)+|(?<=/)/+", "", name)
    if not stays_inside(name):
        raise ValueError("the name leaves the folder")
    return name, match["digest"].lower()


def format_sums(digests: Mapping[str, str]) -> bytes:
    """Return the bytes that `sha256sum` would print for these files in sorted order."""
    lines = []
    for name in sorted(digests):
        escaped = name.translate(str.maketrans(_ESCAPES))
        lines.append("\\" * (escaped != name) + f"{digests[name]}  {escaped}\n")
    return "".join(lines).encode("utf-8", "surrogateescape")
