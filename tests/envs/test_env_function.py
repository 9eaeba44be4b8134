"""The user's own environment, as an async function of the question and a session."""

import asyncio
import json
import time
from dataclasses import replace

import numpy as np
import pytest

import reelrl
from reelrl.config import load_settings
from reelrl.engines.base import EngineLost
from reelrl.errors import InputError
from reelrl.jobs.incidents import Incidents, check_error_rate
from reelrl.types import RolloutBatch
from reelrl.user_code.passed import providing, python_spec
from releases import reelrl_in_process
from runs import outcome, train
from samples import noise
from scripted import ScriptedEngine, run_group
from tiny import call

GAME = """
import random
from PIL import Image

async def play(question, session, hint):
    shade = random.Random(session.group_seed).randrange(256)
    reply = await session.start(question)
    while reply and session.seed % 3 > reply.turn:
        reply = await session.respond(hint, Image.new("L", (64, 64), shade))
    return len(set(session.episode.text)) + (session.step or 0)
"""


@pytest.fixture(scope="module")
def play(make_policy, questions):
    """From an environment, the model's turns and settings to the group of the image question."""
    policy, base = make_policy("qwen3_vl", "rollout.max_turns=3", "tools.describe=false", "tools.unit=thousandths")

    def run(function, turns=("a",), samples=1, context=None, layers=(), **env):
        spec = python_spec("env", "f")
        rollout = base.rollout.model_copy(update={"context": context, "max_new_tokens": 100})
        changed = load_settings(["rollout.max_turns=3", *layers])
        rollout = rollout.model_copy(update={"max_turns": changed.rollout.max_turns})
        own = base.env.model_copy(update={"function": spec, **env})
        settings = base.model_copy(update={"env": own, "reward": changed.reward})
        with providing({spec: function}, {}):
            engine = list(turns) if isinstance(turns, tuple) else turns
            return run_group(
                policy, settings.model_copy(update={"rollout": rollout}), questions["image"], engine, samples
            )

    run.tokenizer = policy.family.tokenizer
    return run


def test_observations_of_text_and_images_reach_the_model_until_its_turns_are_used(play):
    async def nag(question, session):
        replies = [await session.start(question)]
        while replies[-1]:
            replies.append(await session.respond("Again: ", noise(64, 32).convert("RGBA")))
        assert [reply and reply.text for reply in replies] == ["x", "y", "z", None]
        return np.float32(0.5)

    (episode,) = play(nag, ("x", "y", "z")).episodes
    assert (episode.reward.value, episode.reward.accuracy, episode.stop_reason) == (0.5, 0.5, "turns")
    assert [span.media.descriptions[0]["width"] for span in episode.observations] == [64, 64]
    assert episode.text.count("Again: ") == 2


def test_a_full_context_ends_the_conversation_and_keeps_the_reward(play):
    async def flood(question, session):
        await session.start(question)
        return float(await session.respond("word " * 2000) is None)

    (episode,) = play(flood, context=400).episodes
    assert (episode.reward.value, episode.stop_reason, len(episode.completions)) == (1, "context", 1)


def test_the_built_in_environment_and_the_configured_reward_can_be_wrapped(play):
    async def with_bonus(question, session):
        await reelrl.dataset_env(question, session)
        reward = await session.score()
        return replace(reward, value=reward.value + len(session.episode.calls) / 10)

    turns = (call("image_zoom_in_tool", bbox_2d=[0, 0, 1000, 500]), "a")
    (plain,), (wrapped,) = (play(function, turns).episodes for function in (reelrl.dataset_env, with_bonus))
    assert wrapped.spans == plain.spans and (plain.reward.value, wrapped.reward.value) == (1, 1.1)


def test_an_environment_may_score_and_ask_again(play):
    async def second_chance(question, session):
        await session.start(question)
        if not (await session.score()).value:
            await session.respond("No.")

    (episode,) = play(second_chance, ("b", "a")).episodes
    assert (episode.reward.value, len(episode.completions)) == (1, 2)


def test_a_changed_question_is_shown_and_scored_by_its_own_truth(play):
    async def swap(question, session):
        seeds.append((session.sample, session.seed, session.group_seed))
        other = replace(question, messages=(reelrl.Message("user", ("Say b.",)),), media=(), answer="b")
        await session.start(other if session.sample else question)

    seeds = []
    first, second = play(swap, ("b",), samples=2).episodes
    assert (first.reward.value, second.reward.value) == (0, 1)
    assert "Say b." in play.tokenizer.decode(second.spans[0].tokens)
    assert [len(set(values)) for values in zip(*seeds, strict=True)] == [2, 2, 1]


def test_a_failure_is_a_reward_error_with_its_line(play):
    async def flaky(question, session):
        await session.start(question)
        if session.sample == 1:
            raise KeyError("board")
        if session.sample == 2:
            await asyncio.Event().wait()
        return reelrl.Reward(0, error="no sandbox") if session.sample else 1

    episodes = play(flaky, samples=4, timeout_s=0.2).episodes
    assert [(e.reward.value, e.stop_reason) for e in episodes] == [
        (1, "end"),
        (None, "error"),
        (None, "timeout"),
        (None, "end"),
    ]
    assert episodes[1].reward.error.endswith(f"KeyError: 'board', at {__file__}:{flaky.__code__.co_firstlineno + 3}")


def test_time_in_which_other_episodes_block_the_loop_is_not_counted(play):
    async def blocking(question, session):
        await session.start(question)
        await asyncio.sleep(0)
        time.sleep(0.05)
        for _ in range(2):
            await asyncio.sleep(0)
        return 1

    assert [episode.reward.error for episode in play(blocking, samples=8, timeout_s=0.3).episodes] == [None] * 8


def test_failures_before_the_first_reply_are_the_environments_and_no_skipped_row(play):
    async def broken(question, session):
        return reelrl.Reward(error="no sandbox") if session.sample else 1 / 0

    group = play(broken, samples=2)
    assert Incidents().add(RolloutBatch((group,))).counts["env/errors"] == 2
    for episode in group.episodes:
        with pytest.raises(reelrl.ReelError, match="fix the environment"):
            check_error_rate([(group.question, episode.reward)], 0)


def test_equal_arrays_given_to_edit_media_share_a_prompt(play):
    def brighten(medium, shift):
        calls.append(shift)
        return replace(medium, frames=tuple(frame.point(lambda v: v + int(shift[0])) for frame in medium.frames))

    async def edited(question, session):
        await session.start(question.edit_media(brighten, np.array([session.sample // 2 * 9, 1])))

    calls = []
    assert len({episode.spans[0] for episode in play(edited, samples=4).episodes}) == len(calls) == 2


@pytest.mark.parametrize(
    ("setting", "warning"),
    [
        ("rollout.max_turns=1", "rollout.max_turns=1 allows no second reply"),
        ("reward.clamp=[0,1]", "reward.clamp does not apply"),
        ("reward.overlong_buffer.len=4", "reward.overlong_buffer does not apply"),
    ],
)
def test_a_setting_that_the_environment_defeats_is_reported_once(play, caplog, setting, warning):
    async def own_number(question, session):
        await session.start(question)
        await session.respond("Again.")
        return 5

    play(own_number, ("a", "b"), samples=2, layers=[setting])
    assert caplog.text.count(warning) == 1


@pytest.mark.slow
def test_a_reward_keeps_its_group_unless_the_environment_scores_alone(play, tmp_path, caplog):
    async def marking(question, session):
        session.add_parts(odd=session.sample % 2)
        await session.start(question)

    async def scoring(question, session):
        await session.start(question)
        return await session.score()

    (tmp_path / "size.py").write_text(
        "def of_group(solution_str, group): return len(group)\n"
        "def of_batch(completions, **columns): return [len(completions)] * len(completions)"
    )
    group, batch = ([f"reward.function={tmp_path}/size.py:{name}"] for name in ("of_group", "of_batch"))
    rewards = [episode.reward for episode in play(marking, samples=2, layers=group).episodes]
    assert [(reward.value, reward.parts["odd"]) for reward in rewards] == [(2, 0), (2, 1)]
    with pytest.raises(InputError, match="the reward takes `group`; to score the group together, return None"):
        play(scoring, samples=2, layers=group)
    play(scoring, samples=2, layers=batch)
    assert caplog.text.count("batches of one") == 1


def test_an_environment_cannot_hide_the_engines_failure(play):
    class Lost(ScriptedEngine):
        async def generate(self, context, params, seed):
            raise EngineLost("the server is gone")

    async def careless(question, session):
        try:
            await session.start(question)
        except Exception:
            return 0

    with pytest.raises(EngineLost):
        play(careless, Lost(play.tokenizer, []))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("await s.start(q); return 'yes'", "returned 'yes' for test.parquet row 7; return a finite number"),
        ("await s.start(q); return float('nan')", "returned nan"),
        ("await s.start(q); return reelrl.Reward(1, parts={'why': 'luck'})", "'luck' as the part why"),
        ("s.add_parts(why='luck')", "takes finite numbers, and got why="),
        ("await s.start(replace(q, messages=[{'role': 'user'}]))", r"reelrl.Message\(role, parts\).*own.py:1"),
        ("return await s.start(q)", "returned Reply"),
        ("return 1", "before the model had replied"),
        ("await s.respond('Hi')", r"first await session.start\(question\), at .*own.py:1"),
        ("await s.start(q.text)", "takes the question"),
        ("await s.start(q); await s.start(q)", "starts only once"),
        ("await s.start(q); await s.respond(b'png')", "takes text and PIL images"),
        ("await s.start(q); await asyncio.gather(s.respond('a'), s.respond('b'))", "one at a time"),
    ],
)
def test_a_wrong_result_or_call_stops_the_run_at_once(play, tmp_path, body, problem):
    names = {"asyncio": asyncio, "reelrl": reelrl, "replace": replace}
    exec(compile(f"async def f(q, s): {body}", tmp_path / "own.py", "exec"), names)
    with pytest.raises(InputError, match=f"env.function = .*own.py:1, .*{problem}"):
        play(names["f"])


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("\nasync def f(question): pass", r"own.py:2 must take \(question, session\)$"),
        ("async def f(question, session): pass", "does not take env.kwargs.level; remove that setting"),
        ("async def f(question, session, levels=1): pass", "env.kwargs.level; did you mean levels"),
        ("async def f(question, session, level, cost): pass", "also needs cost; set env.kwargs.cost$"),
        ("\ndef f(question, session, level): pass", "own.py:2 must be an `async def`"),
        ("import absent", "ModuleNotFoundError: .*own.py:1$"),
        ("\n\nasync def f(:", "SyntaxError: .*own.py:3"),
    ],
)
def test_a_wrong_function_is_refused_before_the_model_or_the_data_is_read(tmp_path, source, problem):
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(InputError, match=problem):
        train([f"env.function={tmp_path}/own.py:f", "env.kwargs.level=2", f"run.dir={tmp_path}/run"])


def test_settings_that_cannot_work_are_refused(tmp_path):
    for arguments in (["env.kwargs.level=2"], ["env.function=a.py:f", "env.url=127.0.0.1:1"]):
        with pytest.raises(InputError, match=r"env\.function"):
            load_settings(arguments)
    with pytest.raises(InputError, match=r"eval\.max_turns is above 1"):
        train(["eval.max_turns=2", f"run.dir={tmp_path}"])
    assert "can't run env.function" in reelrl_in_process("serve-env", "env.function=a.py:f", "--port=0", code=2)


@pytest.mark.slow
def test_a_run_resumes_exactly_on_rows_without_a_truth_and_refuses_a_changed_import(run_arguments, tmp_path):
    (tmp_path / "game_rules.py").write_text(GAME)
    (tmp_path / "own.py").write_text("from game_rules import play")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"question": f"Level {n}"}) + "\n" for n in range(8)))
    own = [f"env.function={tmp_path}/own.py:play", "env.kwargs.hint=Look", "rollout.max_turns=3", "reward.function="]
    own += [f"data.{split}={tmp_path}/rows.jsonl" for split in ("train", "val")] + ["train.test_freq=1"]
    for folder, steps in (("unbroken", 2), ("run", 1), ("run", 2)):
        run = reelrl.train(*run_arguments(folder, *own, f"train.steps={steps}"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert run.metrics[-1]["tools/turns"] > 1 and run.metrics[-1]["grad_norm"] > 0
    (tmp_path / "game_rules.py").write_text(GAME.replace("% 3", "% 2"))
    with pytest.raises(
        InputError, match=r"content of env\.function \(.*own\.py, .*game_rules\.py\); undo that, or set"
    ):
        reelrl.train(run, "train.steps=3")


@pytest.mark.slow
def test_a_step_goes_on_when_a_whole_group_fails_before_its_first_reply(run_arguments):
    async def fails_on_video(question, session):
        await session.start({"text": question, "image": question}[question.modality])

    arguments = run_arguments("run", "train.steps=1", "reward.max_error_rate=0.9", "train.prompts_per_step=6")
    metrics = reelrl.train(*arguments, env=fails_on_video).metrics[-1]
    assert metrics["rows/skipped"] == 0 and metrics["env/errors"] == metrics["reward/errors"] > 0
