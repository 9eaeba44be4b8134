"""Each finding is raised by a real tiny run that has its fault, and by no curve of a healthy run."""

import json
import random
import re

import pytest

from reelrl.config import load_settings
from reelrl.config.load import FIELDS
from reelrl.monitor.findings import RULES, diagnose
from reelrl.monitor.status import open_run, read_status
from runs import train
from samples import row, write_rows

CALLS = ["rollout.max_turns=2", "tools.describe=false", "tools.unit=thousandths", "tools.use=[toy_tools:recall]"]
LEARNS = ["train.lr=2e-2", "rollout.samples=8", "train.save_freq=0"]
FAULTS = {  # the finding, the model, the settings that cause it, and a part of its message
    "tied": ("no_reward_signal", "llama", ["reward.function=toy_rewards:constant"], "in 8 of 8 groups"),
    "tied with KL": (
        "no_reward_signal",
        "llama",
        ["reward.function=toy_rewards:constant", "objective.kl_coef=0.1"],
        "KL term",
    ),
    "noise": ("answers_not_extracted", "llama", ["reward.function=null", "reward.routes={'*': numeric}"], "no answer"),
    "short limit": ("replies_cut", "llama", [], "rollout.max_new_tokens=6"),
    "high rate": (
        "entropy_collapse",
        "llama",
        [*LEARNS, "train.lr=1e-1", "train.steps=20", "reward.function=toy_rewards:half_letters"],
        "Lower train.lr",
    ),
    "paid by length": (
        "runaway_length",
        "qwen3_vl+tools",
        [*LEARNS, "train.steps=12", "rollout.max_new_tokens=24", "objective.advantage=test_findings:longer"],
        "the replies grew from",
    ),
    "paid for wrong answers": (
        "reward_without_accuracy",
        "llama",
        [*LEARNS, "train.steps=10", "reward.function=toy_rewards:letters_but_wrong"],
        "accuracy went from 0.00 to 0.00",
    ),
    "paid against the answer": (
        "accuracy_fell",
        "llama",
        [*LEARNS, "train.steps=14", "reward.function=toy_rewards:letters_are_wrong"],
        "the accuracy in training fell",
    ),
    "flat source": (
        "falls_behind",
        "llama",
        [*LEARNS, "train.steps=20", "reward.function=toy_rewards:flat_on_text"],
        "of source text went from 0.50 to 0.50",
    ),
    "lossy codec": (
        "sampler_drift",
        "llama",
        ["compress.activations.method=mask", "compress.activations.drop=0.9"],
        "compress.activations",
    ),
    "wrong tool names": (
        "tools_failing",
        "qwen3_vl+tools",
        [*CALLS, "train.steps=4"],
        "tool calls in steps 1 to 4 failed",
    ),
    "broken reward": (
        "rewards_failing",
        "llama",
        ["reward.function=toy_rewards:fails_on_text", "reward.max_error_rate=1"],
        "got no reward",
    ),
}
QUICK = ("tied", "noise")


def longer(group):
    lengths = [episode.response_length for episode in group.episodes]
    return [(length - sum(lengths) / len(lengths)) / max(lengths) for length in lengths]


@pytest.mark.parametrize("fault", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in FAULTS])
def test_a_real_run_with_the_fault_gets_the_finding(run_arguments, tmp_path, fault):
    name, model, settings, words = FAULTS[fault]
    rows = [row(f"Question {n}?", answer="7", source=("text", "other")[n % 2]) for n in range(12)]
    train(run_arguments("run", f"data.train={write_rows(tmp_path / 'rows.parquet', rows)}", *settings, model=model))
    found = {finding.id: finding.message for finding in read_status(open_run(tmp_path / "run")).findings}
    assert words in found.get(name, ""), (found, (tmp_path / "run/train.log").read_text())
    assert (tmp_path / "run/train.log").read_text().count(f" finding {name}: ") == 1
    named = re.findall(r"\b(?:data|env|model|objective|reward|rollout|tools|train)\.[\w.]*\w", found[name])
    assert named or name == "sampler_drift"
    assert set(named) <= FIELDS.keys()


def test_every_rule_has_a_real_run():
    assert {name for name, *_ in FAULTS.values()} == RULES.keys()


@pytest.mark.slow
def test_a_resumed_run_does_not_log_a_finding_again(run_arguments, tmp_path):
    for steps in (2, 5):
        train(run_arguments("run", "reward.function=toy_rewards:constant", f"train.steps={steps}"))
    assert (tmp_path / "run/train.log").read_text().count("finding no_reward_signal") == 1


def test_a_rule_that_fails_does_not_stop_the_run(run_arguments, tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "broken", lambda history: 1 / 0)
    assert train(run_arguments("run", "train.steps=2"))[-1]["step"] == 2
    assert "step 2 could not be checked for findings (division by zero)" in (tmp_path / "run/train.log").read_text()


def healthy(seed, steps=60):
    """Return noisy metrics of a run that learns images sooner than videos, and grows sure of itself as it does."""
    dice, lines = random.Random(seed), []
    for step in range(1, steps + 1):
        image, video = (min(0.95, 0.3 + step * rate) + dice.gauss(0, 0.04) for rate in (0.05, 0.02))
        accuracy = (image + video) / 2
        lines.append(
            {
                "step": step,
                "reward/mean": accuracy,
                "reward/accuracy": accuracy,
                "reward/mean/image": image,
                "reward/mean/video": video,
                "reward/no_answer": dice.uniform(0, 0.1) + 0.45 * 0.8**step,
                "entropy": max(0.02, 1 - accuracy),
                "response_length": 100 + 3 * step + dice.gauss(0, 10),
                "response_cut": dice.uniform(0, 0.1),
                "groups/sampled": 8,
                "groups/zero_variance": sum(dice.random() < min(0.7, accuracy) for _ in range(8)),
                "rollout/kl": dice.uniform(0, 0.003),
                "tools/calls": 40,
                "tools/errors": dice.randint(0, 4),
            }
        )
    return lines


def ids(lines, *settings):
    return [finding.id for finding in diagnose(load_settings(settings), lines)]


def test_a_healthy_run_has_no_finding_at_any_step():
    settings = load_settings()
    for lines in map(healthy, range(10)):
        assert [finding for end in range(len(lines)) for finding in diagnose(settings, lines[:end])] == []


def test_a_model_that_grows_sure_while_its_noisy_reward_rises_has_not_collapsed():
    """These are the first 15 steps of SmolVLM2-256M on the sample, in a run that ended at an accuracy of 0.95."""
    rewards = [0.08, 0.32, 0.43, 0.31, 0.35, 0.43, 0.6, 0.64, 0.7, 0.57, 0.8, 0.59, 0.85, 0.73, 0.85]
    entropies = [2.26, 1.66, 1.72, 1.45, 0.89, 0.48, 0.53, 0.53, 0.36, 0.4, 0.27, 0.22, 0.18, 0.28, 0.32]
    lines = [
        {"step": step, "reward/mean": reward, "reward/accuracy": reward, "entropy": entropy}
        for step, (reward, entropy) in enumerate(zip(rewards, entropies, strict=True), 1)
    ]
    assert not any(ids(lines[:end]) for end in range(16))
    assert ids(lines + [lines[11] | {"step": step} for step in range(16, 36)]) == ["entropy_collapse"]


def changed(values, steps=30):
    return [line | values for line in healthy(0, steps)]


def test_tied_groups_are_no_fault_where_they_still_teach():
    tied = changed({"groups/zero_variance": 8, "reward/std": 0.3})
    assert ids(tied) == ["no_reward_signal"] and ids(tied, "objective.advantage=reinforce_plus_plus") == []
    assert ids([line | {"reward/std": 0} for line in tied], "objective.advantage=ppo") == ["no_reward_signal"]
    assert ids(changed({"groups/sampled": 200, "groups/zero_variance": 192})) == []  # refills filled each batch
    assert ids(tied[:1]) == []  # too few groups to tell
    assert ids([line | {"reward/errors": 64} for line in tied]) == ["rewards_failing"]


def test_a_fall_in_accuracy_counts_only_beyond_its_noise():
    def validated(questions, *accuracies):
        found = [{"val/accuracy": accuracy, "val/questions": questions} for accuracy in accuracies]
        return [line | validation for line, validation in zip(healthy(0), found, strict=False)]

    assert ids(validated(500, 0.4, 0.9, 0.7)) == ids(validated(6, 1, 1, 0.17)) == ["accuracy_fell"]
    assert ids(validated(20, 0.4, 0.9, 0.7)) == ids(validated(500, 0.9, 0.4, 0.85)) == []
    dice = random.Random(0)
    flat = [{"step": step, "reward/mean": 0, "reward/accuracy": dice.gauss(0.5, 0.15)} for step in range(1, 1001)]
    assert not any("accuracy_fell" in ids(flat[:end]) for end in range(20, 1001, 35))


def test_a_finding_ends_with_its_cause():
    lines = [line | {"reward/no_answer": 0.9} for line in healthy(0)[:20]] + healthy(0)[20:]
    assert (ids(lines[:20]), ids(lines)) == (["answers_not_extracted"], [])


def test_length_that_did_harm_long_ago_is_no_longer_a_finding():
    lines = changed({}, 20) + [line | {"response_length": 500} for line in healthy(0, 100)[20:]]
    lines[20:30] = [line | {"response_cut": 0.25 + 0.1 * (line["step"] < 30)} for line in lines[20:30]]
    assert ("runaway_length" in ids(lines[:30]), ids(lines)) == (True, [])


def test_cut_replies_that_are_right_or_of_a_fixed_length_are_no_fault():
    cut = changed({"response_cut": 1.0})
    assert (ids(cut[:3]), ids(cut), ids(cut[:3], "rollout.min_new_tokens=512")) == (["replies_cut"], [], [])


def test_a_lag_may_be_staler_than_a_sampler_that_should_agree():
    assert (ids(stale := changed({"rollout/kl": 0.05})), ids(stale, "rollout.lag=1")) == (["sampler_drift"], [])
    assert ids(changed({"rollout/kl": 0.5}), "rollout.lag=1") == ["sampler_drift"]


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ({"val/accuracy": 0.8, "val/accuracy/image": 0.9, "val/accuracy/video": 0.7}, []),
        ({"val/accuracy": 0.6, "val/accuracy/image": 0.9, "val/accuracy/video": 0.3}, ["falls_behind"]),
        ({"val/accuracy": 0.3, "val/accuracy/image": 0.3, "val/accuracy/video": 0.3}, ["reward_without_accuracy"]),
        ({"val/accuracy": 0.3, "val/accuracy/image": 0.5, "val/accuracy/video": 0.1, "val/questions": 4}, []),
    ],
)
def test_held_out_accuracy_counts_if_there_are_enough_questions(last, expected):
    *lines, end = healthy(0, 30)
    start = {"step": 0} | dict.fromkeys(last, 0.3) | {"val/questions": 500}
    assert ids([start, *lines, end | {"val/questions": 500} | last]) == expected


def test_missing_and_non_finite_metrics_raise_no_error():
    dice, settings = random.Random(0), load_settings()
    for _ in range(100):
        lines = changed({"val/accuracy": 0.5, "val/accuracy/text": 0.5, "val/questions": 99}, dice.randint(1, 25))
        for line in lines:
            for key in dice.sample(sorted(line.keys() - {"step"}), 6):
                line.pop(key) if dice.random() < 0.5 else line.update({key: dice.choice([None, 0, float("nan")])})
        assert "nan" not in json.dumps([finding.message for finding in diagnose(settings, lines)]).split()
