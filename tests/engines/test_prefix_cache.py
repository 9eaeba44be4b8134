"""The prefix cache spares the embedded engine the prefill of a context that it has seen, and changes no result."""

import pytest
import torch

from marks import slow
from oracle import encode, sampled_logprobs, trainer_logprobs
from reelrl.engines import prefix_cache
from reelrl.engines.base import SamplingParams
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.engines.prefix_cache import PrefixCache, prefill
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Episode, Span
from scripted import event_loop, generate

A, B, C = (Span(None, (token,) * 10) for token in (30, 31, 32))


def next_turn(context, token=40):
    """Return the context after a reply of 2 tokens and an observation of 3."""
    return Span(Span(context, (token,) * 2), (50,) * 3)


@pytest.fixture
def prefilled(monkeypatch):
    """Record the number of tokens in each prefill."""
    lengths = []

    def counting(policy, past, spans):
        lengths.append(sum(len(span.tokens) for span in spans))
        return prefill(policy, past, spans)

    monkeypatch.setattr(prefix_cache, "prefill", counting)
    return lengths


@pytest.fixture(scope="module")
def policy(make_policy):
    return make_policy("llama")[0].requires_grad_(False)


@pytest.fixture
def cost(prefilled):
    """Return a function that gets contexts from a cache, and counts the tokens that are prefilled for each."""

    def get(cache, context, in_use):
        prefilled.clear()
        assert cache.get(context, in_use).span == context
        return sum(prefilled)

    return lambda cache, *contexts: [get(cache, context, contexts) for context in contexts]


def test_only_what_follows_the_longest_cached_prefix_is_prefilled(policy, cost):
    cache, second, sibling = PrefixCache(policy, 1000), next_turn(A), next_turn(A, 41)
    assert cost(cache, A, B, A) == [10, 10, 0]
    assert cost(cache, second, sibling, second) == [5, 5, 0]
    assert cost(cache, next_turn(next_turn(second)), next_turn(C)) == [10, 15]
    cache.clear()
    assert cost(cache, C, second) == [10, 15]


@pytest.mark.parametrize(("budget", "expected"), [(30, [0, 0, 0]), (29, [10, 0, 0]), (10, [10, 10, 0]), (9, [10] * 3)])
def test_the_prompts_that_come_first_fill_the_budget(policy, cost, budget, expected):
    cache, last = PrefixCache(policy, budget), Span(None, (33,) * 31)
    assert cost(cache, A, B, C, last) == [10, 10, 10, 31]
    assert cost(cache, C, B, A) == expected


def test_later_turns_have_a_budget_of_their_own(policy, cost):
    cache, turns = PrefixCache(policy, 30), [next_turn(prompt) for prompt in (A, B, C)]
    assert cost(cache, *turns) == [15] * 3
    assert cost(cache, *turns) == [0, 0, 5]


def test_prompts_that_no_request_needs_are_evicted_for_new_ones(policy, cost):
    cache, last = PrefixCache(policy, 20), Span(None, (33,) * 21)
    cost(cache, A, B)
    assert cost(cache, C, B, last) == [10, 0, 21]
    assert cost(cache, B, C, A) == [0, 0, 10]


def test_an_episodes_last_turn_is_evicted_for_its_next(policy, cost):
    cache, context = PrefixCache(policy, 30), A
    assert [cost(cache, context := next_turn(context)) for _ in range(4)] == [[15], [5], [5], [5]]


@pytest.mark.parametrize("batch_tokens", [1, 1000])
def test_a_group_prefills_its_prompt_once_even_if_it_is_not_cached(make_policy, prefilled, batch_tokens):
    """With one turn the cache has no budget. The small batches split each group."""
    policy, settings = make_policy("llama", f"rollout.batch_tokens={batch_tokens}")
    generate(policy, settings, [(prompt, range(3)) for prompt in (A, B)], SamplingParams(2))
    assert prefilled == [10, 10]
    prefilled.clear()
    turns = [(next_turn(prompt, token), [0]) for token in (40, 41, 42) for prompt in (A, B)]
    generate(policy, settings, turns, SamplingParams(2))
    assert prefilled == [10, 5, 5, 5] * 2


@pytest.mark.parametrize("max_turns", [1, 2])
def test_new_weights_and_sleep_empty_the_cache(make_policy, prefilled, max_turns):
    policy, settings = make_policy("llama", f"rollout.max_turns={max_turns}")
    runner, params = ModelRunner(policy, settings), SamplingParams(3)
    with event_loop() as loop:
        engine = EmbeddedEngine(policy, settings.rollout, loop)
        old, again = (loop.run(engine.generate(A, params, 0)) for _ in range(2))
        assert again == old and prefilled == [10]
        for weight in policy.parameters():
            weight.data.mul_(1.1)
        runner.updates = 1
        engine.load_weights(runner.weights())
        new = loop.run(engine.generate(A, params, 0))
        engine.sleep()
        assert loop.run(engine.generate(A, params, 0)) == new and prefilled == [10] * 3
    assert (old.version, new.version) == (0, 1) and new.logprobs != old.logprobs
    assert new.logprobs == generate(policy, settings, [(A, [0])], params)[0][0].logprobs


@pytest.mark.parametrize("name", ["mistral", "qwen3_vl", "qwen3_5", slow("qwen2_5_vl"), slow("smolvlm"), slow("gpt2")])
def test_cached_and_uncached_turns_equal_each_other_and_the_trainer(make_policy, questions, prefilled, name):
    policy, settings = make_policy(name, "rollout.max_turns=4")
    shown = encode(policy, settings, questions["image" if policy.family.sees_media else "text"])
    observations = [((50,), None), (shown.tokens, shown.media), ((51, 52, 53), None)]

    def play(loop, engine):
        prefilled.clear()
        turns = [loop.run_all(engine.generate(shown, SamplingParams(2), seed) for seed in range(2))]
        for observation in observations:
            contexts = enumerate(Span(completion.span, *observation) for completion in turns[-1])
            turns.append(loop.run_all(engine.generate(context, SamplingParams(2), seed) for seed, context in contexts))
        return [Episode(completions) for completions in zip(*turns, strict=True)], sum(prefilled)

    single_turn = settings.rollout.model_copy(update={"max_turns": 1})  # which gives the cache no budget
    with event_loop() as loop:
        cached, few = play(loop, EmbeddedEngine(policy, settings.rollout, loop))
        uncached, many = play(loop, EmbeddedEngine(policy, single_turn, loop))
    assert few == shown.end + sum(episode.spans[-1].start - shown.end for episode in cached) < many
    for ours, theirs, trained in zip(cached, uncached, trainer_logprobs(policy, settings, cached), strict=True):
        assert ours.spans == theirs.spans
        torch.testing.assert_close(sampled_logprobs(ours), sampled_logprobs(theirs), atol=1e-4, rtol=0)
        torch.testing.assert_close(sampled_logprobs(ours), trained, atol=1e-4, rtol=0)
