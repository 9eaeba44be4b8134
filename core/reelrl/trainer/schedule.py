"""Compute the learning rate of each step."""

import math

from reelrl.config.schema import TrainSettings


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Return the rate for a step counted from 1. A decay reaches its floor after the last step, so that all learn."""
    warmup = settings.warmup_steps or int(settings.warmup_ratio * settings.steps)
    if step <= warmup:
        return settings.lr * step / warmup
    done = (step - 1 - warmup) / (settings.steps - warmup)
    if settings.schedule == "constant":
        return settings.lr
    left = 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.lr * (settings.min_lr_ratio + (1 - settings.min_lr_ratio) * left)
