"""Slow tools and rewards: by default they change no result, and otherwise they hold up only their own episodes.

One call waits at a gate, which opens only when all other episodes have finished. If those had to wait for it, the call
would run into its timeout, and its episode would record the error.
"""

from functools import partial

import pytest

from marks import slow
from runs import lines, outcome, train
from samples import noise, question, row, write_rows
from scripted import GateKeeper, ScriptedEngine, run_questions
from tiny import CALLS

TURNS = ["rollout.max_turns=3", "rollout.max_new_tokens=4", "tools.describe=false", "tools.unit=thousandths"]
SLOW_TOOL = ["tools.use=toy_tools:crop_video", "tools.workers=2"]
SLOW_REWARD = ["reward.function=toy_tools:slow_reward", "reward.workers=2"]
ZOOM, CLIP = CALLS[0], CALLS[-1]  # each is one token of a `+tools` model


@pytest.mark.slow
def test_a_run_whose_tools_and_rewards_take_random_times_repeats_bit_for_bit(run_arguments, tmp_path):
    rows = [row(f"<image>Question {i}" + "?" * i, [noise(64, 64, i)], number=i) for i in range(4)]
    settings = [*TURNS, *SLOW_TOOL, *SLOW_REWARD, f"data.train={write_rows(tmp_path / 'rows.parquet', rows)}"]
    for name in ("first", "second"):
        history = train(run_arguments(name, *settings, model="qwen3_vl+tools"))
    assert outcome(tmp_path / "first") == outcome(tmp_path / "second")
    groups = lines(tmp_path / "first/trajectories/train_000001.jsonl")
    calls = [call for group in groups for episode in group["episodes"] for call in episode["calls"]]
    assert {call["turn"] for call in calls if not call["error"]} == {0, 1} and history[0]["grad_norm"] > 0


def run_with_gate(policy, settings, gate, engine):
    """Run two groups of eight episodes, and open the gate when all episodes but one have finished."""
    questions = [question(f"<image>{text}", [noise(64, 64)], gate=str(gate)) for text in ("What?", "And why?")]
    groups = run_questions(policy, settings, questions, engine, 8, wrap_env=partial(GateKeeper, gate=gate, episodes=15))
    return [group.episodes for group in groups]


@pytest.mark.slow
@pytest.mark.parametrize("engine", [None, slow([CLIP, CLIP, "Red"])], ids=["embedded", "scripted"])
def test_a_slow_call_holds_up_only_its_episode(make_policy, tmp_path, engine):
    policy, settings = make_policy("qwen3_vl+tools", *TURNS, *SLOW_TOOL, "rollout.repeatable=false")
    groups = run_with_gate(policy, settings, tmp_path, engine)
    assert sum("blocked" in episode.text for episodes in groups for episode in episodes) == 1
    for episodes in groups:  # the blocked call was the first, so these calls and the turns after them came later
        assert any("passed" in e.text and "blocked" not in e.text and len(e.completions) == 3 for e in episodes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "repeatable"),
    [(None, True), slow(None, False), slow([ZOOM, ZOOM, "Red"], True)],
    ids=["embedded", "not repeatable", "scripted"],
)
def test_a_slow_reward_holds_up_only_its_episode(make_policy, tmp_path, engine, repeatable):
    """An episode that is being scored asks for no more tokens, so even a repeatable engine need not wait for it."""
    policy, settings = make_policy("qwen3_vl+tools", *TURNS, *SLOW_REWARD, f"rollout.repeatable={repeatable}")
    groups = run_with_gate(policy, settings, tmp_path, engine)
    rewards = [episode.reward for episodes in groups for episode in episodes]
    assert [reward.error for reward in rewards] == [None] * 16 and sum(reward.value for reward in rewards) == 1
    for episodes in groups:
        assert any(not episode.reward.value and len(episode.completions) == 3 for episode in episodes)


@pytest.mark.slow
def test_calls_that_wait_for_a_worker_do_not_hold_up_the_built_in_tools(make_policy, tmp_path):
    """The only worker is blocked, with 99 calls queued behind it, until the other group has zoomed and finished."""

    class Engine(ScriptedEngine):
        async def generate(self, context, params, seed):
            return await (zooming if context.path[0].media else super()).generate(context, params, seed)

    tools = ["tools.use=[zoom, toy_tools:crop_video]", "tools.workers=1"]
    policy, settings = make_policy("qwen3_vl+tools", *TURNS, *tools)
    engine, zooming = Engine(policy.family.tokenizer, [CLIP, "a"]), ScriptedEngine(policy.family.tokenizer, [ZOOM, "a"])
    questions = [question("What?", gate=str(tmp_path)), question("<image>What?", [noise(64, 64)])]
    keeper = partial(GateKeeper, gate=tmp_path, episodes=100)
    queued, zoomed = run_questions(policy, settings, questions, engine, 100, wrap_env=keeper)
    assert sum("blocked" in episode.text for episode in queued.episodes) == 1
    assert all(episode.observations[0].media for episode in zoomed.episodes)
