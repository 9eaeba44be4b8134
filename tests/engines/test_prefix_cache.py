"""The prefix cache spares the embedded engine the prefill of a context that it has seen, and changes no result."""

import pytest
import torch

from marks import slow
from oracle import encode, sampled_logprobs, trainer_logprobs
from reelrl.engines import prefix_cache
from reelrl.engines.base import SamplingParams
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.engines.kv_cache import KVCache
from reelrl.engines.prefill import prefill
from reelrl.engines.prefix_cache import PrefixCache
from reelrl.engines.scheduler import SYNC_INTERVAL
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

    def counting(policy, cache, past, context):
        lengths.append(context.end - past.length)
        return prefill(policy, cache, past, context)

    monkeypatch.setattr(prefix_cache, "prefill", counting)
    return lengths


@pytest.fixture(scope="module")
def policy(make_policy):
    return make_policy("llama")[0].requires_grad_(False)


@pytest.fixture
def cost(prefilled):
    """Return a function that gets contexts from a cache, and counts the tokens that are prefilled for each."""

    def get(cache, context):
        prefilled.clear()
        missing = cache.missing(context)
        assert cache.get(context).length == context.end and sum(prefilled) == missing
        return missing

    return lambda cache, *contexts: [get(cache, context) for context in contexts]


def test_only_what_follows_the_longest_cached_prefix_is_prefilled_and_stored(policy, cost):
    cache, second, sibling = PrefixCache(policy, slots := KVCache(1000, 1)), next_turn(A), next_turn(A, 41)
    assert cost(cache, A, B, A) == [10, 10, 0]
    assert cost(cache, second, sibling, second) == [5, 5, 0]
    assert cost(cache, next_turn(next_turn(second)), next_turn(C)) == [10, 15]
    assert slots.free == 1000 - 55
    while cache.evict_oldest(keep=()):
        pass
    assert slots.free == 1000 and cost(cache, C, second) == [10, 15]


def test_the_oldest_prefix_is_evicted_first_and_a_prompt_after_its_turns(policy, cost):
    cache, free = PrefixCache(policy, slots := KVCache(40, 1)), []
    cost(cache, A, B, next_turn(A), C)
    while cache.evict_oldest(keep={C}):
        free.append(slots.free)
    assert free == [15, 20, 30] and cost(cache, C, B) == [0, 10]


@pytest.mark.parametrize(("budget", "expected"), [(42, []), (29, [10]), (14, [10, 10])])
def test_prompts_stay_cached_until_their_slots_are_wanted(make_policy, prefilled, budget, expected):
    policy, settings = make_policy("llama", f"rollout.batch_tokens={budget}", "rollout.max_turns=2")
    with event_loop() as loop:
        engine = EmbeddedEngine(policy, settings.rollout, loop)
        for prompt in (A, B, C, C, B, A):
            loop.run(engine.generate(prompt, SamplingParams(4, min_new_tokens=4), 0))
    assert prefilled == [10, 10, 10, *expected]


def test_an_episodes_turns_take_no_more_slots_than_its_tokens(make_policy, prefilled):
    policy, settings = make_policy("llama", "rollout.batch_tokens=27", "rollout.max_turns=4")
    with event_loop() as loop:
        engine, context = EmbeddedEngine(policy, settings.rollout, loop), A
        for _ in range(4):
            context = Span(loop.run(engine.generate(context, SamplingParams(2, min_new_tokens=2), 0)).span, (50,) * 3)
    assert prefilled == [10, 4, 4, 4]


@pytest.mark.parametrize("batch_tokens", [1, 1000])
def test_a_group_prefills_its_prompt_once_however_small_the_cache(make_policy, prefilled, batch_tokens):
    """The small cache takes one sample at a time."""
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


@pytest.mark.parametrize(
    ("name", "interval"),
    [
        ("mistral", 1),
        ("qwen3_vl", 4),
        ("qwen3_5", 1),
        ("qwen3_5", 4),
        *(slow(n, 1) for n in ("qwen2_5_vl", "smolvlm", "gpt2")),
    ],
)
def test_cached_and_uncached_turns_equal_each_other_and_the_trainer(
    make_policy, questions, prefilled, monkeypatch, name, interval
):
    monkeypatch.setitem(SYNC_INTERVAL, "cpu", interval)
    policy, settings = make_policy(name, "rollout.max_turns=4")
    shown = encode(policy, settings, questions["image" if policy.family.sees_media else "text"])
    params = SamplingParams(7, min_new_tokens=7)
    observations = [((50,), None), (shown.tokens, shown.media), ((51, 52, 53), None)]

    def play(loop, engine):
        prefilled.clear()
        turns = [loop.run_all(engine.generate(shown, params, seed) for seed in range(2))]
        for observation in observations:
            contexts = enumerate(Span(completion.span, *observation) for completion in turns[-1])
            turns.append(loop.run_all(engine.generate(context, params, seed) for seed, context in contexts))
        return [Episode(completions) for completions in zip(*turns, strict=True)], sum(prefilled)

    single_turn = settings.rollout.model_copy(update={"max_turns": 1})  # which caches no reply
    with event_loop() as loop:
        cached, few = play(loop, EmbeddedEngine(policy, settings.rollout, loop))
        uncached, many = play(loop, EmbeddedEngine(policy, single_turn, loop))
    again = 3 if (name, interval) == ("qwen3_5", 4) else 1  # a recurrent state goes back to the last read
    assert few == shown.end + 2 * sum(again + len(tokens) for tokens, _ in observations) < many
    for ours, theirs, trained in zip(cached, uncached, trainer_logprobs(policy, settings, cached), strict=True):
        assert ours.spans == theirs.spans
        torch.testing.assert_close(sampled_logprobs(ours), sampled_logprobs(theirs), atol=1e-4, rtol=0)
        torch.testing.assert_close(sampled_logprobs(ours), trained, atol=1e-4, rtol=0)
