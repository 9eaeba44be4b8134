"""Which groups a refill replaces."""

import pytest

from formulas import group_of
from reelrl.algo.filtering import is_filtered
from reelrl.config import load_settings
from reelrl.errors import InputError


def settings(arguments):
    return load_settings([f"train.{argument}" for argument in arguments.split()]).train


@pytest.mark.parametrize(
    ("arguments", "rewards", "filtered"),
    [
        ("", [0.5, 0.5, None], True),
        ("", [0.1, 0], False),
        ("filter_part=acc", [0.1, 0], True),
        ("filter_part=acc", [1, 0], False),
        ("filter_low=0 filter_high=1", [0.5, 0.5], False),
        ("filter_low=0 filter_high=1", [0, 0], True),
        ("filter_low=0 filter_high=1", [None, None], True),
        ("filter_high=0.5", [0, 1, None], True),
        ("filter_high=0.5", [-3, -3], False),
        ("filter_low=0.01 filter_part=acc", [0.1, 0], True),
    ],
)
def test_a_group_is_judged_by_its_variance_or_by_its_mean(arguments, rewards, filtered):
    parts = [{} if reward is None else {"function/acc": float(reward == 1)} for reward in rewards]
    assert is_filtered(group_of(rewards, parts=parts), settings(f"refill_rounds=1 {arguments}")) == filtered


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [("filter_low=0", "also set train.refill_rounds"), ("refill_rounds=1 filter_low=1 filter_high=1", "must be below")],
)
def test_filters_that_cannot_work_are_refused(arguments, problem):
    with pytest.raises(InputError, match=problem):
        settings(arguments)
