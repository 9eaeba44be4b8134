"""The formulas, against values worked out by hand."""

import math
from dataclasses import replace
from typing import get_args

import pytest
import torch

from formulas import advantages_of, group_of, objective
from reelrl.algo.advantages import remax
from reelrl.algo.losses import POLICY_LOSSES, LossInputs, token_weights
from reelrl.config import load_settings
from reelrl.config.schema.objective import ObjectiveSettings, RejectionRule
from reelrl.types import Episode, Reward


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


def test_gspo_token_adds_the_dual_clip():
    assert loss_and_gradient([4.0, 4.0], -1.0, "objective.loss=gspo") == pytest.approx([8, 4, 4])
    assert loss_and_gradient([4.0, 4.0], -1.0, "objective.loss=gspo_token") == pytest.approx([6, 0, 0])


def test_a_group_whose_greedy_reward_failed_has_no_advantages():
    assert remax(replace(group_of([0, 1]), greedy=Episode((), Reward(error="timed out")))) == [None, None]


@pytest.mark.parametrize("lengths", [[1], [8], [9], [1, 1, 1], [3, 0, 16, 1, 17, 2], [5000, 3, 700]], ids=str)
def test_episode_sums_and_their_gradients_are_those_of_each_episode_alone(lengths):
    values, upstream = torch.randn(2, sum(lengths), generator=torch.Generator().manual_seed(0))
    episode = torch.repeat_interleave(torch.tensor(lengths))
    found = LossInputs(episode, values, values, values).episode_sum(values.requires_grad_())
    (gradient,) = torch.autograd.grad(found, values, upstream)
    for sums, terms in ((found, values), (gradient, upstream)):
        expected = torch.stack([own.sum() for own in terms.double().split(lengths)])[episode]
        torch.testing.assert_close(sums.double(), expected, rtol=0, atol=2e-5)
    for own, sums in zip(values.split(lengths), found.split(lengths), strict=True):
        assert sums.equal(LossInputs(torch.zeros(len(own)), own, own, own).episode_sum(own))


def test_an_episodes_sum_is_untouched_by_huge_values_in_another():
    values = torch.tensor([math.inf, 1e30, 1e-8, 1e-8, math.nan])
    found = LossInputs(torch.tensor([0, 1, 2, 2, 3]), values, values, values).episode_sum(values)
    assert found[1:4].tolist() == pytest.approx([1e30, 2e-8, 2e-8])


def test_episode_means_allow_for_episodes_without_tokens():
    values = torch.tensor([1.0, 3.0, 7.0])
    assert LossInputs(torch.tensor([2, 2, 5]), values, values, values).episode_mean(values).tolist() == [2, 2, 7]


@pytest.mark.parametrize("loss", POLICY_LOSSES)
@pytest.mark.parametrize(("device", "tokens"), [("meta", 5), ("cpu", 0)])
def test_no_loss_reads_from_the_device_or_needs_a_token(loss, device, tokens):
    """Tensors on the meta device have no values, so any read raises."""
    rules = dict.fromkeys(get_args(RejectionRule), 2)
    given = {"importance_cap": 2, "importance_level": "sequence", "aggregation": "seq-mean-token-mean", "kl_coef": 1}
    logprobs, zeros = torch.zeros(tokens, device=device, requires_grad=True), torch.zeros(tokens, device=device)
    inputs = LossInputs(zeros.long(), zeros, zeros, zeros, zeros)
    losses, _ = objective(ObjectiveSettings(loss=loss, rejection=rules, **given))(logprobs, inputs)
    assert torch.autograd.grad(losses.sum(), logprobs)[0].shape == (tokens,)
