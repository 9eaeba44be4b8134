"""One KV cache serves all requests. However they are scheduled, cut or padded, they get the same samples."""

import random
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fake_cuda import fake_cuda
from marks import slow
from oracle import encode, trainer_logprobs
from reelrl.engines import cached_attention, decoding, prefill, prefix_cache, scheduler, speculation
from reelrl.engines.base import SamplingParams
from reelrl.engines.kv_cache import Extent, KVCache, last_tokens
from reelrl.engines.sampler import SampledSequence
from reelrl.engines.scheduler import BatchScheduler, ReplyRequest, rehearse_sampling
from reelrl.models.head import Head
from reelrl.types import Episode, Span

PROMPTS = [Span(None, tuple(range(30, 30 + length))) for length in (20, 33, 27)]


def run(policy, settings, prompts=PROMPTS, samples=3, params=SamplingParams(24), **changes):  # noqa: B008
    """Return the completions, and the scheduler that made them."""
    assert policy.shared_prefix
    batch = BatchScheduler(policy, settings.rollout.model_copy(update=changes))
    sequences = [(p, SampledSequence(100 * p.end + i, params.max_new_tokens)) for p in prompts for i in range(samples)]
    batch.add(requests := [ReplyRequest(prompt, params, sequence) for prompt, sequence in sequences])
    while batch.requests:
        batch.step()
    return [request.result.result(0) for request in requests], batch


def assert_same_samples(found, expected):
    assert [completion.span for completion in found] == [completion.span for completion in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert [*ours.logprobs, ours.entropy] == pytest.approx([*theirs.logprobs, theirs.entropy], abs=1e-4)


@pytest.fixture
def batches(monkeypatch):
    """Record the rows that are decoded between each two reads."""
    found, decode = [], decoding.Decoder.decode
    monkeypatch.setattr(decoding.Decoder, "decode", lambda *given: found.append(given[1]) or decode(*given))
    return found


@pytest.fixture
def prefills(monkeypatch):
    """Record the context of each prefill."""
    found = []
    monkeypatch.setattr(prefix_cache, "prefill", lambda *given: found.append(given[3]) or prefill.prefill(*given))
    return found


@pytest.mark.parametrize("block", [1, 4])
def test_no_slot_is_handed_out_twice_and_every_free_one_can_be_used(block):
    cache, held, rng = KVCache(200, block), [], random.Random(0)
    for _ in range(300):
        if cache.free and rng.random() < 0.55:
            held.append(cache.allocate(tokens := rng.randint(1, min(40, cache.free))))
            assert sum(extent.length for extent in held[-1]) == tokens
        elif held:
            cache.release(held.pop(rng.randrange(len(held))))
        extents = sorted(extent for own in held for extent in own)
        assert all(a.end <= b.start for a, b in pairwise([*extents, Extent(200, 0)]))
        assert cache.free == 200 - sum(cache.rounded(extent.length) for extent in extents)


def test_the_last_tokens_of_a_sequence_may_span_extents():
    extents = [Extent(50, 4), Extent(0, 3), Extent(9, 2)]
    assert last_tokens(extents, 4) == [Extent(1, 2), Extent(9, 2)] and last_tokens(extents, 99) == extents


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_5"])
def test_a_prompt_counts_once_and_is_prefilled_once(make_policy, batches, prefills, name, dtype):
    policy, settings = make_policy(name, f"model.dtype={dtype}", f"rollout.batch_tokens={33 + 16 * 4}")
    found, batch = run(policy, settings, PROMPTS[1:2], 16, SamplingParams(4, min_new_tokens=4))
    assert [len(rows) for rows in batches] == [16] * 3 and prefills == PROMPTS[1:2]
    assert {len(buffer) for pair in batch.cache.layers.values() for buffer in pair} == {33 + 16 * 4 + 1}
    for ours, trained in zip(found, trainer_logprobs(policy, settings, [Episode((c,)) for c in found]), strict=True):
        assert ours.logprobs == pytest.approx(trained.tolist(), abs=1e-4 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_waiting_request_takes_the_row_of_one_that_ends(make_policy, batches, name):
    policy, settings = make_policy(name)
    policy.stop_ids = list(range(20))
    expected, _ = run(policy, settings)
    batches.clear()
    assert_same_samples(run(policy, settings, batch_rows=4)[0], expected)
    sizes = [len(rows) for rows in batches]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] == 4 and len({len(c.span.tokens) for c in expected}) > 3


@pytest.mark.parametrize(("name", "interval"), [("llama", 1), ("mistral", 4), slow("qwen3_5", 4)])
def test_replies_that_outgrow_the_cache_are_preempted_and_go_on(make_policy, monkeypatch, prefills, name, interval):
    policy, settings = make_policy(name)
    expected, _ = run(policy, settings)
    monkeypatch.setattr(scheduler, "RESERVE", 4)
    monkeypatch.setitem(scheduler.SYNC_INTERVAL, "cpu", interval)
    prefills.clear()
    found, batch = run(policy, settings, batch_tokens=108)
    assert_same_samples(found, expected)
    assert batch.cache.size == 108 and [span for span in prefills if not span.parent] == PROMPTS != prefills


def test_rows_do_not_reserve_their_longest_reply(make_policy, batches):
    policy, settings = make_policy("llama", "rollout.batch_tokens=20000")
    policy.stop_ids = list(range(40))
    run(policy, settings, PROMPTS[:1], 16, SamplingParams(19000, min_new_tokens=2))
    assert len(batches[0]) == 16


def test_cached_recurrent_states_are_bounded(make_policy):
    policy, settings = make_policy("qwen3_5", "rollout.max_turns=2", "rollout.batch_rows=2")
    _, batch = run(policy, settings, params=SamplingParams(2))
    assert len(batch._prefixes) == 2 * scheduler.PREFIXES_PER_ROW


def test_a_row_that_is_fed_beyond_its_end_stays_within_the_models_positions(make_policy, monkeypatch, batches):
    policy, settings = make_policy("gpt2")
    monkeypatch.setitem(scheduler.SYNC_INTERVAL, "cpu", 16)
    batch, long = BatchScheduler(policy, settings.rollout), Span(None, (30,) * (policy.family.context - 2))
    batch.add(ReplyRequest(p, SamplingParams(n, 9), SampledSequence(0, n)) for p, n in [(long, 2), (PROMPTS[0], 9)])
    batch.step()
    assert [len(rows) for rows in batches] == [2] and not batch.requests


@pytest.mark.parametrize("name", ["mistral", "qwen3_vl", "qwen3_5", slow("smolvlm"), slow("qwen2_5_vl")])
def test_a_prefill_in_chunks_equals_one_pass(make_policy, questions, monkeypatch, name):
    policy, settings = make_policy(name)
    prompt = encode(policy, settings, questions["both"]) if policy.family.sees_media else PROMPTS[1]
    expected, widths = run(policy, settings, [prompt], 2, SamplingParams(3))[0], []
    monkeypatch.setattr(prefill, "CHUNK", chunk := (prompt.end - 1) // 4)
    policy.blocks[0].register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert_same_samples(run(policy, settings, [prompt], 2, SamplingParams(3))[0], expected)
    assert max(widths) == chunk


@pytest.mark.parametrize(
    ("name", "more"),
    [("qwen3_vl", []), ("qwen3_5", []), slow("llama", ["model.lora.rank=2"]), slow("qwen2_5_vl", [])],
)
def test_replayed_steps_of_fixed_shapes_give_the_same_samples(make_policy, monkeypatch, batches, name, more):
    policy, settings = make_policy(name, *more)
    policy.stop_ids = list(range(12))
    expected, _ = run(policy, settings)
    monkeypatch.setattr(scheduler, "RESERVE", 8)
    monkeypatch.setattr(prefill, "CHUNK", 16)
    monkeypatch.setattr(decoding, "FEWEST_ROWS", 2)
    monkeypatch.setattr(cached_attention, "SPLIT_KEYS", 16)
    monkeypatch.setattr(cached_attention, "SPLIT_ROWS", 2)
    batches.clear()
    with fake_cuda() as graphs:
        assert_same_samples(run(policy, settings, batch_rows=6)[0], expected)
        assert 1 < len(graphs) <= 3 < len(batches)
        graphs.clear()
        assert_same_samples(run(policy, settings, PROMPTS[:1], 1, cuda_graphs=False)[0], expected[:1])
        assert not graphs


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.partition(".")[0])
        if getattr(result := function(*args, **kwargs or {}), "is_meta", False) and result.ndim == 3:
            self.largest = max(self.largest, len(result))
        return result


@pytest.mark.parametrize(("name", "dtype"), [("qwen3_vl", "bfloat16"), ("qwen3_5", "bfloat16"), ("llama", "float32")])
def test_the_fullest_step_runs_on_meta_tensors(make_policy, monkeypatch, batches, name, dtype):
    policy, settings = make_policy(name, f"model.dtype={dtype}", "rollout.batch_tokens=20000", "rollout.max_turns=2")
    policy.device = torch.device("meta")
    policy.head = Head(policy.model.to("meta"), policy.family.blocked_ids, 1, policy.device)
    monkeypatch.setattr(prefill, "CHUNK", 20)
    with Operators() as seen:
        rehearse_sampling(policy, settings.rollout, PROMPTS[1], samples=4, groups=3, max_new_tokens=5000)
    assert [len(rows) for rows in batches] == [12] and seen.largest == 20000 + 16
    assert ("_flash_attention_forward" in seen.names) == (dtype == "bfloat16")


def oracle_drafts(monkeypatch, expected):
    """Draft each reply's true continuation, with a wrong token at a random place in half of the drafts."""
    generator, replies = random.Random(0), [list(completion.span.tokens) for completion in expected]

    def find(index, text, count):
        guess = next(reply for reply in replies if reply[: len(text)] == text)[len(text) :][:count]
        if guess and generator.random() < 0.5:
            guess[generator.randrange(len(guess))] = 40
        return guess, 8

    monkeypatch.setattr(speculation.SuffixIndex, "find", find)
    monkeypatch.setitem(speculation.FREE_ROWS, "cpu", 10_000)


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "mistral"])
def test_right_and_wrong_drafts_change_no_sample(make_policy, monkeypatch, batches, name, fixed_shapes):
    policy, settings = make_policy(name)
    policy.stop_ids, params = list(range(12)), SamplingParams(24, min_new_tokens=6, top_k=50)
    expected, _ = run(policy, settings, params=params, batch_rows=4)
    plain_steps = len(batches)
    batches.clear()
    oracle_drafts(monkeypatch, expected)
    monkeypatch.setattr(scheduler, "RESERVE", 8)
    with fake_cuda() if fixed_shapes else nullcontext():
        found, _ = run(policy, settings, params=params, batch_rows=4, speculate=3)
    assert_same_samples(found, expected)
    assert len(batches) < 0.7 * plain_steps


def test_a_reply_that_repeats_itself_is_drafted_and_a_random_one_is_not(make_policy, batches):
    policy, settings = make_policy("llama")
    greedy = SamplingParams(200, min_new_tokens=200, temperature=0)  # which falls into a loop
    expected, _ = run(policy, settings, PROMPTS[:1], 1, greedy)
    batches.clear()
    assert_same_samples(run(policy, settings, PROMPTS[:1], 1, greedy, speculate=8)[0], expected)
    assert len(batches) < 150
    batches.clear()
    run(policy, settings, PROMPTS[:1], 8, SamplingParams(100, min_new_tokens=100), speculate=8)
    assert sum(row.is_draft for rows in batches for row in rows) < 20


def test_drafts_come_from_the_context_and_from_the_groups_other_samples(monkeypatch):
    monkeypatch.setitem(speculation.FREE_ROWS, "cpu", 24)
    drafter = speculation.Drafter(3, torch.device("cpu"), blocked={9})
    prompt, other = Span(None, (1, 2, 3, 4, 5, 9, 6)), Span(None, (7,))
    replies = [[8, 1, 2], [20, 21, 22, 23], [20, 21], [4, 5]]
    states = [*(drafter.start(prompt, tokens) for tokens in replies), drafter.start(other, [20, 21])]
    assert drafter.draft(states, [3] * 5) == [[3], [], [22], [], []]


def test_rows_of_unequal_lengths_and_gaps_between_them_take_few_calls(make_policy, monkeypatch):
    policy, settings = make_policy("llama")
    policy.stop_ids, calls, attend = list(range(12)), [], cached_attention._attend
    monkeypatch.setattr(cached_attention, "_attend", lambda *given: calls.append(given) or attend(*given))
    found, _ = run(policy, settings, PROMPTS[:1], 8)
    lengths = [len(completion.span.tokens) for completion in found]
    assert len(set(lengths)) > 2 and len(calls) <= 2.5 * len(policy.blocks) * max(lengths)
