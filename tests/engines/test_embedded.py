"""How the embedded engine reads from the device, holds its weights, and batches the requests of episodes."""

import asyncio
import threading
from dataclasses import replace

import pytest
import torch

from host_reads import HostReads
from marks import slow
from oracle import encode
from reelrl.engines.base import SamplingParams
from reelrl.engines.decoding import Decoder
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.engines.scheduler import SYNC_INTERVAL
from reelrl.errors import Diverged
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Span, StopReason
from scripted import PATIENCE_S, event_loop, generate

PROMPTS = [Span(None, tuple(range(30, 30 + length))) for length in (5, 9, 7)]


@pytest.fixture
def loop():
    with event_loop() as running:
        yield running


@pytest.fixture
def batch_sizes(monkeypatch):
    """Record the number of rows between each two reads from the device."""
    sizes, decode = [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda *given: sizes.append(len(given[1])) or decode(*given))
    return sizes


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        *(("llama", ending) for ending in ("stop token", "stop text", "min length", "budget")),
        ("mistral", "stop token"),
        slow("qwen3_5", "stop token"),
    ],
)
def test_the_sync_interval_does_not_change_a_sample(make_policy, loop, monkeypatch, name, ending):
    policy, settings = make_policy(name)
    stop_ids, params, budgets = {
        "stop token": (list(range(10)), SamplingParams(40), [40] * 3),
        "stop text": ([256], SamplingParams(40, min_new_tokens=40, stop_text="ab"), [40] * 3),
        "min length": (list(range(40)), SamplingParams(40, min_new_tokens=19), [40] * 3),
        "budget": ([256], SamplingParams(40, min_new_tokens=40), [1, 17, 37]),
    }[ending]
    policy.stop_ids, tokenizer = stop_ids, policy.family.tokenizer
    bias = torch.zeros(len(tokenizer)).index_fill(0, torch.tensor(tokenizer.encode(params.stop_text or "a")), 4.5)
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: logits + bias)  # so that the stop text comes

    def sample(interval):
        monkeypatch.setitem(SYNC_INTERVAL, "cpu", interval)
        engine = EmbeddedEngine(policy, settings.rollout, loop)
        return loop.run_all(
            engine.generate(prompt, replace(params, max_new_tokens=budget), 10 * prompt.end + number)
            for prompt, budget in zip(PROMPTS, budgets, strict=True)
            for number in range(4)
        )

    expected, found = sample(1), sample(16)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.span.tokens, ours.stop_reason) == (theirs.span.tokens, theirs.stop_reason)
        assert [*ours.logprobs, ours.entropy] == pytest.approx([*theirs.logprobs, theirs.entropy], abs=1e-4)
    lengths = [len(completion.span.tokens) for completion in found]
    assert len({length // 16 for length in lengths}) > 1  # so samples left the batch at different syncs
    ended = [completion.span.tokens for completion in found if completion.stop_reason is StopReason.END]
    if ending == "budget":
        assert lengths == [1] * 4 + [17] * 4 + [37] * 4
    elif ending == "stop text":
        assert any(len(tokens) % 16 for tokens in ended)
        assert all(text.find("ab") == len(text) - 2 for text in map(tokenizer.decode, ended))
    else:
        assert any(len(tokens) % 16 for tokens in ended) and min(lengths) > params.min_new_tokens
        assert all(tokens[-1] in stop_ids and set(stop_ids).isdisjoint(tokens[:-1]) for tokens in ended)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("llama", "mistral", "qwen3_vl", "qwen3_5")),
        *((name, "bfloat16") for name in ("llama", "qwen3_5")),
        *(slow(name, "float32") for name in ("smolvlm", "qwen2_5_vl")),
    ],
)
def test_decoding_reads_from_the_device_once_in_each_sync_interval(make_policy, monkeypatch, name, dtype):
    policy, settings = make_policy(name, f"model.dtype={dtype}")
    policy.stop_ids = list(range(12))
    monkeypatch.setitem(SYNC_INTERVAL, "cpu", 8)
    params = SamplingParams(24, min_new_tokens=2, temperature=0.8, top_p=0.95, top_k=200, stop_text="</a>")
    with HostReads(policy.model) as watched:
        groups = generate(policy, settings, [(p, range(p.end, p.end + 3)) for p in PROMPTS], params)
    lengths = [len(completion.span.tokens) for group in groups for completion in group]
    assert min(lengths) <= 16 < max(lengths)  # so rows were dropped on the way
    assert watched.reads == [("tolist", "sync")] * 4  # the first tokens, and three intervals


def test_host_reads_tells_the_devices_tensors_from_the_hosts():
    layer, on_host = torch.nn.Linear(2, 2), torch.ones(2)
    with HostReads(layer) as watched:
        output, moved = layer(on_host), on_host.to(torch.device("cpu"))
        assert on_host.sum().item() == 2 and not watched.reads
        assert moved.all() and len(output[output < torch.inf]) == len(output.tolist())
    assert [name for name, _ in watched.reads] == ["__bool__", "__getitem__", "tolist"]


@pytest.mark.parametrize(
    ("name", "more"),
    [("qwen3_vl", []), ("gpt2", []), ("llama", ["model.lora.rank=2"]), ("llama", ["train.shared_prefix=false"])],
    ids=["vision", "tied", "lora", "unshared"],
)
def test_an_engine_that_owns_its_weights_changes_them_only_in_load_weights(make_policy, questions, loop, name, more):
    (trained, settings), (own, _) = (make_policy(name, "model.freeze_vision=false", *more) for _ in range(2))
    for weight in trained.parameters():
        weight.data = weight.data.clone()  # in the mapped file it is aligned otherwise, which changes the rounding
    runner, engine = ModelRunner(trained, settings), EmbeddedEngine(own, settings.rollout, loop, owns_weights=True)
    prompt, params = encode(trained, settings, questions["image" if "vl" in name else "text"]), SamplingParams(4)

    def from_engine():
        return loop.run_all(engine.generate(prompt, params, seed) for seed in range(2))

    def from_trainer():
        return [replace(c, version=runner.updates) for c in generate(trained, settings, [(prompt, [0, 1])], params)[0]]

    def held_bytes():
        return sum(weight.untyped_storage().nbytes() for weight in own.parameters())

    assert held_bytes() == 0
    engine.load_weights(runner.weights())
    assert held_bytes() == sum(weight.nbytes for weight in trained.parameters())
    before = from_trainer()
    for weight in trained.trainable_weights().values():
        weight.data.add_(torch.randn_like(weight) * 0.1)
    runner.updates += 1
    after = from_trainer()
    assert from_engine() == before and before[0].logprobs != after[0].logprobs
    engine.sleep()
    assert held_bytes() == 0
    engine.load_weights(runner.weights())
    assert from_engine() == after


@pytest.mark.parametrize(("repeatable", "expected"), [(True, [2]), (False, [1, 1])])
def test_only_a_repeatable_engine_waits_for_a_late_episode(make_policy, loop, batch_sizes, repeatable, expected):
    policy, settings = make_policy("llama", f"rollout.repeatable={repeatable}")
    engine = EmbeddedEngine(policy, settings.rollout, loop)

    async def early_then_late():
        engine.count_episodes(+2)
        early = asyncio.create_task(engine.generate(PROMPTS[0], SamplingParams(2), 0))
        for _ in range(3):  # the work of an engine that does not wait is queued before one of these
            await loop.compute(lambda: None)
            await asyncio.sleep(0)
        engine.count_episodes(-early.done())
        await asyncio.wait_for(asyncio.gather(early, engine.generate(PROMPTS[1], SamplingParams(2), 1)), PATIENCE_S)

    loop.run(early_then_late())
    assert batch_sizes == expected


def test_a_short_reply_is_returned_while_a_long_one_is_decoded(make_policy, loop):
    policy, settings = make_policy("llama")
    engine, returned, seen = EmbeddedEngine(policy, settings.rollout, loop), threading.Event(), []

    def wait_once_the_batch_has_shrunk(_, inputs):
        if inputs[0].shape == (1, 1):
            seen.append(returned.wait(PATIENCE_S))

    async def short():
        await engine.generate(PROMPTS[0], SamplingParams(2, min_new_tokens=3), 0)
        returned.set()

    policy.model.get_input_embeddings().register_forward_pre_hook(wait_once_the_batch_has_shrunk)
    loop.run_all([short(), engine.generate(PROMPTS[1], SamplingParams(3, min_new_tokens=3), 1)])
    assert seen == [True]


def test_a_request_joins_a_running_batch_if_the_run_need_not_repeat(make_policy, loop, batch_sizes):
    policy, settings = make_policy("llama", "rollout.repeatable=false")
    engine = EmbeddedEngine(policy, settings.rollout, loop)

    async def early_and_late():
        engine.count_episodes(+2)
        early = asyncio.create_task(engine.generate(PROMPTS[0], SamplingParams(60, min_new_tokens=60), 0))
        while not batch_sizes:
            await loop.compute(lambda: None)
        await engine.generate(PROMPTS[1], SamplingParams(3, min_new_tokens=60), 1)
        await early

    loop.run(early_and_late())
    assert batch_sizes[0] == 1 and batch_sizes.count(2) == 2 and len(batch_sizes) == 59


def test_requests_with_other_sampling_params_get_their_own(make_policy, loop):
    policy, settings = make_policy("llama")
    engine, kinds = EmbeddedEngine(policy, settings.rollout, loop), [SamplingParams(5, temperature=t) for t in (0, 2)]
    together = loop.run_all(engine.generate(PROMPTS[0], params, 0) for params in kinds)
    assert together == [generate(policy, settings, [(PROMPTS[0], [0])], params)[0][0] for params in kinds]


def test_the_order_of_arrival_changes_no_bit(make_policy):
    policy, settings = make_policy("llama", "rollout.batch_tokens=100")
    requests = [(prompt, [seed]) for prompt in PROMPTS for seed in range(3)]
    forwards, backwards = (generate(policy, settings, order, SamplingParams(6)) for order in (requests, requests[::-1]))
    assert forwards == backwards[::-1]


def test_an_error_in_decoding_reaches_every_request_and_leaves_the_engine_usable(make_policy, loop):
    policy, settings = make_policy("llama")
    engine = EmbeddedEngine(policy, settings.rollout, loop)

    async def outcomes():
        requests = (engine.generate(prompt, SamplingParams(2), 0) for prompt in PROMPTS)
        return await asyncio.wait_for(asyncio.gather(*requests, return_exceptions=True), PATIENCE_S)

    with policy.model.lm_head.register_forward_hook(lambda _, __, logits: logits * torch.nan):
        assert [type(outcome) for outcome in loop.run(outcomes())] == [Diverged] * 3
    assert [completion.span.parent for completion in loop.run(outcomes())] == PROMPTS


def test_batches_whose_requests_were_cancelled_are_not_decoded(make_policy, loop, batch_sizes):
    """Otherwise the error of one episode would wait for the whole turn of all the others."""
    policy, settings = make_policy("llama", "rollout.batch_tokens=1")
    engine, decoding, cancelled = EmbeddedEngine(policy, settings.rollout, loop), threading.Event(), threading.Event()

    def wait_for_the_cancellation(*_):
        decoding.set()
        cancelled.wait(PATIENCE_S)

    async def cancel_during_the_first_batch():
        tasks = [asyncio.create_task(engine.generate(prompt, SamplingParams(2), 0)) for prompt in PROMPTS]
        await asyncio.to_thread(decoding.wait, PATIENCE_S)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        cancelled.set()

    policy.model.lm_head.register_forward_hook(wait_for_the_cancellation)
    loop.run(cancel_during_the_first_batch())
    assert batch_sizes == [1]
    assert loop.run(asyncio.wait_for(engine.generate(PROMPTS[0], SamplingParams(1), 0), PATIENCE_S)).span.tokens
