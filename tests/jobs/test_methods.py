"""The advantages, losses and corrections in whole steps: that they train, resume, and ignore how a batch is split."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import reelrl
from cluster import on_ranks, train_rank
from marks import needs_deepspeed
from oracle import encode, episode, load_plain, plain_logprobs, random_replies
from reelrl.algo.advantages import remax
from reelrl.config import load_settings
from reelrl.errors import InputError, ReelError
from reelrl.jobs.loop import train_step
from reelrl.jobs.rank_setup import start_ranks
from reelrl.jobs.rl import RLAlgorithm
from reelrl.jobs.rollout_worker import RolloutWorker
from reelrl.jobs.smoke import smoke
from reelrl.types import Episode, Group, Reward, StopReason
from runs import assert_same_metrics, lines, outcome, train

pytestmark = pytest.mark.slow
SHARDED = "parallel.replicas=1"
SEQUENCE_WEIGHTS = "importance_cap=2 importance_level=sequence importance_normalize=true"


def objective(settings):
    return ["train.mini_batch_prompts=2", *(f"objective.{setting}" for setting in settings.split())]


@pytest.mark.parametrize(
    "settings",
    [
        "advantage=reinforce_plus_plus advantage_kwargs.gamma=0.9 loss=cispo clip_low=10",
        "advantage=reinforce_plus_plus_baseline loss=sapo loss_kwargs.tau_neg=2 kl_coef=0.1 kl_estimator=k2",
        "advantage=gpg loss=gpg",
        "advantage=gdpo advantage_kwargs.parts=[function,accuracy] loss=gmpo",
        "loss=gspo_token bypass_mode=true rejection.seq_max_k2=2.5 kl_reward_coef=0.1",
        "advantage=ppo kl_reward_coef=0.1 kl_reward_estimator=k3",
    ],
)
def test_each_method_trains(run_arguments, settings):
    history = train(run_arguments("run", *objective(settings)))
    assert all(0 < line["grad_norm"] < math.inf for line in history)
    assert max(gap for line in history for key, gap in line.items() if key.startswith("logprob_gap/")) < 1e-3
    assert ("kl" in history[0]) == ("kl_coef" in settings)
    if "kl_reward_coef" in settings:
        assert abs(history[0]["kl_in_reward"]) < 1e-5 < abs(history[1]["kl_in_reward"])


@pytest.mark.parametrize("advantage", ["remax", "reelrl.advantages:remax"])
def test_remax_takes_the_greedy_reply_as_its_baseline(run_arguments, mixed_shard, tmp_path, advantage):
    settings = [f"objective.advantage={advantage}", "rollout.samples=1", "train.steps=1", f"data.val={mixed_shard}"]
    _, line = train(run_arguments("run", *settings))
    validated = {group["id"]: group["episodes"][0] for group in lines(tmp_path / "run/trajectories/val_000000.jsonl")}
    groups = lines(tmp_path / "run/trajectories/train_000001.jsonl")
    for group in groups:
        (sampled,), greedy = group["episodes"], group["greedy"]
        assert greedy["text"] == validated[group["id"]]["text"] != sampled["text"]
        assert sampled["advantage"] == pytest.approx(sampled["reward"]["value"] - greedy["reward"]["value"])
    assert line["reward/greedy"] == pytest.approx(sum(group["greedy"]["reward"]["value"] for group in groups) / 4)
    assert line["grad_norm"] > 0


def remax_without_cut_episodes(group, token_rewards):
    pairs = zip(remax(group, token_rewards), group.episodes, strict=True)
    return [None if each.stop_reason is StopReason.TURNS else value for value, each in pairs]


def test_kl_in_the_reward_reaches_each_token_and_a_masked_episode_counts_for_nothing(run_arguments, questions):
    given = f"advantage={__name__}:remax_without_cut_episodes kl_reward_coef=2 greedy_baseline=true"
    settings = load_settings(run_arguments("run", *objective(given), "train.micro_batch_tokens=1"))
    with start_ranks(settings, "train") as (inputs, ranks):
        algorithm = RLAlgorithm(inputs, RolloutWorker(inputs, ranks))
        policy = algorithm.trainer.policy
        start, blocked = load_plain(settings.model.path, policy), policy.family.placeholder_ids
        plain = load_plain(settings.model.path, policy)
        for model in (policy.model, plain):
            model.lm_head.weight.data *= 1.5
        prompt, (first, seen, second, cut) = encode(policy, settings, questions["image"]), random_replies([3, 2, 4, 5])
        both = episode(prompt, first, seen, second, reward=Reward(1.0))
        episodes = (episode(prompt, cut, reward=Reward(5.0), stop_reason=StopReason.TURNS), both)
        batch = algorithm.prepare([Group(questions["image"], prompt, episodes, greedy=Episode((), Reward(0.25)))], 1)
        algorithm.trainer.forward_backward(*batch.mini_batches, algorithm.loss_fn)
    ids, sampled = [*first, *seen, *second], [0, 1, 2, 5, 6, 7, 8]
    logprobs, reference = (plain_logprobs(model, prompt, ids, blocked)[sampled] for model in (plain, start))
    advantages = 1 - 0.25 - 2 * (logprobs - reference).detach().flip(0).cumsum(0).flip(0)
    (-advantages * logprobs).mean().backward()
    assert advantages.std() > 0.01 and batch.metrics["episodes/masked"] == 1
    torch.testing.assert_close(policy.model.lm_head.weight.grad, plain.lm_head.weight.grad, atol=1e-5, rtol=1e-3)


def with_a_stale_sampler(rendezvous, arguments):
    """Take two steps on rollouts whose log-probs are off by amounts that follow from their tokens."""

    def stale(reply):
        pairs = zip(reply.logprobs, reply.span.tokens, strict=True)
        return replace(reply, logprobs=tuple(value + math.sin(token) / 2 for value, token in pairs))

    settings, history = load_settings([*arguments, rendezvous]), []
    with start_ranks(settings, "train") as (inputs, ranks):
        algorithm, data = RLAlgorithm(inputs, RolloutWorker(inputs, ranks)), inputs.data.order(settings)
        for step in (1, 2):
            rollouts, groups = algorithm.collect(data, step), []
            for group in rollouts.groups:
                episodes = [replace(each, completions=tuple(map(stale, each.completions))) for each in group.episodes]
                groups.append(replace(group, episodes=tuple(episodes)))
            history.append(train_step(algorithm, replace(rollouts, groups=tuple(groups)), step).metrics)
    return history


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        (f"advantage=reinforce_plus_plus kl_reward_coef=0.5 {SEQUENCE_WEIGHTS}", SHARDED),
        (f"advantage=gpg loss=gpg bypass_mode=true {SEQUENCE_WEIGHTS}", SHARDED),
        pytest.param(
            "advantage=remax loss=gmpo kl_reward_coef=0.5 importance_cap=1.5 importance_normalize=true",
            "parallel.sequence=2",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            f"advantage=ppo kl_reward_coef=0.5 loss=gpg bypass_mode=true {SEQUENCE_WEIGHTS}",
            "parallel.backend=zero3",
            marks=[pytest.mark.exhaustive, needs_deepspeed],
        ),
    ],
)
def test_ranks_and_micro_batches_change_nothing(run_arguments, settings, layout):
    given = [*objective(f"{settings} rejection.token_k1=[0.65,1.6]"), "train.lr=1e-4"]
    whole = with_a_stale_sampler("parallel.rendezvous=env://", run_arguments("one", *given))
    split = on_ranks(2, with_a_stale_sampler, run_arguments("two", *given, layout, "train.micro_batch_tokens=1"))[0]
    assert_same_metrics(split, whole, skip=("comm/", "critic/comm/"))
    assert all(0 < line["correction/rejected"] < 1 and line["correction/effective_share"] < 0.99 for line in whole)


def test_normalized_weights_are_divided_by_their_mean(run_arguments):
    def first_step(*settings):
        arguments = run_arguments("run", "objective.importance_cap=1.1", "objective.kl_coef=1e-9", *settings)
        return with_a_stale_sampler("parallel.rendezvous=env://", arguments)[0]

    raw, normalized = first_step(), first_step("objective.importance_normalize=true")
    assert raw["correction/weight"] < 0.99
    assert normalized["grad_norm"] == pytest.approx(raw["grad_norm"] / raw["correction/weight"], rel=1e-4)


def test_a_run_on_two_ranks_resumes_bit_for_bit(run_arguments, tmp_path):
    settings = objective(f"advantage=remax kl_reward_coef=0.1 loss=gpg bypass_mode=true {SEQUENCE_WEIGHTS}")
    settings += ["train.warmup_ratio=1", "train.refill_rounds=1", "train.filter_high=0.3"]
    on_ranks(2, train_rank, run_arguments("unbroken", *settings))
    for stop in (1, 2):
        on_ranks(2, train_rank, run_arguments("run", *settings, f"train.stop_step={stop}"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_kl_in_the_reward_leaves_nothing_behind_while_only_the_critic_learns(run_arguments, tmp_path):
    settings = objective("advantage=ppo kl_reward_coef=0.1")
    settings += ["critic.warmup_steps=1", "compress.activations.method=powersgd"]
    for folder, steps in (("unbroken", 2), ("run", 1), ("run", 2)):
        train(run_arguments(folder, *settings, f"train.steps={steps}"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_refills_replace_groups_whose_mean_is_out_of_bounds(run_arguments, tmp_path):
    settings = ["reward.function=toy_rewards:flat_on_text", "train.refill_rounds=5", "train.steps=1"]
    (line,) = train(run_arguments("run", *settings, "train.filter_part=function", "train.filter_high=0.5"))
    groups = lines(tmp_path / "run/trajectories/train_000001.jsonl")
    means = [sum(each["reward"]["value"] for each in group["episodes"]) / 4 for group in groups]
    assert [group["trained"] for group in groups] == [mean < 0.5 for mean in means]
    assert 0 < line["groups/filtered"] == line["groups/sampled"] - 4
    with pytest.raises(InputError, match=r"train\.filter_part: .* has no part 'right'; name one of function"):
        train(run_arguments("other", *settings, "train.filter_part=right"))


def test_a_broken_reward_is_not_sampled_again(run_arguments, tmp_path):
    calls = tmp_path / "calls"
    (path := tmp_path / "broken.py").write_text(f"def f():\n    print(file=open({str(calls)!r}, 'a'))\n    1 / 0")
    with pytest.raises(ReelError, match=r"of 16 rewards failed, .*ZeroDivisionError"):
        train(run_arguments("run", f"reward.function={path}:f", "train.refill_rounds=100"))
    assert len(calls.read_text()) <= 17  # one round, and the trial at the start


def test_gdpo_and_refills_skip_a_function_that_does_not_apply(run_arguments, tmp_path):
    (path := tmp_path / "trl.py").write_text(
        "def letters(completions, **columns): return [sum(map(str.isalpha, str(text))) for text in completions]\n"
        "def other_task(completions, **columns): return [None] * len(completions)"
    )
    settings = objective("advantage=gdpo advantage_kwargs.parts=[letters,other_task]")
    settings += [f"reward.functions=[{path}:letters,{path}:other_task]", "reward.function=null", "train.steps=1"]
    (line,) = train(run_arguments("run", *settings, "train.refill_rounds=1", "train.filter_part=other_task"))
    assert line["grad_norm"] > 0 and line["groups/filtered"] == line["groups/zero_variance"]
    assert [check.error for check in smoke(load_settings(run_arguments("smoke", *settings)))] == [None] * 3


def test_a_built_in_advantage_from_python_trains_as_it_does_by_name(run_arguments):
    by_name = train(run_arguments("name", *objective("advantage=reinforce_plus_plus advantage_kwargs.gamma=0.9")))
    advantage = partial(reelrl.advantages.reinforce_plus_plus, gamma=0.9)
    run = reelrl.train(*run_arguments("function", *objective("")), advantage=advantage)
    assert [line["grad_norm"] for line in run.metrics] == [line["grad_norm"] for line in by_name]


def test_the_smoke_test_can_make_up_groups_for_gdpo(run_arguments):
    settings = objective("advantage=gdpo advantage_kwargs.parts=[function,accuracy] bypass_mode=true")
    assert [check.error for check in smoke(load_settings(run_arguments("run", *settings)))] == [None] * 3
