"""From an author's run, through the bundle and a packed release, to a recipient's `reelrl reproduce`."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from made_up_runs import answers, made_up
from reelrl.distributed.layout import torchrun_on_this_node
from reelrl.evidence.comparison import compare
from reelrl.evidence.recorded import RecordedRun
from releases import edit_json, reelrl, run, write_tree
from samples import mixed_rows, write_rows

ROOT = Path(__file__).parents[2]
SETTINGS = """
data: {image: {max_pixels: 16384}, video: {max_pixels: 4096}}
reward: {function: "rewards.py:letters", workers: 1}
rollout: {samples: 4, max_new_tokens: 6}
train: {steps: 2, prompts_per_step: 4, lr: 1e-3}
"""


@pytest.mark.slow
@pytest.mark.repository
def test_a_packed_release_repeats_its_run_and_notices_a_change(model_folder, hub, tmp_path):
    author = write_tree(
        tmp_path / "author",
        {
            "commands/tiny.yaml": SETTINGS,
            "release.yaml": "checkpoints: [checkpoints/sft]",
            ".gitignore": "runs/\n",
            "Makefile": "test-release:\n\ttouch tested\n",
        },
    )
    for name in ("core/reelrl", "commands", "tools"):
        shutil.copytree(ROOT / name, author / name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "tests/support/toy_rewards.py", author / "rewards.py")
    shutil.copytree(model_folder("qwen3_vl"), author / "checkpoints/sft")
    rows = write_rows(tmp_path / "rows/rows.parquet", mixed_rows(tmp_path / "rows"))
    reelrl("data", "import", rows, "--out", author / "data/own")
    variables = {"TRAIN_INDEX": "data/own", "NGPUS_PER_NODE": "1"}
    variables["VAL_INDEX"] = str(next((author / "data/own").rglob("*.parquet")).relative_to(author))
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    run("bash", "commands/1_dense.sh", "commands/tiny.yaml", cwd=author, env=environment | variables)
    reelrl("bundle", "runs/reelrl/1_dense", cwd=author)
    shutil.rmtree(author / "runs")
    reelrl("release", "pack", author, "--out", release := tmp_path / "release")
    shutil.rmtree(author)

    index = json.loads((release / "evidence/index.json").read_text())
    states = {artifact["name"]: artifact["availability"] for artifact in index["artifacts"]}
    assert states["evidence/report.html"] == states["model: checkpoints/sft"] == "present"
    assert states["1_dense: global_step_2/weights.safetensors"] == "reports only"
    assert not [path for path in release.glob("evidence/**/*.*") if f"{author}/" in path.read_text()]

    reelrl("release", "publish", release, "team/shapes", env=os.environ | {"HF_TOKEN": "made-up"})
    shutil.rmtree(release)

    def reproduce(*more, code=0):
        return reelrl(
            "reproduce", "team/shapes", "--out", tmp_path / "work", *more, code=code, env=environment, input=""
        )

    assert "did you mean train.steps" in reproduce("train.stpes=2", code=2) and "--run x" in reproduce("x", code=2)
    assert "holds other files" in reelrl("reproduce", "team/shapes", "--out", tmp_path, code=2)
    assert "bash commands/1_dense.sh commands/tiny.yaml" in reproduce(code=2) and not (tmp_path / "work/runs").exists()
    assert "1_dense: identical" in reproduce("--yes") and (tmp_path / "work/tested").exists()
    output = reproduce("--yes", "train.lr=2e-3", code=1)
    assert "run the tests: done before" in output and "1_dense: different\n  train.lr: 0.001 -> 0.002" in output


@pytest.mark.slow
def test_a_project_on_two_ranks_is_repeated_and_a_fix_that_changes_it_is_named(model_folder, tmp_path):
    files = {"tiny.yaml": SETTINGS, "release.yaml": "checkpoints: [checkpoints/sft]", ".gitignore": "runs/\n"}
    reward = "def letters(solution_str):\n    return len(set(solution_str)) / 10\n"
    author = write_tree(tmp_path / "author", files | {"rewards.py": reward})
    shutil.copytree(model_folder("qwen3_vl"), author / "checkpoints/sft")
    rows = write_rows(tmp_path / "rows/rows.parquet", mixed_rows(tmp_path / "rows"))
    reelrl("data", "import", rows, "--out", author / "data")
    settings = ["tiny.yaml", "model.path=checkpoints/sft", "data.train=data", "model.device=cpu", "run.dir=runs/two"]
    run(sys.executable, *torchrun_on_this_node(2), "-m", "reelrl", "train", *settings, cwd=author)
    reelrl("bundle", "runs/two", cwd=author)
    reelrl("release", "pack", author, "--out", release := tmp_path / "release")
    assert "Install the trainer" in (release / "TRANSFER.md").read_text()
    reproduce = ["reproduce", release, "--out", tmp_path / "work", "--yes"]
    assert "two: identical\n  every metric but time, in all 2 steps\n  the environment is the same" in reelrl(
        *reproduce
    )

    fixed = shutil.copytree(author, tmp_path / "fixed")
    (fixed / "rewards.py").write_text(reward.replace("/ 10", "+ 1"))
    trees = ["--before", author, "--after", fixed, "--fixes", release / "fixes"]
    reelrl("fixes", "new", "001-scale", *trees, "--description", "The reward was too small.")
    output = reelrl(*reproduce, code=1)
    assert "two: different" in output and "environment: the fix 001-scale changed rewards.py" in output


@pytest.mark.parametrize(("loss", "result"), [(0, "within noise"), (0.1, "different")])
def test_a_run_on_another_machine_is_judged_by_its_interval(tmp_path, loss, result):
    random = np.random.default_rng(0)
    hard = random.random(500)
    first, second = (
        made_up(tmp_path / name, {4: answers(random, hard, 0.8 - less)}) for name, less in (("a", 0), ("b", loss))
    )
    edit_json(second / "run.json", lambda record: record.update(versions={"torch": "3.0"}))
    found = compare(RecordedRun(first), RecordedRun(second))
    assert (found.result, found.environment) == (result, ["torch: None -> 3.0"])
