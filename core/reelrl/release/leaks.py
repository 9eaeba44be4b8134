"""Find what should not leave the author's machine: secrets, and paths that exist only there."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from reelrl.masking import TOKEN_FORMATS
from reelrl.release.tree import matches

MAX_SCANNED = 32 << 20
_SECRET_NAMES = (".env", ".env.*", ".netrc", ".pypirc", ".git-credentials", "id_rsa", "id_ecdsa", "id_ed25519", "*.p12")
_EXAMPLES = ("*.example", "*.sample", "*.template")
_SECRETS = {
    **{kind: pattern.encode() for kind, pattern in TOKEN_FORMATS.items()},
    "a private key": rb"-----BEGIN [A-Z ]*PRIVATE KEY",
    "a password in a URL": rb"://[\w.-]+:(?=[^@\s]*\d)[\w%+=.-]{8,}@",
    "a key in an option": (
        rb"--[\w-]*(?:api-key|token|password)(?:=|[\"']?,? +[\"']?)(?=[\w/+-]*\d)[A-Za-z0-9][\w/+-]{11,}"
    ),
    # A literal with letters and digits, also as a shell's default value.
    "a key or password": (
        rb"(?:_TOKEN|(?i:api_?key|secret(?:_access)?(?:_key)?|(?:access|auth|api)_token|password))"
        rb"[\"']?\s*(?::-|[:=])\s*[\"']?"
        rb"(?=[\w/+-]*\d\D+\d)(?=[\w/+-]*[A-Za-z])[A-Za-z0-9/+-]{20,}(?![\w.(])"
    ),
}
_SECRET = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SECRETS.values()))
_ABSOLUTE = re.compile(r"(?:(?<![\w.$})\]/:*~-])|(?<=:-))/(?!(?:usr|bin|sbin|dev|proc|sys|etc|tmp)/)[\w.-]+/[\w./-]+")


def find_secret(path: str, source: Path, known: Iterable[str] = ()) -> str | None:
    """Return where the file holds a secret, `known` or not, and of what kind. The secret itself is never quoted."""
    if matches(source.name, _SECRET_NAMES) and not matches(source.name, _EXAMPLES):
        return f"{path} is a file for secrets"
    if source.stat().st_size > MAX_SCANNED:
        return None
    with source.open("rb") as file:
        if b"\0" in (start := file.read(4096)):  # binary data would give false matches
            return None
        content = start + file.read()
    if found := _SECRET.search(content):
        line = content.count(b"\n", 0, found.start()) + 1
        return f"{path} line {line} holds {list(_SECRETS)[(found.lastindex or 1) - 1]}"
    for start_of_secret in (place for secret in known if (place := content.find(secret.encode())) >= 0):
        line = content.count(b"\n", 0, start_of_secret) + 1
        return f"{path} line {line} holds a secret from a run's settings"
    return None


def absolute_paths(path: str, source: Path) -> Iterator[str]:
    """Yield a warning for each line of a script that has a machine-specific absolute path."""
    for number, line in enumerate(source.read_text(errors="replace").splitlines(), 1):
        if not line.lstrip().startswith("#") and (found := _ABSOLUTE.search(line)):
            yield f"{path} line {number} has the absolute path {found[0]}, which a recipient may not have"
