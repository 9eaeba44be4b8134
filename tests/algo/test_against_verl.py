"""Our formulas against those of the published verl, which `make test-verl` installs alone."""

import importlib.util
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch

from formulas import advantages_of, objective
from reelrl.algo.gae import gae, mean_and_deviation, moments
from reelrl.algo.losses import LossInputs, token_weights, value_loss
from reelrl.config.schema import ObjectiveSettings

VERL = Path(__file__).parents[2] / ".venv/verl/verl"
pytestmark = [pytest.mark.verl, pytest.mark.skipif(not VERL.is_dir(), reason="run `make test-verl`")]
AGGREGATIONS = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
ROWS, TOKENS = 12, 9


class ActorConfig(dict):
    __getattr__ = dict.__getitem__


@pytest.fixture(scope="module")
def verl():
    """Its two files of formulas, as they are. What they import beside torch is a stand-in."""

    def load(name):
        spec = importlib.util.spec_from_file_location("verl_formulas", VERL / name)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    names = "verl verl.utils verl.utils.device verl.utils.import_utils verl.trainer verl.trainer.config verl.workers"
    names += " verl.workers.config verl.utils.torch_functional tensordict omegaconf transformers"
    with patch.dict(sys.modules, {name: MagicMock() for name in names.split()}):
        sys.modules["verl.workers.config"].ActorConfig = ActorConfig
        sys.modules["verl.trainer.config"].AlgoConfig = type("AlgoConfig", (), {})
        sys.modules["verl"].utils.torch_functional = load("utils/torch_functional.py")
        return load("trainer/ppo/core_algos.py")


def random(seed):
    """A mask with padding and with observations, and three tensors of its shape."""
    generator = torch.Generator().manual_seed(seed)
    last = torch.randint(TOKENS, (ROWS, 1), generator=generator)
    places = torch.arange(TOKENS)
    mask = (places == last) | ((places < last) & (torch.rand(ROWS, TOKENS, generator=generator) < 0.8))
    return mask, places == last, *torch.randn(3, ROWS, TOKENS, generator=generator, dtype=torch.float64)


def flat_inputs(mask, **padded):
    """Turn verl's padded rows into our flat tokens."""
    tensors = dict.fromkeys(["advantages", "rollout_logprobs", "old_logprobs"], torch.zeros(ROWS, 1)) | padded
    return LossInputs(mask.nonzero()[:, 0], **{key: value.expand_as(mask)[mask] for key, value in tensors.items()})


def aggregated(losses, mask, aggregation):
    weights = torch.tensor(token_weights(mask.sum(-1).tolist(), aggregation, TOKENS), dtype=torch.float64)
    return (losses * weights[mask.nonzero()[:, 0]]).sum()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "rloo"])
def test_group_advantages(verl, estimator, seed):
    mask, is_last, rewards, *_ = random(seed)
    rewards, index = (rewards > 0).double() * is_last if seed % 2 else rewards * is_last, np.arange(ROWS) // 4
    if estimator == "rloo":
        theirs, _ = verl.compute_rloo_outcome_advantage(rewards, mask, index)
    else:
        theirs, _ = verl.compute_grpo_outcome_advantage(rewards, mask, index, 1e-6, estimator == "grpo")
    ours = [value for group in rewards.sum(-1).view(-1, 4).tolist() for value in advantages_of(group, estimator)]
    assert ours == pytest.approx(theirs[is_last].tolist(), abs=1e-9)


@pytest.mark.parametrize(("seed", "gamma", "lam"), [(0, 1, 1), (1, 0.9, 0.95), (2, 1, 0), (3, 0.5, 0.5)])
def test_gae(verl, seed, gamma, lam):
    mask, is_last, rewards, values, _ = random(seed)
    theirs, returns = verl.compute_gae_advantage_return(rewards * is_last, values, mask.double(), gamma, lam)
    rows = zip(values, mask, rewards[is_last].tolist(), strict=True)
    raw = [gae(row[own], reward, gamma, lam) for row, own, reward in rows]
    mean, deviation = mean_and_deviation([moments(raw[:5]), moments(raw[5:])])
    torch.testing.assert_close((torch.cat(raw) - mean) / deviation, theirs[mask])
    torch.testing.assert_close(torch.cat(raw) + values[mask], returns[mask])


def assert_same_loss(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs)[0] for loss in (ours, theirs)), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize(
    ("loss", "by_token", "cap"), [("clipped", False, None), ("clipped", True, 2), ("gspo", False, 2)]
)
def test_policy_losses(verl, loss, by_token, cap, aggregation):
    mask, _, old, new, advantages = random(len(aggregation))
    _, _, reference, sampled, entropy = random(99)
    advantages, logprobs = advantages if by_token else advantages[:, :1], new.requires_grad_()
    settings = ObjectiveSettings(loss=loss, clip_high=0.28, kl_coef=0.3, entropy_coef=0.1, importance_cap=cap)
    padded = {"advantages": advantages, "rollout_logprobs": sampled, "old_logprobs": old, "entropy": entropy}
    inputs = flat_inputs(mask, ref_logprobs=reference * 2, **padded)
    ours = aggregated(objective(settings)(logprobs[mask], inputs)[0], mask, aggregation)
    config = ActorConfig(clip_ratio=0.2, clip_ratio_low=0.2, clip_ratio_high=0.28, global_batch_info={})
    theirs, _ = verl.get_policy_loss_fn("gspo" if loss == "gspo" else "vanilla")(
        old, logprobs, advantages, mask, aggregation, config, cap and (old - sampled).exp().clamp(max=cap)
    )
    others = 0.3 * verl.kl_penalty(logprobs, reference * 2, "low_var_kl") - 0.1 * entropy
    assert_same_loss(ours, theirs + verl.agg_loss(others, mask, aggregation), logprobs)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_the_value_loss(verl, aggregation):
    mask, _, values, old, returns = random(0)
    theirs, _ = verl.compute_value_loss(values.requires_grad_(), returns, old, mask, 0.5, aggregation)
    losses, _ = value_loss(values[mask], flat_inputs(mask, old_values=old, returns=returns), 0.5)
    assert_same_loss(aggregated(losses, mask, aggregation), theirs, values)
