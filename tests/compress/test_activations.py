"""The activation method: its codecs, the anchor's timeline and gradient, and the merger."""

import json

import pytest
import torch
from reelrl.models.tokens import Tokens
from safetensors.torch import load_file

from oracle import encode, episodes, load_plain, plain_logprobs
from reelrl.compress.activations import Activations
from reelrl.compress.boundaries import boundaries
from reelrl.compress.mask import Mask
from reelrl.compress.merger import merge
from reelrl.compress.schedule import Fire, Schedule
from reelrl.config.schema import ActivationSettings, AnchorSettings
from reelrl.distributed.group import Group
from reelrl.models import scoring
from reelrl.types import Prompt
from runs import distance, lines, outcome, saved, train, weights

PROJECTOR = ["compress.activations.method=powersgd", "compress.activations.rank=8"]
MASK = ["compress.activations.method=mask", "compress.activations.drop=0.5"]


def test_boundaries():
    assert boundaries(16, 8) == [1, 3, 5, 7, 9, 11, 13]
    assert boundaries(28, 8) == [3, 7, 11, 15, 18, 21, 24]
    assert boundaries(3, 8) == [0, 1]


def plain_draw(*keys):
    state = 0
    for key in keys:
        state = ((state ^ key) + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return (state >> 11) / 2**53


def test_the_mask_follows_its_hash():
    assert plain_draw(0) == (0xE220A8397B1DCDAF >> 11) / 2**53  # splitmix64's first output from the seed 0
    keys, ones = [5, 2**64 - 3], torch.ones(2, 3, 40)
    tokens = Tokens.of_replies(keys, [4, 4], 100, torch.zeros(2, 3, dtype=torch.long), torch.zeros(2, 3).bool())
    draws = torch.tensor(
        [[[plain_draw(9, 1, 7, key, 100 + t, c) for c in range(40)] for t in range(3)] for key in keys]
    )
    assert torch.equal(Mask(ActivationSettings(seed=9, drop=0.75), 40)(1, ones, tokens, 7), 4.0 * (draws >= 0.75))
    exact = Mask(ActivationSettings(seed=9, drop=0.75, exact_k=True, rescale=False), 40)(1, ones, tokens, 7)
    assert torch.equal(exact, (draws >= draws.sort().values[..., -10:-9]).float())


def hooked_pass(make_policy, question, *arguments):
    policy, settings = make_policy("qwen3_5", "model.freeze_vision=false", *arguments)
    activations = Activations(policy, settings.compress.activations)
    with activations.hooked(policy, 1, compress=True, observe=True):
        scoring.backward(
            policy, encode(policy, settings, question), episodes([1, 2, 9, 5]), lambda s: s.logprobs.sum(), 1.0
        )
    assert not any(block._forward_hooks for block in policy.blocks)
    gradient = torch.cat(
        [weight.grad.flatten() for weight in policy.trainable_weights().values() if weight.grad is not None]
    )
    seen = activations.projector._seen[0] if activations.projector else torch.zeros(1)
    return gradient, seen, activations.counts["bytes"]


@pytest.mark.parametrize("codec", [PROJECTOR, MASK], ids=["projector", "mask"])
def test_a_codec_sees_each_token_once_however_the_passes_are_made(make_policy, questions, codec):
    expected = hooked_pass(make_policy, questions["image"], *codec)
    for way in (["train.micro_batch_tokens=1", "model.activation_checkpointing=true"], ["train.shared_prefix=false"]):
        gradient, seen, size = hooked_pass(make_policy, questions["image"], *codec, *way)
        assert (gradient - expected[0]).norm() < 1e-4 * gradient.norm() and size == expected[2]
        assert (seen - expected[1]).norm() <= 1e-4 * seen.norm()


def test_the_projector_is_fitted_to_the_dense_pass_and_then_iterates(make_policy, questions):
    policy, settings = make_policy("qwen3_vl", *PROJECTOR)
    activations, prompt = (
        Activations(policy, settings.compress.activations),
        encode(policy, settings, questions["text"]),
    )
    projector, rows = activations.projector, []
    policy.blocks[0].register_forward_hook(lambda *call: rows.append(call[-1][0]))
    for _ in range(2):
        with activations.hooked(policy, 1, compress=False, observe=True):
            policy.prefill(prompt)
        assert projector.refit(Group())
        best = torch.linalg.svd(rows[0].detach()).Vh[:8]
        torch.testing.assert_close(projector.bases[0] @ projector.bases[0].T, best.T @ best, atol=1e-3, rtol=0)
    assert not projector.refit(Group())


@pytest.mark.parametrize("codec", [PROJECTOR, MASK], ids=["projector", "mask"])
def test_all_of_a_steps_passes_see_one_codec(run_arguments, codec):
    """At a learning rate of 0, any ratio or KL would be the codec's doing."""
    still = ["train.lr=0", "train.mini_batch_prompts=2", "objective.kl_coef=0.1", "train.steps=3"]
    still += ["objective.clip_low=1e-3", "objective.clip_high=1e-3", "compress.activations.clean_cadence=2"]
    history = train(run_arguments("run", *codec, *still))
    assert [(line["clip_fraction"], line["kl"] < 1e-9) for line in history] == [(0, True)] * 3
    assert [line["logprob_gap/image"] < 1e-4 for line in history] == [False, True, False]
    ratios = [line["activations/modelled_bytes"] / line["activations/modelled_bytes_dense"] for line in history]
    assert ratios[1:] == [1, 0.25 if codec is PROJECTOR else 0.5]
    errors = [history[0][f"activations/error/{kind}"] for kind in ("visual", "text")]
    # Dropping half and doubling the rest changes each channel by its own size.
    assert errors == [1, 1] if codec is MASK else 0 < min(errors) < max(errors) < 1


def test_without_recompute_the_old_log_probs_are_dense(run_arguments):
    (line,) = train(run_arguments("run", *MASK, "compress.activations.mask_recompute=false", "train.steps=1"))
    assert line["logprob_gap/image"] < 1e-4 and line["clip_fraction"] > 0.1


def fires(ticks, per_step, **settings):
    schedule, found, held = Schedule(AnchorSettings(**settings)), {}, 0
    for tick in range(1, ticks + 1):
        found[tick] = schedule.advance(tick, tick - (tick - 1) % per_step)
        held = max(held, len(schedule.snapshots))
    return {tick: fire for tick, fire in found.items() if fire}, held


def test_the_timeline_has_two_fallbacks_and_three_projections():
    assert fires(100, 2, lookahead="fixed_linear") == (
        {
            20: Fire(20, 19),
            40: Fire(20, 19),
            60: Fire(60, 39, 19, 1),
            80: Fire(80, 59, 39, 1),
            100: Fire(100, 79, 59, 1),
        },
        2,
    )
    assert fires(60, 2) == ({20: Fire(20, 19), 40: Fire(20, 19), 60: Fire(40, 39)}, 1)
    assert fires(9, 1, cadence=3, delay=4)[0] == {3: Fire(2, 2), 6: Fire(2, 2), 9: Fire(5, 5)}
    assert fires(4, 4, cadence=2, delay=0) == ({2: Fire(2, 1), 4: Fire(4, 1)}, 0)


@pytest.mark.parametrize("lookahead", ["none", "fixed_linear"])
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
    tokens = sum(len(episode["ids"]) for group in groups for episode in group["episodes"])
    for group in groups:
        prompt = Prompt({"input_ids": torch.tensor([group["prompt_ids"]])})
        for episode in group["episodes"]:
            logprobs = plain_logprobs(plain, prompt, episode["ids"], policy.family.placeholder_ids)
            (-episode["advantage"] * logprobs.sum() / tokens).backward()
    memory = {k.removeprefix("memory/"): v for k, v in saved(tmp_path / "run", "compression").items() if "memory/" in k}
    assert len(memory) == 2 * 7
    for name, found in memory.items():
        assert (found - plain.get_parameter(name).grad).norm() < 1e-4 * found.norm()


def test_the_merger():
    gradients = {"a": torch.tensor([[2.0, 2.0, 2.0, -4.0]]), "cold": torch.ones(1, 1), "new": torch.ones(1, 1)}
    memory = {"a": torch.tensor([[1e-3, -5.0, 0.0, -1.0]]), "cold": torch.full((1, 1), -1e-13)}
    assert merge(gradients, memory, list(gradients), 0.25, Group()) == 2
    assert [gradient.tolist() for gradient in gradients.values()] == [[[2, -1, 0.5, -4]], [[1]], [[1]]]


def test_idle_settings_change_nothing(run_arguments, tmp_path):
    train(run_arguments("plain"))
    train(
        run_arguments("idle", "compress.gradients.rank=1", "compress.activations.rank=1", "compress.anchor.cadence=1")
    )
    assert outcome(tmp_path / "idle") == outcome(tmp_path / "plain")
    assert not list(tmp_path.glob("idle/checkpoints/*/compression*"))
