"""These helpers build small source trees and releases, and run commands on them."""

import io
import json
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from reelrl import cli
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
    """Write the files under `root`, and make those that start with #! executable."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        content = content.encode() if isinstance(content, str) else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
        (root / name).chmod(0o755 if content.startswith(b"#!") else 0o644)
    return root


def snapshot(root, skip=()):
    """Return each file's bytes and executable bit by path, with None for each folder."""
    return {
        str(path.relative_to(root)): (path.read_bytes(), bool(path.stat().st_mode & 0o100)) if path.is_file() else None
        for path in root.rglob("*")
        if path.relative_to(root).parts[0] not in skip
    }


def packed(source, out, **options):
    pack.pack(source, out, select_data=select_data, check_data=check_data, **options)
    return out


def checked(root, **options):
    return verify.verify(root, check_data, **options)


def faults(root, **options):
    """Verify a folder, and return the kinds of problem that it has with their paths."""
    report = checked(root, **options)
    found = {kind: getattr(report, kind) for kind in ("changed", "missing", "extra", "malformed")}
    assert report.ok == (not any(found.values()))
    return {kind: paths for kind, paths in found.items() if paths}


def flip(path, position=0):
    """Flip one bit of the file."""
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def run(*command, cwd=None, code=0, **options):
    """Run a command, check its exit code and that it printed no traceback, and return its output."""
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, **options)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout + result.stderr


def reelrl(*arguments, **options):
    """Run the command in a new process, check its exit code, and return all that it printed."""
    return run(sys.executable, "-m", "reelrl", *arguments, **options)


def reelrl_in_process(*arguments, cwd=".", code=0):
    """Do what `reelrl` does in this process, which saves the half second that Python takes to start."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["reelrl", *map(str, arguments)]),
        patch.dict(os.environ),
        chdir(cwd),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        cli.main()
    output = out.getvalue() + err.getvalue()
    assert stopped.value.code == code, output
    return output


def git(root, *arguments):
    return run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *arguments, cwd=root).strip()


def commands_in(document):
    """Return the `sh` blocks of a Markdown file as one script."""
    return "".join(block.partition("```")[0] for block in document.read_text().split("```sh\n")[1:])
