"""The activation codecs, on their own and in a run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from arms import ARMS, SMALL
from oracle import coefficients, encode, episode, random_replies
from reelrl.batching.examples import build_examples
from reelrl.batching.micro_batch import LogprobOptions, split_by_example
from reelrl.batching.packing import padding_batch
from reelrl.compress.activations import ActivationCompression
from reelrl.compress.boundaries import stage_boundaries
from reelrl.compress.mask import Mask
from reelrl.compress.token_info import TokenInfo
from reelrl.config.schema import ActivationSettings
from reelrl.distributed.group import RankGroup
from reelrl.distributed.ranks import Ranks
from reelrl.errors import InputError
from reelrl.jobs.algorithm import make_trainer
from reelrl.types import Group, Span
from runs import outcome, saved, train

PROJECTOR = ["compress.activations.method=powersgd", "compress.activations.rank=8"]
MASK = ["compress.activations.method=mask", "compress.activations.drop=0.5"]
each_codec = pytest.mark.parametrize("codec", [PROJECTOR, MASK], ids=["projector", "mask"])


def test_stage_boundaries():
    assert stage_boundaries(16, 8) == [1, 3, 5, 7, 9, 11, 13]
    assert stage_boundaries(28, 8) == [3, 7, 11, 15, 18, 21, 24]
    assert stage_boundaries(3, 8) == [0, 1]


def test_a_rank_above_the_hidden_size_is_refused(make_policy):
    policy, settings = make_policy("llama", *PROJECTOR, "compress.activations.rank=33")
    with pytest.raises(InputError, match="give at most 32"):
        ActivationCompression(policy, settings.compress.activations)


def examples_of(*groups):
    """Make a mini-batch as a run does. Each group is (a question's id, its prompt, each episode's turns)."""
    made = [
        Group(SimpleNamespace(id=name), prompt, tuple(episode(prompt, *turns) for turns in episodes))
        for name, prompt, episodes in groups
    ]
    advantages = {(number, i): 1.0 for number, group in enumerate(made) for i in range(len(group.episodes))}
    return build_examples(made, advantages, "token-mean", 64, drop_zero_advantage=False)


def plain_draw(*keys):
    state = 0
    for key in keys:
        state = ((state ^ key) + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return (state >> 11) / 2**53


def test_the_mask_follows_its_hash(make_policy):
    assert plain_draw(0) == (0xE220A8397B1DCDAF >> 11) / 2**53  # splitmix64's first output from the seed 0
    seeds, reply = [5, 2**64 - 3], [30, 31, 32, 33]
    examples = examples_of(("q", Span(None, (20, 21)), [[reply], [reply]]))
    examples = [replace(each, prompt_seed=11, reply_seed=seed) for each, seed in zip(examples, seeds, strict=True)]
    policy, settings = make_policy("llama", *MASK)
    (batch,) = make_trainer(policy, Ranks(), settings).pack(examples, LogprobOptions()).micro_batches
    tokens, ones = TokenInfo.of(batch, [], policy.device), torch.ones(8, 40)
    keys = [(11, 0), (11, 1), *((seed, offset) for seed in seeds for offset in (2, 3, 4))]
    draws = torch.tensor([[plain_draw(9, 1, 7, *key, channel) for channel in range(40)] for key in keys])
    assert torch.equal(Mask(ActivationSettings(seed=9, drop=0.75), 40)(1, ones, tokens, 7), 4.0 * (draws >= 0.75))
    exact = Mask(ActivationSettings(seed=9, drop=0.75, exact_k=True, rescale=False), 40)(1, ones, tokens, 7)
    assert torch.equal(exact, (draws >= draws.sort().values[..., -10:-9]).float())


def scored(trainer, examples):
    """Return each example's old log-probs, and the number of tokens that the model ran for them."""
    batches = trainer.pack(examples, LogprobOptions()).micro_batches
    with trainer.hooks.scoring(trainer.policy):
        pairs = split_by_example(batches, trainer.compute_logprobs(batches))
    return {example.index: values for example, values in pairs}, sum(batch.tree.length for batch in batches)


def test_equal_replies_are_computed_once_but_each_gets_its_own_mask(make_policy):
    prompt, reply = random_replies([10, 6])
    examples = examples_of(
        ("a", Span(None, tuple(prompt)), [[reply], [reply]]), ("b", Span(None, tuple(prompt)), [[reply]])
    )
    policy, settings = make_policy("llama")
    dense, tokens = scored(make_trainer(policy, Ranks(), settings), examples)
    assert tokens == 10 + 5 and torch.equal(dense[0, 0], dense[0, 1])

    policy, settings = make_policy("llama", *MASK)
    masked, tokens = scored(trainer := make_trainer(policy, Ranks(), settings), examples)
    assert tokens == 2 * 10 + 3 * 5
    # The prompt predicts a reply's first token. Its mask is the same within a group, and differs between groups.
    assert masked[0, 0][0] == masked[0, 1][0] and (masked[0, 0][1:] - masked[0, 1][1:]).abs().min() > 1e-3
    assert (masked[0, 0] - masked[1, 0]).abs().min() > 1e-3
    for example in examples:
        torch.testing.assert_close(scored(trainer, [example])[0][example.index], masked[example.index])


def two_groups(policy, settings, questions):
    """Return examples with equal replies, a one-token reply, two turns, and more reply tokens than the prompts have."""
    image, text = (encode(policy, settings, questions[kind]) for kind in ("image", "text"))
    one, short, long, longer, observation = random_replies([1, 5, image.end, image.end + 2, 3])
    episodes = [[one], [short], [short], [long], [short, observation, short], [longer]]
    return examples_of(("image", image, episodes), ("text", text, episodes[1:4]))


def hooked_passes(make_policy, questions, *arguments):
    policy, settings = make_policy("qwen3_5", "model.freeze_vision=false", *arguments)
    assert policy.shared_prefix == settings.train.shared_prefix
    examples = two_groups(policy, settings, questions)
    batches = make_trainer(policy, Ranks(), settings).pack(examples, LogprobOptions()).micro_batches
    activations = ActivationCompression(policy, settings.compress.activations)
    with activations.hooked(policy, 1, compress=True, observe=True):
        policy(padding_batch(policy.tree_options(), policy.device))  # which must not count
        for batch in batches:
            pairs = zip(batch.tree.examples, batch.lengths, strict=True)
            policy(batch)[0].backward(torch.cat([coefficients(sum(example.index), n) for example, n in pairs]))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in (policy, *policy.blocks))
    prompts = {example.prompt for example in examples}
    return SimpleNamespace(
        gradient=torch.cat([w.grad.flatten() for w in policy.trainable_weights().values() if w.grad is not None]),
        observed=activations.projector._sums[0] if activations.projector else torch.zeros(1),
        counts={key: float(value) for key, value in activations.counts.items()},
        prompt_copies=sum(node.parent is None for batch in batches for node in batch.tree.nodes),
        # An episode's last token predicts nothing, and is not run.
        tokens=sum(p.end for p in prompts) + sum(each.spans[-1].end - each.prompt.end - 1 for each in examples),
    )


@pytest.mark.slow
@each_codec
def test_a_codec_sees_each_token_once_however_the_examples_are_packed(make_policy, questions, codec):
    expected = hooked_passes(make_policy, questions, *codec)
    boundaries, directions, float32, hidden = 2, 2, 4, 32
    assert expected.prompt_copies == 2
    assert expected.counts["dense"] == expected.tokens * boundaries * directions * float32 * hidden
    for way in (["train.micro_batch_tokens=1", "model.activation_checkpointing=true"], ["train.shared_prefix=false"]):
        found = hooked_passes(make_policy, questions, *codec, *way)
        assert found.prompt_copies > 4
        assert (found.gradient - expected.gradient).norm() < 1e-4 * found.gradient.norm()
        assert (found.observed - expected.observed).norm() <= 1e-4 * found.observed.norm()
        assert found.counts == pytest.approx(expected.counts, rel=1e-5)
        assert found.counts["bytes"] == expected.counts["bytes"]


def test_the_projector_is_fitted_to_the_dense_pass_and_then_iterates(make_policy, questions):
    policy, settings = make_policy("qwen3_vl", *PROJECTOR)
    trainer, examples = make_trainer(policy, Ranks(), settings), two_groups(policy, settings, questions)
    activations = ActivationCompression(policy, settings.compress.activations)
    projector, rows = activations.projector, []
    policy.blocks[0].register_forward_hook(lambda *call: rows.append(call[-1][0]))
    for _ in range(2):
        with activations.hooked(policy, 1, compress=False, observe=True):
            trainer.compute_logprobs(trainer.pack(examples, LogprobOptions()).micro_batches)
        assert projector.refit(RankGroup())
        best = torch.linalg.svd(rows[0]).Vh[:8]
        torch.testing.assert_close(projector.bases[0] @ projector.bases[0].T, best.T @ best, atol=1e-3, rtol=0)
    assert not projector.refit(RankGroup())


@each_codec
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


@pytest.mark.slow
@pytest.mark.parametrize("codec", [[], MASK], ids=["projector", "mask"])
def test_a_run_does_not_depend_on_the_size_of_its_micro_batches(run_arguments, tmp_path, codec):
    """The replies are longer than the text prompts, so that the small budget splits those trees."""
    settings = [*SMALL, *ARMS["4_signed_ema_b50_lookahead"], *codec, "compress.gradients.method=none"]
    settings += ["rollout.max_new_tokens=24", "train.lr=1e-5", "train.steps=3"]
    whole, split = (train(run_arguments(f"{n}", *settings, f"train.micro_batch_tokens={n}")) for n in (8192, 1))
    assert whole[-1]["anchor/projections"] and whole[-1]["merger/merged"]
    for one, other in zip(whole, split, strict=True):
        keys = [key for key in one if not key.startswith("time/")]
        assert {key: other[key] for key in keys} == pytest.approx({key: one[key] for key in keys}, rel=1e-3, abs=1e-5)
        assert other["activations/modelled_bytes"] == one["activations/modelled_bytes"]
    expected, found = (saved(tmp_path / name, "compression") for name in ("8192", "1"))
    averages = [name for name in expected if name.startswith("memory/")]
    assert averages and all((found[name] - expected[name]).norm() < 1e-3 * expected[name].norm() for name in averages)


@pytest.mark.slow
def test_idle_settings_change_nothing(run_arguments, tmp_path):
    train(run_arguments("plain"))
    train(
        run_arguments("idle", "compress.gradients.rank=1", "compress.activations.rank=1", "compress.anchor.cadence=1")
    )
    assert outcome(tmp_path / "idle") == outcome(tmp_path / "plain")
    assert not list(tmp_path.glob("idle/checkpoints/*/compression*"))
