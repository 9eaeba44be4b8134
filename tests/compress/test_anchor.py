"""The anchor's schedule, gradient and saved mini-batches, and the merger."""

import json

import pytest
import torch
from safetensors.torch import load_file

from arms import ARMS, SMALL
from cluster import on_ranks, train_rank
from marks import slow
from oracle import encode, episode, load_plain, plain_logprobs, random_replies
from reelrl.batching.examples import Example
from reelrl.compress.merger import merge
from reelrl.compress.saved_examples import load_examples, save_examples
from reelrl.compress.schedule import AnchorSchedule, Replay
from reelrl.config.schema import AnchorSettings
from reelrl.distributed.group import RankGroup
from reelrl.errors import InputError
from reelrl.types import Completion, Span
from runs import distance, lines, outcome, saved, train, weights


def replays(optimizer_steps, per_step, **settings):
    """Return the replay of each optimizer step that has one, and the most snapshots that were held at once."""
    schedule, found, held = AnchorSchedule(AnchorSettings(**settings)), {}, 0
    for now in range(1, optimizer_steps + 1):
        found[now] = schedule.advance(now, now - (now - 1) % per_step)
        held = max(held, len(schedule.snapshots))
    return {now: replay for now, replay in found.items() if replay}, held


def test_the_schedule_has_two_fallbacks_and_three_projections():
    assert replays(100, 2, lookahead="fixed_linear") == (
        {
            20: Replay(20, 19),
            40: Replay(20, 19),
            60: Replay(60, 39, 19, 1),
            80: Replay(80, 59, 39, 1),
            100: Replay(100, 79, 59, 1),
        },
        2,
    )
    assert replays(60, 2) == ({20: Replay(20, 19), 40: Replay(20, 19), 60: Replay(40, 39)}, 1)
    assert replays(9, 1, cadence=3, delay=4)[0] == {3: Replay(2, 2), 6: Replay(2, 2), 9: Replay(5, 5)}
    assert replays(4, 4, cadence=2, delay=0) == ({2: Replay(2, 1), 4: Replay(4, 1)}, 0)


@pytest.mark.slow
@pytest.mark.parametrize("lookahead", ["none", slow("fixed_linear")])
def test_the_anchor_gets_the_gradient_of_the_right_batch_on_the_right_weights(
    run_arguments, make_policy, model_folder, tmp_path, lookahead
):
    text = tmp_path / "text.jsonl"
    text.write_text("".join(json.dumps({"id": i, "question": f"Q{i}"}) + "\n" for i in range(12)))
    anchor = f"compress.anchor={{enabled: true, cadence: 1, delay: 1, beta: 0, lookahead: {lookahead}}}"
    (tmp_path / "anchor.yaml").write_text(anchor.replace("=", ": "))
    settings = [f"data.train={text}", "train.steps=3", "train.save_freq=1", "train.keep_checkpoints=0", "train.lr=1e-2"]
    history = train(run_arguments("run", str(tmp_path / "anchor.yaml"), *settings))
    train(run_arguments("without", *settings))
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "without")) == 0  # only a merger uses it

    policy, _ = make_policy("qwen3_vl")
    plain = load_plain(model_folder("qwen3_vl"), policy)
    start, after_one = plain.state_dict(), load_file(tmp_path / "run/checkpoints/global_step_1/weights.safetensors")
    if lookahead != "none":
        after_one |= {n: 2 * w - start[n] for n, w in after_one.items() if ".layers." in n and w.ndim == 2}
        assert [history[-1][f"anchor/{key}"] for key in ("fires", "fallbacks", "projections")] == [3, 2, 1]
    plain.load_state_dict(after_one, strict=False)
    groups = lines(tmp_path / f"run/trajectories/train_00000{2 if lookahead == 'none' else 3}.jsonl")
    tokens = sum(len(sample["ids"]) for group in groups for sample in group["episodes"])
    for group in groups:
        prompt = Span(None, tuple(group["prompt_ids"]))
        for sample in group["episodes"]:
            logprobs = plain_logprobs(plain, prompt, sample["ids"], policy.family.placeholder_ids)
            (-sample["advantage"] * logprobs.sum() / tokens).backward()
    memory = {k.removeprefix("memory/"): v for k, v in saved(tmp_path / "run", "compression").items() if "memory/" in k}
    assert len(memory) == 2 * 7
    for name, found in memory.items():
        assert (found - plain.get_parameter(name).grad).norm() < 1e-4 * found.norm()


def test_the_merger():
    gradients = {"a": torch.tensor([[2.0, 2.0, 2.0, -4.0]]), "cold": torch.ones(1, 1), "new": torch.ones(1, 1)}
    memory = {"a": torch.tensor([[1e-3, -5.0, 0.0, -1.0]]), "cold": torch.full((1, 1), -1e-13)}
    assert merge(gradients, memory, list(gradients), 0.25, RankGroup()) == 2
    assert [gradient.tolist() for gradient in gradients.values()] == [[[2, -1, 0.5, -4]], [[1]], [[1]]]


def test_saved_examples_come_back_with_their_turns_and_pixels(make_policy, questions):
    policy, settings = make_policy("qwen3_vl")
    video, text, seen = (encode(policy, settings, questions[kind]) for kind in ("video", "text", "image"))
    first, second, observed = random_replies([3, 5, 4])
    reply = Span(video, tuple(first))
    zoom = policy.family.make_span(reply, {"input_ids": torch.tensor([seen.tokens]), **seen.media.inputs})
    replies = [Completion(span, (0.0,) * len(span.tokens)) for span in (reply, Span(zoom, tuple(second)))]
    episodes = [episode(video, first, observed, second), episode(text, first), episode(text, first)]
    examples = [Example(tuple(replies[1].span.path), tuple(replies), -2.0, 0.25, (3, 0))]
    examples += [Example.of(each, index, 0.5) for each, index in zip(episodes, [(3, 1), (5, 0), (6, 0)], strict=True)]

    records, tensors = save_examples(examples, "batch")
    loaded = load_examples(json.loads(json.dumps(records)), tensors.__getitem__, policy.family)

    def essentials(example):  # spans compare by a hash of their tokens and pixels
        positions = [span.next_position for span in example.spans]
        return example.spans, positions, example.completions, example.advantage, example.weight, example.index

    assert list(map(essentials, loaded)) == list(map(essentials, examples))
    assert torch.equal(loaded[0].spans[2].media.inputs["pixel_values"], seen.media.inputs["pixel_values"])


def test_an_anchor_without_a_trained_block_is_refused(run_arguments):
    with pytest.raises(InputError, match=r"none of them trains; widen model\.trainable"):
        train(run_arguments("run", "compress.anchor.enabled=true", "model.trainable=embed_tokens"))


@pytest.mark.slow
def test_a_compressed_anchor_sends_its_factors_and_resumes(run_arguments, tmp_path):
    settings = [*SMALL, *ARMS["3_signed_ema_b50"], "compress.anchor.rank=3", "parallel.replicas=2", "train.steps=3"]
    settings += ["compress.gradients.factor_dtype=bfloat16"]
    history, _ = on_ranks(2, train_rank, run_arguments("whole", *settings))
    for steps in (1, 3):
        on_ranks(2, train_rank, run_arguments("resumed", *settings, f"train.steps={steps}"))
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    state = saved(tmp_path / "whole", "compression")
    averages = [tensor for name, tensor in state.items() if name.startswith("memory/")]
    assert history[-1]["comm/bytes_anchor"] == sum(2 * 3 * sum(tensor.shape) for tensor in averages)
    assert all(0 < torch.linalg.matrix_rank(tensor, rtol=1e-4) <= 3 * 3 for tensor in averages)
    refit = 4 * 32 * 16  # the projector's, at its one boundary
    (plain, _) = on_ranks(2, train_rank, run_arguments("plain", *settings, "compress.activations.method=none"))
    assert history[-1]["comm/bytes_sent"] - plain[-1]["comm/bytes_sent"] == refit
