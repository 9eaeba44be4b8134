"""A lost server costs only its open requests."""

import threading
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import pytest
import torch

from mock_servers import MockSglang
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import SamplingParams
from reelrl.engines.servers import pool as pools
from reelrl.engines.servers import recovery
from reelrl.engines.servers.engine import ServerEngine
from reelrl.engines.servers.pool import ServerPool
from reelrl.errors import ReelError
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Span
from scripted import PATIENCE_S

pytestmark = pytest.mark.slow
EPISODES = [(Span(None, (30, 31, 32 + group)), 100 * group + 10 * sample) for group in (0, 1) for sample in (0, 1)]


@pytest.fixture
def connect(make_policy, model_folder, tmp_path, monkeypatch):
    """Return a function that gives an engine, its mock servers, and a function that trains and sends one layer."""
    monkeypatch.setattr(pools, "POLL_S", 0.02)
    with ExitStack() as stack:

        def make(count, *more):
            mocks = [stack.enter_context(MockSglang(model_folder("llama"))) for _ in range(count)]
            given = ["rollout.engine=sglang", f"rollout.url={','.join(mock.url for mock in mocks)}"]
            given += ["rollout.samples=2", "server.retries=0", r"model.trainable=layers\.1\.", f"run.dir={tmp_path}"]
            policy, settings = make_policy("llama", *given, *more)
            pool = ServerPool(stack, model_folder("llama"), policy.family, set(), Ranks(), settings)
            engine, runner = ServerEngine(pool, Ranks(), settings, [256], nullcontext), ModelRunner(policy, settings)

            def step(version, factor=1.2):
                with torch.no_grad():
                    for weight in policy.trainable_weights().values():
                        weight.mul_(factor)
                engine.load_weights(replace(runner.weights(), version=version))

            step(0)
            step(1)
            return engine, mocks, step

        yield make


def play_all(engine):
    """Return each episode's three completions. Its request in turn t has its seed plus t."""

    async def play(context, seed):
        turns = []
        for turn in range(3):
            completion = await engine.generate(context, SamplingParams(2), seed + turn)
            turns.append((completion.span.tokens, completion.logprobs))
            context = Span(completion.span, (50,))
        return turns

    return engine.pool.loop.run_all(play(*episode) for episode in EPISODES)


def seed_of(body):
    return body["sampling_params"]["sampling_seed"]


def crash(mock, at_seed, down_for=float("inf")):
    """Have the mock go down at one request, and come back with other weights after this many health checks.

    Return the seeds of the requests that it answers, and the version that it held for each.
    """
    state, answered = {"left": None}, []

    def meddle(route, body):
        if state["left"] is None and route == "/generate" and seed_of(body) == at_seed:
            state["left"] = down_for
        if state["left"]:
            state["left"] -= route == "/ready"
            if not state["left"]:
                wipe(mock)
            return False
        if route == "/generate":
            answered.append((seed_of(body), mock.version))

    mock.meddle = meddle
    return answered


def wipe(mock):
    mock.restart()
    with torch.no_grad():
        for weight in mock.model.parameters():  # the frozen ones too
            weight.zero_()


def test_requests_wait_for_the_only_server_and_no_finished_turn_is_redone(connect):
    engine, (server,), _ = connect(1)
    unbroken, answered = play_all(engine), crash(server, at_seed=12, down_for=4)
    assert play_all(engine) == unbroken
    assert Counter(answered) == {(seed + t, engine.weight_sync.label): 1 for _, seed in EPISODES for t in range(3)}
    assert engine.restarts == 1


def test_a_group_moves_to_another_server_and_the_run_goes_on_without_the_lost_one(connect):
    engine, (first, second), step = connect(2)
    unbroken = play_all(engine)
    engine.sleep()
    before, after = crash(first, at_seed=1), crash(second, at_seed=None)
    assert play_all(engine) == unbroken
    assert sorted(seed for seed, _ in before + after) == [seed + t for _, seed in EPISODES for t in range(3)]
    assert (0, engine.weight_sync.label) in before and (1, engine.weight_sync.label) in after

    engine.sleep()
    step(2)  # which would wait for server.wait_s, if it needed both
    after.clear()
    alone = play_all(engine)
    assert len(after) == 12 and alone != unbroken and engine.restarts == 1

    engine.sleep()
    wipe(first)
    before = crash(first, at_seed=None)
    step(3, factor=1)
    assert play_all(engine) == alone and len(before) == 6


def test_the_owner_restores_a_server_on_which_it_has_no_request_open(connect, monkeypatch):
    """Other ranks may be waiting for that server, and can't tell the owner."""
    monkeypatch.setattr(recovery, "WATCH_S", 0.02)
    engine, (server,), _ = connect(1)
    held, restored = {name: weight.clone() for name, weight in server.model.state_dict().items()}, threading.Event()

    def meddle(route, body):
        if route == "/ready" and not engine.restarts and server.version != "default":
            wipe(server)
        if body.get("weight_version") == engine.weight_sync.label:
            reply = server.answer(route, body)
            restored.set()
            return reply

    server.meddle = meddle
    assert restored.wait(PATIENCE_S)
    assert all(torch.equal(weight, held[name]) for name, weight in server.model.state_dict().items())


def test_the_run_ends_when_all_servers_stay_down(connect):
    engine, servers, _ = connect(2, "server.wait_s=0.1")
    for server in servers:
        server.meddle = lambda *_: False
    with pytest.raises(ReelError, match=r"has been down for 0\.1 s; start it"):
        play_all(engine)


@pytest.mark.parametrize("allowed", [0, 2])
def test_a_request_that_always_fails_uses_up_the_restarts(connect, allowed):
    engine, (server,), _ = connect(1, f"server.restarts={allowed}")
    server.meddle = lambda route, body: (500, {}) if route == "/generate" and seed_of(body) == 11 else None
    with pytest.raises(ReelError, match=f"with 500.*server.restarts={allowed} is used up"):
        play_all(engine)
    assert [seed_of(body) for body in server.bodies("/generate")].count(11) == allowed + 1


def test_a_server_that_is_lost_while_it_loads_weights_gets_them_again(connect):
    engine, (server,), step = connect(1)

    def meddle(route, body):
        if route == "/update_weights_from_disk" and not engine.restarts:
            wipe(server)
            return False

    server.meddle = meddle
    step(2)
    assert server.version == engine.weight_sync.label and engine.restarts == 1
    assert all(weight.any() for weight in server.model.parameters())
