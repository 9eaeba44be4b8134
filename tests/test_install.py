"""A wheel and a git install each run the demo from an empty folder, with nothing of the checkout in reach."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from releases import git, run

pytestmark = [pytest.mark.slow, pytest.mark.real_model]
ROOT = Path(__file__).parents[1]


def test_installs(scratch):
    def installed(command, *arguments, cwd=scratch, code=0):
        alone = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return run(scratch / "env/bin" / command, *arguments, cwd=cwd, code=code, env=alone)

    git(scratch, "clone", ROOT, "source")
    run(sys.executable, "-m", "venv", "env", cwd=scratch)
    installed("pip", "wheel", "--no-deps", "./source")
    shutil.rmtree(scratch / "source")
    (wheel,) = scratch.glob("*.whl")
    (scratch / "verl.sh").write_text("python3 -m verl.trainer.main_ppo trainer.nnodes=1")

    url = f"git+file://localhost{ROOT}"  # older pips refuse one without a host
    for name, requirement in {"wheel": wheel, "git": f"reelrl @ {url}"}.items():
        installed("pip", "uninstall", "--yes", "reelrl")
        installed("pip", "install", requirement)
        assert "OK" in installed("reelrl", "release", "verify", ROOT), name
        assert "a model needs torch" in installed("reelrl", "demo", code=2)
        assert "advantage: ppo" in installed("reelrl", "from-verl", scratch / "verl.sh")

    for name, requirement in {"wheel": f"{wheel}[train]", "git": f"reelrl[train] @ {url}"}.items():
        installed("pip", "uninstall", "--yes", "reelrl")
        installed("pip", "install", "--constraint", ROOT / "constraints.txt", requirement)
        (scratch / name).mkdir()
        installed("reelrl", "demo", "train.steps=1", "train.test_freq=0", "train.save_freq=0", cwd=scratch / name)
        assert json.loads((scratch / name / "runs/demo/metrics.jsonl").read_text())["grad_norm"] > 0
