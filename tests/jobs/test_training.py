"""Whole runs on tiny models: that they learn, what they record, and that each setting does its job."""

import json
import shutil
from statistics import fmean

import pytest
import torch
import yaml
from safetensors.torch import load_file

from marks import slow
from oracle import encode, episode, load_plain, plain_logprobs, random_replies
from reelrl.config import load_settings
from reelrl.errors import InputError, ReelError
from reelrl.jobs import launch
from reelrl.jobs.rank_setup import start_ranks
from reelrl.jobs.rl import RLAlgorithm
from reelrl.jobs.rollout_worker import RolloutWorker
from reelrl.types import Group, Reward
from runs import distance, lines, status, train, weights
from tiny import FAMILIES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("smolvlm", []),
        ("qwen2_5_vl", ["objective.advantage=rloo", "objective.loss=gspo", "train.mini_batch_prompts=2"]),
        ("qwen3_vl", ["model.freeze_vision=false", "objective.advantage=dr_grpo"]),
        slow("qwen3_5", ["model.dtype=bfloat16", "model.activation_checkpointing=true", "train.lr=4e-2"]),
        slow("llava", ["objective.kl_coef=0.01", "objective.entropy_coef=0.001"]),
    ],
)
def test_a_toy_task_is_learned(run_arguments, model, settings):
    arguments = ["train.steps=12", "rollout.samples=8", "train.lr=1e-2", *settings]
    rewards = [line["reward/mean"] for line in train(run_arguments("run", *arguments, model=model))]
    assert fmean(rewards[-2:]) > fmean(rewards[:2]) + 0.25


def test_the_run_folder(run_arguments, mixed_shard, tmp_path):
    settings = [f"data.val={mixed_shard}", "train.steps=5", "train.save_freq=1", "train.test_freq=2"]
    history = train(arguments := run_arguments("run", *settings, "eval.samples=3", "eval.temperature=1"))
    folder = tmp_path / "run"
    assert history == lines(folder / "metrics.jsonl")
    assert [line["step"] for line in history if "val/accuracy" in line] == [0, 2, 4, 5]
    promised = "reward/mean loss grad_norm entropy response_length time/step_s comm/bytes_sent comm/bytes_dense"
    assert all(set(promised.split()) <= line.keys() for line in history[1:])
    assert load_settings([str(folder / "config.yaml")]) == load_settings(arguments)
    assert yaml.safe_load((folder / "config.yaml").read_text())["train"]["steps"] == 5
    record = json.loads((folder / "run.json").read_text())
    assert (record["format"], record["status"], record["versions"]["torch"][:4]) == (
        1,
        "finished",
        torch.__version__[:4],
    )
    assert record["digests"].keys() == {"source", "model", "data.train", "data.val", "reward.function"}
    assert "tokens/s" in (folder / "train.log").read_text()
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["global_step_4", "global_step_5"]

    scored = lines(folder / "trajectories/val_000005.jsonl")
    for kind in ("text", "image", "video"):
        values = [e["reward"]["value"] for group in scored if group["modality"] == kind for e in group["episodes"]]
        assert len(values) == 4 * 3
        assert history[-1][f"val/accuracy/{kind}"] == history[-1][f"val/accuracy/source/{kind}"]
        assert history[-1][f"val/accuracy/{kind}"] == pytest.approx(fmean(values))
    sampled = [episode for group in lines(folder / "trajectories/train_000005.jsonl") for episode in group["episodes"]]
    assert history[-1]["reward/mean"] == pytest.approx(fmean(episode["reward"]["value"] for episode in sampled))
    assert all(len(episode["ids"]) == len(episode["mask"]) == len(episode["logprobs"]) for episode in sampled)


@pytest.mark.slow
def test_zero_turns_saving_and_validation_off(run_arguments, mixed_shard, tmp_path):
    history = train(run_arguments("run", f"data.val={mixed_shard}", "train.save_freq=0", "train.test_freq=0"))
    assert [line["step"] for line in history] == [1, 2] and "val/accuracy" not in history[-1]
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["model.lora.rank=2"]])
def test_eval_repeats_the_runs_validations(run_arguments, mixed_shard, tmp_path, settings):
    history = train(run_arguments("run", f"data.val={mixed_shard}", "train.lr=1e-2", *settings))
    assert history[0]["val/accuracy"] != history[-1]["val/accuracy"]
    for chosen, line in (([], history[-1]), (["eval.checkpoint=start"], history[0])):
        metrics, path = launch.evaluate(load_settings([str(tmp_path / "run/config.yaml"), *chosen]))
        assert metrics == {key: value for key, value in line.items() if key.startswith(("val/", "step"))}
        assert len(lines(path)) == 12


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_the_first_ratio_is_one_at_any_temperature(run_arguments, model):
    settings = ["rollout.temperature=0.6", "rollout.top_p=0.8", "objective.clip_low=1e-3", "objective.clip_high=1e-3"]
    for line in train(run_arguments("run", *settings, model=model)):
        assert max(value for key, value in line.items() if key.startswith("logprob_gap/")) < 1e-4
        assert line["clip_fraction"] == 0


@pytest.mark.slow
def test_later_mini_batches_are_off_policy(run_arguments):
    tight = ["objective.clip_low=1e-3", "objective.clip_high=1e-3", "train.steps=1"]
    for name, setting in (("mini", "train.mini_batch_prompts=2"), ("epochs", "train.epochs_per_step=2")):
        (line,) = train(run_arguments(name, *tight, setting))
        assert line["clip_fraction"] > 0.05
        assert max(value for key, value in line.items() if key.startswith("logprob_gap/")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "train.shared_prefix=false",
        "train.micro_batch_tokens=1",
        "rollout.batch_tokens=1",
        "model.activation_checkpointing=true",
        "model.offload_optimizer=true",
        "model.offload_reference=true",
    ],
)
def test_operational_settings_change_only_rounding(run_arguments, setting):
    shared = ["objective.kl_coef=0.1", "model.freeze_vision=false", "train.mini_batch_prompts=2"]
    expected, found = train(run_arguments("a", *shared)), train(run_arguments("b", *shared, setting))
    for key in ("reward/mean", "grad_norm", "kl"):
        assert [line[key] for line in found] == pytest.approx([line[key] for line in expected], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["model.lora.rank=4"]])
def test_the_reference_is_the_starting_model(run_arguments, settings):
    first, second = train(run_arguments("run", "objective.kl_coef=0.1", *settings))
    assert first["kl"] < 1e-9 < 1e-5 < second["kl"]


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ([], lambda name: "visual" not in name),
        (["model.freeze_vision=false"], lambda name: True),
        ([r"model.trainable=layers\.1\.mlp"], lambda name: "language_model.layers.1.mlp" in name),
    ],
)
def test_only_the_chosen_weights_move(run_arguments, model_folder, tmp_path, settings, trained):
    train(run_arguments("run", "train.weight_decay=0", *settings))
    start, end = load_file(model_folder("qwen3_vl") / "model.safetensors"), weights(tmp_path / "run")
    assert end.keys() == set(filter(trained, start))
    assert not any(torch.equal(end[name], start[name]) for name in end)


def test_bfloat16_keeps_updates_that_it_could_not_hold(run_arguments, model_folder, tmp_path):
    train(run_arguments("run", "model.dtype=bfloat16", "train.lr=1e-6", r"model.trainable=norm\.weight"))
    start, end = load_file(model_folder("qwen3_vl") / "model.safetensors"), weights(tmp_path / "run")
    assert 0 < distance({name: start[name].bfloat16().float() for name in end}, end) < 1e-3


@pytest.mark.slow
def test_zero_variance_groups_skip_their_pass_and_stay_in_the_denominator(run_arguments, questions):
    settings = load_settings(run_arguments("run", "objective.advantage=dr_grpo"))
    with start_ranks(settings, "train") as (inputs, ranks):
        algorithm, groups = RLAlgorithm(inputs, RolloutWorker(inputs, ranks)), []
        policy = algorithm.trainer.policy
        for kind, lengths, rewards in (("image", [3, 5, 50], [1, 0, None]), ("video", [4, 8], [1, 1])):
            prompt, pairs = (
                encode(policy, settings, questions[kind]),
                zip(random_replies(lengths), rewards, strict=True),
            )
            groups.append(Group(questions[kind], prompt, tuple(episode(prompt, i, reward=Reward(r)) for i, r in pairs)))
        batch = algorithm.prepare(groups, 1)
        algorithm.trainer.forward_backward(*batch.mini_batches, algorithm.loss_fn)
    plain, blocked = load_plain(settings.model.path, policy), policy.family.placeholder_ids
    right, wrong = (plain_logprobs(plain, groups[0].prompt, ids, blocked).sum() for ids in random_replies([3, 5]))
    (-(0.5 * right - 0.5 * wrong) / (3 + 5 + 4 + 8)).backward()
    assert batch.metrics["groups/skipped"] == 1
    assert [example.index for example in batch.mini_batches[0].examples] == [(0, 0), (0, 1)]
    torch.testing.assert_close(policy.model.lm_head.weight.grad, plain.lm_head.weight.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.slow
def test_a_kl_term_keeps_zero_variance_groups_in(run_arguments, tmp_path):
    flat = "reward.function=toy_rewards:constant"
    assert [(line["groups/skipped"], line["grad_norm"]) for line in train(run_arguments("a", flat))] == [(4, 0)] * 2
    last = train(run_arguments("b", flat, "objective.kl_coef=0.1"))[-1]
    assert (last["groups/skipped"], last["groups/zero_variance"]) == (0, 4)
    assert all((tmp_path / name / "train.log").read_text().count("4 of 4 groups tied") == 2 for name in "ab")


@pytest.mark.slow
def test_refills_replace_zero_variance_groups(run_arguments, tmp_path):
    history = train(run_arguments("run", "reward.function=toy_rewards:flat_on_text", "train.refill_rounds=5"))
    assert all(line["groups/sampled"] > 4 and line["groups/skipped"] == 0 for line in history)
    assert all(line["groups/zero_variance"] == line["groups/sampled"] - 4 for line in history)
    groups = lines(tmp_path / "run/trajectories/train_000001.jsonl")
    assert sum(group["trained"] for group in groups) == 4
    assert not any(group["trained"] for group in groups if group["source"] == "text")


@pytest.mark.slow
def test_reward_errors_are_counted_and_too_many_stop_the_run(run_arguments, tmp_path):
    failing = "reward.function=toy_rewards:fails_on_text"
    first, _ = train(run_arguments("run", failing))
    assert first["reward/errors"] == 4 and "reward/mean/text" not in first
    with pytest.raises(ReelError, match=r"2 of 16 rewards failed, first for .*rows.parquet row \d+ .*returned nan"):
        train(run_arguments("strict", failing, "reward.max_error_rate=0.1"))
    assert status(tmp_path / "strict") == "failed"


@pytest.mark.slow
def test_a_reward_that_always_hangs_is_warned_of_at_once_and_stops_the_run_early(run_arguments, tmp_path, caplog):
    calls = tmp_path / "calls"
    source = f"import time\ndef f():\n    print(file=open({str(calls)!r}, 'a'), flush=True)\n    time.sleep(60)\n"
    (tmp_path / "hang.py").write_text(source)
    settings = [f"reward.function={tmp_path}/hang.py:f", "reward.timeout_s=0.2", "reward.max_error_rate=0.1"]
    with pytest.raises(ReelError, match="2 of 16 rewards failed"):
        train(run_arguments("run", *settings))
    assert caplog.text.count("raise reward.timeout_s") == 1 and len(calls.read_text()) <= 3


@pytest.mark.slow
def test_a_damaged_video_can_stop_the_run_with_its_work_saved(run_arguments, mixed_shard, tmp_path, monkeypatch):
    monkeypatch.setattr("reelrl.checks.preflight.planned_run.ROWS_PER_SOURCE", 1)
    train(run_arguments("unbroken", "train.steps=3"))
    third = lines(tmp_path / "unbroken/trajectories/train_000003.jsonl")
    late = next(group["id"] for group in third if group["id"] in ("q5", "q8", "q11"))  # q2 is tried at the start
    data = shutil.copytree(mixed_shard.parent, tmp_path / "data")
    video = data / f"{late[1:]}.mp4"
    video.write_bytes(b"spoilt")
    arguments = run_arguments("run", "train.steps=3", f"data.train={data}", "data.bad_media=stop")
    with pytest.raises(InputError, match=f"row {late[1:]}: {video} is a text file"):
        train(arguments)
    assert (tmp_path / "run/checkpoints/global_step_2").is_dir()
    shutil.copy(mixed_shard.parent / video.name, video)
    train(arguments)
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "unbroken")) == 0
