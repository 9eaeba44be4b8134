"""`reelrl status`, and the heartbeat by which another machine tells a live run from a dead one."""

import json
import os
import subprocess
import sys
import time
from signal import SIGKILL, SIGTERM

import pytest

from made_up_runs import made_up
from reelrl.monitor.status import duration, open_run, read_status
from reelrl.runs import liveness
from reelrl.runs.folder import RunFolder
from releases import reelrl_in_process as reelrl
from releases import snapshot
from runs import signalled, train
from sandboxes import eventually

TIMES = {"time/step_s": 100, "time/rollout_s": 70, "time/update_s": 25}


def status(run):
    return json.loads(reelrl("status", run, "--json"))


@pytest.fixture
def run(tmp_path):
    def each_step(step):
        return TIMES | ({"time/val_s": 50} if step == 10 else {})

    return made_up(tmp_path / "run", {0: [0]}, "train.steps=35", steps=12, status="running", each_step=each_step)


def test_the_time_left_counts_the_steps_and_the_validations_to_come(run):
    with RunFolder(run).locked():
        found, text = status(run), reelrl("status", run)
    assert (found["state"], found["step"], found["phase"], found["findings"]) == ("running", 12, "rollout", [])
    assert found["eta_s"] == pytest.approx(23 * 100 + 3 * 50, abs=20)  # at steps 20, 30 and 35
    assert (
        "running, step 12 of 35, about 41 min left\n105 s a step: rollout 70 s, update 25 s, validation 5.0 s" in text
    )
    assert (status(run)["state"], status(run)["eta_s"]) == ("dead", None)
    assert [duration(seconds) for seconds in (0.52, 119, 7200, 400_000)] == ["0.5 s", "119 s", "2.0 h", "4.6 days"]


def test_another_machine_goes_by_the_heartbeat(run, monkeypatch):
    monkeypatch.setattr(liveness, "HEARTBEAT_S", 0.01)
    beat, long_ago = run / liveness.HEARTBEAT, (time.time() - 2 * liveness.SILENCE_S,) * 2
    with liveness.heartbeat(run):  # with no lock, as where locks are local to each node
        written = beat.read_text()
        assert status(run)["state"] == "dead"
        monkeypatch.setattr(liveness, "machine_id", lambda: "elsewhere")
        os.utime(beat, long_ago)
        assert eventually(lambda: status(run)["state"] == "running")
    assert not beat.exists()
    monkeypatch.setattr(liveness, "HEARTBEAT_S", 1000)
    with RunFolder(run).locked():  # NFS keeps the lock of a machine that has vanished
        beat.write_text(written)
        os.utime(beat, long_ago)
        assert status(run)["state"] == "dead"


@pytest.mark.slow
def test_the_states_of_a_real_run(run_arguments, tmp_path):
    arguments, run = run_arguments("run", "train.steps=3", "train.save_freq=1"), tmp_path / "run"
    signalled(arguments, SIGKILL, "adam", 2)
    before = snapshot(run)
    assert (status(run)["state"], status(run)["step"]) == ("dead", 1) and snapshot(run) == before
    signalled(arguments, SIGTERM, "adam", 1)
    assert (status(run)["state"], status(run)["step"]) == ("interrupted", 2)
    history = train(arguments)
    moved = run.rename(tmp_path / "moved")
    assert (status(moved)["state"], status(moved)["step"], status(moved)["eta_s"]) == ("finished", 3, 0)
    assert all(line["time/tokens_per_s"] > 0 and 0 < line["time/mfu"] < 1 for line in history)
    assert all(0 <= line["rollout/kl"] < 1e-8 for line in history)


def test_a_half_written_run_opens_and_other_folders_get_one_message(run, tmp_path):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "rew')
    assert read_status(open_run(run)).step == 12
    (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().replace('"step": 5,', "\0"))
    assert read_status(open_run(run)).notes == ["metrics.jsonl line 6 is damaged, and is left out"]
    record = (run / "run.json").read_text()
    (run / "run.json").write_text(record[:99])
    (run / "config.yaml").write_text("train:\n  steps: 12\n")
    assert "finished, step 12 of 12" in (text := reelrl("status", run)) and "the state is a guess" in text
    (run / "run.json").write_text(record.replace('"format": 1', '"format": 2'))
    assert "upgrade reelrl" in reelrl("status", run, code=2)
    (run / "run.json").write_text(record)
    (run / "metrics.jsonl").unlink()
    assert (status(run)["step"], status(run)["phase"]) == (0, None)
    with RunFolder(tmp_path / "starting").locked():
        assert status(tmp_path / "starting")["state"] == "running"
    assert f"holds no run; give a run's folder, such as {run}" in reelrl("status", tmp_path, code=2)
    assert "does not exist" in reelrl("watch", tmp_path / "nowhere", code=2)


@pytest.mark.slow
def test_status_and_watch_import_no_torch():
    code = "import sys, reelrl.cli, reelrl.monitor.watch.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
