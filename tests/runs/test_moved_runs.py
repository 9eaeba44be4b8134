"""A run's folder that was moved or copied is used where it is now."""

import json
import os
import shutil
from pathlib import Path

import pytest

from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.evidence.recorded import RecordedRun
from reelrl.files import write_json, write_text
from reelrl.jobs import launch
from reelrl.runs.folder import RunFolder
from releases import reelrl_in_process, snapshot


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recorded(*arguments):
    settings = load_settings(arguments)
    folder = RunFolder(settings.run.folder)
    with folder.locked(), folder.running("train", settings, {}):
        return folder.path


@pytest.mark.parametrize("place", ["run.experiment=a", "run.dir=first", "run.dir={}/first"])
@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("argument", ["b", "b/", "b/config.yaml"])
def test_the_folder_that_is_named_is_the_run(tmp_path, place, carry, argument):
    carry(recorded(place.format(tmp_path)), "b")
    assert load_settings([argument, "train.steps=7"]).run.folder == Path("b")


def test_a_run_is_found_from_another_working_folder(monkeypatch):
    monkeypatch.chdir(recorded("run.experiment=a"))
    assert load_settings(["."]).run.folder == Path()


def test_a_run_that_has_not_moved_keeps_its_settings():
    assert load_settings([str(recorded("run.experiment=a").absolute())]) == load_settings(["run.experiment=a"])


@pytest.mark.parametrize(
    ("override", "folder"),
    [("run.dir=c", "c"), ("run.dir=runs/reelrl/a", "runs/reelrl/a"), ("run.experiment=c", "runs/reelrl/c")],
)
def test_the_user_can_still_choose_the_folder(override, folder):
    recorded("run.experiment=a").rename("b")
    assert load_settings(["b", override]).run.folder == Path(folder)


def test_data_inside_the_folder_moves_with_it():
    write_text(Path("a/data/rows.jsonl"), "")
    recorded("run.dir=a", "data.train=[a/data/*.jsonl, ab/rows.jsonl]", "data.val=a/data").rename("b")
    for data in (load_settings(["b"]).data, RecordedRun(Path("b")).settings.data):
        assert (data.train, data.val) == (["b/data/*.jsonl", "ab/rows.jsonl"], ["b/data"])
    assert load_settings(["b", "data.val=a/data"]).data.val == ["a/data"]


def test_settings_alone_and_a_bundles_copy_are_not_the_run():
    run = recorded("run.dir=a")
    write_text(Path("mine/config.yaml"), (run / "config.yaml").read_text())
    shutil.copytree(run, "evidence/runs/a")
    write_json(Path("evidence/index.json"), {})
    assert load_settings(["mine"]).run.folder == load_settings(["evidence/runs/a"]).run.folder == run


def test_a_damaged_record_is_named():
    write_json(recorded("run.dir=a") / "run.json", {"settings": {"run": 3}})
    with pytest.raises(InputError, match=r"a/run\.json does not say where"):
        load_settings(["a"])


def test_eval_of_a_read_only_run_is_refused_before_it_samples(monkeypatch):
    recorded("run.dir=a")
    monkeypatch.setattr(os, "access", lambda path, mode: path != Path("a"))  # root may write whatever the mode is
    with pytest.raises(InputError, match=r"a/eval can't be written; add run\.dir="):
        launch.evaluate(load_settings(["a"]))


@pytest.mark.slow
def test_eval_export_and_train_use_the_checkpoint_of_a_moved_run(run_arguments, mixed_shard, tmp_path):
    def printed(*arguments):
        return json.JSONDecoder().raw_decode(reelrl_in_process(*arguments, "--json"))[0]

    printed("train", *run_arguments("a", "train.steps=1", "train.test_freq=0", f"data.val={mixed_shard}"))
    Path("a").rename("b")
    scored = printed("eval", "b")
    assert scored["step"] == 1 and scored["trajectories"].startswith("b/eval/")
    assert "Exported step 1" in reelrl_in_process("export", "b", "--out", "model")
    before = snapshot(shutil.copytree(Path("b"), Path("c")))
    assert "going on from c/checkpoints/global_step_1" in reelrl_in_process("train", "c", "train.steps=2")
    assert snapshot(Path("b")) == before and not Path("a").exists()
