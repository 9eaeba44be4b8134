"""Runs that the five commands of commit f2df7a5 stored still resume under their own settings."""

import json
import os
import sys
from pathlib import Path

import pytest

from arms import ARMS
from reelrl.distributed.layout import torchrun_on_this_node
from releases import git, run
from runs import lines, status

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.exhaustive, pytest.mark.repository]


@pytest.mark.parametrize("arm", ARMS)
def test_an_old_commands_run_resumes_by_its_folder(arm, model_folder, tmp_path):
    git(tmp_path, "clone", "--no-checkout", ROOT, old := tmp_path / "old")
    git(old, "checkout", "f2df7a5")
    today = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "TEST_FREQ": "0", "SAVE_FREQ": "5"}
    today |= {"MODEL_PATH": str(model_folder("smolvlm")), "GLOO_SOCKET_IFNAME": "lo"}
    small = ["compress.activations.rank=16", "train.prompts_per_step=2", "rollout.samples=4", "train.lr=1e-3"]
    small += [f"reward.function={ROOT}/tests/support/toy_rewards.py:letters", "reward.routes={shapes/*: function}"]
    small += [f"run.dir={tmp_path}/run", "run.skip_checks=[release]", "train.steps=8", "train.keep_checkpoints=0"]
    run("bash", f"commands/{arm}.sh", *small, cwd=old, env=today | {"PYTHONPATH": str(old / "core")})
    expected = lines(tmp_path / "run/metrics.jsonl")
    (tmp_path / "run/checkpoints/global_step_8").rename(tmp_path / "step_8")  # as if it had been killed after step 5
    record = json.loads((tmp_path / "run/run.json").read_text())
    (tmp_path / "run/run.json").write_text(json.dumps(record | {"status": "running"}))

    refusal = run("bash", ROOT / f"commands/{arm}.sh", *small, cwd=old, env=today, code=2)
    assert f"resume it under its own settings with `reelrl train {tmp_path}/run`" in refusal
    ranks = torchrun_on_this_node(2)
    run(sys.executable, *ranks, "-m", "reelrl", "train", tmp_path / "run", cwd=old, env=today)
    found = lines(tmp_path / "run/metrics.jsonl")
    assert status(tmp_path / "run") == "finished" and found[:5] == expected[:5] and len(found) == 8
    counts = [key for key in expected[-1] if key.startswith(("anchor/", "merger/", "comm/bytes_dense"))]
    assert {key: found[-1][key] for key in counts} == {key: expected[-1][key] for key in counts}
    assert found[-1]["grad_norm"] > 0
