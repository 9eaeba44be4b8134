"""`reelrl reproduce --steps` replays a few steps from a shipped checkpoint, and finds what was altered."""

import json
import os
import shutil
from pathlib import Path

import pytest

from reelrl.errors import InputError
from reelrl.evidence.audit import Audit, parse_steps
from reelrl.evidence.recorded import RecordedRun
from releases import reelrl, reelrl_in_process, write_tree
from samples import mixed_rows, write_rows

ROOT = Path(__file__).parents[2]
SETTINGS = """
model: {path: checkpoints/sft, device: cpu}
data: {train: data/rows.parquet, image: {max_pixels: 16384}, video: {max_pixels: 4096}}
reward: {function: "rewards.py:letters", workers: 1}
rollout: {samples: 4, max_new_tokens: 6}
train: {steps: 5, prompts_per_step: 4, lr: 1e-3, schedule: cosine, save_freq: 2, keep_checkpoints: 0}
run: {dir: runs/a}
"""


def change_line(path, number, change):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    change(lines[number])
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.slow
@pytest.mark.repository
def test_an_audit_replays_only_its_steps_and_finds_one_altered_reward(model_folder, tmp_path):
    files = {"commands/a.yaml": SETTINGS, "release.yaml": "checkpoints: [checkpoints/sft]"}
    author = write_tree(
        tmp_path / "author", files | {"rewards.py": (ROOT / "tests/support/toy_rewards.py").read_text()}
    )
    shutil.copytree(model_folder("qwen3_vl"), author / "checkpoints/sft")
    write_rows(author / "data/rows.parquet", [row for row in mixed_rows(tmp_path / "rows") if not row["videos"]])
    reelrl("train", "commands/a.yaml", cwd=author)
    assert "it has: 2, 4, 5" in reelrl_in_process("bundle", "runs/a", "--checkpoint", 3, cwd=author, code=2)
    reelrl_in_process("bundle", "runs/a", "--checkpoint", 2, cwd=author)
    trajectories = RecordedRun(author / "evidence/runs/a").folder.trajectory_path("train", 4)
    change_line(trajectories, 1, lambda line: line["episodes"][2]["reward"].update(value=0.987))
    reelrl_in_process("release", "pack", author, "--out", release := tmp_path / "release")

    options = ["reproduce", release, "--out", work := tmp_path / "work"]
    assert "ends at step 5" in reelrl_in_process(*options, "--steps", "5:6", code=2)
    output = reelrl(*options, "--steps", "3:4", "--yes", code=1, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "a: different\n  first at step 4, reward of question" in output and "sample 2: 0.987 ->" in output
    assert [f"step {n}/5" in output for n in range(1, 6)] == [False, False, True, True, False]

    def verdict():
        recorded = RecordedRun(author / "evidence/runs/a")
        return Audit(recorded, range(3, 4)).compare(RecordedRun(work / "runs/audited/3-4/a"))

    metrics = author / "evidence/runs/a/metrics.jsonl"
    assert verdict().result == "identical"
    change_line(metrics, 2, lambda line: line.update(grad_norm=line["grad_norm"] * (1 + 1e-5)))
    assert verdict().result == "within rounding"
    change_line(metrics, 2, lambda line: line.update({"reward/mean": line["reward/mean"] + 1e-5}))
    assert verdict().details[0].startswith("first at step 3, reward/mean")


@pytest.mark.parametrize("text", ["0:2", "3:2", "a:b", ":3", ""])
def test_bad_steps_are_refused(text):
    with pytest.raises(InputError, match="first and the last step"):
        parse_steps(text)
