"""An episode whose agent rewrote its history trains each sampled token once, in the context in which it was sampled."""

import json
import math

import pytest
import torch

from oracle import encode, episode, load_plain, plain_logprobs, random_replies
from reelrl.batching.examples import Example
from reelrl.compress.saved_examples import load_examples, save_examples
from reelrl.config import load_settings
from reelrl.jobs.loop import train_step
from reelrl.jobs.rank_setup import start_ranks
from reelrl.jobs.rl import RLAlgorithm
from reelrl.jobs.rollout_worker import RolloutWorker
from reelrl.runs.trajectories import episode_record, trajectory
from reelrl.types import Completion, Episode, Group, Reward, RolloutBatch, Span

A, SEEN, B, SUMMARY, C, EDITED, D, MORE, E = random_replies([3, 2, 4, 5, 2, 3, 3, 1, 2])


def branched(prompt):
    """Two turns, a sub-agent with another prompt, a retry, a turn after an edited observation, and one more turn."""
    paths = [
        (prompt, A),
        (prompt, A, SEEN, B),
        (Span(None, tuple(SUMMARY)), C),
        (prompt, A),
        (prompt, A, EDITED, B, MORE, D),
        (prompt, A, SEEN, B, MORE, E),
    ]
    return Episode(tuple(episode(*path).completions[-1] for path in paths), Reward(1.0)), paths


def test_each_reply_is_in_one_branch_and_the_trajectory_has_them_all(questions):
    prompt = Span(None, (5, 6))
    found, _ = branched(prompt)
    assert found.branch_turns == [[0, 1, 5], [2], [3, 4]]
    (line,) = json.loads(trajectory(Group(questions["text"], prompt, (found,))))["episodes"]
    assert line["ids"] == [*A, *SEEN, *B, *MORE, *E] and line["other_branches"][0]["prompt_ids"] == SUMMARY
    for branches in ([line, *line["other_branches"]], episode_record(found)["branches"]):
        trained = [token for own in branches for token, mask in zip(own["ids"], own["mask"], strict=True) if mask]
        assert trained == [*A, *B, *E, *C, *A, *D]


@pytest.mark.parametrize("more", [[], pytest.param(["train.shared_prefix=false"], marks=pytest.mark.slow)])
def test_the_gradient_is_that_of_each_reply_on_its_own(run_arguments, questions, more):
    """With KL in the reward, each token's advantage depends on all later ones, in whichever branch."""
    given = ["objective.advantage=remax", "objective.kl_reward_coef=2", *more]
    settings = load_settings(run_arguments("run", *given))
    with start_ranks(settings, "train") as (inputs, ranks):
        algorithm = RLAlgorithm(inputs, RolloutWorker(inputs, ranks))
        policy = algorithm.trainer.policy
        start, plain = load_plain(settings.model.path, policy), load_plain(settings.model.path, policy)
        for model in (policy.model, plain):
            model.lm_head.weight.data *= 1.5
        found, paths = branched(prompt := encode(policy, settings, questions["image"]))
        batch = algorithm.prepare([Group(questions["image"], prompt, (found,), greedy=Episode((), Reward(0.25)))], 1)
        algorithm.trainer.forward_backward(*batch.mini_batches, algorithm.loss_fn)

    def sampled(model):
        blocked = policy.family.placeholder_ids
        whole = [plain_logprobs(model, root, [t for ids in parts for t in ids], blocked) for root, *parts in paths]
        return torch.cat([own[-len(path[-1]) :] for own, path in zip(whole, paths, strict=True)])

    logprobs = sampled(plain)
    advantages = 1 - 0.25 - 2 * (logprobs - sampled(start)).detach().flip(0).cumsum(0).flip(0)
    (-advantages * logprobs).mean().backward()
    assert advantages.std() > 0.01
    torch.testing.assert_close(policy.model.lm_head.weight.grad, plain.lm_head.weight.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_ppo_takes_branches(run_arguments, questions):
    settings = load_settings(run_arguments("run", "objective.advantage=ppo", "objective.kl_reward_coef=0.1"))
    with start_ranks(settings, "train") as (inputs, ranks):
        algorithm, prompt = RLAlgorithm(inputs, RolloutWorker(inputs, ranks)), Span(None, (30, 31))
        group = Group(questions["text"], prompt, (branched(prompt)[0], episode(prompt, D, reward=Reward(0.0))))
        record = train_step(algorithm, RolloutBatch((group,)), 1)
    first, second = (each["advantage"] for each in json.loads(record.trajectories[0])["episodes"])
    assert 0 < record.metrics["grad_norm"] < math.inf and 17 * first + 3 * second == pytest.approx(0, abs=1e-3)


def test_the_anchor_stores_a_branch_whose_context_has_replies_and_media(make_policy, questions):
    policy, settings = make_policy("qwen3_vl")
    family, pictured = policy.family, encode(policy, settings, questions["image"])
    context = Span(Span(Span(None, (30, 31)), tuple(A)), tuple(SEEN))
    seen = family.make_span(
        Span(context, tuple(B)), {"input_ids": torch.tensor([pictured.tokens]), **pictured.media.inputs}
    )
    reply = Span(seen, tuple(C))
    records, tensors = save_examples([Example.of(Episode((Completion(reply, (0.0, 0.0)),)))], "anchor")
    (loaded,) = load_examples(records, tensors.__getitem__, family)
    assert [completion.span.tokens for completion in loaded.completions] == [tuple(C)]
    assert loaded.spans[-1].all_tokens == reply.all_tokens and loaded.spans[-2].media == seen.media
