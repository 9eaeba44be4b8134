"""The embedded engine: what it samples, what it records, and what that depends on."""

import math
from collections import Counter

import pytest
import torch

from oracle import encode, load_plain, plain_logprobs
from reelrl.engines.base import Request, Sampling
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.engines.sampler import BLOCK, Sampler, reach
from reelrl.errors import Diverged
from reelrl.models import decoding, scoring
from reelrl.types import StopReason
from samples import question
from tiny import FAMILIES, OTHER_MODELS, TEXT_MODELS

MANY_STOPS = list(range(20))  # so that a random model's replies end at different lengths


def sample(policy, settings, questions, sampling, samples=4, batch_tokens=65536):
    prompts = [encode(policy, settings, asking) for asking in questions]
    requests = [Request(prompt, [100 * len(prompt) + i for i in range(samples)]) for prompt in prompts]
    return prompts, EmbeddedEngine(policy, batch_tokens).generate(requests, sampling)


def ids(groups):
    return [[episode.ids for episode in group] for group in groups]


@pytest.mark.parametrize(
    "sampling",
    [Sampling(20), Sampling(20, temperature=0.6), Sampling(20, 3, temperature=0.6, top_p=0.8, top_k=50)],
    ids=["plain", "cold", "cut"],
)
@pytest.mark.parametrize("name", FAMILIES + TEXT_MODELS + OTHER_MODELS)
def test_recorded_logprobs_match_the_trainers_and_plain_transformers(make_policy, questions, name, sampling):
    policy, settings = make_policy(name)
    policy.stop_ids, plain = MANY_STOPS, load_plain(settings.model.path, policy)
    asked = list(questions.values())
    if name in TEXT_MODELS:
        asked = [question("Why?"), question("And why is that, do you think?")]
    prompts, groups = sample(policy, settings, asked, sampling)
    for asking, prompt, group in zip(asked, prompts, groups, strict=True):
        trained = scoring.logprobs(policy, prompt, group, sampling.temperature)
        for episode, values in zip(group, trained, strict=True):
            torch.testing.assert_close(torch.tensor(episode.logprobs), values, atol=1e-4, rtol=0)
        fresh, blocked = encode(policy, settings, asking), policy.family.placeholder_ids
        expected = plain_logprobs(plain, fresh, group[0].ids, blocked, sampling.temperature)
        torch.testing.assert_close(torch.tensor(group[0].logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_do_not_depend_on_path_batch_or_order(make_policy, questions, name):
    asked, sampling = list(questions.values()), Sampling(12)
    fast, settings = make_policy(name)
    plain, _ = make_policy(name, "train.shared_prefix=false")
    fast.stop_ids = plain.stop_ids = MANY_STOPS
    expected = ids(sample(fast, settings, asked, sampling)[1])
    assert len({len(reply) for group in expected for reply in group}) > 2
    assert ids(sample(plain, settings, asked, sampling)[1]) == expected
    assert ids(sample(fast, settings, asked[::-1], sampling, batch_tokens=150)[1]) == expected[::-1]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_placeholders_are_never_sampled(make_policy, questions, name, shared):
    policy, settings = make_policy(name, f"train.shared_prefix={shared}")
    blocked = policy.family.placeholder_ids
    assert len(blocked) == (1 if name == "smolvlm" else 2)
    policy.model.lm_head.register_forward_hook(lambda _, __, out: out.index_fill(-1, torch.tensor(blocked), 50))
    (prompt,), (group,) = sample(policy, settings, [questions["image"]], Sampling(8))
    assert not {token for episode in group for token in episode.ids} & set(blocked)
    for episode, values in zip(group, scoring.logprobs(policy, prompt, group, 1.0), strict=True):
        torch.testing.assert_close(torch.tensor(episode.logprobs), values, atol=1e-4, rtol=0)
        assert values.min() > -20


def test_lengths_and_stop_reasons(make_policy, questions):
    policy, settings = make_policy("llama")
    policy.stop_ids = list(range(64))
    _, (group,) = sample(policy, settings, [questions["text"]], Sampling(6, min_new_tokens=3), samples=32)
    assert {len(episode.ids) for episode in group} == {4, 5, 6}
    assert {episode.stop_reason for episode in group} == {StopReason.END, StopReason.LENGTH}
    assert all((episode.stop_reason is StopReason.END) == (episode.ids[-1] < 64) for episode in group)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1), [0.5, 0.25, 0.15, 0.1]),
        (Sampling(1, temperature=0.5), [0.725, 0.181, 0.065, 0.029]),
        (Sampling(1, top_k=2), [2 / 3, 1 / 3, 0, 0]),
        (Sampling(1, top_p=0.8), [5 / 9, 2.5 / 9, 1.5 / 9, 0]),
        (Sampling(1, temperature=0), [1, 0, 0, 0]),
    ],
)
def test_tokens_follow_the_distribution(make_policy, sampling, expected):
    policy, _ = make_policy("llama")
    logits = torch.tensor([0.5, 0.25, 0.15, 0.1]).log().expand(4000, -1)
    counts = Counter(Sampler(policy.head, [9], range(4000), sampling).advance(logits).tolist())
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(bool(counts[token]) == bool(share) for token, share in enumerate(expected))


def test_a_diverged_model_is_reported(make_policy):
    policy, _ = make_policy("llama")
    with pytest.raises(Diverged, match=r"train\.lr"):
        Sampler(policy.head, [9], [0], Sampling(1)).advance(torch.full((1, 4), math.nan))


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_that_read_one_copy_of_their_prompt_equal_those_with_their_own(
    make_policy, questions, name, monkeypatch
):
    policy, settings = make_policy(name)
    policy.stop_ids, asked, reads = MANY_STOPS[:8], list(questions.values()), []
    attend = decoding.SharedPrompts.attend
    monkeypatch.setattr(decoding.SharedPrompts, "attend", lambda *given: reads.append(1) or attend(*given))
    monkeypatch.setattr(decoding, "GROWTH", 7)
    shared, count = sample(policy, settings, asked, Sampling(40), samples=3)[1], len(reads)
    monkeypatch.setattr(decoding, "PLAIN_ATTENTION", ())
    copied = sample(policy, settings, asked, Sampling(40), samples=3)[1]
    assert len(reads) == count > 0 and ids(shared) == ids(copied)
    for ours, theirs in zip(sum(shared, []), sum(copied, []), strict=True):  # noqa: RUF017
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("size", [1, BLOCK - 1, BLOCK, 5 * BLOCK + 3])
def test_a_draw_by_blocks_is_the_draw_from_one_running_sum(size):
    torch.manual_seed(size)
    weights = torch.randint(1, 99, (400, size)) * (torch.rand(400, size) < torch.rand(400, 1) ** 4)
    weights[torch.arange(400), torch.randint(size, (400,))] += 1
    shares = 1 - torch.rand(400, 1, dtype=torch.float64)
    shares[:20], shares[20:40] = 1, 2**-53
    sums = weights.cumsum(-1).double()
    found = reach(weights.float(), shares)
    assert found.tolist() == torch.searchsorted(sums, shares * sums[:, -1:])[:, 0].tolist()
    assert weights.gather(-1, found[:, None]).all()
