"""Mask the runs, checkpoints, verdicts and reports that go into a release, whichever reelrl wrote them."""

import logging
import posixpath
from collections.abc import Iterable
from pathlib import Path

from reelrl.config.masked import masked_content, remember_recorded_secrets
from reelrl.files import file_digest
from reelrl.release.tree import matches

_RECORDS = ("run.json", "state.json")
_RUN_FILES = ("config.yaml", "train.log", "trajectories/*.jsonl", "eval/*.jsonl", "servers/*.log", "wandb/*.json")
_ANYWHERE = (*_RECORDS, "verdict.json", "verdict.md", "report*.html")
log = logging.getLogger(__name__)


def mask_records(files: dict[str, Path], scratch: Path) -> tuple[dict[str, Path], set[str]]:
    """Return masked copies, under `scratch`, of the records in `files` that hold secrets, and those secrets.

    Source is left alone, because changing it would change what it does.
    """
    files = {path: source for path, source in files.items() if source.is_file()}
    records = [source for path, source in files.items() if posixpath.basename(path) in _RECORDS]
    secrets = {secret for source in records for secret in remember_recorded_secrets(source)}
    runs = {posixpath.dirname(path) for path in files if posixpath.basename(path) == "run.json"}
    copies: dict[str, Path] = {}
    for path, source in files.items():
        if _is_record(path, runs) and (content := masked_content(source)) != source.read_bytes():
            copies[path] = _write(scratch / path, content)
    if copies:
        log.warning(f"{min(copies)} holds a secret, which is masked in the release; the file itself is unchanged")
    for path in (path for path in files if copies and posixpath.basename(path) == "index.json"):  # a bundle's digests
        content = original = files[path].read_bytes()
        for name in (name for name in list(copies) if name.startswith(posixpath.dirname(path))):
            content = content.replace(file_digest(files[name]).encode(), file_digest(copies[name]).encode())
        if content != original:
            copies[path] = _write(scratch / path, content)
    return copies, secrets


def _is_record(path: str, runs: Iterable[str]) -> bool:
    in_runs = (path.removeprefix(f"{run}/") for run in runs if path.startswith(f"{run}/"))
    return matches(posixpath.basename(path), _ANYWHERE) or any(matches(inner, _RUN_FILES) for inner in in_runs)


def _write(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
