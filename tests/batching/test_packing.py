"""Token trees and their packing into micro-batches, on random forests and with no model."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from formulas import group_of
from oracle import episode, examples
from reelrl.algo.advantages import dr_grpo
from reelrl.algo.plugins import Plugin
from reelrl.batching.advantages import compute_advantages
from reelrl.batching.examples import Example, build_examples
from reelrl.batching.micro_batch import LogprobOptions
from reelrl.batching.packing import pack, padding_batch, split_by_tokens
from reelrl.batching.tree import TreeOptions
from reelrl.types import Reward, Span

CPU = torch.device("cpu")


def packed(episodes, budget, **options):
    return pack(examples(episodes), budget, TreeOptions(0, **options), LogprobOptions(), CPU)


def random_forest(seed):
    """Return episodes from so few tokens that many of their spans are equal."""
    rng = random.Random(seed)
    prompts = [Span(None, tuple(rng.choices([7, 8], k=rng.randint(1, 6)))) for _ in range(3)]
    return [
        episode(rng.choice(prompts), *(rng.choices([1, 2], k=rng.randint(1, 2)) for _ in range(rng.choice([1, 3, 5]))))
        for _ in range(20)
    ]


@pytest.mark.parametrize("options", [{}, {"share_replies": False}, {"share_prompts": False}], ids=str)
@pytest.mark.parametrize("budget", [1, 12, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_each_sampled_token_is_predicted_from_exactly_its_own_context(seed, budget, options):
    episodes, found = random_forest(seed), {}
    for batch in packed(episodes, budget, **options):
        tree, keys = batch.tree, torch.arange(batch.tree.length)
        for source, target, number in zip(batch.logit_indices, batch.labels, batch.episode, strict=True):
            visible = (keys <= source) & (source < tree.subtree_end)
            assert tree.offsets[visible].tolist() == list(range(visible.sum()))
            found.setdefault(tree.examples[number].index[1], []).append([*tree.tokens[visible].tolist(), int(target)])
    for number, each in enumerate(episodes):
        spans = [completion.span for completion in each.completions]
        assert found[number] == [s.all_tokens[: end + 1] for s in spans for end in range(s.start, s.end)]


def test_a_shared_span_is_laid_out_once_and_branches_count_positions_from_their_parent():
    prompt = Span(None, (7, 8))
    episodes = [episode(prompt, [1, 2], [3], [4, 5]), episode(prompt, [6, 9]), episode(prompt, [1, 2], [3], [5, 5, 5])]
    (batch,) = packed(episodes, 100)
    assert batch.tree.tokens.tolist() == [7, 8, 1, 2, 3, 4, 5, 5, 6]
    assert batch.tree.positions.tolist() == [[0, 1, 2, 3, 4, 5, 5, 6, 2]]
    assert batch.tree.subtree_end.tolist() == [9, 9, 8, 8, 8, 6, 8, 8, 9]


def test_small_trees_share_a_micro_batch_within_the_budget():
    episodes = [episode(Span(None, (number,) * 5), [reply] * 2) for number in range(1, 6) for reply in (1, 2)]
    batches = packed(episodes, 20)
    assert [len(batch.tree.examples) for batch in batches] == [4, 4, 2]
    assert max(batch.tree.length for batch in batches) <= 20


@pytest.mark.parametrize(("prompt", "budget", "sizes"), [(4, 20, [2, 2, 2, 2]), (40, 20, [4, 4]), (4, 1, [1] * 8)])
def test_an_oversized_tree_is_split_between_episodes_and_its_prompt_is_counted_once(prompt, budget, sizes):
    batches = packed([episode(Span(None, (9,) * prompt), [reply] * 10) for reply in range(1, 9)], budget)
    assert [len(batch.tree.examples) for batch in batches] == sizes
    assert sum(node.parent is None for batch in batches for node in batch.tree.counted_nodes) == 1


def test_a_padding_batch_has_tokens_to_run_and_no_loss():
    batch = padding_batch(TreeOptions(0), CPU)
    assert batch.tree.length > 0 and len(batch.labels) == 0


def test_padded_rows_stay_within_the_budget():
    lengths = [4, 89, 29, 30, 199, 1, 28]
    batches = split_by_tokens(lengths, 100)
    assert [[lengths[i] for i in batch] for batch in batches] == [[199], [89], [30, 29, 28], [4, 1]]


def test_a_failed_reward_is_left_out_and_a_zero_advantage_still_counts_in_the_weights():
    prompt, rewards = Span(None, (9,)), [Reward(1.0), Reward(error="timed out"), Reward(0.5), Reward(0.0)]
    group = replace(group_of([]), episodes=tuple(episode(prompt, [1, 2], reward=reward) for reward in rewards))
    advantages = compute_advantages([group], Plugin("", dr_grpo)).values
    assert advantages == {(0, 0): 0.5, (0, 2): 0.0, (0, 3): -0.5}
    built = build_examples([group], advantages, "token-mean", 8, drop_zero_advantage=True)
    assert [(example.index, example.weight) for example in built] == [((0, 0), 1 / 6), ((0, 3), 1 / 6)]


def test_the_advantages_of_tokens_skip_observations_and_blocked_tokens():
    options = TreeOptions(0, blocked_ids=frozenset({7}))
    example = replace(Example.of(episode(Span(None, (9,)), [1, 7, 2], [3], [4])), advantage=np.array([1.0, 2, 3, 4]))
    (batch,) = pack([example], 100, options, LogprobOptions(), CPU)
    assert (batch.labels.tolist(), batch.advantages.tolist()) == ([1, 2, 4], [1, 3, 4])
