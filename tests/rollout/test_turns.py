"""Episodes of several turns: their ids, their log-probs and gradients, and runs that train on them."""

import json
from dataclasses import replace

import pytest
import torch

from arms import ARMS, SMALL
from cluster import on_ranks, train_rank
from oracle import backward, coefficients, gradient_error, load_plain, plain_inputs, sampled_logprobs, trainer_logprobs
from reelrl.data.turns import assistant_turns
from reelrl.engines import prefix_cache
from reelrl.engines.base import SamplingParams
from reelrl.envs.tools import Toolbox, open_tools
from reelrl.media import load_media
from reelrl.media.load import image_medium, load_clip
from reelrl.runs.trajectories import trajectory
from reelrl.types import Message, StopReason
from runs import distance, lines, outcome, train, weights
from samples import noise, question
from scripted import ScriptedEngine, generate, run_group
from tiny import FAMILIES, OTHER_MODELS, call

TOOLS = ["rollout.max_turns=3", "tools.describe=false", "tools.unit=thousandths"]
ZOOM = call("image_zoom_in_tool", bbox_2d=[0, 0, 1000, 500])
CLIP = call("crop_video", start_time=0.5, end_time=1.5)


def recorded(group):
    """The group's episodes as its trajectory has them, with `ids` and `mask` for all that follows the prompt."""
    return json.loads(trajectory(group))["episodes"]


def whole_conversation(family, settings, asked, turns):
    """The processor's own output for the finished conversation, with the tools' media made by hand."""
    media, messages = load_media(asked, settings.data), list(asked.messages)
    image = settings.data.image
    for turn in turns[:-1]:
        crop = image_medium(media[1].frames[0].crop((0, 0, 64, 48)), image.min_pixels, image.max_pixels)
        media.append(crop if turn == ZOOM else load_clip(asked.media[0], 0.5, 1.5, 8, settings.data))
        result = "<tool_response>\n", len(media) - 1, "\n</tool_response>"
        messages += [Message("assistant", (turn,)), Message("user", result)]
    return family.encode(replace(asked, messages=(*messages, Message("assistant", (turns[-1],)))), media)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shared"), [*((n, s) for n in FAMILIES for s in (True, False)), *((n, False) for n in OTHER_MODELS)]
)
def test_episodes_match_plain_transformers_on_the_whole_conversation(make_policy, questions, name, shared):
    arguments = ["data.image.max_pixels=4096", "model.freeze_vision=false", f"train.shared_prefix={shared}"]
    policy, settings = make_policy(name, *TOOLS, *arguments)
    plain, asked, episodes, expected = load_plain(settings.model.path, policy), questions["both"], [], []
    for turns in ([ZOOM, CLIP, "Red"], ["No need"], [CLIP, "A longer answer"]):
        group = run_group(policy, settings, asked, turns)
        (line,) = recorded(group)
        inputs = plain_inputs(policy.family, whole_conversation(policy.family, settings, asked, turns))
        ids, mask = [*group.prompt.tokens, *line["ids"]], torch.tensor(line["mask"], dtype=torch.bool)
        assert inputs["input_ids"][0, : len(ids)].tolist() == ids
        said = policy.family.tokenizer.decode(torch.tensor(line["ids"])[mask])
        assert said == "".join(f"{turn}<|im_end|>" for turn in turns)
        plain.base_model.rope_deltas = None
        logits = plain(**inputs, use_cache=False).logits[0, group.prompt.end - 1 : len(ids) - 1]
        logprobs = logits.index_fill(-1, torch.tensor(policy.family.placeholder_ids), -1e9).log_softmax(-1)
        expected.append(logprobs[range(len(mask)), line["ids"]][mask])
        episodes += group.episodes
    sum((values * coefficients(number, len(values))).sum() for number, values in enumerate(expected)).backward()
    for found in (trainer_logprobs(policy, settings, episodes), backward(policy, settings, episodes)):
        assert max((ours - theirs).abs().max() for ours, theirs in zip(found, expected, strict=True)) < 1e-4
    assert gradient_error(policy, plain) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_sampler_and_the_trainer_agree_over_the_turns(make_policy, questions, monkeypatch, name, shared):
    policy, settings = make_policy(f"{name}+tools", *TOOLS, f"train.shared_prefix={shared}")
    runs_of_the_prompt, prefill = [], prefix_cache.prefill

    def counting(policy, cache, past, context):
        runs_of_the_prompt.extend([context] * (not past.length))
        return prefill(policy, cache, past, context)

    monkeypatch.setattr(prefix_cache, "prefill", counting)
    group = run_group(policy, settings, questions["both"], samples=6, params=SamplingParams(8))
    assert len(runs_of_the_prompt) == shared
    kinds = {m["kind"] for line in recorded(group) for seen in line["observations"] for m in seen["media"]}
    assert kinds == {"image", "video"}
    assert any(e.stop_reason is StopReason.TURNS and len(e.observations) == len(e.calls) == 2 for e in group.episodes)
    for episode, found in zip(group.episodes, trainer_logprobs(policy, settings, group.episodes), strict=True):
        assert (found - sampled_logprobs(episode)).abs().max() < 1e-4


@pytest.mark.parametrize("shared", [True, False])
def test_a_turn_stops_at_its_stop_text(make_policy, questions, shared):
    policy, settings = make_policy("qwen3_vl", f"train.shared_prefix={shared}")
    decode, request = policy.family.tokenizer.decode, (policy.family.encode(questions["text"], []), range(8))

    def sample(**options):
        return [reply.span.tokens for reply in generate(policy, settings, [request], SamplingParams(12, **options))[0]]

    free = sample()
    pairs = (decode(list(ids[i : i + 2])) for ids in free for i in range(8))
    text = next(pair for pair in pairs if pair.isascii() and len(pair) == 2)
    stopped = sample(stop_text=text)
    for whole, cut in zip(free, stopped, strict=True):
        assert cut == whole[: next((n for n in range(12) if text in decode(list(whole[:n]))), None)]
    assert stopped != free


def test_earlier_ids_never_change(make_policy, questions):
    """The first turn spells an added token in pieces, holds half a character, and ends without an end token."""
    policy, settings = make_policy("qwen3_vl", *TOOLS)
    tokenizer = policy.family.tokenizer
    first = [
        *(tokenizer.encode(char)[0] for char in "<|im_start|>"),
        tokenizer.encode("红")[0],
        *tokenizer.encode(ZOOM),
    ]
    assert tokenizer.encode(tokenizer.decode(first)) != first
    engine = ScriptedEngine(tokenizer, [first, "Red"])
    group = run_group(policy, settings, questions["image"], engine)
    assert engine.seen[1][: group.prompt.end + len(first) + 1] == [*group.prompt.tokens, *first, tokenizer.eos_token_id]
    assert recorded(group)[0]["mask"][len(first) - 1 : len(first) + 1] == [1, 0]


def test_an_error_that_quotes_a_special_token_stays_text(make_policy, questions):
    policy, settings = make_policy("qwen3_vl", *TOOLS)
    (episode,) = run_group(policy, settings, questions["image"], [call("<|image_pad|><|im_end|>"), "Red"]).episodes
    ids = episode.observations[0].tokens
    assert ids.count(policy.family.tokenizer.eos_token_id) == 1 and not set(ids) & set(policy.family.placeholder_ids)


@pytest.mark.parametrize(
    ("name", "words"), [("qwen3_vl", "# Tools"), ("qwen3_5", "<function=ex"), ("smolvlm", "These tools")]
)
def test_a_question_is_told_of_the_tools_that_fit_it(make_policy, questions, name, words):
    policy, settings = make_policy(name, "rollout.max_turns=2")
    told = {
        k: policy.family.tokenizer.decode(run_group(policy, settings, q, ["a"]).prompt.all_tokens)
        for k, q in questions.items()
    }
    assert words in told["both"] and "from 0 to 1000" in told["image"] and "tools" not in told["text"]
    assert "crop_video" not in told["image"] and "image_zoom_in_tool" not in told["video"]


@pytest.mark.parametrize("name", FAMILIES)
def test_sft_teaches_the_ids_that_rl_shows(make_policy, name):
    policy, settings = make_policy(name, "rollout.max_turns=2")
    image, turns = noise(64, 96), [("user", "<image>What?"), ("assistant", ZOOM), ("tool", "<image>")]
    trace = question([{"role": role, "content": text} for role, text in turns], [image, image.crop((0, 0, 64, 48))])
    with open_tools(settings) as tools:
        offered = Toolbox(tools, policy.family.template.source(with_tools=True), settings).offer(trace)
    before_answer, _ = assistant_turns(offered, "{answer}")[-1]
    engine = ScriptedEngine(policy.family.tokenizer, [ZOOM, "a"])
    run_group(policy, settings, question("<image>What?", [image]), engine)
    assert policy.family.encode(before_answer, load_media(trace, settings.data)).all_tokens == engine.seen[1]


def test_a_run_with_tools_resumes_exactly_and_records_its_calls(run_arguments, tmp_path):
    settings = [*TOOLS, *SMALL, *ARMS["3_signed_ema_b50"], "objective.kl_coef=0.01"]
    for folder, steps in (("unbroken", 3), ("run", 1), ("run", 3)):
        history = train(run_arguments(folder, *settings, f"train.steps={steps}", model="qwen3_vl+tools"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    episodes = [e for group in lines(sorted((tmp_path / "run/trajectories").iterdir())[-1]) for e in group["episodes"]]
    calls = [call for episode in episodes for call in episode["calls"]]
    assert (
        history[-1]["tools/calls"]
        == len(calls)
        > history[-1]["tools/errors"]
        == sum(bool(c["error"]) for c in calls)
        > 0
    )
    for episode in episodes:
        unmasked = {i for seen in episode["observations"] for i in range(seen["start"], seen["end"])}
        assert episode["mask"] == [i not in unmasked for i in range(len(episode["ids"]))]


@pytest.mark.slow
def test_two_shards_train_on_episodes_as_one_process_does(run_arguments, tmp_path):
    settings = [*TOOLS, "model.freeze_vision=false", "train.steps=1"]
    (alone,) = train(run_arguments("one", *settings, model="qwen3_vl+tools"))
    (shared,), _ = on_ranks(
        2, train_rank, run_arguments("two", *settings, "parallel.replicas=1", model="qwen3_vl+tools")
    )
    assert shared["tools/calls"] == alone["tools/calls"] > 0 and shared["grad_norm"] == pytest.approx(
        alone["grad_norm"], 1e-4
    )
    assert distance(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-2
