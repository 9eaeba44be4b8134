"""A full disk gets one message that names a path."""

import errno
import shutil
from pathlib import Path

import pytest

from made_up_runs import made_up
from reelrl.errors import ReelError
from reelrl.files import atomic, check_space
from releases import reelrl_in_process

FULL = Path("/dev/full")
pytestmark = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")


def test_a_failed_write_names_the_output_and_not_its_scratch_file(tmp_path, monkeypatch):
    run = made_up(tmp_path / "run", {0: [0], 1: [1]})
    monkeypatch.setattr(Path, "write_text", lambda *_, **__: FULL.write_bytes(b"a"))
    for command, out, named in (("verdict", "a", "a/verdict.json"), ("bundle", "b", "b")):
        output = reelrl_in_process(command, run, "--out", out, cwd=tmp_path, code=1)
        assert output.startswith(f"error: can't write {named} (No space left on device); free some space")


def test_another_folders_error_keeps_its_own_path(tmp_path):
    with pytest.raises(OSError, match="elsewhere"), atomic(tmp_path / "out"):
        raise OSError(errno.ENOSPC, "No space left on device", "/elsewhere")


def test_a_write_with_no_name_points_to_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("reelrl.config.load_settings", lambda _: FULL.write_bytes(b"a"))
    assert f"temporary folder {tmp_path} (TMPDIR)" in reelrl_in_process("train", code=1)


def test_a_small_need_is_not_rounded_to_nothing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ReelError, match=r"out needs 2\.5 kB, and has 0 bytes free"):
        check_space(tmp_path / "out", 2500)
