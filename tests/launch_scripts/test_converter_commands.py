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


@pytest.mark.parametrize("run", [[], ["--run"]])
@pytest.mark.parametrize("ending", ['"$@"', ""])
def test_a_word_that_the_script_does_not_read_is_refused(tmp_path, run, ending):
    (script := tmp_path / "run.sh").write_text(f"# Not $2 or $3.\n{START} {R}.n=${{1:-2}} {ending}")
    assert "samples: 7" in reelrl_in_process("from-verl", script, "7", *run)
    refusal = reelrl_in_process("from-verl", script, "7", "data.seed", "5", *run, code=2)
    assert "the argument 'data.seed' is not key=value" in refusal


@pytest.mark.parametrize("gap", [" \\\n  # data.seed=1 \\\n", "\n"])
def test_run_warns_of_arguments_after_the_end_of_the_command(tmp_path, gap):
    (script := tmp_path / "run.sh").write_text(f"{START} {R}.n=3{gap}  data.seed=2")
    output = reelrl_in_process("from-verl", script, "--run")
    assert f"line {1 + gap.count(chr(10))} has an argument, and the command has ended" in output
    script.write_text(f"{START} {R}.n=3 \\\n  data.seed=2")
    assert "has ended" not in reelrl_in_process("from-verl", script, "--run")


def test_an_unknown_advantage_or_loss_points_to_the_setting_for_ones_own(tmp_path):
    loss = "actor_rollout_ref.actor.policy_loss.loss_mode=my_loss"
    (script := tmp_path / "run.sh").write_text(f"{START} algorithm.adv_estimator=my_adv {loss}")
    output = " ".join(reelrl_in_process("from-verl", script, code=2).split())
    assert "objective.advantage=file.py:name" in output and "objective.loss=file.py:name" in output


def test_the_note_on_the_embedded_engine_undoes_the_servers_size(tmp_path):
    (script := tmp_path / "run.sh").write_text(f"{START} {R}.name=vllm")
    assert "rollout.engine=embedded rollout.tensor_parallel=1" in reelrl_in_process("from-verl", script)


def test_text_that_looks_like_a_number_stays_text(tmp_path):
    (script := tmp_path / "run.sh").write_text(f"""{START} "+data.apply_chat_template_kwargs.tag='1e5'" """)
    assert "{tag: '1e5'}" in reelrl_in_process("from-verl", script)
