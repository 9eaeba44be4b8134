"""On every back end, several ranks give one process's gradients, whatever each rank has to do."""

from importlib.util import find_spec

import pytest
import torch

from cluster import joined, on_ranks
from conftest import SMALL_MEDIA
from marks import slow
from oracle import encode, episodes
from reelrl.config import load_settings
from reelrl.parallel.balance import assign, rebalance
from reelrl.parallel.ranks import Ranks
from reelrl.policy.families import load_family
from reelrl.policy.model import Policy
from reelrl.policy.source import find_model
from reelrl.policy.work import Work
from reelrl.train import passes
from reelrl.train.optimizer import Optimizer

# For each of two ranks, its questions and their replies' lengths. A micro-batch holds 40 tokens.
CASES = {
    "alike": ([("image", [3, 5])], [("image", [4, 2])]),
    "only text": ([("both", [3, 5])], [("text", [4, 2])]),
    "only video": ([("image", [3, 5]), ("both", [2])], [("video", [4, 2])]),
    "fewer micro-batches": ([("image", [1]), ("text", [30, 29, 28])], [("video", [1, 1])]),
    "nothing": ([], [("video", [30, 29]), ("image", [3])]),
    "nothing at all": ([], []),
}
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the deepspeed extra")


def zero(stage, *others, mark=pytest.mark.exhaustive):
    return pytest.param(*others, f"parallel.backend=zero{stage}", marks=[needs_deepspeed, mark])


def gradients(ranks, arguments, questions):
    """This rank's rows of each case's gradient, as Adam got it: its first moment tells. The weights stay still."""
    settings = load_settings(arguments)
    source = find_model(settings.model)
    policy = Policy(source, load_family(source), settings)
    optimizer, found = Optimizer(policy, ranks, settings), {}
    for case, parts in CASES.items():
        own = [item for place, part in enumerate(parts) if place * (ranks.size - 1) == ranks.rank for item in part]
        works = [Work(encode(policy, settings, questions[kind]), episodes(lengths), []) for kind, lengths in own]
        with optimizer.backend.training():
            passes.backward(policy, optimizer.backend, ranks, works, lambda work, scores: scores.logprobs.sum(), 1.0)
            norm = optimizer.step(0.0)
        found[case] = norm, {name: rows.clone() for name, rows in optimizer.backend.state("exp_avg")}
    return ranks.replicas.index, found


def rank_gradients(meeting, arguments, questions):
    with joined(meeting, *arguments) as ranks:
        return gradients(ranks, arguments, questions)


def assert_as_one_process(count, model, questions, *settings, tolerance=1e-5):
    arguments = [f"model.path={model}", "model.device=cpu", *SMALL_MEDIA, "train.micro_batch_tokens=40"]
    arguments += ["model.freeze_vision=false", "train.betas=[0, 0.9]", "train.max_grad_norm=1e9", *settings]
    _, expected = gradients(Ranks(), [a for a in arguments if not a.startswith("parallel.")], questions)
    results = on_ranks(count, rank_gradients, arguments, questions, limit_s=240)
    for replica in {replica for replica, _ in results}:
        shards = [found for index, found in results if index == replica]
        for case, (norm, whole) in expected.items():
            assert shards[0][case][0] == pytest.approx(norm, rel=tolerance), case
            for name, gradient in whole.items():
                error = (torch.cat([shard[case][1][name] for shard in shards]) - gradient).norm()
                assert error <= tolerance * max(gradient.norm(), 0.01 * norm), (case, name)


MODELS = (("qwen3_vl", "train.seed=0"), ("qwen3_5", "model.activation_checkpointing=true"))


@pytest.mark.parametrize(
    ("name", "setting", "backend"),
    [
        (*MODELS[0], "parallel.replicas=2"),
        slow(*MODELS[1], "parallel.replicas=1"),
        *(zero(stage, *MODELS[1], mark=pytest.mark.slow) for stage in (1, 2, 3)),
        *(zero(stage, *MODELS[0]) for stage in (1, 2, 3)),
    ],
)
def test_two_ranks(model_folder, questions, name, setting, backend):
    assert_as_one_process(2, model_folder(name), questions, backend, setting)


@pytest.mark.slow
def test_two_replicas_of_two_shards(model_folder, questions):
    assert_as_one_process(4, model_folder("qwen3_vl"), questions, "parallel.replicas=2")


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["parallel.replicas=1", zero(1), zero(2), zero(3)])
@pytest.mark.parametrize(
    ("name", "setting", "tolerance"),
    [
        ("smolvlm", "model.freeze_vision=true", 1e-5),
        ("qwen2_5_vl", "model.trainable=visual", 1e-5),
        ("qwen3_vl", "model.lora.rank=2", 1e-5),
        ("qwen3_vl", "model.dtype=bfloat16", 0.03),
        ("gemma3", "train.shared_prefix=false", 1e-5),
    ],
)
def test_other_ways_to_train_under_sharding(model_folder, questions, backend, name, setting, tolerance):
    assert_as_one_process(2, model_folder(name), questions, backend, setting, tolerance=tolerance)


def test_work_is_shared_by_its_size():
    assert assign([1, 9, 4, 5, 1], 2) == [0, 0, 1, 1, 1]
    assert rebalance([10, 10, 10, 10], [1] * 4, [0, 0, 0, 1], 2) == [1, 0, 0, 1]
    assert rebalance([10, 10], [10, 10], [0, 0], 2) == [0, 0]
