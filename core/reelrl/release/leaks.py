"""Find what should not leave the author's machine: secrets, and paths that exist only there."""

import re
from collections.abc import Iterator
from pathlib import Path

from reelrl.release.tree import matches

MAX_SCANNED = 32 << 20
_SECRET_NAMES = (".env", ".env.*", ".netrc", ".pypirc", ".git-credentials", "id_rsa", "id_ecdsa", "id_ed25519", "*.p12")
_EXAMPLES = ("*.example", "*.sample", "*.template")
_SECRETS = {
    "a Hugging Face token": rb"\bhf_[A-Za-z0-9]{30,}\b",
    "an AWS key": rb"\b(?:AKIA|ASIA)(?![A-Z0-9]*EXAMPLE)[A-Z0-9]{16}\b",
    "a GitHub token": rb"\b(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{40,})",
    "an API key": rb"\b(?:sk-(?=[\w-]*\d)[\w-]{32,}|xox[abpr]-[\w-]{20,}|AIza[\w-]{35})",
    "a private key": rb"-----BEGIN [A-Z ]*PRIVATE KEY",
    "a password in a URL": rb"://[\w.-]+:(?=[^@\s]*\d)[\w%+=.-]{8,}@",
    # A literal with letters and digits, also as a shell's default value.
    "a key or password": (
        rb"(?:_TOKEN|(?i:api_?key|secret(?:_access)?(?:_key)?|(?:access|auth|api)_token|password))"
        rb"[\"']?\s*(?::-|[:=])\s*[\"']?"
        rb"(?=[\w/+-]*\d\D+\d)(?=[\w/+-]*[A-Za-z])[A-Za-z0-9/+-]{20,}(?![\w.(])"
    ),
}
_SECRET = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SECRETS.values()))
_ABSOLUTE = re.compile(r"(?:(?<![\w.$})\]/:*~-])|(?<=:-))/(?!(?:usr|bin|sbin|dev|proc|sys|etc|tmp)/)[\w.-]+/[\w./-]+")


def find_secret(path: str, source: Path) -> str | None:
    """Return where the file holds a secret and of what kind, or None. The secret itself is never quoted."""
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
    return None


def absolute_paths(path: str, source: Path) -> Iterator[str]:
    """Yield a warning for each line of a script that has a machine-specific absolute path."""
    for number, line in enumerate(source.read_text(errors="replace").splitlines(), 1):
        if not line.lstrip().startswith("#") and (found := _ABSOLUTE.search(line)):
            yield f"{path} line {number} has the absolute path {found[0]}, which a recipient may not have"
