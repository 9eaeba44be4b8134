"""Whole runs on several ranks: that they equal one process, resume, and end together."""

import json
import os
import subprocess
from functools import partial
from signal import SIGKILL, SIGSTOP, SIGTERM

import pytest
import torch
from safetensors.torch import load_file

from arms import ARMS, GRADIENTS, SMALL
from cluster import launch, on_ranks, signalled_rank, train_rank
from marks import slow, zero
from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.jobs.export import export
from runs import assert_same_metrics, distance, lines, outcome, saved, status, train, weights

SHARDED = "parallel.replicas=1"


def on_two(arguments, job="train"):
    return on_ranks(2, train_rank, arguments, job)[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.replicas=2", slow(SHARDED), zero(3)])
def test_two_ranks_make_one_processs_run(run_arguments, mixed_shard, tmp_path, layout):
    settings = [f"data.val={mixed_shard}", "train.mini_batch_prompts=2", "objective.kl_coef=0.1", "train.lr=1e-4"]
    settings += ["train.refill_rounds=1", "reward.function=toy_rewards:flat_on_text", "model.freeze_vision=false"]
    history = on_two(run_arguments("two", *settings, layout))
    assert_same_metrics(history, train(run_arguments("one", *settings)))
    assert distance(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-4
    size = 4 * sum(weight.numel() for weight in weights(tmp_path / "one").values()) * (layout == "parallel.replicas=2")
    assert history[-1]["comm/bytes_sent"] == history[-1]["comm/bytes_dense"] == 2 * size
    everything = history[-1].get("time/comm_bytes_per_s", 0) * history[-1]["time/step_s"]
    assert 1000 < everything - 2 * size < 100_000 if size else not everything  # the episodes and the metrics
    sampled = [
        [[e["ids"] for e in g["episodes"]] for g in lines(tmp_path / name / "trajectories/train_000002.jsonl")]
        for name in ("one", "two")
    ]
    assert sampled[0] == sampled[1]

    export(tmp_path / "two", tmp_path / "export", None, None, 10**9)
    exported = load_file(next(tmp_path.glob("export/*.safetensors")))
    assert all(torch.equal(exported[name], weight) for name, weight in weights(tmp_path / "two").items())


@pytest.mark.slow
def test_sft_on_two_shards(run_arguments, mixed_shard):
    settings = [f"data.val={mixed_shard}", "train.prompts_per_step=3", "train.lr=1e-4"]
    assert_same_metrics(
        on_two(run_arguments("two", *settings, SHARDED), "sft"), train(run_arguments("one", *settings), "sft")
    )


@pytest.mark.slow
def test_bf16_sync_halves_the_bytes(run_arguments):
    history = on_two(run_arguments("two", "compress.gradients.method=bf16", "train.steps=1"))
    assert 2 * history[0]["comm/bytes_sent"] == history[0]["comm/bytes_dense"]
    assert history[0]["grad_norm"] == pytest.approx(
        train(run_arguments("one", "train.steps=1"))[0]["grad_norm"], rel=0.01
    )


@pytest.mark.slow
def test_the_activation_method_is_the_same_under_sharding(run_arguments):
    settings = [
        *SMALL,
        *ARMS["4_signed_ema_b50_lookahead"],
        "compress.gradients.method=none",
        "train.lr=1e-5",
        "train.steps=3",
    ]
    assert_same_metrics(on_two(run_arguments("two", *settings, SHARDED)), train(run_arguments("one", *settings)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arm", "count", "layout"),
    [
        *(
            pytest.param(arm, 2, "parallel.replicas=2", marks=[pytest.mark.exhaustive] * (arm[0] in "35"))
            for arm in ARMS
        ),
        pytest.param("4_signed_ema_b50_lookahead", 4, "parallel.replicas=2", marks=pytest.mark.exhaustive),
        ("1_dense", 2, "model.dtype=bfloat16 parallel.replicas=1"),
        *(zero(stage, "1_dense", 2) for stage in (1, 2, 3)),
    ],
)
def test_killed_and_resumed_bit_for_bit(run_arguments, tmp_path, arm, count, layout):
    settings = [*SMALL, *ARMS[arm], *layout.split(), "train.steps=4", "train.save_freq=1"]
    last = on_ranks(count, train_rank, run_arguments("unbroken", *settings))[0][-1]
    codes, _ = launch(count, signalled_rank, arguments := run_arguments("run", *settings), 1, SIGKILL, "adam", 6)
    assert codes[:2] == [1, -SIGKILL]
    assert "ended without a word" in json.loads((tmp_path / "run/run.json").read_text())["reason"]
    assert status(tmp_path / "run") == "failed" and len(lines(tmp_path / "run/metrics.jsonl")) == 2
    on_ranks(count, train_rank, arguments)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    if arm[0] > "2":
        assert last["merger/merged"] == 14 and last["anchor/projections"] == (2 if "lookahead" in arm else 0)
    assert (last["comm/bytes_sent"] - last.get("comm/bytes_anchor", 0) < last["comm/bytes_dense"] / 4) == (arm[0] > "1")


@pytest.mark.slow
def test_another_rank_count_keeps_the_mean_of_the_error_feedback(run_arguments, tmp_path, monkeypatch):
    settings = [*SMALL, *ARMS["4_signed_ema_b50_lookahead"]]
    on_two(run_arguments("run", *settings))
    before, state = (
        saved(tmp_path / "run", "compression"),
        saved(tmp_path / "run", "optimizer") | weights(tmp_path / "run"),
    )
    errors = {k.split("/")[2]: (v + before[k.replace("/0/", "/1/")]) / 2 for k, v in before.items() if "error/0/" in k}
    assert errors and all(not torch.equal(mean, before[f"error/0/{name}"]) for name, mean in errors.items())
    on_ranks(3, save_again, run_arguments("run", *settings, SHARDED), tmp_path / "again/checkpoints")
    after = saved(tmp_path / "again", "compression")
    for name, mean in errors.items():
        torch.testing.assert_close(after[f"error/0/{name}"], mean)
    assert all(torch.equal(after[k], v) for k, v in before.items() if k.startswith(("memory", "snapshot", "projector")))
    assert distance(saved(tmp_path / "again", "optimizer") | weights(tmp_path / "again"), state) == 0
    assert on_ranks(3, train_rank, run_arguments("run", *settings, "train.steps=3"))[0][-1]["anchor/fires"] == 3
    assert train(run_arguments("run", *settings, "train.steps=4"))[-1]["anchor/projections"] == 2


def save_again(rendezvous, arguments, out):
    """Load the run's checkpoint on these ranks, and write what they then hold."""
    from reelrl.jobs.algorithm import make_trainer
    from reelrl.jobs.rank_setup import start_ranks
    from reelrl.jobs.rollout_worker import RolloutWorker
    from reelrl.runs import checkpoint
    from reelrl.trainer.checkpointing import load_trainer, save_trainer

    settings = load_settings([*arguments, rendezvous])
    with start_ranks(settings, "train") as (inputs, ranks):
        trainer = make_trainer(RolloutWorker(inputs, ranks).policy, ranks, settings)
        load_trainer(trainer, old := checkpoint.newest_checkpoint(settings.run.folder / "checkpoints"))
        checkpoint.save_checkpoint(out, old.progress, old.settings, old.digests, ranks, partial(save_trainer, trainer))


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(run_arguments, tmp_path):
    codes, _ = launch(2, signalled_rank, run_arguments("run", "train.steps=5", SHARDED), 1, SIGTERM, "adam", 2)
    assert codes == [128 + SIGTERM] * 2 and status(tmp_path / "run") == "interrupted"
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["global_step_2"]


def crashing(rendezvous, arguments):
    from reelrl.trainer import trainer

    if os.environ["RANK"] == "1":
        trainer._loss_inputs = lambda *_: [][0]
    return train_rank(rendezvous, arguments)


@pytest.mark.slow
def test_the_others_exit_with_a_ranks_error(run_arguments, tmp_path):
    codes, errors = launch(2, crashing, run_arguments("run"))
    reason = json.loads((tmp_path / "run/run.json").read_text())["reason"]
    assert codes == [1, 3] and reason == "rank 1 failed: IndexError: list index out of range"
    assert errors[0] in (reason, False)  # False if the watchdog was first


def freezing(rendezvous, arguments):
    """Rank 1 stops dead, with its sockets open, as a node that has lost its power does. A helper ends it afterwards."""
    if os.environ["RANK"] == "1":
        subprocess.Popen(
            ["sh", "-c", f"while ! grep -q failed {arguments[0]}; do sleep 0.2; done; kill -9 {os.getpid()}"]
        )
    return signalled_rank(rendezvous, arguments[1:], 1, SIGSTOP, "adam", 1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_silent_rank_is_no_hang(run_arguments, tmp_path):
    record = tmp_path / "run/run.json"
    codes, _ = launch(2, freezing, [f"-s {record}", *run_arguments("run", "parallel.silence_s=4")])
    assert codes[0] == 1 and "rank 1 has been silent for 4 s" in record.read_text()


def failing_to_read(rendezvous, arguments):
    from reelrl.data.stream import Stream

    def peek(self, count):
        if os.environ["RANK"] == "1" and len(calls := self.__dict__.setdefault("calls", [])) == 1:
            raise InputError("the disk has gone")
        if os.environ["RANK"] == "1":
            calls.append(count)
        return []

    Stream.peek = peek
    return train_rank(rendezvous, arguments)


@pytest.mark.slow
def test_one_ranks_read_error_stops_all_with_a_checkpoint(run_arguments, tmp_path):
    codes, errors = launch(2, failing_to_read, run_arguments("run", "train.steps=4", SHARDED))
    assert codes == [2, 2] and errors == ["the disk has gone"] * 2
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["global_step_1"]


def differing(rendezvous, arguments):
    return train_rank(rendezvous, [*arguments, f"train.seed={os.environ['RANK']}"])


def lacking(rendezvous, arguments):
    return train_rank(rendezvous, [*arguments, *["data.train=/none"] * int(os.environ["RANK"])])


@pytest.mark.slow
def test_one_ranks_missing_file_ends_all(run_arguments):
    codes, errors = launch(2, lacking, run_arguments("run"))
    assert codes == [1, 2] and errors[0] in (f"rank 1 failed: {errors[1]}", False)


@pytest.mark.slow
def test_ranks_with_other_settings_are_refused(run_arguments):
    codes, errors = launch(2, differing, run_arguments("run"))
    assert codes == [2, 2] and all("rank 1 differs from rank 0 in train.seed" in error for error in errors)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (["parallel.backend=zero2", *GRADIENTS], "powersgd can't work with .*zero2.*set parallel.backend=fsdp2"),
        (["parallel.backend=zero3"], "start two or more"),
        (["parallel.replicas=2"], "does not divide the 1 ranks"),
        (["compress.merger.method=signed_ema"], "set compress.anchor.enabled=true"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_is_looked_for(run_arguments, settings, problem):
    with pytest.raises(InputError, match=problem):
        train(run_arguments("run", "model.path=/none", *settings))
