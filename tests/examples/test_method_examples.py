"""Each example trains a tiny model from its own settings, and its trajectories show what the method promises."""

import ast
import json
import re
import string
from pathlib import Path

import numpy as np
import pytest

import reelrl
from runs import lines
from samples import noise, row, write_rows

ROOT = Path(__file__).parents[2]
PUBLIC = {"reelrl": reelrl, "reelrl.advantages": reelrl.advantages, "reelrl.losses": reelrl.losses}
SHORT = ["train.steps=1", "rollout.max_new_tokens=6", "eval.max_new_tokens=6", "tools.describe=false"]


@pytest.fixture
def train_example(run_arguments, monkeypatch):
    """From an example's name and further layers to its metrics and its first step's groups."""
    monkeypatch.chdir(ROOT)

    def train(name, *layers, model="qwen3_vl+tools", **functions):
        example = [*run_arguments(name, model=model), f"examples/{name}/settings.yaml"]
        run = reelrl.train(*example, *SHORT, "tools.unit=thousandths", *layers, **functions)
        return run, lines(run.dir / "trajectories/train_000001.jsonl")

    return train


class CountingLoss:
    """The default loss, which counts the model's tokens that reach it. A trial at start-up has made-up ones."""

    tokens = 0

    def __call__(self, logprobs, inputs):
        self.tokens += 0 if logprobs.is_leaf else len(logprobs)
        return reelrl.losses.clipped(logprobs, inputs)


def standardized(rewards):
    return (np.array(rewards) - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-6)


def private_names(source):
    """The dotted names from reelrl that the source imports or uses, and that are not public."""
    used = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and (ast.unparse(node.value) in PUBLIC or node.attr.startswith("_")):
            used.add(f"{ast.unparse(node.value) if ast.unparse(node.value) in PUBLIC else 'reelrl'}.{node.attr}")
    public = {f"{name}.{member}" for name, module in PUBLIC.items() for member in module.__all__}
    return {name for name in used if name.startswith("reelrl.")} - public


def test_the_examples_use_only_public_names():
    bad = "import reelrl.jobs\nfrom reelrl.types import Span\nreelrl.rollout\nsession._tokens\nreelrl.losses.gspo"
    assert private_names(bad) == {"reelrl.jobs", "reelrl.types.Span", "reelrl.rollout", "reelrl._tokens"}
    found = {path.name: private_names(path.read_text()) for path in ROOT.glob("examples/**/*.py")}
    assert found.keys() >= {"t_grpo.py", "deepeyes.py", "mini_o3.py"} and not any(found.values())


def test_t_grpo_is_under_80_lines_with_its_settings():
    files = [*ROOT.glob("examples/t_grpo/*.py"), *ROOT.glob("examples/t_grpo/*.yaml")]
    assert 0 < sum(len(path.read_text().splitlines()) for path in files) < 80


@pytest.mark.slow
def test_t_grpo_pays_its_bonuses_and_does_not_train_on_shuffled_frames(train_example):
    def reward(solution_str):  # graded, so that a bonus changes the standardized rewards
        right = float(sum(solution_str.encode()) % 3 == 0)
        return {"score": right + len(set(solution_str)) / 20, "acc": right}

    lengths = {"objective.advantage_kwargs": {"min_length": 3, "max_length": 6}, "train.prompts_per_step": 12}
    run, groups = train_example("t_grpo", lengths, reward=reward, loss=(trained := CountingLoss()))
    helped, paid_for_length = [], set()
    for group in groups:
        marks = [episode["reward"]["parts"]["shuffled"] for episode in group["episodes"]]
        assert marks == [0, 0, group["modality"] == "video"] * 4
        ordered, shuffled = ([e for e, mark in zip(group["episodes"], marks, strict=True) if mark == n] for n in (0, 1))
        # A prompt is recorded only where it differs from the group's. With equal ids, the pixels do.
        assert all(episode["prompt_ids"] == group["prompt_ids"] and not episode["advantage"] for episode in shuffled)
        assert not any("prompt_ids" in episode for episode in ordered)
        right = np.array([episode["reward"]["accuracy"] for episode in ordered])
        rewards = np.array([episode["reward"]["value"] for episode in ordered])
        if shuffled:
            helped.append(right.mean() >= 0.8 * np.mean([episode["reward"]["accuracy"] for episode in shuffled]))
            rewards += 0.3 * right * helped[-1]
        in_range = np.array([len(episode["ids"]) >= 3 for episode in ordered])
        paid_for_length |= set(in_range[right > 0])
        rewards += 0.2 * right * in_range * (right.sum() > 1)
        assert [episode["advantage"] for episode in ordered] == pytest.approx(standardized(rewards), abs=1e-6)
    assert set(helped) == paid_for_length == {True, False}
    assert run.metrics[0]["advantage/order_helped"] == pytest.approx(np.mean(helped))
    unshuffled = [e for group in groups for e in group["episodes"] if not e["reward"]["parts"]["shuffled"]]
    assert trained.tokens == sum(len(episode["ids"]) for episode in unshuffled) and run.metrics[0]["grad_norm"] > 0


@pytest.mark.slow
def test_deepeyes_pays_for_a_zoom_only_beside_a_right_answer(train_example, tmp_path):
    answers = list(string.ascii_lowercase + string.digits)  # a random model's last token is often one of these
    rows = [row(f"<image>Picture {n}?", [noise(64, 64, n)], answer=answers) for n in range(4)]
    data = write_rows(tmp_path / "rows.parquet", rows)
    _, groups = train_example("deepeyes", f"data.train={data}", "rollout.samples=48", "rollout.max_new_tokens=1")
    scores = {}
    for episode in (episode for group in groups for episode in group["episodes"]):
        calls = [call["error"] is None for call in episode["calls"]]
        kind = "zoomed" if any(calls) else "failed" if calls else "no call"
        scores.setdefault((episode["reward"]["accuracy"], kind), set()).add(episode["reward"]["value"])
    assert scores == {(0, kind): {0} for kind in ("zoomed", "failed", "no call")} | {
        (1, "zoomed"): {2.0},
        (1, "failed"): {0.8},
        (1, "no call"): {0.8},
    }


@pytest.mark.slow
def test_mini_o3_masks_episodes_that_ran_out_of_turns_and_validates_with_more(train_example, mixed_shard):
    trained, turns = CountingLoss(), ["rollout.max_turns=2", "eval.max_turns=4", "eval.temperature=1", "eval.samples=2"]
    run, groups = train_example("mini_o3", *turns, f"data.val={mixed_shard}", "train.test_freq=1", loss=trained)
    episodes = [episode for group in groups for episode in group["episodes"]]
    finished = [episode for episode in episodes if episode["stop_reason"] != "turns"]
    assert 0 < len(finished) < len(episodes) and trained.tokens == sum(sum(episode["mask"]) for episode in finished)
    assert run.metrics[-1]["advantage/masked"] == pytest.approx(1 - len(finished) / len(episodes))
    for group in groups:
        expected = standardized([episode["reward"]["value"] for episode in group["episodes"]])
        for episode, advantage in zip(group["episodes"], expected, strict=True):
            assert (episode["advantage"] or 0) == pytest.approx(advantage * (episode in finished), abs=1e-6)
    validated = [e for group in lines(run.dir / "trajectories/val_000001.jsonl") for e in group["episodes"]]
    assert [max(len(episode["observations"]) + 1 for episode in each) for each in (episodes, validated)] == [2, 4]


@pytest.mark.slow
@pytest.mark.repository
@pytest.mark.parametrize("name", ["t_grpo", "deepeyes", "mini_o3"])
def test_the_readmes_command_passes_the_checks_of_its_settings_and_data(name):
    from releases import reelrl_in_process

    arguments = re.search(r"^reelrl train (.*)", (ROOT / "examples" / name / "README.md").read_text(), re.M)[1].split()
    found = reelrl_in_process("preflight", *arguments, "--only", "settings", "--only", "data", cwd=ROOT)
    assert "rows read" in found and json.loads(reelrl_in_process("train", *arguments, "--dry-run", cwd=ROOT))
