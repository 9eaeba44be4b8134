"""The user's own advantage and loss, named as `file.py:name`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from formulas import group_of
from reelrl.algo.losses import LossInputs
from reelrl.algo.objective import whole_loss
from reelrl.algo.plugins import built_in, load_plugins, with_built_in_names
from reelrl.batching.advantages import compute_advantages
from reelrl.batching.examples import build_examples
from reelrl.config import load_settings
from reelrl.errors import Diverged, InputError
from reelrl.rollout.manager import RolloutManager
from runs import distance, train, weights

OWN = """
def centred(group):
    rewards = [episode.reward.value for episode in group.episodes]
    return [r - sum(rewards) / len(rewards) for r in rewards]


def reinforce(logprobs, inputs):
    return -inputs.advantages * logprobs, {"probability": logprobs.exp(), "mean": logprobs.exp().mean().item()}
"""


def plugin(tmp_path, key, source, *arguments):
    (path := tmp_path / "own.py").write_text(source)
    return load_plugins(load_settings([f"objective.{key}={path}:f", *arguments]).objective)[f"objective.{key}"]


def test_own_functions_train_as_the_built_in_ones_do_and_belong_to_the_experiment(run_arguments, tmp_path):
    (path := tmp_path / "own.py").write_text(OWN)
    own = run_arguments("own", f"objective.advantage={path}:centred", f"objective.loss={path}:reinforce")
    history = train(own)
    expected = train(run_arguments("built in", "objective.advantage=dr_grpo"))
    assert [line["grad_norm"] for line in history] == pytest.approx([line["grad_norm"] for line in expected], rel=1e-4)
    assert distance(weights(tmp_path / "own"), weights(tmp_path / "built in")) < 1e-3
    assert 0 < history[0]["loss/probability"] < 1
    assert history[0]["loss/mean"] == pytest.approx(history[0]["loss/probability"])
    path.write_text(OWN.replace("-inputs", "-2 * inputs"))
    with pytest.raises(InputError, match="different experiment: the content of objective"):
        train([*own, "train.steps=3"])


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("[1.0]", r"own.py:1\) returned \[1.0\] for test.parquet row 7; .* each of the group's 2 episodes"),
        ("[1.0, float('nan')]", "nan as the advantage of episode 1 .* one finite number"),
        ("['1', 0]", "'1' as the advantage of episode 0"),
        ("[0, [1, 2]]", "one for each of its 3 tokens"),
        ("[[1, None], 0]", "one for each of its 2 tokens"),
        ("[[1, [2, 3]], 0]", "one for each of its 2 tokens"),
        ("[0, 1], {'mode': 'fast'}", "'fast' as the metric mode"),
        ("None", "returned None"),
        ("1 / 0", r"raised ZeroDivisionError: division by zero, at .*own.py:1"),
        ("exit(0)", "raised SystemExit"),
    ],
)
def test_a_wrong_advantage_is_named(tmp_path, body, problem):
    own = plugin(tmp_path, "advantage", f"from sys import exit; f = lambda group: ({body})")
    with pytest.raises(InputError, match=f"objective.advantage = .*own.py:f .*{problem}"):
        own.advantage(group_of([0, 1], [2, 3]))


def test_an_advantage_may_wrap_a_built_in_one_mask_episodes_give_token_values_and_log(tmp_path):
    source = """
import torch
from reelrl.algo.advantages import dr_grpo

def f(group, groups, token_rewards, *, scale):
    first, *_ = dr_grpo(group)
    return [torch.tensor(first * scale), token_rewards[1], None], {"groups": len(groups), "first": first}
"""
    own = plugin(tmp_path, "advantage", source, "objective.advantage_kwargs={scale: 2}")
    groups = [group_of([None, 0, 1, 2], [1, 1, 3, 1]), group_of([None]), group_of([3, 0, 0])]
    found = compute_advantages(groups, own)
    values = {index: np.array(value).tolist() for index, value in found.values.items()}
    assert values == {(0, 1): -2, (0, 2): [0, 0, 1], (2, 0): 4, (2, 1): [0]}
    assert found.metrics == {"advantage/groups": 2, "advantage/first": 0.5, "episodes/masked": 2}
    examples = build_examples(groups, found.values, "token-mean", 9, drop_zero_advantage=True)
    assert [(example.index, example.weight) for example in examples] == [(index, 1 / 6) for index in list(values)[:3]]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("reinforce_plus_plus", {"gamma": 0.5}),
        ("reinforce_plus_plus_baseline", {}),
        ("gdpo", {"parts": ["a"]}),
        ("remax", {}),
        ("grpo", {}),
    ],
)
def test_a_built_in_advantage_is_the_same_method_however_it_is_given(tmp_path, name, kwargs):
    group = group_of([0, 1, 5], [2, 3, 1], [{"a": 1}, {"a": 0}, {"a": 0}])
    groups, options = [replace(group, greedy=group.episodes[1])], f"objective.advantage_kwargs={kwargs}"
    by_name = built_in("advantage", load_settings([f"objective.advantage={name}", options]).objective)
    by_module = load_plugins(load_settings([f"objective.advantage=reelrl.advantages:{name}", options]).objective)
    source = f"import functools, reelrl\nf = functools.partial(reelrl.advantages.{name}, **{kwargs})"
    expected = compute_advantages(groups, by_name)
    for estimator in (by_module["objective.advantage"], plugin(tmp_path, "advantage", source)):
        found = compute_advantages(groups, estimator)
        np.testing.assert_equal((found.values, found.metrics), (expected.values, expected.metrics))
        assert estimator.needs.greedy_baseline == (name == "remax")
    tokens = np.concatenate([np.broadcast_to(expected.values[0, n], length) for n, length in enumerate([2, 3, 1])])
    assert (tokens.std(ddof=1) == pytest.approx(1)) == (name not in ("remax", "grpo"))


def test_a_built_in_loss_keeps_its_name_for_the_corrections():
    assert with_built_in_names(load_settings(["objective.loss=reelrl.losses:gmpo"]).objective).loss == "gmpo"


def test_advantages_are_sent_as_float32_or_as_one_number(tmp_path):
    own = plugin(tmp_path, "advantage", "f = lambda group: [[0.1, 0.1], [0.5, 1], 0.3]")
    equal, varied, single = compute_advantages([group_of([0, 1, 2], [2, 2, 2])], own).compact().values.values()
    assert (equal, varied.tolist(), varied.dtype, single) == (0.1, [0.5, 1], np.float32, 0.3)


def test_a_loss_may_wrap_a_built_in_one_which_then_clips_as_the_settings_say(tmp_path):
    source = """
from reelrl.algo.losses import clipped

def f(logprobs, inputs, scale=1):
    losses, metrics = clipped(logprobs, inputs)
    return scale * losses, metrics
"""
    own, zeros = plugin(tmp_path, "loss", source, "objective.loss_kwargs={scale: 2}"), torch.zeros(2)
    loss = whole_loss(own.loss, load_settings(["objective.clip_high=0.5"]).objective)
    losses, metrics = loss(torch.tensor([1.25, 2]).log(), LossInputs(zeros.long(), zeros + 1, zeros, zeros))
    assert (losses.tolist(), metrics["clip_fraction"].tolist()) == ([-2.5, -3], [False, True])


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("loss_kwargs.tau_pos=2", "loss_kwargs.tau_pos is not an option of objective.loss=clipped; it takes none"),
        ("loss=sapo loss_kwargs.tau=2", "it takes tau_pos and tau_neg"),
        ("loss=sapo loss_kwargs.tau_neg=0", "tau_neg = .* it should be greater than 0"),
        ("advantage=reinforce_plus_plus advantage_kwargs.gamma=2", "less than or equal to 1"),
        ("advantage=gdpo", "set objective.advantage_kwargs.parts"),
        ("advantage=gdpo advantage_kwargs.parts=[a] kl_reward_coef=1", "set kl_coef instead"),
        ("advantage=reelrl.advantages:gdpo", "set objective.advantage_kwargs.parts"),
        ("advantage=reelrl.advantages:gdpo advantage_kwargs.parts=[a] kl_reward_coef=1", "set kl_coef instead"),
        ("loss=reelrl.losses:sapo loss_kwargs.tau_neg=0", "tau_neg = .* it should be greater than 0"),
        ("loss=reelrl.losses:clipped bypass_mode=true importance_cap=2", "already is the importance weight"),
        ("clip_low=2", "set it to 1 or less"),
        ("importance_level=sequence", "set objective.importance_cap"),
        ("bypass_mode=true importance_cap=2", "already is the importance weight"),
        ("rejection.token_k1=[2,0.5]", "would reject all"),
        ("rejection.token_k1=0.5", "would reject all"),
        ("rejection.seq_max_k2=[1,2]", "only an upper bound"),
    ],
)
def test_wrong_options_of_built_in_methods_are_refused_at_the_start(arguments, problem):
    with pytest.raises(InputError, match=problem):
        load_plugins(load_settings([f"objective.{argument}" for argument in arguments.split()]).objective)


def test_a_keyword_that_the_function_lacks_is_refused_at_the_start(tmp_path):
    with pytest.raises(InputError, match=r"own.py:1 does not take objective\.advantage_kwargs\.bonus"):
        plugin(tmp_path, "advantage", "def f(group): pass", "objective.advantage_kwargs.bonus=1")


@pytest.mark.slow
def test_a_wrong_loss_stops_the_run_before_anything_is_sampled(run_arguments, tmp_path, monkeypatch):
    (path := tmp_path / "own.py").write_text("\ndef f(logprobs, inputs):\n    return logprobs.mean()")
    monkeypatch.delattr(RolloutManager, "collect")
    with pytest.raises(InputError, match=r"own.py:2\) must return a loss for each token"):
        train(run_arguments("run", f"objective.loss={path}:f"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "error", "problem"),
    [
        ("logprobs * inputs.advantages.log()", InputError, "returned a loss that is not finite"),
        ("(logprobs - logprobs).sqrt()", Diverged, "and its gradient stay finite, or lower train.lr"),
    ],
)
def test_a_loss_that_is_not_finite_is_named(run_arguments, tmp_path, body, error, problem):
    (path := tmp_path / "own.py").write_text(f"\ndef f(logprobs, inputs):\n    return {body}")
    with pytest.raises(error, match=rf"objective.loss = .*own.py:2\) {problem}"):
        train(run_arguments("run", f"objective.loss={path}:f", "train.mini_batch_prompts=1"))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("logprobs.mean()", "must return a loss for each token"),
        ("logprobs, {'some': logprobs[:2]}", "the metric some as neither"),
        ("logprobs.detach()", "without a gradient"),
        ("inputs.mask", "raised AttributeError"),
    ],
)
def test_a_wrong_loss_is_named(tmp_path, body, problem):
    zeros, own = torch.zeros(3), plugin(tmp_path, "loss", f"def f(logprobs, inputs): return {body}")
    with pytest.raises(InputError, match=f"objective.loss = .*own.py:f .*{problem}"):
        own.loss(torch.zeros(3, requires_grad=True), LossInputs(zeros.long(), zeros, zeros, zeros))


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def f(logprobs): pass", r"must take \(logprobs, inputs\)$"),
        ("def g(logprobs, inputs): pass", "own.py has no f; its functions are: g$"),
        ("def f(:", "SyntaxError: .*own.py:1$"),
        ("f = 1", "not a callable"),
    ],
)
def test_what_is_no_such_function_is_refused_at_the_start(tmp_path, source, problem):
    with pytest.raises(InputError, match=f"can't be used: .*{problem}"):
        plugin(tmp_path, "loss", source)
