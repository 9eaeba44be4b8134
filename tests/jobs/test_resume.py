"""A run that is killed or stopped, and started again, equals an unbroken one bit for bit.

The data has 12 rows and a step takes 4, so that an epoch ends with steps 3, 6 and 9.
"""

import json
import shutil
from itertools import count
from signal import SIGKILL, SIGTERM

import pytest

from marks import slow
from reelrl.engines import speculation
from reelrl.errors import InputError
from reelrl.runs.folder import RunFolder
from runs import distance, lines, outcome, signalled, status, train, weights
from samples import mixed_rows, write_rows


@pytest.fixture(scope="module")
def unbroken():
    return {}


@pytest.fixture
def three_epochs(run_arguments, mixed_shard, tmp_path, unbroken):
    """(arguments for the folder `run`, the outcome that they must have)."""
    settings = [f"data.val={mixed_shard}", "train.steps=9", "train.save_freq=1", "train.test_freq=6"]
    settings += ["train.warmup_steps=5", "train.mini_batch_prompts=2", "data.shuffle_blocks=2"]
    if not unbroken:
        train(run_arguments("unbroken", *settings))
        unbroken["outcome"] = outcome(tmp_path / "unbroken")
    return run_arguments("run", *settings), unbroken["outcome"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kills",
    [
        [("os.rename /.run.json", 1)],
        slow([("forward", 3), ("backward", 2)]),
        [("os.rename /checkpoints/.global_step_4", 1)],
        slow([("open /metrics.jsonl", 4)]),
        slow([("train_000004", 1), ("train_000005", 1), ("adam", 3)]),
        slow([("os.rename /checkpoints/global_step_2", 1), ("val_000006", 1), ("val_000009", 1)]),
    ],
    ids=["first write", "mid-step", "mid-save", "epoch's end", "thrice in an epoch", "pruning and validating"],
)
def test_killed(three_epochs, tmp_path, kills):
    arguments, expected = three_epochs
    for event, number in kills:
        assert signalled(arguments, SIGKILL, event, number) == -SIGKILL
    train(arguments)
    assert outcome(tmp_path / "run") == expected
    assert status(tmp_path / "run") == "finished"
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.exhaustive
def test_killed_before_each_write(run_arguments, mixed_shard, tmp_path):
    settings = [f"data.val={mixed_shard}", "train.steps=4", "train.save_freq=2", "train.keep_checkpoints=1"]
    train(run_arguments("unbroken", *settings))
    for number in count(1):
        arguments = run_arguments(str(number), *settings)
        if (code := signalled(arguments, SIGKILL, " ", number)) == 0:
            break
        assert code == -SIGKILL
        train(arguments)
        assert outcome(tmp_path / str(number)) == outcome(tmp_path / "unbroken"), f"killed at write {number}"
    assert number > 30


@pytest.mark.slow
def test_sigterm_saves_the_last_whole_step(three_epochs, tmp_path):
    arguments, expected = three_epochs
    folder = tmp_path / "run"
    # In the middle of step 2's update it finishes that step; while sampling step 3 it drops it.
    for event, number in (("adam", 3), ("forward", 2)):
        assert signalled([*arguments, "train.save_freq=0"], SIGTERM, event, number) == 128 + SIGTERM
        assert status(folder) == "interrupted"
        assert [path.name for path in (folder / "checkpoints").iterdir()] == ["global_step_2"]
    train(arguments)
    assert outcome(folder) == expected


@pytest.mark.slow
def test_half_a_metrics_line_is_dropped(three_epochs, tmp_path):
    arguments, expected = three_epochs
    signalled(arguments, SIGKILL, "open /metrics.jsonl", 3)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "rew')
    train(arguments)
    assert outcome(tmp_path / "run") == expected


@pytest.mark.slow
def test_each_epoch_holds_each_row_once(three_epochs):
    _, (_, files) = three_epochs
    ids = [json.loads(line)["id"] for name in sorted(files) if "train_" in name for line in files[name].splitlines()]
    assert [sorted(ids[start : start + 12]) for start in (0, 12, 24)] == [sorted(f"q{i}" for i in range(12))] * 3
    assert ids[:12] != ids[12:24]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["model.lora.rank=2", "objective.kl_coef=0.1"],
        slow(["model.dtype=bfloat16", "model.freeze_vision=false", "objective.kl_coef=0.1"]),
        ["model.offload_optimizer=true", "train.refill_rounds=1", "reward.function=toy_rewards:flat_on_text"],
    ],
    ids=["lora", "bfloat16", "refills"],
)
def test_a_finished_run_can_be_made_longer(run_arguments, tmp_path, settings):
    train(run_arguments("unbroken", *settings, "train.steps=3"))
    train(run_arguments("run", *settings, "train.steps=1"))
    train(run_arguments("run", *settings, "train.steps=3"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@pytest.mark.slow
def test_files_may_move_but_the_experiment_may_not_change(run_arguments, mixed_shard, model_folder, tmp_path):
    train(run_arguments("run"))
    before = outcome(tmp_path / "run")
    other = write_rows(tmp_path / "other/rows.parquet", mixed_rows(tmp_path / "other", 11))
    for change, named in {
        f"data.train={other}": "the content of data.train",
        f"model.path={model_folder('qwen3_5')}": "the content of model",
        "train.seed=1": r"train.seed \(0 -> 1\)",
        "objective.advantage=rloo": "objective.advantage",
    }.items():
        with pytest.raises(InputError, match=f"different experiment: {named}.*run.branch_from"):
            train(run_arguments("run", change, "train.steps=3"))
    assert outcome(tmp_path / "run") == before
    moved = shutil.copytree(mixed_shard.parent, tmp_path / "moved")
    assert train(run_arguments("run", f"data.train={moved}", "train.steps=3"))[-1]["step"] == 3


@pytest.mark.slow
def test_a_saved_config_starts_a_new_experiment_elsewhere(run_arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(run_arguments("", "run.dir=", "train.steps=1"))
    train(["runs/reelrl/default/config.yaml", "run.experiment=copy", "train.steps=2"])
    assert [len(lines(tmp_path / f"runs/reelrl/{name}/metrics.jsonl")) for name in ("default", "copy")] == [1, 2]


@pytest.mark.slow
def test_an_edited_reward_is_warned_of(run_arguments, tmp_path, caplog):
    for steps, value in ((1, "1"), (2, "1"), (3, "-1")):
        (tmp_path / "mine.py").write_text(f"def score():\n    return {value}\n")
        train(run_arguments("run", f"reward.function={tmp_path / 'mine.py'}:score", f"train.steps={steps}"))
        assert ("has changed since step" in caplog.text) == (steps == 3)


def test_a_branch_goes_on_from_a_checkpoint(run_arguments, tmp_path):
    train(run_arguments("parent", "train.steps=3", "train.save_freq=1"))
    start = f"run.branch_from={tmp_path / 'parent/checkpoints/global_step_2'}"
    train(run_arguments("same", start, "train.steps=3"))
    train(run_arguments("slower", start, "train.steps=3", "train.lr=1e-4"))
    assert distance(weights(tmp_path / "same"), weights(tmp_path / "parent")) == 0
    assert distance(weights(tmp_path / "slower"), weights(tmp_path / "parent")) > 0
    assert [line["step"] for line in lines(tmp_path / "slower/metrics.jsonl")] == [3]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named(run_arguments, tmp_path):
    train(run_arguments("run"))
    path = tmp_path / "run/checkpoints/global_step_2/optimizer.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match=r"optimizer.safetensors is missing or damaged"):
        train(run_arguments("run", "train.steps=3"))


@pytest.mark.slow
def test_a_folder_holds_one_run_and_one_process(run_arguments, tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(InputError, match="another process"):
        train(run_arguments("run"))
    (tmp_path / "run/checkpoints").mkdir()
    with pytest.raises(InputError, match="it is not a run"):
        train(run_arguments("run"))


@pytest.mark.slow
def test_a_run_with_speculation_resumes_bit_for_bit_and_counts_its_drafts(run_arguments, tmp_path, monkeypatch):
    monkeypatch.setitem(speculation.FREE_ROWS, "cpu", 1000)  # so that it drafts, although its guesses are poor
    settings = ["rollout.speculate=4", "rollout.max_new_tokens=48", "rollout.temperature=0.03", "train.steps=2"]
    last = train(run_arguments("unbroken", *settings, model="qwen3_5"))[-1]
    assert train(run_arguments("run", *settings, "train.stop_step=1", model="qwen3_5"))[-1]["step"] == 1
    train(run_arguments("run", *settings, model="qwen3_5"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert 0 < last["engine/accepted_tokens"] < last["engine/drafted_tokens"] and last["grad_norm"] > 0
