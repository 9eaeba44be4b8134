"""How the server engine routes the requests of concurrent episodes, and which replies it has checked."""

import threading
from collections import Counter
from contextlib import ExitStack, nullcontext

import pytest

from mock_servers import MockSglang
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import SamplingParams
from reelrl.engines.servers.engine import ServerEngine
from reelrl.engines.servers.pool import ServerPool
from reelrl.errors import ReelError
from reelrl.jobs.agreement import check_agreement
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Span
from scripted import PATIENCE_S

A, B = Span(None, (30, 31, 32)), Span(None, (33, 34, 35))


@pytest.fixture
def connect(make_policy, model_folder, tmp_path):
    """Return a function that starts mock servers, and returns an awake engine, the mocks and the trainer's runner."""
    with ExitStack() as stack:

        def make(count):
            mocks = [stack.enter_context(MockSglang(model_folder("llama"))) for _ in range(count)]
            urls = ",".join(mock.url for mock in mocks)
            given = ["rollout.engine=sglang", f"rollout.url={urls}", "rollout.samples=2", f"run.dir={tmp_path}"]
            policy, settings = make_policy("llama", *given)
            pool = ServerPool(stack, model_folder("llama"), policy.family, set(), Ranks(), settings)
            engine, runner = ServerEngine(pool, Ranks(), settings, [256], nullcontext), ModelRunner(policy, settings)
            engine.load_weights(runner.weights())
            return engine, mocks, runner

        yield make


async def play(engine, context, seed, turns=3):
    """Run an episode, whose request in turn t has the seed `seed + t`."""
    for turn in range(turns):
        context = Span((await engine.generate(context, SamplingParams(2), seed + turn)).span, (50,))


def seed_of(body):
    return body["sampling_params"]["sampling_seed"]


@pytest.mark.parametrize("slow_turn", [0, 1])
@pytest.mark.parametrize("other_prompt", [A, B], ids=["same group", "other group"])
def test_a_slow_request_holds_up_no_other_episode(connect, other_prompt, slow_turn):
    engine, (server,), _ = connect(1)
    other_has_ended, was_overtaken = threading.Event(), []

    def hold_back(route, body):
        if route == "/generate" and seed_of(body) == 10 + slow_turn:
            was_overtaken.append(other_has_ended.wait(PATIENCE_S))

    async def other():
        await play(engine, other_prompt, 20)
        other_has_ended.set()

    server.meddle = hold_back
    engine.pool.loop.run_all([play(engine, A, 10), other()])
    assert was_overtaken == [True]
    assert sorted(map(seed_of, server.bodies("/generate"))) == [10, 11, 12, 20, 21, 22]


@pytest.mark.parametrize("prompts", [(A, B), (A, A)], ids=["different prompts", "equal prompts"])
def test_each_group_keeps_to_a_server_of_its_own_through_all_turns(connect, prompts):
    """An environment may open all its games with the same words."""
    engine, servers, _ = connect(2)
    episodes = [(prompt, 100 * group + 10 * sample) for group, prompt in enumerate(prompts) for sample in range(2)]
    engine.pool.loop.run_all(play(engine, *episode) for episode in episodes)
    assert [Counter(seed_of(body) // 100 for body in s.bodies("/generate")) for s in servers] == [{0: 6}, {1: 6}]


@pytest.mark.parametrize("wrong_seed", [10, 20])
def test_the_agreement_check_scores_several_samples_of_a_group(connect, wrong_seed):
    engine, (server,), runner = connect(1)

    def misreport(route, body):
        if route == "/generate" and seed_of(body) == wrong_seed:
            status, reply = server.answer(route, body)
            reply["meta_info"]["output_token_logprobs"][0][0] -= 1
            return status, reply

    server.meddle = misreport
    engine.pool.loop.run_all(play(engine, A, seed) for seed in (10, 20))
    with pytest.raises(ReelError, match=r"log-probs after text are 0\.25 off on average"):
        check_agreement(engine.served, runner, Ranks())
