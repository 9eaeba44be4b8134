"""The formulas, against values worked out by hand."""

import math

import pytest
import torch

from formulas import advantages_of, objective
from reelrl.algo.losses import LossInputs, token_weights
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
    assert advantages_of([1, 0, 0, 0], estimator) == pytest.approx(expected, abs=1e-5)
    assert advantages_of([0.1] * 3, estimator) == [0, 0, 0]
    assert advantages_of([1], estimator) == [0]


def test_aggregations():
    expected = {
        "token-mean": [1 / 4, 1 / 4],
        "seq-mean-token-mean": [1 / 2, 1 / 6],
        "seq-mean-token-sum": [1 / 2, 1 / 2],
        "seq-mean-token-sum-norm": [1 / 20, 1 / 20],
    }
    assert {name: token_weights([1, 3], name, 10) for name in expected} == expected


def loss_and_gradient(ratios, advantage, *arguments, **others):
    """Return the loss of one episode, and its gradient. Another episode, of nonsense, follows it with weight 0."""
    logprobs, zeros = torch.tensor([*ratios, 1e30]).log().requires_grad_(), torch.zeros(len(ratios) + 1)
    episode = torch.tensor([0] * len(ratios) + [1])
    others = {key: torch.tensor([*values, 9.0]) for key, values in others.items()}
    inputs = LossInputs(episode, zeros + advantage, zeros, zeros, **others)
    losses, _ = objective(load_settings(arguments).objective)(logprobs, inputs)
    loss = (losses * (episode == 0)).sum()
    *gradient, other = torch.autograd.grad(loss, logprobs)[0].tolist()
    assert other == 0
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
    found = loss_and_gradient([1.0], 0.0, "objective.kl_coef=0.5", ref_logprobs=[math.log(2)])
    assert found == pytest.approx([0.5 * (1 - math.log(2)), -0.5])
    assert loss_and_gradient([1.0], 0.0, "objective.entropy_coef=0.1", entropy=[3.0])[0] == pytest.approx(-0.3)
