"""With --run, bash runs a script up to the trainer's command, and the stand-ins start nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from reelrl.errors import InputError
from reelrl.launch_scripts.convert import convert
from reelrl.launch_scripts.shell import running
from reelrl.launch_scripts.shell.command import VERL
from releases import write_tree
from scripts import SCRIPT, START, M, R, words

MODULE = "-m verl.trainer.main_ppo"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ran(text, *parameters):
    (script := Path("run.sh")).write_bytes(text.encode())
    return running.run_script(text, script, VERL, parameters)


def test_running_and_reading_agree(monkeypatch):
    for name in ("MODEL", "ROUNDS", "EXTRA", "DEVICE", "UNSET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ROOT", "/d")
    assert ran(SCRIPT).words == words(SCRIPT, ROOT="/d")
    assert ran(SCRIPT, "vllm").words == words(SCRIPT, ROOT="/d", **{"1": "vllm"})


@pytest.mark.parametrize(
    "command",
    [
        f"uv run --extra vllm python3 {MODULE} ARGS",
        f"torchrun --nproc-per-node 8 {MODULE} ARGS",
        f"ray start --head; ray job submit --no-wait -- python {MODULE} ARGS",
        f'ray job submit -- bash -c "python3.12 {MODULE} ARGS"',
        f"nohup env A=1 python3 -u {MODULE} ARGS > train.log 2>&1 &",
        "exec python verl/trainer/main_ppo.py ARGS",
        f'PYTHON=/opt/absent/bin/python3; "$PYTHON" {MODULE} ARGS',
        f"export PYTHONPATH=.; exec {sys.executable} {MODULE} ARGS",
        f"PATH=$PWD/venv:$PATH; timeout 99 python {MODULE} ARGS",
        f'go() {{ {START} "$@"; }}; for i in 1 2; do go ARGS; done',
        f'eval "{START} ARGS"',
    ],
)
def test_the_ways_in_which_a_script_starts_the_trainer(command):
    write_tree(Path(), {"venv/python": "#!/bin/sh\ntouch started\n"})
    script = "set -euo pipefail\n" + command.replace("ARGS", "a.b=1 'c.d=x y'")
    assert ran(script).words == ["a.b=1", "c.d=x y"] and not Path("started").exists()


def test_what_surrounds_the_command_does_no_harm():
    write_tree(Path(), {"train.log": "an earlier run", "old/model": "", "prepare.py": "open('prepared', 'w')"})
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as other:
        command = ran(
            f"""set -e
            kill -9 {other.pid}; pkill -F /dev/null -f verl.trainer.main_ppo; sleep 1000; ulimit -n 999999999
            rm -r old; mkdir train.log/logs; curl file:///SECRET
            python prepare.py; {sys.executable} prepare.py
            {START} a.b=1 2>&1 | tee train.log
            touch after"""
        )
        assert other.poll() is None
        other.communicate(b"\n")
    assert command.words == ["a.b=1"] and Path("train.log").read_text() == "an earlier run"
    assert {str(path) for path in Path().rglob("*")} == {"run.sh", "train.log", "old", "old/model", "prepare.py"}
    assert "skipped: pkill, sleep, rm, curl, python prepare.py" in command.notes[1] and "SECRET" not in command.notes[1]


def test_nothing_after_the_command_runs_in_another_process_group_either():
    os.mkfifo("alive")
    reader = os.open("alive", os.O_RDONLY | os.O_NONBLOCK)
    assert ran(f"timeout 99 bash -c '{START} a.b=1; echo after' > alive").words == ["a.b=1"]
    os.set_blocking(reader, True)
    with os.fdopen(reader, "rb") as output:
        assert output.read() == b""  # which returns once all its writers have ended


def test_probes_see_a_machine_with_nvidias_gpus_and_no_output_is_made_up():
    script = f"""set -e
        python -c 'import flash_attn'
        DEVICE=$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)
        {START} {M}.path=$DEVICE {R}.n=$(python -c 'print(4)') data.train_files=$(python fetch.py)/rows.parquet"""
    translation = convert(script.encode(), None, VERL, run=True)
    assert translation.settings["model.path"] == "gpu"
    assert translation.unsupported.keys() == {f"{R}.n", "data.train_files"}
    assert all("a command that --run skips" in reason for reason in translation.unsupported.values())


def test_sourced_files_are_read_and_paths_follow_a_cd(tmp_path):
    script = f'cd "$(dirname "${{BASH_SOURCE[0]}}")"; source env.sh\n{START} data.train_files=$ROWS {M}.path=org/model'
    write_tree(Path("project"), {"run.sh": script, "env.sh": "ROWS=rows.parquet", "rows.parquet": ""})
    settings = convert(script.encode(), Path("project/run.sh"), VERL, run=True).settings
    assert (settings["data.train"], settings["model.path"]) == ([str(tmp_path / "project/rows.parquet")], "org/model")


def test_the_folder_of_a_copy_is_not_taken_for_the_scripts():
    script = f'{START} \\\r\n {M}.path=$(dirname "$0")/model\r\n'
    assert list(convert(script.encode(), None, VERL, run=True).unsupported) == [f"{M}.path"]


def test_a_variable_that_is_read_before_its_default_gets_that_default():
    command = ran(f"set -u\nNAME=run_$BACKEND\nBACKEND=${{BACKEND:-vllm}}\n{START} a.b=$NAME")
    assert command.words == ["a.b=run_vllm"] and "BACKEND=vllm" in command.notes[-1]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"set -xu\n{START} a.b=$NOT_GIVEN", 'ended with "run.sh: line 2: NOT_GIVEN: unbound variable"'),
        (f"set -ex\nsource absent.sh\n{START} a.b=1", "absent.sh: No such file"),
        ("echo 'Usage: run.sh MODEL'; exit 1", 'ended with "Usage: run.sh MODEL"'),
        ("python train.py --token SECRET", r"it ended before .* \(these commands were skipped: python train.py\)"),
        ("python -m recipe.dapo.main_dapo a.b=1", "it starts recipe.dapo.main_dapo"),
    ],
)
def test_a_script_that_does_not_reach_the_trainer_says_why(script, message):
    with pytest.raises(InputError, match=message):
        ran(script)


def test_a_script_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(running, "TIME_LIMIT_S", 0.1)
    with pytest.raises(InputError, match=r"was stopped after 0\.1 seconds"):
        ran("tail -f /dev/null")
