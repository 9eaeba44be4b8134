"""The commands in the grounding example's README, on a tiny model and on SmolVLM2-256M."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reelrl import box_iou
from reelrl.cli import app
from runs import lines

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.repository


@pytest.fixture
def follow_readme(tmp_path, monkeypatch):
    """From further arguments for each command, by its second word, to the example's folder of runs."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def follow(more):
        commands = re.search(r"```sh\n(.*?)```", Path("examples/grounding/README.md").read_text(), re.S)[1]
        for program, name, *arguments in map(shlex.split, commands.splitlines()):
            arguments = [name, *arguments, *more.get(Path(name).name, [])]
            if program == "python":
                subprocess.run([sys.executable, *arguments], check=True)
            else:
                assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
        return tmp_path / "runs/grounding"

    return follow


@pytest.mark.slow
def test_the_example_runs_on_a_tiny_model(follow_readme, model_folder):
    small = ["model.trainable=null", "model.dtype=float32", "data.image.max_pixels=4096", "train.prompts_per_step=4"]
    small += ["model.device=cpu", "train.warmup_steps=0"]
    folder = follow_readme(
        {
            "draw.py": ["--train", "4", "--val", "4"],
            "sft": [*small, f"model.path={model_folder('smolvlm')}", "train.steps=60", "train.lr=1e-2"],
            "train": [*small, "train.steps=1"],
        }
    )
    train, val = (lines(folder / f"data/{split}.jsonl") for split in ("train", "val"))
    assert len({row["answer"] for row in train + val}) == 8
    groups = lines(folder / "rl/trajectories/train_000001.jsonl")
    scores = [
        (e["reward"]["value"], box_iou(e["text"], group["answer"])) for group in groups for e in group["episodes"]
    ]
    assert all(ours == expected for ours, expected in scores) and max(scores)[0] > 0
    assert lines(folder / "rl/metrics.jsonl")[-1]["grad_norm"] > 0


@pytest.mark.learning
@pytest.mark.real_model
def test_rl_raises_the_held_out_iou_over_the_sft_start(follow_readme):
    before, *steps, after = lines(follow_readme({}) / "rl/metrics.jsonl")
    assert after["val/accuracy"] >= max(0.4, before["val/accuracy"] + 0.15)  # no fixed box reaches 0.4
    assert min(step["response_length"] for step in steps) >= 15
