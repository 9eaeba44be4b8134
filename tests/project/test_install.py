"""A wheel and a git install each run from an empty folder, with nothing of the checkout in reach."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from releases import git, run

pytestmark = [pytest.mark.slow, pytest.mark.real_model]
ROOT = Path(__file__).parents[2]
URL = f"git+file://localhost{ROOT}"  # older pips refuse one without a host


@pytest.fixture
def installed(scratch):
    """Runs a command of a new environment."""

    def call(command, *arguments, cwd=scratch, code=0):
        alone = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return run(scratch / "env/bin" / command, *arguments, cwd=cwd, code=code, env=alone)

    run(sys.executable, "-m", "venv", "env", cwd=scratch)
    return call


@pytest.fixture
def wheel(scratch, installed):
    git(scratch, "clone", ROOT, "source")
    installed("pip", "wheel", "--no-deps", "./source")
    shutil.rmtree(scratch / "source")
    (built,) = scratch.glob("*.whl")
    return built


def demo_gradient(installed, folder):
    folder.mkdir()
    installed("reelrl", "demo", "train.steps=1", "train.test_freq=0", "train.save_freq=0", cwd=folder)
    assert "Gradient bytes sent" in (folder / "runs/demo/report.html").read_text()
    return json.loads((folder / "runs/demo/metrics.jsonl").read_text())["grad_norm"]


def test_base_installs(scratch, installed, wheel):
    (scratch / "verl.sh").write_text("python3 -m verl.trainer.main_ppo trainer.nnodes=1")
    for requirement in (f"reelrl @ {URL}", wheel):
        installed("pip", "uninstall", "--yes", "reelrl")
        installed("pip", "install", requirement)
        assert "OK" in installed("reelrl", "release", "verify", ROOT), requirement
        assert "a model needs torch" in installed("reelrl", "demo", code=2)
        assert "advantage: ppo" in installed("reelrl", "from-verl", scratch / "verl.sh")

    # With our torch the wheel trains, so it holds all the files that the demo reads.
    (packages,) = scratch.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in installed("python", "-c", "import reelrl; print(reelrl.__file__)")
    assert demo_gradient(installed, scratch / "wheel") > 0


@pytest.mark.exhaustive
def test_installs_with_the_train_extra(scratch, installed, wheel):
    for name, requirement in {"wheel": f"{wheel}[train]", "git": f"reelrl[train] @ {URL}"}.items():
        installed("pip", "uninstall", "--yes", "reelrl")
        installed("pip", "install", "--constraint", ROOT / "constraints.txt", requirement)
        assert demo_gradient(installed, scratch / name) > 0
