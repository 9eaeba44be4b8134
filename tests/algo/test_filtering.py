"""Which groups a refill replaces."""

from dataclasses import replace

import pytest

from formulas import group_of
from reelrl.algo.advantages import gdpo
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


def with_math(rewards, math):
    """Make a group in which the function `math` gave these scores, and None where it did not apply."""
    group = group_of(rewards, parts=[{"function": reward} for reward in rewards])
    episodes = []
    for episode, score in zip(group.episodes, math, strict=True):
        given = {"not_applicable": ("function/math",)}
        if score is not None:
            given = {"parts": episode.reward.parts | {"function/math": score}, "accuracy": score}
        episodes.append(replace(episode, reward=replace(episode.reward, **given)))
    return replace(group, episodes=tuple(episodes))


@pytest.mark.parametrize("part", ["math", "function/math", "accuracy"])
def test_a_part_that_does_not_apply_is_skipped(part):
    some, none = with_math([0, 1, 2], [1, None, 0]), with_math([0, 1, 2], [None] * 3)
    assert gdpo(some, ["function", part], [1, 2]) == pytest.approx([-1 + 2**0.5, 0, 1 - 2**0.5], abs=1e-5)
    assert gdpo(none, ["function", part]) == pytest.approx([-1, 0, 1], abs=1e-5)
    by_variance, by_mean = (settings(f"refill_rounds=1 filter_part={part} {more}") for more in ("", "filter_low=0.4"))
    assert is_filtered(with_math([0, 1, 2], [1, None, 1]), by_variance) and not is_filtered(some, by_mean)
    assert not is_filtered(none, by_mean) and is_filtered(with_math([1, 1], [None] * 2), by_mean)


def test_a_misspelt_part_is_not_taken_for_one_that_does_not_apply():
    with pytest.raises(InputError, match="has no part 'maht'; name one of function/math, function, accuracy"):
        gdpo(with_math([0, 1], [None, None]), ["maht"])
