"""`reelrl try` samples what a run's first step would, and writes nothing."""

import json

import pytest

from releases import reelrl_in_process as reelrl
from releases import snapshot
from runs import lines, train


def tried(*arguments):
    return json.loads(reelrl("try", *arguments, "--json").splitlines()[0])  # the log follows it


def test_it_shows_the_first_steps_replies_and_the_share_of_groups_that_teach(run_arguments, tmp_path):
    arguments = run_arguments("run", "train.steps=1")
    found = tried(*arguments, "--questions", 4)
    assert not (tmp_path / "run").exists()
    (step,) = train(arguments)

    def replies(groups):
        return [(group["id"], e["text"], e["reward"]["value"]) for group in groups for e in group["episodes"]]

    assert replies(found["groups"]) == replies(lines(tmp_path / "run/trajectories/train_000001.jsonl"))
    assert found["signal_share"] == 1 - step["groups/zero_variance"] / 4 > 0
    assert found["metrics"]["reward/mean"] == step["reward/mean"]


@pytest.mark.slow
def test_a_runs_folder_gives_its_checkpoint_and_stays_as_it_is(run_arguments, tmp_path):
    train(arguments := run_arguments("run", "train.lr=3e-2", "train.steps=6"))
    before = snapshot(tmp_path / "run")
    start, trained = (tried(*given) for given in (arguments, [tmp_path / "run"]))
    assert trained["metrics"]["reward/mean"] > start["metrics"]["reward/mean"] + 0.1
    assert snapshot(tmp_path / "run") == before


@pytest.mark.slow
def test_tied_groups_and_failed_rewards_are_shown(run_arguments):
    text = reelrl("try", *run_arguments("run", "reward.function=toy_rewards:constant"), "-n", 2)
    assert "0 of 2 groups (0%) would teach" in text and "finding no_reward_signal" in text
    assert text.count("× reward 0.1") > 2 and "\x1b" not in text
    assert tried(*run_arguments("run"), "-n", 50)["questions"] == 12  # all that there are
    alone = run_arguments("run", "rollout.samples=1", "objective.advantage=reinforce_plus_plus")
    assert tried(*alone)["signal_share"] == 1  # its baseline comes from the other questions
    failing = run_arguments("run", "reward.function=toy_rewards:fails_on_text", "reward.max_error_rate=0")
    assert "no reward (function" in reelrl("try", *failing, "-n", 12, code=1)
