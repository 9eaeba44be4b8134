"""The examples in docs/coming-from.md run as they are written, on a tiny model."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from environments import free_port, wait_for
from runs import lines, train

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.repository, pytest.mark.slow]


def test_the_reward_the_tool_and_the_environment(model_folder, tmp_path, monkeypatch):
    text = (ROOT / "docs/coming-from.md").read_text().partition("## A reward, a tool")[2]
    text = text.replace("8000", str(port := free_port()))
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.S):
        (tmp_path / name).write_text(code)
    for name in ("commands", "data"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    small = [f"model.path={model_folder('qwen3_vl')}", "model.device=cpu", "train.steps=1", "train.test_freq=0"]
    small += ["train.prompts_per_step=3", "rollout.samples=4"]
    with subprocess.Popen([sys.executable, "-m", *re.search(r"uvicorn [^&]*", text)[0].split()]) as game:
        try:
            wait_for(game, port)
            commands = re.findall(r"^reelrl train (.*)", text, re.M)
            (reward,), (tool,), (played,) = (train([*shlex.split(command), *small]) for command in commands)
        finally:
            game.terminate()
    assert reward["reward/part/function/acc"] == 0 > reward["reward/mean"] and tool["tools/turns"] == 1
    assert played["tools/calls"] > 12 and played["reward/errors"] == 0
    (group, *_) = lines(tmp_path / "runs/reelrl/game/trajectories/train_000001.jsonl")
    assert group["question"].startswith("Guess my number")
