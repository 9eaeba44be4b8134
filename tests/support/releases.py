"""Small source trees and releases, and the commands that work on them."""

import json
import subprocess
import sys
from pathlib import Path

from reelrl.data.inventory import check_data, select_data
from reelrl.release import apply_fixes, pack, verify

PATCHER = Path(apply_fixes.__file__)
TRAINER = {
    "README.md": "# Another trainer\n",
    "trainer/__init__.py": "",
    "trainer/loss.py": "def loss():\n    return 1\n",
    "run.py": "from trainer.loss import loss\nprint('loss', loss())\n",
    "commands/launch.sh": '#!/bin/sh\ncd "$(dirname "$0")/.." && exec python3 run.py\n',
    "data/rows.jsonl": "{}\n",
}


def write_tree(root, files):
    """Content that starts with #! is made executable."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        content = content.encode() if isinstance(content, str) else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
        (root / name).chmod(0o755 if content.startswith(b"#!") else 0o644)
    return root


def snapshot(root, skip=()):
    """Each file's bytes and whether it is executable, and each folder."""
    return {
        str(path.relative_to(root)): (path.read_bytes(), bool(path.stat().st_mode & 0o100)) if path.is_file() else None
        for path in root.rglob("*")
        if path.relative_to(root).parts[0] not in skip
    }


def packed(source, out, **options):
    pack.pack(source, out, select_data=select_data, check_meaning=check_data, **options)
    return out


def checked(root, **options):
    return verify.verify(root, check_data, **options)


def faults(root, **options):
    report = checked(root, **options)
    found = {kind: getattr(report, kind) for kind in ("changed", "missing", "extra", "malformed")}
    assert report.ok == (not any(found.values()))
    return {kind: paths for kind, paths in found.items() if paths}


def flip(path, position=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def run(*command, cwd=None, code=0, **options):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout + result.stderr


def reelrl(*arguments, **options):
    return run(sys.executable, "-m", "reelrl", *arguments, **options)


def git(root, *arguments):
    return run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *arguments, cwd=root).strip()


def commands_in(document):
    """The lines of its `sh` blocks, as one script."""
    return "".join(block.partition("```")[0] for block in document.read_text().split("```sh\n")[1:])
