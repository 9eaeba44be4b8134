"""Readers tell a live run from a killed one by its lock."""

import errno
import fcntl
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from made_up_runs import made_up
from reelrl.errors import InputError
from reelrl.evidence.criteria import Criteria
from reelrl.evidence.recorded import RecordedRun, read_arms
from reelrl.evidence.verdict import judge
from reelrl.runs.folder import RunFolder
from reelrl.runs.liveness import probing_trainer
from releases import snapshot

HOLD = """
import pathlib, sys
from reelrl.runs.folder import RunFolder
with RunFolder(pathlib.Path(sys.argv[1])).locked():
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def run(tmp_path):
    return made_up(tmp_path / "run", {0: [0]}, "train.steps=9", steps=3, status="running")


def described(run):
    verdict = judge(read_arms([run]), Criteria())
    return verdict.arms[0].labels, verdict.reasons[0].partition("; ")[2]


@pytest.mark.slow
def test_a_run_is_running_until_its_process_is_killed(run):
    with subprocess.Popen([sys.executable, "-c", HOLD, run], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        assert described(run) == (["still running at step 3 of 9"], "wait for the next")
        trainer.kill()
    assert described(run) == (
        ["killed at step 3 of 9"],
        "run was killed, so resume it with the command that started it",
    )


def test_nothing_trains_in_a_copy_and_reading_it_writes_nothing(run, tmp_path):
    with RunFolder(run).locked():
        copy = shutil.copytree(run, tmp_path / "copy")
        assert (RecordedRun(run).status, RecordedRun(copy).status) == ("running", "dead")
    (copy / ".lock").unlink(missing_ok=True)
    before = snapshot(copy)
    assert RecordedRun(copy).status == "dead" and snapshot(copy) == before


def test_a_trainer_waits_for_a_reader_and_is_refused_only_by_a_trainer(run, monkeypatch):
    (run / ".lock").touch()
    with ExitStack() as reader:
        assert reader.enter_context(probing_trainer(run)) is False
        monkeypatch.setattr(time, "sleep", lambda _: reader.close())  # the reader leaves only once the trainer waits
        with RunFolder(run).locked(), pytest.raises(InputError, match="another process"), RunFolder(run).locked():
            pass


def test_without_locks_a_run_is_not_called_dead(run, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with RunFolder(run).locked():
        assert RecordedRun(run).status == "running"
