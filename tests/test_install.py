"""A wheel and a git install each run the demo from an empty folder, with nothing of the checkout in reach."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.real_model]
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # an environment with torch takes gigabytes


def install_and_run_demo(folder, requirement, *settings):
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    run(folder / "env/bin/pip", "install", "--constraint", ROOT / "constraints.txt", requirement, cwd=folder)
    (folder / "empty").mkdir()
    run(folder / "env/bin/reelrl", "demo", *settings, cwd=folder / "empty")
    return [json.loads(line) for line in (folder / "empty/runs/demo/metrics.jsonl").read_text().splitlines()]


def test_the_whole_demo_from_a_wheel(scratch):
    run("git", "clone", ROOT, "source", cwd=scratch)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=scratch)
    shutil.rmtree(scratch / "source")
    (wheel,) = scratch.glob("*.whl")
    before, *_, after = install_and_run_demo(scratch, f"{wheel}[train]")
    for key in ("val/accuracy/image", "val/accuracy/video"):
        assert after[key] >= max(0.65, before[key] + 0.15)


def test_a_step_of_the_demo_from_git(scratch):
    (step,) = install_and_run_demo(
        scratch, f"reelrl[train] @ git+{ROOT.as_uri()}", "train.steps=1", "train.test_freq=0"
    )
    assert step["grad_norm"] > 0
