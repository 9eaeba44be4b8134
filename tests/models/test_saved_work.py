"""Work that is done once, or ahead of time, gives what doing it again would."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from reelrl.models.cache import Prefix
from reelrl.models.reuse import KeptPasses
from reelrl.parallel.masters import ADDS_IN_PLACE

from oracle import encode, episodes
from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.data.stream import Stream
from reelrl.engines.base import Sampling
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.models import history, scoring
from reelrl.models.cpu import LARGE_WEIGHT, tune_for_cpu
from reelrl.models.features import ENTRY_BYTES, FeatureCache
from reelrl.models.policy import Policy
from reelrl.rollout import loading
from reelrl.types import Prompt
from runs import outcome, train
from scripted import played


def counted(module):
    calls = []
    module.register_forward_pre_hook(lambda _, given: calls.append(len(given[0])))
    return calls


def test_a_frozen_tower_runs_once_for_each_medium_and_the_run_is_the_same(run_arguments, tmp_path, monkeypatch):
    from reelrl.models.families.qwen import Qwen3VL

    calls, features = [], Qwen3VL.features
    monkeypatch.setattr(Qwen3VL, "features", lambda *given: calls.append(bool(given[2])) or features(*given))
    train(run_arguments("kept", "train.steps=6"))
    kept = sum(calls)
    train(run_arguments("again", "train.steps=6", "model.feature_cache_mb=0"))
    assert 0 < kept <= (sum(calls) - kept) / 2 and outcome(tmp_path / "kept") == outcome(tmp_path / "again")


def test_the_cache_tells_inputs_apart_and_keeps_to_its_budget():
    cache, flat = FeatureCache(2 * (ENTRY_BYTES + 4)), torch.zeros(4)
    inputs = [{"a": flat}, {"a": flat.view(2, 2)}, {"a": flat + 1}]
    found = [[cache.get(own, lambda: {"image": torch.rand(1)}) for own in inputs] for _ in range(2)]
    assert [first is second for first, second in zip(*found, strict=True)] == [True, True, False]
    assert found[0][0] is not found[0][1]


def test_samples_that_are_alike_run_once_and_each_keeps_its_weight(make_policy, questions):
    first, second = episodes([4, 3])
    group, weights, found = (
        [first, second, replace(first), replace(first, mask=[False] + [True] * 3)],
        [1, 2, -4, 8],
        [],
    )
    for shared in (True, False):
        policy, settings = make_policy("qwen3_vl", f"train.shared_prefix={shared}")
        rows, prompt = counted(policy.blocks[0]), encode(policy, settings, questions["image"])
        scoring.backward(policy, prompt, group, lambda s: (s.logprobs.sum(-1) * s.each(weights)).sum(), 1.0)
        assert rows == ([1, 3] if shared else [4])
        found.append(torch.cat([weight.grad.flatten() for weight in policy.trainable_weights().values()]))
    assert (found[0] - found[1]).norm() < 1e-4 * found[1].norm()


def test_a_peek_moves_nothing(mixed_shard):
    settings = load_settings([f"data.train={mixed_shard}"]).data
    plain, peeked = (Stream(Dataset(settings, "train"), settings, 0) for _ in range(2))
    for count in (3, 1, 11, 2):
        ahead = peeked.peek(5)
        assert peeked.position == plain.position
        assert (taken := peeked.take(count)) == plain.take(count) and taken[:5] == ahead[:count]


@pytest.mark.parametrize("steps", [1, 2])
def test_the_next_steps_media_are_decoded_ahead_and_only_once(run_arguments, monkeypatch, steps):
    loads, load, expect, expected = [], loading.load_media, loading.Loader.expect, []
    monkeypatch.setattr(loading, "load_media", lambda q, *rest: loads.append(q) or load(q, *rest))
    monkeypatch.setattr(loading.Loader, "expect", lambda self, own: expected.extend(own) or expect(self, own))
    train(run_arguments("run", f"train.steps={steps}"))
    assert len(expected) == 4 * (steps - 1)
    assert all(sum(loaded is question for loaded in loads) == 1 for question in expected)


@pytest.mark.parametrize(
    ("model", "more"), [("qwen3_5", "model.freeze_vision=false"), ("smolvlm", "model.lora.rank=4")]
)
def test_a_prompts_pass_is_kept_only_for_the_update_on_the_same_weights(
    run_arguments, tmp_path, monkeypatch, model, more
):
    passes, prefill = [], Policy.prefill
    monkeypatch.setattr(Policy, "prefill", lambda *given: passes.append(1) or prefill(*given))
    counts = []
    for name, budget in (("kept", 1000), ("again", 0)):
        settings = [more, f"train.reuse_mb={budget}", "train.mini_batch_prompts=2", "objective.kl_coef=0.1"]
        norms = [line["grad_norm"] for line in train(run_arguments(name, *settings, model=model))]
        counts.append((len(passes), norms))
        passes.clear()
    assert counts[1][0] - counts[0][0] == 2 * 2 and counts[0][1] == pytest.approx(counts[1][1], rel=1e-4)


def test_passes_are_kept_within_their_budget():
    layer, given = torch.nn.Linear(1000, 1000), [Prompt({"input_ids": torch.zeros(1, n)}) for n in (900, 1, 1, 1)]
    kept = KeptPasses(layer, token_bytes=10)
    with torch.no_grad(), kept.keeping(9000):
        found = [kept.run(prompt, lambda _: Prefix([], layer(torch.ones(1000)), None, 1)) for prompt in given]
    assert [own.last_hidden.requires_grad for own in found] == [False, True, True, False]
    assert [kept.take(prompt) for prompt in given] == [None, found[1], found[2], None] and not kept.take(given[1])


@pytest.mark.parametrize("name", ["qwen3_vl", "llama"])
def test_gradients_that_are_added_in_place_equal_autograds(make_policy, questions, name):
    found = []
    for in_place in (True, False):
        policy, settings = make_policy(name, "model.freeze_vision=false", "train.micro_batch_tokens=8")
        weights = policy.trainable_weights()
        for weight in weights.values():
            setattr(weight, ADDS_IN_PLACE, in_place)
        prompt = encode(policy, settings, questions["text" if name == "llama" else "both"])
        scoring.backward(policy, prompt, episodes([5, 4, 1]), lambda scores: scores.logprobs.sum(), 1.0)
        found.append({key: weight.grad for key, weight in weights.items()})
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shape", [(0,), (1,), (4, 1), (5,), (8, 1), (3, 41)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_large_layer_on_a_cpu_gives_what_torchs_own_does(shape, bias):
    torch.manual_seed(0)
    plain = torch.nn.Linear(257, LARGE_WEIGHT // 256, bias)
    tune_for_cpu(tuned := deepcopy(plain))
    setattr(tuned.weight, ADDS_IN_PLACE, True)
    wide, found = torch.randn(*shape, 2 * 257), []
    for layer in (plain, tuned):
        inputs = wide[..., ::2].requires_grad_()  # not contiguous, and neither is the gradient of a sum
        (layer(inputs).square().sum() + layer(inputs).sum()).backward()
        with torch.inference_mode():
            found.append([layer(inputs), inputs.grad, *(weight.grad for weight in layer.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5"])
def test_each_token_of_an_episode_is_run_again_at_most_once(make_policy, questions, monkeypatch, name):
    tools = ["rollout.max_turns=4", "tools.describe=false", "tools.unit=thousandths"]
    policy, settings = make_policy(f"{name}+tools", *tools)
    lengths, extend, found = [], history.extend, []
    monkeypatch.setattr(history, "extend", lambda *given: lengths.append(len(given[2].ids)) or extend(*given))
    for budget in (65536, 1):
        group = played(policy.family, settings, questions["both"], EmbeddedEngine(policy, budget), 6, Sampling(8))
        found.append((group.episodes, sum(lengths)))
        lengths.clear()
    (kept, once), (again, repeated) = found
    assert repeated > once == sum(len(episode.ids) - len(episode.last_turn) for episode in kept)
    for ours, theirs in zip(kept, again, strict=True):
        assert ours.ids == theirs.ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
