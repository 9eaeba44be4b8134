"""What a reward is told about real episodes: in a rollout, in a whole run, and from `serve-env`."""

import asyncio
from contextlib import ExitStack

import numpy as np
import pytest

from cluster import on_ranks, train_rank
from recording_rewards import recorded
from reelrl.checks.inspection import Inspection
from reelrl.config import load_settings
from reelrl.envs.openenv.served_dataset import ServedDataset, ServedEpisode
from reelrl.errors import InputError
from reelrl.rewards import Turn
from reelrl.types import Completion, Span, StopReason
from runs import assert_same_metrics, lines, outcome, train
from samples import noise, noise_video, question, row, write_rows
from scripted import run_group, run_questions
from tiny import CALLS

TOOLS = ["rollout.max_turns=3", "rollout.max_new_tokens=200", "tools.describe=false", "tools.unit=thousandths"]
ZOOM = CALLS[0]


def recording(name, folder):
    return [f"reward.function=recording_rewards:{name}", f"reward.kwargs.folder={folder}", "reward.workers=1"]


@pytest.mark.slow
def test_a_reward_gets_the_calls_the_turns_and_the_pixels_that_the_model_saw(make_policy, tmp_path):
    policy, settings = make_policy("qwen3_vl", *TOOLS, *recording("episode", tmp_path))
    asked = question("<image><video>What?", [noise(90, 70)], [noise_video(tmp_path / "clip.mp4", 4)])
    (episode,) = run_group(policy, settings, asked, [ZOOM, "Red"]).episodes
    (given,) = recorded(tmp_path)
    assert given["tool_calls"] == list(episode.calls) and episode.calls[0].error is None
    assert (given["solution_str"], given["stop_reason"]) == (episode.text, "end")
    assert given["response_length"] == len(ZOOM) + len("Red") + 2 and given["extra_info"]["num_turns"] == 4
    assert given["turns"][0].reply == ZOOM and given["turns"][0].observation and given["turns"][1] == Turn("Red")

    image, video, crop = given["media"]
    assert list(video.timestamps) == episode.spans[0].media.descriptions[1]["timestamps"]
    for medium, span in ((image, episode.spans[0]), (crop, episode.observations[0])):
        unresized = policy.family.processor.image_processor(
            medium.frames[0], do_resize=False, do_rescale=False, do_normalize=False, return_tensors="np"
        )
        assert np.array_equal(unresized["pixel_values"], span.media.inputs["pixel_values"].numpy())


@pytest.mark.slow
def test_trl_gets_messages_and_all_ids_after_the_prompt(make_policy, tmp_path):
    policy, settings = make_policy("qwen3_vl", *TOOLS, *recording("trl", tmp_path))
    (episode,) = run_group(policy, settings, question("<image>What?", [noise(64, 64)]), [ZOOM, "Red"]).episodes
    (given,) = recorded(tmp_path)
    assert given["prompts"] == [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]]
    call, result, last = given["completions"][0]
    assert call["tool_calls"][0]["function"]["arguments"] == {"bbox_2d": [0, 0, 1000, 500]}
    assert (result["role"], last) == ("tool", {"role": "assistant", "content": "Red"})
    assert given["completion_ids"] == [episode.spans[-1].all_tokens[episode.spans[0].end :]]
    assert [[image.size for image in images] for images in given["images"]] == [[(64, 64)]]


class BackwardsEngine:
    """A reply has one token more than its seed. With `last`, each waits for the one with the next seed."""

    def __init__(self, last=0):
        self._last, self._ended = last, [asyncio.Event() for _ in range(100)]

    def count_episodes(self, change):
        pass

    async def generate(self, context, params, seed):
        if seed < self._last:
            await self._ended[seed + 1].wait()
        self._ended[seed].set()
        return Completion(Span(context, (65,) * (seed + 1)), (-1.0,) * (seed + 1), StopReason.END)


def one_at_a_time(env):
    env.max_concurrency = 1
    return env


@pytest.mark.slow
@pytest.mark.parametrize(("last", "wrap_env"), [(5, None), (0, one_at_a_time)], ids=["backwards", "one_at_a_time"])
def test_a_batch_is_one_group_in_sample_order_whenever_its_episodes_end(make_policy, tmp_path, last, wrap_env):
    functions = f"[{{function: recording_rewards:trl, weight: 0, kwargs: {{folder: {tmp_path}}}}}"
    policy, settings = make_policy("qwen3_vl", f"reward.functions={functions}, recording_rewards:rank_in_group]")
    questions = [question("One?"), question("Two?")]
    groups = run_questions(policy, settings, questions, BackwardsEngine(last), 3, wrap_env=wrap_env)
    assert sorted(list(map(len, call["completion_ids"])) for call in recorded(tmp_path)) == [[1, 2, 3], [4, 5, 6]]
    assert [[episode.reward.value for episode in group.episodes] for group in groups] == [[0, 1, 2]] * 2


@pytest.mark.slow
def test_a_run_with_a_batch_reward_follows_the_steps_and_resumes_bit_for_bit(run_arguments, tmp_path):
    settings = [*recording("trl", tmp_path), "reward.overlong_buffer.len=4", "train.mini_batch_prompts=2"]
    history = train(run_arguments("whole", *settings, "reward.workers=2"))
    states = [call["trainer_state"] for call in recorded(tmp_path)]
    assert sorted((state.global_step, state.max_steps) for state in states) == [(0, 4)] * 4 + [(2, 4)] * 4
    lengths = [len(e["ids"]) for g in lines(tmp_path / "whole/trajectories/train_000001.jsonl") for e in g["episodes"]]
    assert history[0]["reward/part/overlong"] == pytest.approx(np.mean([min(0, (2 - n) / 4) for n in lengths]))
    for steps in (1, 2):
        train(run_arguments("resumed", *settings, f"train.steps={steps}"))
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_wrong_result_stops_a_run_before_its_first_update(run_arguments, tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, **kwargs):\n    return 1.0\n")
    with pytest.raises(InputError, match=r"mine.py:1 returned 1.0, not a list"):
        train(run_arguments("run", f"reward.function={tmp_path}/mine.py:f", "reward.max_error_rate=1"))
    assert not list(tmp_path.glob("run/trajectories/train_*"))


@pytest.mark.slow
def test_a_served_episode_tells_the_reward_the_same(tmp_path):
    data = f"data.train={write_rows(tmp_path / 'rows.parquet', [row('<image>What?', [noise(64, 64)])])}"
    with ExitStack() as stack:
        served = ServedDataset(stack, load_settings([data, *TOOLS, *recording("episode", tmp_path)]))
        episode = ServedEpisode(served, served.question(None, 0))
        assert [episode.step(ZOOM).reward is None for _ in range(3)] == [True, True, False]
        with pytest.raises(InputError, match="a served episode has none"):
            ServedDataset(stack, load_settings([data, "reward.function=recording_rewards:rank_in_group"]))
    (given,) = recorded(tmp_path)
    assert (given["stop_reason"], len(given["turns"]), len(given["media"])) == ("turns", 3, 3)
    assert [call.turn for call in given["tool_calls"]] == [0, 1]


@pytest.mark.slow
def test_data_check_tries_a_batch_function_on_each_truth_and_reports_a_wrong_one_once(tmp_path):
    rows = [row("<image>What?", [noise(width, 64)], answer="64") for width in (64, 32)]
    path, mine = write_rows(tmp_path / "rows.parquet", rows), tmp_path / "mine.py"
    mine.write_text(
        "def width(completions, solution, image): return [str(image[0].width) == solution[0]]\n"
        "def scalar(reward_inputs): return 1\n"
        "def typo(completions, levle): return [1]\n"
    )

    def check(name):
        settings = load_settings([f"reward.function={mine}:{name}", "reward.overlong_buffer.len=4"])
        return Inspection(str(path), settings).check()

    found = check("width")
    assert not found.problems and len(found.notes) == 1 and "does not win" in str(found.notes)
    for name, problem in (("scalar", "mine.py:2 returned 1"), ("typo", "mine.py:3 takes the column levle")):
        with pytest.raises(InputError, match=problem):
            check(name)


@pytest.mark.slow
def test_two_ranks_give_a_batch_function_the_same_batches_as_one(run_arguments, tmp_path):
    settings = [*recording("trl", tmp_path), "train.steps=1"]
    history = on_ranks(2, train_rank, run_arguments("two", *settings), "train")[0]
    assert_same_metrics(history, train(run_arguments("one", *settings)))
    batches = sorted(call["completion_ids"] for call in recorded(tmp_path))
    assert batches[::2] == batches[1::2] and list(map(len, batches)) == [4] * 8
