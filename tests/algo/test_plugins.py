"""The user's own advantage and loss, named as `file.py:name`."""

import pytest
import torch

from formulas import group_of
from reelrl.algo.losses import LossInputs
from reelrl.algo.plugins import load_plugins
from reelrl.config import load_settings
from reelrl.errors import InputError
from runs import distance, train, weights

OWN = """
def centred(group):
    rewards = [episode.reward.value for episode in group.episodes]
    return [r - sum(rewards) / len(rewards) for r in rewards]


def reinforce(logprobs, inputs):
    return -inputs.advantages * logprobs, {"probability": logprobs.exp(), "mean": logprobs.exp().mean().item()}
"""


def plugin(tmp_path, key, source):
    (path := tmp_path / "own.py").write_text(source)
    return load_plugins(load_settings([f"objective.{key}={path}:f"]).objective)[f"objective.{key}"]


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
        ("[1.0]", r"returned \[1.0\] for test.parquet row 7; .* each of the group's 2 episodes"),
        ("[1.0, float('nan')]", "one finite number"),
        ("None", "returned None"),
        ("1 / 0", r"raised ZeroDivisionError: division by zero, at .*own.py:1"),
    ],
)
def test_a_wrong_advantage_is_named(tmp_path, body, problem):
    with pytest.raises(InputError, match=f"objective.advantage = .*own.py:f .*{problem}"):
        plugin(tmp_path, "advantage", f"def f(group): return {body}").advantage(group_of([0, 1]))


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


@pytest.mark.parametrize("source", ["def f(logprobs): pass", "def g(logprobs, inputs): pass", "def f(:", "f = 1"])
def test_what_is_no_such_function_is_refused_at_the_start(tmp_path, source):
    with pytest.raises(InputError, match=r"can't be used .* a function of \(logprobs, inputs\)"):
        plugin(tmp_path, "loss", source)
