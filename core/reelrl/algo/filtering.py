"""Decide which groups a refill replaces, as DAPO's dynamic sampling does (arXiv 2503.14476)."""

import math
from statistics import fmean

from reelrl.algo.advantages import part_values, reward_values
from reelrl.config.schema import TrainSettings
from reelrl.errors import InputError
from reelrl.types import Group


def is_filtered(group: Group, settings: TrainSettings) -> bool:
    """Return whether the group's mean is out of bounds, or, where no bound is set, whether its values all tie.

    A group to which `train.filter_part` does not apply, as one of another task, is filtered only if its rewards tie.
    """
    rewards, part = reward_values(group), settings.filter_part
    try:
        values = list(part_values(group, part).values()) if part else rewards
    except InputError as error:
        raise InputError(f"train.filter_part: {error}") from error
    low, high = settings.filter_low, settings.filter_high
    if not values or (low is None and high is None):
        return len(set(values or rewards)) <= 1
    return not (-math.inf if low is None else low) < fmean(values) < (math.inf if high is None else high)
