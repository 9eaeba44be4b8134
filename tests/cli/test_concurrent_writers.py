"""Start each writing command a second time, on the same output, at the moments when the first one publishes a file."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
from itertools import count

import pytest

from made_up_runs import made_up
from reelrl import files
from reelrl.errors import InputError
from reelrl.output_lock import replacing, writing_in
from reelrl.release.fixes import new_fix
from releases import PATCHER, TRAINER, faults, packed, reelrl_in_process, run, snapshot, write_tree
from runs import outcome, train
from samples import mixed_rows, noise, row, write_rows

REFUSAL = "error: another process is "


@pytest.fixture
def interleaved(monkeypatch):
    """Return a function that calls `first`, and `second` just before its 1st, 2nd, 4th, 8th ... rename."""

    def call(first, second):
        results, renames, inside = [], count(1), threading.Lock()

        def before(original):
            def rename(*arguments, **options):
                if inside.acquire(blocking=False):
                    try:
                        if next(renames).bit_count() == 1:
                            results.append(second())
                    finally:
                        inside.release()
                return original(*arguments, **options)

            return rename

        with monkeypatch.context() as patch:
            for name in ("replace", "rename"):
                patch.setattr(os, name, before(getattr(os, name)))
            first()
        assert results
        return results

    return call


@pytest.fixture
def twice(interleaved, tmp_path):
    """Return a function that checks that the second command is refused, and that `out` ends as it would alone."""

    def check(*command, code=0, second_code=2):
        out = tmp_path / "out"
        if out.exists():
            shutil.copytree(out, tmp_path / "before")
        reelrl_in_process(*command, cwd=tmp_path, code=code)
        alone = snapshot(out)
        shutil.rmtree(out)
        if (tmp_path / "before").exists():
            (tmp_path / "before").rename(out)
        outputs = interleaved(
            lambda: reelrl_in_process(*command, cwd=tmp_path, code=code),
            lambda: reelrl_in_process(*command, cwd=tmp_path, code=second_code),
        )
        if second_code:
            assert all(output.startswith(REFUSAL) and "out" in output and output.count("\n") == 1 for output in outputs)
        assert alone and snapshot(out) == alone
        assert not [*tmp_path.rglob("*.reelrl.lock"), *tmp_path.rglob("*.partial")]

    return check


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.parquet", [row(f"<image>{i}?", [noise(32, 32, i)]) for i in range(3)])


@pytest.fixture
def source(tmp_path):
    return write_tree(tmp_path / "source", TRAINER | {"release.yaml": "name: a"})


@pytest.fixture
def fixed(tmp_path):
    return write_tree(tmp_path / "fixed", TRAINER | {"release.yaml": "name: a", "run.py": "print('mended')\n"})


@pytest.fixture
def recorded(tmp_path):
    return made_up(tmp_path / "run", {0: [0.0] * 40, 2: [1.0] * 40})


def test_data_import(twice, rows):
    twice("data", "import", rows, "--out", "out")


def test_data_show(twice, rows):
    twice("data", "show", rows, "--save", "out")


@pytest.mark.slow
def test_data_sample(twice, monkeypatch):
    for module in ("sample", "probe"):
        monkeypatch.setattr(f"reelrl.data.{module}.TRAIN_ROWS", 2)
    twice("data", "sample", "--out", "out", "--val", "1")


def test_data_video_metadata(interleaved, tmp_path):
    write_rows(tmp_path / "rows.parquet", mixed_rows(tmp_path, 3))
    command = "data", "video-metadata", tmp_path
    outputs = interleaved(lambda: reelrl_in_process(*command), lambda: reelrl_in_process(*command, code=2))
    assert all(output.startswith(REFUSAL) for output in outputs)
    assert snapshot(tmp_path / "local").keys() == {"rows-000.parquet", "video_metadata.json"}


@pytest.mark.parametrize("is_new", [True, False])
def test_release_pack(twice, source, tmp_path, is_new):
    if not is_new:
        packed(source, tmp_path / "out")
    twice("release", "pack", source, "--out", "out")
    assert faults(tmp_path / "out") == {}


def test_release_unpack(twice, source, tmp_path):
    twice("release", "unpack", packed(source, tmp_path / "release"), "--out", "out")
    assert faults(tmp_path / "out") == {}


@pytest.mark.parametrize("is_packed", [True, False])
def test_release_refresh(twice, source, tmp_path, is_packed):
    (packed if is_packed else shutil.copytree)(source, tmp_path / "out")
    twice("release", "refresh", "out")
    assert faults(tmp_path / "out") == {}


@pytest.mark.slow
def test_release_fetch(hub, source, tmp_path):
    release = packed(source, tmp_path / "release")
    hub.commit("dataset", "team/a", {name: file[0] for name, file in snapshot(release).items() if file})
    command, outputs = ("release", "fetch", "team/a", "--out", tmp_path / "out"), []

    class Requests(list):
        def append(self, line):
            if "core.tar" in line and not outputs:  # the first command now waits for this reply
                outputs.append(reelrl_in_process(*command, code=2))

    hub.requests = Requests()
    run(sys.executable, "-m", "reelrl", *command)
    assert outputs[0].startswith(REFUSAL) and faults(tmp_path / "out") == {}


@pytest.mark.parametrize("in_release", [True, False])
def test_fixes_new(twice, source, fixed, tmp_path, in_release):
    if in_release:
        packed(source, tmp_path / "out")
    twice("fixes", "new", "one", "--before", source, "--after", fixed, "--fixes", "out/fixes")
    assert not in_release or faults(tmp_path / "out") == {}


def test_fixes_apply(twice, source, fixed, tmp_path):
    new_fix("one", source, fixed, tmp_path / "fixes")
    shutil.copytree(source, tmp_path / "out")
    twice("fixes", "apply", "--root", "out", "--fixes", "fixes")


def test_the_patcher_is_refused_while_a_release_is_unpacked(interleaved, source, tmp_path):
    release, out = packed(source, tmp_path / "release"), tmp_path / "out"
    outputs = interleaved(
        lambda: reelrl_in_process("release", "unpack", release, "--out", out),
        lambda: run(sys.executable, "-I", PATCHER, "--root", out, "--fixes", release / "fixes", code=2),
    )
    assert all(output.startswith(REFUSAL) for output in outputs)


def test_verdict(twice, recorded):
    twice("verdict", recorded, "--out", "out")


def test_bundle(twice, recorded):
    twice("bundle", recorded, "--out", "out")


def test_report_is_one_file_so_both_succeed(twice, recorded):
    twice("report", recorded, "--out", "out/report.html", second_code=0)


def test_reproduce(interleaved, source, recorded, tmp_path, monkeypatch):
    """Its steps are skipped here: each is a command that has a test of its own."""
    (recorded / "config.yaml").write_text("{}")
    reelrl_in_process("bundle", recorded, "--out", source / "evidence")
    command = "reproduce", packed(source, tmp_path / "release"), "--out", tmp_path / "out", "--yes"

    def step(words, cwd, **options):
        if "train" in words:
            shutil.copytree(recorded, cwd / "runs/reproduced/run")
        return subprocess.CompletedProcess(words, 0)

    monkeypatch.setattr(subprocess, "run", step)
    outputs = interleaved(lambda: reelrl_in_process(*command), lambda: reelrl_in_process(*command, code=2))
    assert len(outputs) > 3 and all(output.startswith(REFUSAL) for output in outputs)
    assert faults(tmp_path / "out") == {}


@pytest.mark.slow
def test_serve_env_package(twice, rows):
    twice("serve-env", f"data.train={rows}", "--package", "out")


@pytest.mark.slow
@pytest.mark.parametrize("job", ["train", "sft"])
def test_training(interleaved, run_arguments, tmp_path, job):
    train(run_arguments("alone", "train.steps=1"), job)
    command = job, *run_arguments("out", "train.steps=1")
    outputs = interleaved(lambda: reelrl_in_process(*command), lambda: reelrl_in_process(*command, code=2))
    assert all(REFUSAL + "training" in output for output in outputs)
    assert outcome(tmp_path / "out") == outcome(tmp_path / "alone")


@pytest.mark.slow
def test_export(twice, run_arguments, tmp_path):
    train(run_arguments("run", "train.steps=1"))
    twice("export", tmp_path / "run", "--out", "out")


@pytest.mark.slow
def test_eval_writes_one_file_so_both_succeed(twice, run_arguments, rows):
    twice("eval", *run_arguments("out", f"data.val={rows}"), second_code=0)


@pytest.mark.parametrize("first", [writing_in, replacing])
@pytest.mark.parametrize("second", [writing_in, replacing])
@pytest.mark.parametrize("exists", [True, False])
def test_different_commands_exclude_each_other_and_leave_nothing(tmp_path, first, second, exists):
    out = tmp_path / "a/b"
    if exists:
        out.mkdir(parents=True)
    before = snapshot(tmp_path)
    with first(out), pytest.raises(InputError, match="another process is writing"), second(out / "../b"):
        pass
    with second(out):
        pass
    assert snapshot(tmp_path) == before


KILLED = """
import os, pathlib, signal, sys
from reelrl.files import atomic
from reelrl.output_lock import writing_in
with writing_in(folder := pathlib.Path(sys.argv[1])), atomic(folder / "model") as scratch:
    scratch.mkdir()
    (scratch / "half").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_writer_stops_nobody_and_is_cleaned_up_after(tmp_path):
    run(sys.executable, "-c", KILLED, tmp_path, code=-signal.SIGKILL)
    (tmp_path / ".another-tool.partial").touch()
    assert len(snapshot(tmp_path)) == 5 and files.folder_contents(tmp_path) == {".another-tool.partial"}
    with writing_in(tmp_path):
        files.write_text(tmp_path / "note", "")
    assert snapshot(tmp_path).keys() == {"note", ".another-tool.partial"}


def test_a_live_writers_file_is_never_swept_or_shared(tmp_path):
    with files.atomic(tmp_path / "a") as scratch:
        scratch.write_text("first")
        (tmp_path / ".from-an-earlier-version.partial").touch()
        files.sweep_partials(tmp_path, is_ours=True)
        files.write_text(tmp_path / "a", "second")
    assert snapshot(tmp_path) == {"a": (b"first", False)}


def test_a_file_system_without_locks_is_written_and_not_swept(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with writing_in(tmp_path), files.atomic(tmp_path / "a") as scratch:
        scratch.write_text("whole")
        files.sweep_partials(tmp_path)
    assert snapshot(tmp_path) == {"a": (b"whole", False)}
