"""No request is over an engine's limit, whatever the context, the media and the number of turns."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from cluster import on_ranks, train_rank
from oracle import sampled_logprobs, trainer_logprobs
from reelrl.config import load_settings
from reelrl.engines.base import SamplingParams
from reelrl.engines.limits import RULES
from reelrl.errors import InputError
from reelrl.runs.trajectories import trajectory
from reelrl.types import Skip, StopReason
from runs import lines, outcome, train
from samples import noise, question, row, write_rows
from scripted import ScriptedEngine, run_group
from tiny import FAMILIES, call

TOOLS = ["tools.describe=false", "tools.unit=thousandths"]
ZOOM, CLIP = call("image_zoom_in_tool", bbox_2d=[0, 0, 900, 900]), call("crop_video", start_time=0, end_time=9)


def vllm_accepts(prompt, new, context):
    return 0 < prompt < context and 1 <= new <= context - prompt


def sglang_accepts(prompt, new, context):
    """As its scheduler reckons. A budget that it would lower in silence counts as refused."""
    max_req_len = context - 1
    return prompt < max_req_len - 5 and prompt + new < context and 1 <= new <= max_req_len - prompt - 1


ACCEPTS = {"embedded": lambda prompt, new, context: new >= 1 and prompt + new <= context}
ACCEPTS |= {"vllm": vllm_accepts, "sglang": sglang_accepts}


class StrictEngine(ScriptedEngine):
    """Requires each request to be within the limit, and to ask for all the new tokens that the limit leaves."""

    def __init__(self, tokenizer, turns, rule, rollout):
        super().__init__(tokenizer, turns)
        self.accepts, self.wanted = (
            lambda prompt, new: ACCEPTS[rule](prompt, new, rollout.context),
            rollout.max_new_tokens,
        )

    async def generate(self, context, params, seed):
        length, budget = len(context.all_tokens), params.max_new_tokens
        assert self.accepts(length, budget), (length, budget)
        assert budget == self.wanted or not self.accepts(length, budget + 1)
        return await super().generate(context, params, seed)


def with_context(settings, **changes):
    return settings.model_copy(update={"rollout": settings.rollout.model_copy(update=changes)})


def assert_aligned(policy, settings, group):
    for episode, line in zip(group.episodes, json.loads(trajectory(group))["episodes"], strict=True):
        assert len(line["ids"]) == len(line["mask"]) == len(line["logprobs"]) and line["mask"][-1]
        for span, seen in zip(episode.observations, line["observations"], strict=True):
            place = slice(seen["start"], seen["end"])
            assert tuple(line["ids"][place]) == span.tokens and not any(line["mask"][place])
    # The model itself checks that its media tokens and features match.
    assert all(values.isfinite().all() for values in trainer_logprobs(policy, settings, group.episodes))


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_no_request_is_over_the_limit_or_asks_for_nothing(make_policy, questions, rule):
    rng, seen = random.Random(rule), Counter()
    policies = [
        make_policy(name, *TOOLS, "data.image.max_pixels=90000") for name in ("qwen2_5_vl", "qwen3_vl", "smolvlm")
    ]
    for highest in [700] * 40 + [20]:  # nothing fits the last
        (policy, settings), context = rng.choice(policies), rng.randint(20, highest)
        lengths = {"max_new_tokens": rng.choice([5, 100, 150]), "min_room": rng.choice([1, 1, 40])}
        settings = with_context(settings, context=context, max_turns=rng.randint(1, 6), **lengths)
        asked = question("<image>" + "x" * rng.randrange(30), [noise(rng.randint(10, 400), rng.randint(10, 400))])
        if rng.random() < 0.3:
            asked = replace(questions["video"], messages=asked.messages)
        turns = [rng.choice([ZOOM if asked.modality == "image" else CLIP] * 4 + [call("bad")]) for _ in range(6)]
        engine = StrictEngine(policy.family.tokenizer, turns, rule, settings.rollout)
        group = run_group(policy, settings, asked, engine, rule=rule)
        if isinstance(group, Skip):
            seen["skipped"] += 1
            assert not engine.seen
            continue
        assert_aligned(policy, settings, group)
        (episode,) = group.episodes
        seen.update(
            [episode.stop_reason, *(e.action for e in episode.events), *(f"row {e.action}" for e in group.events)]
        )
    assert seen.keys() >= {"skipped", "row shrunk", "lowered", "left_out", "context", "turns", "length"}


@pytest.mark.parametrize("rule", RULES)
def test_each_length_at_the_edge(make_policy, rule):
    """The second request's prompt goes from 10 under the context to 2 over it."""
    policy, settings = make_policy("qwen3_vl", *TOOLS, "rollout.max_turns=2", "rollout.min_room=1")
    asked, engine = question("<image>", [noise(32, 32)]), ScriptedEngine(policy.family.tokenizer, [ZOOM])
    run_group(policy, settings, asked, engine)
    length = len(engine.seen[1])
    for context in range(length - 2, length + 11):
        limited = with_context(settings, context=context)
        strict = StrictEngine(policy.family.tokenizer, [ZOOM], rule, limited.rollout)
        group = run_group(policy, limited, asked, strict, rule=rule)
        assert len(strict.seen) == 1 + ACCEPTS[rule](length, 1, context)
        assert group.episodes[0].stop_reason is StopReason.CONTEXT
        assert_aligned(policy, settings, group)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_observation_is_shrunk_whole(make_policy, name):
    policy, settings = make_policy(name, *TOOLS, "rollout.max_turns=2", "data.image.max_pixels=200000")
    asked, turns = question("<image>", [noise(448, 448)]), [ZOOM, "Red"]
    free = run_group(policy, settings, asked, turns)
    context = free.episodes[0].observations[0].end - 40
    group = run_group(policy, with_context(settings, context=context, min_room=4), asked, turns)
    (episode,) = group.episodes
    assert "shrunk" in [event.action for event in episode.events] and episode.stop_reason is StopReason.END
    assert episode.observations[0].media
    assert_aligned(policy, settings, group)


def test_an_empty_reply_takes_its_observation_with_it(make_policy, questions):
    policy, settings = make_policy("qwen3_vl", *TOOLS, "rollout.max_turns=3")
    group = run_group(policy, settings, questions["image"], [ZOOM, []])
    assert not group.episodes[0].observations and group.episodes[0].stop_reason is StopReason.CONTEXT
    assert_aligned(policy, settings, group)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_the_embedded_engine_keeps_to_each_budget(make_policy, questions, shared):
    arguments = ["rollout.max_turns=4", "rollout.min_room=1", f"train.shared_prefix={shared}"]
    policy, settings = make_policy("qwen3_5+tools", *TOOLS, *arguments)
    sampling = {"samples": 12, "params": SamplingParams(30)}
    free = run_group(policy, settings, questions["image"], **sampling)
    context = sorted(episode.observations[0].end for episode in free.episodes if episode.observations)[5] + 2
    group = run_group(policy, with_context(settings, context=context), questions["image"], **sampling)
    assert max(episode.spans[-1].end for episode in group.episodes) == context
    for episode, found in zip(group.episodes, trainer_logprobs(policy, settings, group.episodes), strict=True):
        assert (found - sampled_logprobs(episode)).abs().max() < 1e-4


@pytest.mark.slow
def test_the_policies_for_a_first_prompt(make_policy, questions):
    policy, settings = make_policy("qwen3_vl", "rollout.context=512", "data.image.max_pixels=5000000")
    asked = question("<image>What is this?", [noise(2048, 2048)])
    group = run_group(policy, settings, asked, ["a"])
    assert 300 < group.prompt.end <= 512 - 64 and group.events[0].reason.startswith("from 41")
    assert (
        "exceed the context of 512" in run_group(policy, with_context(settings, overlong="skip"), asked, ["a"]).reason
    )
    with pytest.raises(InputError, match="row 7"):
        run_group(policy, with_context(settings, overlong="stop"), asked, ["a"])
    length = run_group(policy, settings, questions["video"], ["a"]).prompt.end
    shorter = run_group(policy, with_context(settings, context=length, min_room=25), questions["video"], ["a"])
    assert 1 <= shorter.prompt.media.inputs["video_grid_thw"][0, 0] < 4


def overlong_rows(folder):
    """Of each four, one fits, two can be shrunk, and one can't."""
    kinds = [("Short", 32), ("Large", 640), ("Wide", 480), ("Long " * 40, 32)]
    rows = [row(f"<image>{text}{i}", [noise(side, side, i)]) for i in range(3) for text, side in kinds]
    shard = write_rows(folder / "rows.parquet", rows)
    return [f"data.train={shard}", f"data.val={shard}", "data.image.max_pixels=500000", "rollout.context=120"]


@pytest.mark.slow
@pytest.mark.parametrize("job", ["train", "sft"])
def test_a_run_shrinks_skips_and_resumes_exactly(run_arguments, tmp_path, job):
    data = [*overlong_rows(tmp_path), "train.prompts_per_step=3", "train.test_freq=1"]
    for folder, steps in (("unbroken", 3), ("run", 1), ("run", 3)):
        history = train(run_arguments(folder, *data, f"train.steps={steps}"), job)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert (history[0]["val/rows/skipped"], history[0]["val/rows/shrunk"], history[0]["val/questions"]) == (3, 6, 9)
    groups = [group for path in (tmp_path / "run/trajectories").glob("train_*") for group in lines(path)]
    for group in groups:
        action = {"Shor": [], "Larg": ["shrunk"], "Wide": ["shrunk"], "Long": ["skipped"]}[group["question"][:4]]
        assert [note["action"] for note in group["notes"]] == action and bool(group["episodes"]) == (
            action != ["skipped"]
        )
    assert sum(line["rows/skipped"] for line in history[1:]) == len(groups) - 9 > 0
    assert (
        sum(line["rows/shrunk"] for line in history[1:]) == 6 and "skipped " in (tmp_path / "run/train.log").read_text()
    )


@pytest.mark.slow
def test_two_ranks_take_the_same_replacements(run_arguments, tmp_path):
    data = [*overlong_rows(tmp_path), "train.test_freq=0"]
    train(run_arguments("one", *data))
    on_ranks(2, train_rank, run_arguments("two", *data))
    one, two = (
        [(g["id"], g["notes"]) for path in sorted((tmp_path / n / "trajectories").iterdir()) for g in lines(path)]
        for n in ("one", "two")
    )
    assert one == two and len(one) > 8


@pytest.mark.slow
def test_too_many_skips_stop_the_run(run_arguments):
    with pytest.raises(
        InputError, match=r"20 of 20 rows were skipped, .*max_skip_rate. First .* row \d+: its \d+ prompt"
    ):
        train(run_arguments("run", "rollout.context=12"))
    with pytest.raises(InputError, match="max_skip_rate"):
        load_settings(["data.max_skip_rate=1"])
