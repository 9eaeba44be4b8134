"""The formulas, against values worked out by hand."""

import math

import pytest
import torch
from reelrl.jobs.optimizer import learning_rate

from reelrl.algo import LossInputs, group_advantages, policy_loss, sequence_weights
from reelrl.config import load_settings


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("grpo", [1.5, -0.5, -0.5, -0.5]),
        ("dr_grpo", [0.75, -0.25, -0.25, -0.25]),
        ("rloo", [1, -1 / 3, -1 / 3, -1 / 3]),
    ],
)
def test_advantages(estimator, expected):
    assert group_advantages([1, 0, 0, 0], estimator) == pytest.approx(expected, abs=1e-5)
    assert group_advantages([0.1] * 3, estimator) == [0, 0, 0]
    assert group_advantages([1], estimator) == [0]


def test_aggregations():
    expected = {
        "token-mean": [1 / 4, 1 / 4],
        "seq-mean-token-mean": [1 / 2, 1 / 6],
        "seq-mean-token-sum": [1 / 2, 1 / 2],
        "seq-mean-token-sum-norm": [1 / 20, 1 / 20],
    }
    assert {name: sequence_weights([1, 3], name, 10) for name in expected} == expected


def loss_and_gradient(ratios, advantage, *arguments, **others):
    """For one sequence, with a masked token of nonsense at its end."""
    logprobs = torch.tensor([[*ratios, 1e30]]).log().requires_grad_()
    mask = torch.tensor([[True] * len(ratios) + [False]])
    others = {key: torch.tensor([[*values, 9.0]]) for key, values in others.items()}
    inputs = LossInputs(logprobs, torch.zeros_like(logprobs), torch.tensor([advantage]), mask, torch.ones(1), **others)
    loss = policy_loss(inputs, load_settings(arguments).objective).loss
    *gradient, masked = torch.autograd.grad(loss, logprobs)[0][0].tolist()
    assert masked == 0
    return [loss.item(), *gradient]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.0, 2.0, -2, -2),
        (1.25, 1.0, -1.25, -1.25),
        (1.5, 1.0, -1.28, 0),
        (0.5, 1.0, -0.5, -0.5),
        (0.5, -1.0, 0.9, 0),
        (2.0, -1.0, 2, 2),
        (5.0, -1.0, 3, 0),
    ],
)
def test_clipped_loss(ratio, advantage, loss, gradient):
    found = loss_and_gradient([ratio], advantage, "objective.clip_low=0.1", "objective.clip_high=0.28")
    assert found == pytest.approx([loss, gradient])


def test_gspo_clips_the_sequences_geometric_mean():
    assert loss_and_gradient([2.2, 0.55], 1.0, "objective.loss=gspo") == pytest.approx([-2.2, -1.1, -1.1])
    assert loss_and_gradient([4.0, 1.0], 1.0, "objective.loss=gspo") == pytest.approx([-2.4, 0, 0])


def test_kl_and_entropy_terms():
    found = loss_and_gradient([1.0], 0.0, "objective.kl_coef=0.5", reference_logprobs=[math.log(2)])
    assert found == pytest.approx([0.5 * (1 - math.log(2)), -0.5])
    assert loss_and_gradient([1.0], 0.0, "objective.entropy_coef=0.1", entropy=[3.0])[0] == pytest.approx(-0.3)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], [1, 1, 1, 1, 1, 1]),
        (["train.warmup_steps=4"], [0.25, 0.5, 0.75, 1, 1, 1]),
        (["train.warmup_steps=2", "train.schedule=linear"], [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (["train.warmup_steps=3", "train.schedule=cosine", "train.min_lr_ratio=0.2"], [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
    ],
)
def test_schedules(arguments, expected):
    settings = load_settings(["train.lr=1", "train.steps=6", *arguments]).train
    assert [learning_rate(settings, step) for step in range(1, 7)] == pytest.approx(expected)
