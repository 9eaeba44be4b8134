"""`from-verl` and `from-easyr1` print settings that load, or say what stands in the way."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from reelrl.config import load_settings
from releases import reelrl, reelrl_in_process
from scripts import SCRIPT, START, R, words


@pytest.mark.slow
def test_the_command_prints_settings_that_load(tmp_path):
    (script := tmp_path / "run.sh").write_text(SCRIPT)
    read_by_script = ("MODEL", "ROUNDS", "EXTRA", "DEVICE", "UNSET")
    environment = {name: value for name, value in os.environ.items() if name not in read_by_script} | {"ROOT": "/d"}
    command = [sys.executable, "-m", "reelrl", "from-verl"]
    text = subprocess.run([*command, script], env=environment, capture_output=True, text=True, check=True).stdout
    (tmp_path / "out.yaml").write_text(text)
    settings = load_settings([str(tmp_path / "out.yaml")])
    assert (settings.model.path, settings.data.train) == ("org/some model", ["/d/a.parquet", "/d/b,c.parquet"])
    assert (settings.rollout.samples, settings.rollout.context, settings.rollout.min_room) == (8, 2048 + 513, 513)
    assert (settings.train.lr, settings.objective.kl_coef, settings.run.experiment) == (2e-6, 0.001, 'a b$c"')
    assert all(word.partition("=")[0].lstrip("+") in text for word in words(SCRIPT, ROOT="/d"))
    piped = subprocess.run([*command, "-", "--json"], input=SCRIPT, env=environment, capture_output=True, text=True)
    assert json.loads(piped.stdout) == {"settings": yaml.safe_load(text), "ignored": {}, "unsupported": {}}
    output = reelrl("from-verl", script, "distillation.enabled=True", code=2, env=environment)
    assert "unsupported: distillation.enabled" in output and "rollout:" not in output


@pytest.mark.parametrize("drop", [["--drop", "trainer.my_flag"], ["~trainer.my_flag"]])
def test_an_unknown_key_can_be_dropped(tmp_path, drop):
    (script := tmp_path / "run.sh").write_text(f"{START} +trainer.my_flag=1")
    assert "add --drop trainer.my_flag" in reelrl_in_process("from-verl", script, code=2)
    assert '"dropped": ["trainer.my_flag"]' in reelrl_in_process("from-verl", script, *drop, "--json")


def test_a_script_is_run_only_on_request_and_its_refusal_names_the_flag(tmp_path):
    (script := tmp_path / "run.sh").write_text(f"{START} {R}.n=$(touch {tmp_path}/ran; echo 7)")
    assert "add --run" in reelrl_in_process("from-verl", script, code=2) and not (tmp_path / "ran").exists()
    assert "samples: 7" in reelrl_in_process("from-verl", script, "--run") and (tmp_path / "ran").exists()


def test_each_command_names_the_other_for_the_others_script(tmp_path):
    (script := tmp_path / "run.sh").write_text(f"{START} a.b=1")
    assert "use `reelrl from-verl`" in reelrl_in_process("from-easyr1", script, code=2)
    script.write_text("python3 -m verl.trainer.main worker.rollout.n=3 worker.reward.reward_function=r.py")
    assert "use `reelrl from-easyr1`" in reelrl_in_process("from-verl", script, "--run", code=2)
    assert "samples: 3" in reelrl_in_process("from-easyr1", script, "--run")
