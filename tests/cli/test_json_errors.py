"""With --json, every error is one object on standard output."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from reelrl import cli
from reelrl.cli import convert_video_metadata
from reelrl.errors import Interrupted


def commands_with_json(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_with_json(command, (*words, name))
        elif any("--json" in option.opts for option in command.params):
            yield " ".join((*words, name))


COMMANDS = list(commands_with_json(typer.main.get_command(cli.app)))


@pytest.fixture
def fails(monkeypatch, capsys, tmp_path):
    """From a command line to its exit code, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(line, raises=SystemExit):
        monkeypatch.setattr(sys, "argv", ["reelrl", *line.split()])
        with pytest.raises(raises) as stopped:
            cli.main()
        return getattr(stopped.value, "code", None), *capsys.readouterr()

    return run


@pytest.mark.parametrize("mistake", ["absent", "--absent"])
@pytest.mark.parametrize("command", COMMANDS)
def test_bad_input_and_bad_usage_keep_their_exit_code(fails, command, mistake):
    code, out, err = fails(f"{command} {mistake} --json")
    plain_code, plain_out, plain_err = fails(f"{command} {mistake}")
    assert code == plain_code == 2 and err == plain_err and "{" not in plain_out
    assert len(message := json.loads(out)["error"]) > 10 and message in plain_out + plain_err


def test_an_unknown_command_is_an_error_too(fails):
    code, out, _ = fails("trian --json")
    assert code == 2 and "trian" in json.loads(out)["error"] and {"train", "data check"} <= set(COMMANDS)


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (Interrupted(15, "stopped after step 3"), 143, "stopped after step 3"),
        (KeyboardInterrupt(), 130, "stopped by Ctrl-C"),
        (PermissionError(13, "Permission denied", "a.yaml"), 1, "a.yaml: Permission denied"),
        (SystemExit("a plug-in gave up"), "a plug-in gave up", "a plug-in gave up"),
        (ZeroDivisionError("a bug"), None, "ZeroDivisionError: a bug"),
    ],
)
def test_a_stop_or_a_crash_is_an_object(fails, monkeypatch, error, code, message):
    def load_settings(arguments):
        raise error

    monkeypatch.setattr("reelrl.config.load_settings", load_settings)
    found, out, _ = fails("train --json", SystemExit if code else type(error))
    assert found == code and json.loads(out)["error"].startswith(message)


def test_a_result_that_fails_is_still_one_object(fails):
    Path("run.sh").write_text("python3 -m verl.trainer.main_ppo +trainer.unheard_of=1")
    code, out, _ = fails("from-verl run.sh --json")
    assert code == 2 and "trainer.unheard_of" in json.loads(out)["unsupported"] and "run.sh" in json.loads(out)["error"]
    Path("SHA256SUMS").write_text(f"{'0' * 64}  run.sh\n")
    code, out, _ = fails("release verify --json")
    assert code == 1 and json.loads(out)["changed"] == ["run.sh"]


def test_only_rank_0_prints_the_object(fails, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    code, out, err = fails("train absent --json")
    assert (code, out) == (2, "") and "absent" in err


def test_the_converter_script_reports_a_missing_package(tmp_path):
    (script := tmp_path / "convert.py").write_text(Path(convert_video_metadata.__file__).read_text())
    result = subprocess.run([sys.executable, "-IS", script, "--json"], capture_output=True, text=True)
    assert result.returncode == 2 and "this needs reelrl" in json.loads(result.stdout)["error"]
