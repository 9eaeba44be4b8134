"""The critic: its values, its warm-up, its place in checkpoints, and its back ends."""

import signal

import pytest
import torch

from cluster import on_ranks, train_rank
from marks import slow, zero
from oracle import encode, episode, random_replies, trainer_logprobs
from reelrl.algo.gae import gae
from reelrl.errors import InputError
from reelrl.jobs.export import export
from reelrl.models.value import ValueModel
from runs import distance, lines, outcome, saved, signalled, train, weights

PPO = ["objective.advantage=ppo", "critic.lr=1e-3", "critic.lam=0.9", "train.mini_batch_prompts=2"]


def test_gae_by_hand():
    values = torch.tensor([1.0, 2.0, 4.0])
    last = 3 - 4
    middle = (0.5 * 4 - 2) + 0.25 * last
    assert gae(values, 3, 0.5, 0.5).tolist() == [(0.5 * 2 - 1) + 0.25 * middle, middle, last]


@pytest.mark.parametrize("model", ["qwen3_vl", "llama"])
def test_each_sampled_token_has_the_value_of_the_state_before_it(make_policy, questions, model):
    policy, settings = make_policy(model)
    critic, prompt = ValueModel(policy, settings), encode(policy, settings, questions["text"])
    layer = critic.model.get_output_embeddings()
    torch.nn.init.normal_(layer.weight)
    played = episode(prompt, *random_replies([5, 2, 3]))
    (found,) = trainer_logprobs(critic, settings, [played])
    hidden = policy.model.base_model(input_ids=torch.tensor([played.spans[-1].all_tokens])).last_hidden_state
    values = layer(hidden)[0, prompt.end - 1 : -1, 0]
    torch.testing.assert_close(found, torch.cat([values[:5], values[7:]]), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_in_the_warm_up_only_the_critic_learns(run_arguments, make_policy, tmp_path):
    arguments = run_arguments(
        "run", *PPO, "critic.warmup_steps=6", "rollout.samples=1", "critic.lam=1", "train.steps=6"
    )
    history, start = train(arguments), make_policy("qwen3_vl")[0].trainable_weights()
    assert distance(weights(tmp_path / "run"), start) == 0
    assert history[0]["critic/value"] == pytest.approx(0, abs=1e-9) and history[-1]["critic/value"] > 0.02
    assert train([*arguments, "train.steps=7"])[-1]["grad_norm"] > 0 < distance(weights(tmp_path / "run"), start)
    assert export(tmp_path / "run", tmp_path / "model", None, None, 10**9)["step"] == 7


def test_advantages_are_whitened_over_the_step(run_arguments, tmp_path):
    train(run_arguments("run", *PPO))
    played = [e for group in lines(tmp_path / "run/trajectories/train_000002.jsonl") for e in group["episodes"]]
    assert sum(e["advantage"] * sum(e["mask"]) for e in played) == pytest.approx(0, abs=1e-3)
    best, worst = (pick(played, key=lambda e: e["reward"]["value"]) for pick in (max, min))
    assert best["advantage"] > 0 > worst["advantage"]


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(run_arguments, tmp_path):
    settings = [*PPO, "train.steps=3", "train.save_freq=1", "compress.gradients.method=powersgd", "model.lora.rank=4"]
    train(run_arguments("whole", *settings))
    assert signalled(run_arguments("killed", *settings), signal.SIGKILL, "adam", 6) == -signal.SIGKILL
    train(run_arguments("killed", *settings))
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")
    assert "critic_compression.safetensors" in outcome(tmp_path / "whole")[1]


@pytest.mark.slow
def test_it_branches_from_a_run_without_a_critic_and_refuses_the_anchor(run_arguments, tmp_path):
    train(run_arguments("grpo", "train.steps=1"))
    (line,) = train(
        run_arguments(
            "ppo", *PPO, "critic.warmup_steps=1", f"run.branch_from={tmp_path}/grpo/checkpoints/global_step_1"
        )
    )
    assert line["step"] == 2 and line["critic/loss"] > 0 == line["grad_norm"]
    with pytest.raises(InputError, match="ppo has one for each token"):
        train(run_arguments("other", *PPO, "compress.anchor.enabled=true"))


@pytest.mark.parametrize(
    "layout",
    [
        slow("parallel.replicas=1"),
        pytest.param("parallel.replicas=2", marks=pytest.mark.exhaustive),
        zero(2),
        zero(3),
    ],
)
def test_two_ranks_train_as_one_process_does(run_arguments, make_policy, tmp_path, layout):
    settings = [*PPO, "train.steps=3", "model.freeze_vision=false"]
    alone = train(run_arguments("one", *settings))
    on_ranks(2, train_rank, run_arguments("two", *settings, layout, "train.steps=2"), limit_s=400)
    together = on_ranks(2, train_rank, run_arguments("two", *settings, layout), limit_s=400)[0]
    for key in ("critic/loss", "critic/grad_norm", "critic/value", "grad_norm", "reward/mean"):
        assert [line[key] for line in together] == pytest.approx([line[key] for line in alone], rel=2e-3, abs=1e-6), key
    start = make_policy("qwen3_vl", "model.freeze_vision=false")[0].trainable_weights()
    moved = distance(weights(tmp_path / "one"), start)
    for kind in ("weights", "critic_weights"):
        assert distance(saved(tmp_path / "one", kind), saved(tmp_path / "two", kind)) < 0.02 * moved
