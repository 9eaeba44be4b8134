"""The embedded engine: what it samples, what it records, and what that depends on."""

import math
from collections import Counter

import pytest
import torch

import tiny
from mock_servers import MockSglang
from oracle import encode, episode, load_plain, plain_logprobs, trainer_logprobs
from reelrl.engines.base import SamplingParams
from reelrl.engines.sampler import BLOCK, SampledSequence, Sampler, sample_inverse_cdf
from reelrl.engines.servers.server import GenerateRequest
from reelrl.engines.servers.vllm import Vllm
from reelrl.errors import Diverged
from reelrl.types import Episode, StopReason
from samples import question
from scripted import generate
from tiny import FAMILIES, OTHER_MODELS, TEXT_MODELS

MANY_STOPS = list(range(20))  # so that a random model's replies end at different lengths


def sample(policy, settings, questions, params, samples=4):
    """Return the completions for each question."""
    prompts = [encode(policy, settings, asking) for asking in questions]
    return generate(policy, settings, [(p, [100 * p.end + i for i in range(samples)]) for p in prompts], params)


def ids(groups):
    return [[completion.span.tokens for completion in group] for group in groups]


def assert_trainer_agrees(policy, settings, group, temperature=1.0):
    trained = trainer_logprobs(policy, settings, [Episode((completion,)) for completion in group], temperature)
    for completion, values in zip(group, trained, strict=True):
        torch.testing.assert_close(torch.tensor(completion.logprobs), values, atol=1e-4, rtol=0)


def make_sampler(policy, params, samples):
    return Sampler(policy, [SampledSequence(seed, params.max_new_tokens) for seed in range(samples)], params, steps=1)


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(20),
        SamplingParams(20, temperature=0.6),
        SamplingParams(20, 3, temperature=0.6, top_p=0.8, top_k=50),
    ],
    ids=["plain", "cold", "cut"],
)
@pytest.mark.parametrize("name", FAMILIES + TEXT_MODELS + OTHER_MODELS)
def test_recorded_logprobs_match_the_trainers_and_plain_transformers(make_policy, questions, name, params):
    policy, settings = make_policy(name)
    policy.stop_ids, plain = MANY_STOPS, load_plain(settings.model.path, policy)
    asked = list(questions.values())
    if name in TEXT_MODELS:
        asked = [question("Why?"), question("And why is that, do you think?")]
    for asking, group in zip(asked, sample(policy, settings, asked, params), strict=True):
        assert_trainer_agrees(policy, settings, group, params.temperature)
        fresh, blocked = encode(policy, settings, asking), policy.family.placeholder_ids
        expected = plain_logprobs(plain, fresh, group[0].span.tokens, blocked, params.temperature)
        torch.testing.assert_close(torch.tensor(group[0].logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_samples_do_not_depend_on_path_batch_or_order(make_policy, questions, name):
    asked, params = list(questions.values()), SamplingParams(12)
    fast, settings = make_policy(name)
    plain, _ = make_policy(name, "train.shared_prefix=false")
    fast.stop_ids = plain.stop_ids = MANY_STOPS
    expected = ids(sample(fast, settings, asked, params))
    assert len({len(reply) for group in expected for reply in group}) > 2
    assert ids(sample(plain, settings, asked, params)) == expected
    small_batches = make_policy(name, "rollout.batch_tokens=150")[1]
    assert ids(sample(fast, small_batches, asked[::-1], params)) == expected[::-1]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_placeholders_are_never_sampled(make_policy, questions, name, shared):
    policy, settings = make_policy(name, f"train.shared_prefix={shared}")
    blocked = policy.family.placeholder_ids
    assert len(blocked) == (1 if name == "smolvlm" else 2)
    policy.model.lm_head.register_forward_hook(lambda _, __, out: out.index_fill(-1, torch.tensor(blocked), 50))
    (group,) = sample(policy, settings, [questions["image"]], SamplingParams(8))
    assert not {token for completion in group for token in completion.span.tokens} & set(blocked)
    assert_trainer_agrees(policy, settings, group)
    assert min(min(completion.logprobs) for completion in group) > -20


def test_lengths_and_stop_reasons(make_policy, questions):
    policy, settings = make_policy("llama")
    policy.stop_ids = list(range(64))
    (group,) = sample(policy, settings, [questions["text"]], SamplingParams(6, min_new_tokens=3), samples=32)
    assert {len(completion.span.tokens) for completion in group} == {4, 5, 6}
    assert {completion.stop_reason for completion in group} == {StopReason.END, StopReason.LENGTH}
    assert all((completion.stop_reason is StopReason.END) == (completion.span.tokens[-1] < 64) for completion in group)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (SamplingParams(1), [0.5, 0.25, 0.15, 0.1]),
        (SamplingParams(1, temperature=0.5), [0.725, 0.181, 0.065, 0.029]),
        (SamplingParams(1, top_k=2), [2 / 3, 1 / 3, 0, 0]),
        (SamplingParams(1, top_p=0.8), [5 / 9, 2.5 / 9, 1.5 / 9, 0]),
        (SamplingParams(1, temperature=0), [1, 0, 0, 0]),
    ],
)
def test_tokens_follow_the_distribution(make_policy, params, expected):
    policy, _ = make_policy("llama")
    logits = torch.tensor([0.5, 0.25, 0.15, 0.1]).log().expand(4000, -1)
    counts = Counter(make_sampler(policy, params, 4000).step(logits).tolist())
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(bool(counts[token]) == bool(share) for token, share in enumerate(expected))


@pytest.mark.parametrize("params", [SamplingParams(1), SamplingParams(1, top_p=0.5), SamplingParams(1, temperature=0)])
def test_a_diverged_model_is_reported(make_policy, params):
    sampler = make_sampler(make_policy("llama")[0], params, 1)
    (token,) = sampler.step(torch.full((1, 4), math.nan))
    assert 0 <= token < 4  # the model is fed this token until the next sync
    with pytest.raises(Diverged, match=r"train\.lr"):
        sampler.sync()


@pytest.mark.parametrize("size", [1, BLOCK - 1, BLOCK, 5 * BLOCK + 3])
def test_a_draw_by_blocks_equals_the_draw_from_one_cumulative_sum(size):
    torch.manual_seed(size)
    weights = torch.randint(1, 99, (400, size)) * (torch.rand(400, size) < torch.rand(400, 1) ** 4)
    weights[torch.arange(400), torch.randint(size, (400,))] += 1
    uniforms = 1 - torch.rand(400, 1, dtype=torch.float64)
    uniforms[:20], uniforms[20:40] = 1, 2**-53
    sums = weights.cumsum(-1).double()
    found = sample_inverse_cdf(weights.float(), uniforms)
    assert found.tolist() == torch.searchsorted(sums, uniforms * sums[:, -1:])[:, 0].tolist()
    assert weights.gather(-1, found[:, None]).all()


@pytest.fixture(scope="module")
def padded_model(tmp_path_factory):
    """A model with 2,000 rows in its embedding, and 263 tokens."""
    return tiny.build("qwen3_vl", tmp_path_factory.mktemp("padded"), vocab_size=2000)


@pytest.mark.parametrize("shared", [True, False])
def test_ids_that_the_tokenizer_lacks_are_never_sampled(make_policy, questions, padded_model, shared):
    policy, settings = make_policy(padded_model, f"train.shared_prefix={shared}")
    (group,) = sample(policy, settings, [questions["image"]], SamplingParams(8))
    assert max(token for completion in group for token in completion.span.tokens) < len(policy.family.tokenizer)
    assert_trainer_agrees(policy, settings, group)


def test_a_server_is_told_of_those_ids_and_a_stray_one_has_no_loss(make_policy, model_folder, questions, padded_model):
    policy, settings = make_policy(padded_model)
    with MockSglang(model_folder("llama")) as server:  # only for its address: nothing is sent
        body = Vllm(server.url, policy.family, settings).body(
            GenerateRequest([5], [], [0], SamplingParams(1), []), [0], []
        )
    bias = list(map(int, body["sampling_params"]["logit_bias"]))
    assert bias == [*policy.family.placeholder_ids, *range(263, 263 + 1022)]
    prompt = encode(policy, settings, questions["text"])
    (logprobs,) = trainer_logprobs(policy, settings, [episode(prompt, [30, 1999, 31])])
    assert len(logprobs) == 2 and logprobs.min() > -20
