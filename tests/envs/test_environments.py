"""Training against servers that are built on the real `openenv`."""

import asyncio
import base64
import io
import json
import threading

import pytest
from PIL import Image

from cluster import on_ranks, train_rank
from environments import Toy
from reelrl.config import load_settings
from reelrl.config.schema import EnvSettings
from reelrl.envs.openenv.connection import OpenEnvServer
from reelrl.envs.openenv.env import OpenEnv
from reelrl.envs.openenv.fields import FieldMapping
from reelrl.envs.openenv.seeds import SeedOrder, held_out
from reelrl.envs.tools.tool import ToolError
from reelrl.errors import InputError, ReelError
from reelrl.types import StopReason
from runs import distance, lines, outcome, status, train, weights
from scripted import GateKeeper, ScriptedEngine, run_questions


@pytest.fixture(scope="module")
def game():
    with Toy(sessions=6) as server:
        yield server


@pytest.fixture
def playing(run_arguments):
    def make(name, server, *more):
        settings = [f"env.url={server.url}", "env.text=message", "env.images=photo", "env.val_episodes=0"]
        settings += ["env.workers=6", "rollout.max_turns=3", "train.prompts_per_step=2", "rollout.max_new_tokens=4"]
        return run_arguments(name, *settings, *more)

    return make


def played(folder, step=1):
    return [e for group in lines(folder / f"trajectories/train_{step:06d}.jsonl") for e in group["episodes"]]


def open_env(policy, settings):
    return OpenEnv(OpenEnvServer(settings), policy.family.escape_special_tokens, ranks=1)


@pytest.mark.slow
def test_episodes_earn_their_steps_rewards_and_learn_only_their_own_tokens(playing, game, tmp_path):
    history = train(playing("run", game, "env.val_episodes=2", "env.invalid_reward=-1", "env.system=Play."))
    assert history[0]["val/questions"] == 2 and history[1]["grad_norm"] > 0 and history[1]["logprob_gap/image"] < 1e-3
    episodes = played(tmp_path / "run") + played(tmp_path / "run", 2)
    for episode in episodes:
        words = [(json.loads(call["arguments"])["word"], call["error"]) for call in episode["calls"]]
        expected = sum(-1 if error else sum(map(str.isalpha, word)) / 10 for word, error in words)
        assert episode["reward"]["value"] == pytest.approx(expected)
        assert (episode["stop_reason"] == "turns") == (sum(not error for _, error in words) < 2)
        assert len(episode["observations"]) == len(words) - 1
        for seen, (_, error) in zip(episode["observations"], words, strict=False):
            assert len(seen["media"]) == (not error) and not any(episode["mask"][seen["start"] : seen["end"]])
    assert any(call["error"] for episode in episodes for call in episode["calls"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_number_of_sessions_and_ranks_and_the_images_form_change_nothing(playing, game, tmp_path):
    train(playing("usual", game))
    train(playing("crowded", game, "env.workers=20", "env.images=screen"))
    on_ranks(2, train_rank, playing("ranks", game, "env.workers=2"))
    expected = [(e["ids"], e["reward"]) for e in played(tmp_path / "usual", 2)]
    for name in ("crowded", "ranks"):
        assert [(e["ids"], e["reward"]) for e in played(tmp_path / name, 2)] == expected
    assert all(
        line["question"].startswith("Game") for line in lines(tmp_path / "ranks/trajectories/train_000001.jsonl")
    )


@pytest.mark.slow
def test_a_run_with_fewer_sessions_than_episodes_repeats_bit_for_bit(playing, game, tmp_path):
    for name in ("first", "second"):
        train(playing(name, game, "train.prompts_per_step=4"))
    assert outcome(tmp_path / "first") == outcome(tmp_path / "second")


@pytest.mark.slow
@pytest.mark.parametrize("engine", [None, ["word"]], ids=["embedded", "scripted"])
def test_a_slow_step_holds_up_only_its_episode(make_policy, playing, game, tmp_path, engine):
    """There are more episodes than sessions, so the others also have to start while the step is blocked."""
    arguments = [f"env.reset={{gate: {tmp_path}}}", "env.workers=3", "rollout.repeatable=false"]
    policy, settings = make_policy("qwen3_vl", *playing("run", game, *arguments))
    env = GateKeeper(open_env(policy, settings), tmp_path, episodes=7)
    groups = run_questions(policy, settings, SeedOrder(settings.env, 0).take(2), engine, 4, wrap_env=lambda _: env)
    episodes = [episode for group in groups for episode in group.episodes]
    assert [episode.reward.error for episode in episodes] == [None] * 8
    assert sum(episode.reward.value >= 100 for episode in episodes) == 1
    assert all(len(episode.completions) > 1 for episode in episodes)


@pytest.mark.slow
def test_a_connection_that_closes_between_two_steps_is_replayed(make_policy, playing, game):
    """OpenEnv's own client would connect again, and send the second step to a game that was never reset."""

    class SlowEngine(ScriptedEngine):
        async def generate(self, context, params, seed):
            await asyncio.sleep(0.1)  # so that the client learns of the close before its next step
            return await super().generate(context, params, seed)

    policy, settings = make_policy("qwen3_vl", *playing("run", game, "env.reset={trouble: hangs up}"))
    engine, questions = SlowEngine(policy.family.tokenizer, ["hm"]), SeedOrder(settings.env, 0).take(1)
    (group,) = run_questions(policy, settings, questions, engine, wrap_env=lambda _: open_env(policy, settings))
    (episode,) = group.episodes
    assert [event.action for event in episode.events] == ["replayed"] * settings.env.replays
    assert episode.stop_reason is StopReason.ERROR and "the connection was lost in a step" in episode.reward.error
    assert len(engine.seen) == 2 * (1 + settings.env.replays) and len(episode.completions) == 2


@pytest.mark.slow
def test_the_first_reset_works_where_an_event_loop_runs_as_in_a_notebook(playing, game):
    async def cell():
        return OpenEnvServer(load_settings(playing("run", game))).example

    assert asyncio.run(cell()).text.startswith("Game")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_episodes_that_open_differently_each_train_on_their_own_prompt(playing, game, tmp_path):
    history = on_ranks(2, train_rank, playing("run", game, "env.reset={trouble: unseeded}", "rollout.samples=6"))[0]
    assert any("prompt_ids" in episode for episode in played(tmp_path / "run"))
    assert all(line["logprob_gap/image"] < 1e-4 for line in history)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "reason", "key", "words"),
    [("raises", "error", "env/errors", "the board fell over"), ("hangs", "timeout", "env/timeouts", "env.timeout_s")],
)
def test_a_failure_ends_only_its_episode(playing, game, tmp_path, trouble, reason, key, words):
    settings = [f"env.reset={{trouble: {trouble}}}", "env.timeout_s=2", "reward.max_error_rate=1", "train.steps=1"]
    (line,) = train(playing("run", game, *settings, "rollout.max_turns=1"))
    failed = [episode for episode in played(tmp_path / "run") if episode["stop_reason"] == reason]
    assert 0 < len(failed) == line[key] == line["reward/errors"] < 8
    assert all(words in e["reward"]["error"] and e["reward"]["value"] is None for e in failed)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_survives_a_restart_and_saves_when_the_server_stays_down(playing, tmp_path):
    fuse = tmp_path / "fuse"
    with Toy(sessions=6) as server:

        def restart():
            server.process.wait()
            server.start()

        settings = [f"env.reset={{fuse: {fuse}}}"]
        train(playing("whole", server, *settings))
        fuse.touch()
        (keeper := threading.Thread(target=restart, daemon=True)).start()
        history = train(playing("broken", server, *settings))
        keeper.join(5)
        assert history[0]["env/replayed"] > 0 == history[0]["reward/errors"] and not fuse.exists()
        assert [e["ids"] for e in played(tmp_path / "broken", 2)] == [e["ids"] for e in played(tmp_path / "whole", 2)]
        assert distance(weights(tmp_path / "broken"), weights(tmp_path / "whole")) < 1e-4
        fuse.touch()
        with pytest.raises(ReelError, match="gave no session for 1 s"):
            train(playing("broken", server, *settings, "train.steps=3", "env.wait_s=1"))
    assert status(tmp_path / "broken") == "failed" and (tmp_path / "broken/checkpoints/global_step_2").is_dir()
    with pytest.raises(InputError, match="does not answer as an OpenEnv server"):
        train(playing("none", server))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env.text=mesage", "env.text names mesage, which the server's observation lacks; did you mean message"),
        ("env.action=text", "env.action names text"),
        ("env.images=message", "message holds no image"),
    ],
)
def test_a_wrong_field_is_named_before_the_model_loads(playing, game, setting, message):
    with pytest.raises(InputError, match=message):
        train(playing("run", game, setting))


def test_images_in_each_usual_form():
    Image.new("RGB", (3, 2), (1, 2, 3)).save(file := io.BytesIO(), "PNG")
    text, grid = base64.b64encode(file.getvalue()).decode(), [[[1, 2, 3]] * 3] * 2
    observation = {"a": text, "b": [f"data:image/png;base64,{text}", text], "c": {"d": grid}, "e": [grid], "f": None}
    observation |= {"g": [1, 2, 3] * 6, "g_shape": [2, 3, 3], "n": 4}
    *images, said = FieldMapping(["n", "g_shape"], ["a", "b", "c.d", "e", "f", "g"], None, {}).parse_observation(
        observation
    )
    pictures = [Image.open(io.BytesIO(image)) for image in images]
    assert [(p.size, p.getpixel((2, 1))) for p in pictures] == [((3, 2), (1, 2, 3))] * 6
    assert said == "n: 4\ng_shape: [2, 3, 3]"
    assert FieldMapping([], ["a"], None, {}).parse_observation({"a": text, "t": "x<image>y"}) == [
        "x",
        file.getvalue(),
        "y",
    ]


def test_replies_become_actions():
    def fields(**properties):
        return FieldMapping.from_schema({"action": {"properties": {"metadata": {}, **properties}}}, EnvSettings())

    assert fields(say={"type": "string"}).make_action("<answer>3</answer>") == {"say": "<answer>3</answer>"}
    assert fields(column={"type": "integer"}).make_action("Hm. <answer>3</answer>") == {"column": 3}
    assert fields(x={}, y={}).make_action('{"x": 0}</think> {no} ```{"x": 1, "y": {"z": 2}}```') == {
        "x": 1,
        "y": {"z": 2},
    }
    with pytest.raises(ToolError, match="fields x, y"):
        fields(x={}, y={}).make_action('{"x": NaN}')


def test_training_never_draws_a_validation_seed():
    settings = EnvSettings(val_episodes=2**31 - 5)
    assert min(question.extra["seed"] for question in SeedOrder(settings, 0).take(50)) >= settings.val_episodes
    assert [question.extra for question in held_out(EnvSettings(val_episodes=1, val_reset={"a": 1}))] == [
        {"seed": 0, "a": 1}
    ]
