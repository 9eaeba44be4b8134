"""Test the real command in a process of its own."""

import json
import os
import pty
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from marks import slow
from reelrl.files import file_digest
from samples import noise, row, write_rows

SUPPORT = Path(__file__).parents[1] / "support"
BASE = str(SUPPORT.parents[1] / "core/reelrl/config/base.yaml")


def reelrl(*arguments, before="pass", cwd=SUPPORT, **streams):
    command = [sys.executable, "-c", f"import sys; {before}; from reelrl.cli import main; main()", *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(command, cwd=cwd, text=True, timeout=300, **streams)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([BASE, "data.train=absent.parquet"], "data.train: absent.parquet does not exist; check the path"),
        slow(["absent.yaml"], "absent.yaml: No such file or directory"),
        slow([BASE, "rollout.sampels=4"], "did you mean rollout.samples?"),
        (
            ["data.train=markers.parquet"],
            "markers.parquet row 1: the prompt has 2 <image> markers but the row has 1 im",
        ),
        slow(["data.train=lost.parquet"], "lost.parquet row 0: gone.mp4 does not exist"),
        (["data.train=fine.parquet", "reward.routes={test: numeric}"], "row 0: the ground truth 'a' is not one number"),
        (["data.train=fine.parquet", "model.path=./absent"], "model.path: ./absent does not exist"),
        slow(["data.train=fine.parquet", "rollout.samples=1"], "set it to 2 or more"),
    ],
)
def test_bad_input_is_one_line_before_torch_loads(tmp_path, arguments, message):
    write_rows(tmp_path / "fine.parquet", [row("?")])
    write_rows(tmp_path / "markers.parquet", [row("?"), row("<image> and <image>", [noise(8, 8)])])
    write_rows(tmp_path / "lost.parquet", [row("<video>", videos=["gone.mp4"])])
    tell = "import atexit; atexit.register(lambda: print('torch' in sys.modules))"
    result = reelrl("train", *arguments, before=tell, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and message in line
    assert (result.returncode, result.stdout) == (2, "False\n")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "spared"), [(["--help"], ["torch", "numpy", "pydantic"]), (["release", "verify"], ["torch", "numpy"])]
)
def test_help_and_verify_import_nothing_heavy(tmp_path, arguments, spared):
    (tmp_path / "a").write_text("a")
    (tmp_path / "SHA256SUMS").write_text(f"{file_digest(tmp_path / 'a')}  a\n")
    tell = f"import atexit; atexit.register(lambda: print(sorted(sys.modules.keys() & {spared})))"
    result = reelrl(*arguments, before=tell, cwd=tmp_path)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "[]")


def test_version_imports_nothing_heavy():
    tell = "import atexit; atexit.register(lambda: print(sorted(sys.modules.keys() & {'torch', 'numpy', 'pydantic'})))"
    result = reelrl("--version", before=tell)
    assert (result.returncode, result.stdout) == (0, f"reelrl {version('reelrl')}\n[]\n")


@pytest.mark.slow
def test_without_the_train_extra():
    hide = "sys.modules['torch'] = None"
    assert json.loads(reelrl("train", BASE, "train.lr=3e-6", "--dry-run", before=hide).stdout)["train"]["lr"] == 3e-6
    result = reelrl("train", BASE, before=hide)
    assert result.returncode == 2 and "pip install '.[train]'" in result.stderr


@pytest.mark.slow
def test_train_then_eval(run_arguments, mixed_shard, tmp_path):
    arguments = run_arguments("run", f"data.val={mixed_shard}")
    first = reelrl("train", *arguments)
    assert first.returncode == 0, first.stderr
    assert re.search(r"video +0\.\d{3} +0\.\d{3} +[+-]0\.\d{3}", first.stdout)
    assert "step 2/2" in first.stderr and "\x1b" not in first.stderr + first.stdout
    again = json.loads(reelrl("train", *arguments, "--json").stdout)
    scored = json.loads(reelrl("eval", tmp_path / "run/config.yaml", "--json").stdout)
    assert (scored["step"], scored["val/accuracy"]) == (2, again["val/accuracy"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_terminal_gets_a_bar(run_arguments, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    assert reelrl("train", *run_arguments("run", "train.steps=1"), stderr=theirs).returncode == 0
    assert "━" in os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
