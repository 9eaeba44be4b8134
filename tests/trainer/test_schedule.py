import pytest

from reelrl.config import load_settings
from reelrl.trainer.schedule import learning_rate


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], [1, 1, 1, 1, 1, 1]),
        (["train.warmup_steps=4"], [0.25, 0.5, 0.75, 1, 1, 1]),
        (["train.warmup_ratio=0.8"], [0.25, 0.5, 0.75, 1, 1, 1]),
        (["train.warmup_steps=2", "train.schedule=linear"], [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (["train.warmup_steps=3", "train.schedule=cosine", "train.min_lr_ratio=0.2"], [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
    ],
)
def test_schedules(arguments, expected):
    settings = load_settings(["train.lr=1", "train.steps=6", *arguments]).train
    assert [learning_rate(settings, step) for step in range(1, 7)] == pytest.approx(expected)
