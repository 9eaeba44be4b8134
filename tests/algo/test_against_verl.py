"""Our formulas against those of the published verl, which `make test-verl` installs alone."""

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch

from formulas import advantages_of, group_of, objective
from reelrl.algo.corrections import weight_totals, with_sample_size
from reelrl.algo.gae import gae, mean_and_deviation, moments
from reelrl.algo.kl import estimate_kl
from reelrl.algo.losses import LossInputs, token_weights, value_loss
from reelrl.algo.plugins import built_in
from reelrl.batching.advantages import compute_advantages
from reelrl.config.schema import ObjectiveSettings
from reelrl.config.schema.objective import RejectionRule
from reelrl.types import Episode, Reward

VERL = Path(__file__).parents[2] / ".venv/verl/verl"
pytestmark = [pytest.mark.verl, pytest.mark.skipif(not VERL.is_dir(), reason="run `make test-verl`")]
AGGREGATIONS = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
ROWS, TOKENS = 12, 9


class ActorConfig(dict):
    __getattr__ = dict.__getitem__


@pytest.fixture(scope="module")
def verl():
    """Its three files of formulas, as they are. What they import beside torch is a stand-in."""

    def load(name):
        spec = importlib.util.spec_from_file_location("verl_formulas", VERL / name)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    names = "verl verl.utils verl.utils.device verl.utils.import_utils verl.trainer verl.trainer.config verl.workers"
    names += " verl.workers.config verl.utils.torch_functional tensordict omegaconf transformers"
    names += " verl.protocol verl.trainer.config.algorithm verl.workers.config.actor"
    with patch.dict(sys.modules, {name: MagicMock() for name in names.split()}):
        sys.modules["verl.workers.config"].ActorConfig = ActorConfig
        sys.modules["verl.trainer.config"].AlgoConfig = type("AlgoConfig", (), {})
        sys.modules["verl"].utils.torch_functional = load("utils/torch_functional.py")
        sys.modules["verl.protocol"].DataProto.from_dict = lambda tensors: SimpleNamespace(batch=tensors)
        formulas = load("trainer/ppo/core_algos.py")
        formulas.corrections = load("trainer/ppo/rollout_corr_helper.py")
        return formulas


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


@pytest.mark.parametrize("kl_coef", [0, 0.3])
@pytest.mark.parametrize(
    ("estimator", "kwargs"),
    [
        *(
            (name, {})
            for name in ("grpo", "rloo", "gpg", "remax", "reinforce_plus_plus", "reinforce_plus_plus_baseline")
        ),
        ("reinforce_plus_plus", {"gamma": 0.9}),
    ],
)
def test_the_advantages_of_a_whole_step(verl, estimator, kwargs, kl_coef):
    mask, is_last, scores, kl, baselines = random(3)
    scores, penalties = scores.clamp(min=0) * is_last, kl_coef * kl * mask
    baselines = baselines[::4, 0].repeat_interleave(4)
    given = {"index": np.arange(ROWS) // 4, "config": SimpleNamespace(gamma=kwargs.get("gamma", 1))}
    given |= {"reward_baselines": baselines} if estimator == "remax" else {}
    theirs, _ = verl.get_adv_estimator_fn(estimator)(scores - penalties, response_mask=mask.double(), **given)
    groups = [
        replace(group, greedy=Episode((), Reward(baseline)))
        for group, baseline in zip(groups_of(scores.sum(-1), mask), baselines[::4].tolist(), strict=True)
    ]
    by_episode = {divmod(row, 4): penalties[row][mask[row]].numpy() for row in range(ROWS)} if kl_coef else None
    settings = ObjectiveSettings(advantage=estimator, advantage_kwargs=kwargs)
    torch.testing.assert_close(token_advantages(groups, settings, by_episode), theirs[mask], rtol=1e-6, atol=1e-6)


def groups_of(rewards, mask, parts=None):
    """Turn verl's rows into groups of four."""
    rows = [slice(start, start + 4) for start in range(0, ROWS, 4)]
    return [group_of(rewards[own].tolist(), mask[own].sum(-1).tolist(), parts and parts[own]) for own in rows]


def token_advantages(groups, settings, penalties=None):
    found = compute_advantages(groups, built_in("advantage", settings), settings.whiten, penalties).values
    lengths = [episode.response_length for group in groups for episode in group.episodes]
    return torch.tensor(np.concatenate([np.broadcast_to(v, n) for v, n in zip(found.values(), lengths, strict=True)]))


@pytest.mark.parametrize("weights", [None, [2, 0.5]])
def test_gdpo(verl, weights):
    mask, is_last, first, second, _ = random(4)
    parts = {"right": (first[:, 0] > 0).double().numpy(), "format": second[:, 0].numpy()}
    theirs, _ = verl.compute_gdpo_outcome_advantage(
        first * is_last,
        mask.float(),
        np.arange(ROWS) // 4,
        config={"gdpo_reward_keys": list(parts), "gdpo_reward_weights": weights},
        non_tensor_batch=parts,
        batch={"prompts": torch.zeros(ROWS, 0), "attention_mask": is_last.flip(-1).cumsum(-1)},
    )
    rows = [{f"function/{name}": float(values[row]) for name, values in parts.items()} for row in range(ROWS)]
    settings = ObjectiveSettings(advantage="gdpo", advantage_kwargs={"parts": list(parts), "weights": weights})
    ours = token_advantages(groups_of(first[:, 0], mask, rows), settings)
    torch.testing.assert_close(ours.float(), theirs[mask])


@pytest.mark.parametrize(("seed", "gamma", "lam"), [(0, 1, 1), (1, 0.9, 0.95), (2, 1, 0), (3, 0.5, 0.5)])
def test_gae(verl, seed, gamma, lam):
    mask, is_last, rewards, values, kl = random(seed)
    penalties = kl * mask * (seed % 2)
    theirs, returns = verl.compute_gae_advantage_return(
        rewards * is_last - penalties, values, mask.double(), gamma, lam
    )
    rows = zip(values, mask, rewards[is_last].tolist(), penalties, strict=True)
    raw = [gae(row[own], reward, gamma, lam, penalty[own]) for row, own, reward, penalty in rows]
    mean, deviation = mean_and_deviation([moments(raw[:5]), moments(raw[5:])])
    torch.testing.assert_close((torch.cat(raw) - mean) / deviation, theirs[mask])
    torch.testing.assert_close(torch.cat(raw) + values[mask], returns[mask])


def assert_same_loss(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)
    gradients = [torch.autograd.grad(loss, inputs)[0] for loss in (ours, theirs)]
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("estimator", ["k1", "abs", "k2", "k3", "k1+", "k3+"])
def test_kl_estimators(verl, estimator):
    _, _, logprobs, reference, weights = random(5)
    ours = estimate_kl(logprobs.requires_grad_(), reference * 8, estimator)
    theirs = verl.kl_penalty(logprobs, reference * 8, estimator)
    assert_same_loss((ours * weights).sum(), (theirs * weights).sum(), logprobs)


def compare_losses(verl, by_token=False, **given):
    """Compare our whole loss with verl's, put together as its `ppo_loss` does. Return the metrics of both."""
    settings = ObjectiveSettings(**{"clip_high": 0.28, "kl_coef": 0.3, "entropy_coef": 0.1} | given)
    aggregation, rules = settings.aggregation, settings.rejection
    mask, _, old, new, advantages = random(len(aggregation))
    _, _, reference, noise, entropy = random(99)
    sampled, advantages = old + noise / 2, (advantages if by_token else advantages[:, :1]).expand_as(old)
    logprobs = (old + new / 2 if settings.bypass_mode else new).requires_grad_()
    padded = {"advantages": advantages, "rollout_logprobs": sampled, "old_logprobs": old, "entropy": entropy}
    inputs, mean_weight = flat_inputs(mask, ref_logprobs=reference * 2, **padded), 1.0
    if settings.importance_normalize:
        trained = logprobs.detach() if settings.bypass_mode else old
        mean_weight = float(torch.div(*weight_totals((trained - sampled)[mask], inputs, settings)))
    losses, metrics = objective(settings, mean_weight)(logprobs[mask], inputs)

    correction = {
        "rollout_is": settings.importance_cap and settings.importance_level,
        "rollout_is_threshold": settings.importance_cap,
        "rollout_is_batch_normalize": settings.importance_normalize,
        "rollout_rs": ",".join(rules) or None,
        "rollout_rs_threshold": ",".join("_".join(map(str, np.atleast_1d(bounds))) for bounds in rules.values()),
    }
    divisors = {"batch_num_tokens": mask.sum(), "global_batch_size": ROWS}  # verl counts these before it rejects
    config = ActorConfig(clip_ratio=0.2, clip_ratio_low=settings.clip_low, clip_ratio_high=settings.clip_high)
    config |= {"global_batch_info": divisors, "tau_pos": 1.0, "tau_neg": 1.05} | settings.loss_kwargs
    if settings.bypass_mode:
        loss_type = "reinforce" if settings.loss == "gpg" else "ppo_clip"
        config["policy_loss"], kept = {"rollout_correction": correction | {"loss_type": loss_type}}, mask
        with patch.dict(sys.modules, {"verl.trainer.ppo.rollout_corr_helper": verl.corrections}):
            theirs, logged = verl.get_policy_loss_fn("bypass_mode")(
                sampled, logprobs, advantages, mask, aggregation, config
            )
    else:
        weights, kept, logged = verl.corrections.compute_rollout_correction_and_rejection_mask(
            old, sampled, mask, **correction
        )
        policy_loss = verl.get_policy_loss_fn(
            {"clipped": "vanilla", "gmpo": "geo_mean"}.get(settings.loss, settings.loss)
        )
        theirs, _ = policy_loss(
            old, logprobs, advantages, kept, aggregation, config, weights and weights.batch["rollout_is_weights"]
        )
    others = 0.3 * verl.kl_penalty(logprobs, reference * 2, "low_var_kl") - 0.1 * entropy
    theirs = theirs + verl.agg_loss(others, kept, aggregation, **divisors)
    assert_same_loss(aggregated(losses, mask, aggregation), theirs, logprobs)
    means = with_sample_size({name: float(values.detach().double().mean()) for name, values in metrics.items()})
    return means, {name.removeprefix("rollout_corr/"): value for name, value in logged.items()}


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize(("by_token", "cap"), [(False, None), (True, 2)])
@pytest.mark.parametrize("given", [{}, {"loss": "gpg"}, {"loss": "cispo"}, {"loss": "cispo", "clip_low": 10}], ids=str)
def test_policy_losses(verl, given, by_token, cap, aggregation):
    compare_losses(verl, by_token, aggregation=aggregation, importance_cap=cap, **given)


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("correction", [{}, {"importance_cap": 2, "rejection": {"token_k1": (0.5, 2)}}], ids=str)
@pytest.mark.parametrize(
    "given",
    [
        {"loss": "gspo"},
        {"loss": "gmpo"},
        {"loss": "sapo"},
        {"loss": "sapo", "loss_kwargs": {"tau_pos": 2, "tau_neg": 5}},
    ],
    ids=str,
)
def test_policy_losses_that_verl_averages_over_each_sequence(verl, given, correction, by_token):
    compare_losses(verl, by_token, aggregation="seq-mean-token-mean", **given, **correction)


@pytest.mark.parametrize("bypass", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance_weights(verl, level, normalize, bypass):
    given = {"importance_cap": 1.5, "importance_level": level, "importance_normalize": normalize}
    ours, theirs = compare_losses(verl, loss="gpg", bypass_mode=bypass, rejection={"token_k2": 0.5}, **given)
    assert ours["correction/kl"] == pytest.approx(theirs["k3_kl"])
    assert ours["correction/weight"] == pytest.approx(theirs["rollout_is_mean"])
    assert 0 < ours["correction/capped"] < 1 and 0 < ours["correction/effective_share"] < 1


@pytest.mark.parametrize("bypass", [False, True])
@pytest.mark.parametrize("aggregation", AGGREGATIONS[:2])
@pytest.mark.parametrize(
    "rules",
    [
        *({rule: 1.3 if rule.endswith("k1") else 0.15 if "mean" in rule else 0.3} for rule in get_args(RejectionRule)),
        {"token_k1": (0.6, 1.6), "seq_max_k2": 0.5},
    ],
    ids=str,
)
def test_rejection(verl, rules, aggregation, bypass):
    ours, theirs = compare_losses(verl, rejection=rules, aggregation=aggregation, bypass_mode=bypass)
    assert 0 < ours["correction/rejected"] == pytest.approx(theirs["rollout_rs_masked_fraction"])


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_the_value_loss(verl, aggregation):
    mask, _, values, old, returns = random(0)
    theirs, _ = verl.compute_value_loss(values.requires_grad_(), returns, old, mask, 0.5, aggregation)
    losses, _ = value_loss(values[mask], flat_inputs(mask, old_values=old, returns=returns), 0.5)
    assert_same_loss(aggregated(losses, mask, aggregation), theirs, values)
