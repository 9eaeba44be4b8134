"""Harbor tasks that are written for a test, and a tiny model that speaks terminus-2's format."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from sandboxes import installed

SAMPLES = Path(__file__).parents[2] / "examples" / "harbor" / "tasks"
REWARD = "/logs/verifier/reward.txt"
CHECK = f"if [ -f /app/done ]; then echo 1; else echo 0; fi > {REWARD}"


@pytest.fixture
def harbor(monkeypatch, tmp_path):
    """Require Harbor, and return a mark that all processes which the test starts have in their environment."""
    installed(Path(sys.prefix, "harbor/bin/harbor"), "Harbor")
    monkeypatch.setenv("TEST_MARK", mark := f"mark-{os.getpid()}-{tmp_path.name}")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    return mark


def write_task(folder, solve="touch /app/done", test=CHECK, instruction="Make the file done.", config="", run=""):
    files = {
        "instruction.md": instruction,
        "task.toml": config,
        "environment/Dockerfile": "FROM debian:bookworm-slim\nWORKDIR /app\n" + f"RUN {run}\n" * bool(run),
        "solution/solve.sh": f"#!/bin/bash\n{solve}\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def reply(*keystrokes):
    commands = [{"keystrokes": keys + "\n", "duration": 0.3} for keys in keystrokes]
    return json.dumps({"analysis": "", "plan": "", "commands": commands})


def agent_model(folder):
    """Save a tiny Qwen3-VL of whose tokens half are whole replies. Half of those solve `write_task`'s task."""
    import tiny

    replies = [reply(f"touch {name} # {n}") for n in range(130) for name in ("done", "other")]
    return tiny.build("qwen3_vl+tools", folder, calls=replies, max_position_embeddings=16384)


def processes(mark):
    """Return the ids of the processes that have this text in their command or their environment, but for our own."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (path / "cmdline").read_bytes() + (path / "environ").read_bytes():
                found.append(int(path.name))
    return sorted(set(found) - {os.getpid()})
