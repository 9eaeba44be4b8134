"""A verl command becomes settings, and each of its keys is accounted for."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from marks import slow
from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.from_verl.overrides import read_overrides
from reelrl.from_verl.script import arguments
from reelrl.from_verl.text import as_yaml
from reelrl.from_verl.translate import translate
from releases import reelrl
from runs import train
from samples import write_rows

A, M, R = "actor_rollout_ref.actor", "actor_rollout_ref.model", "actor_rollout_ref.rollout"
C = f"{A}.comm_eff"
START = "python3 -m verl.trainer.main_ppo"
SCRIPT = rf"""#!/usr/bin/env bash
# It's like: {START} an.example=1
set -xeu
export ENGINE=${{1:-sglang}}
MODEL="${{MODEL:-org/some model}}"; RATE=2e-6
: "${{ROUNDS:=3}}"
prompt=$((1024 * 2)) reply=$(( prompt / 4 + ${{EXTRA:-1}} ))
files="['$ROOT/a.parquet', '$ROOT/b,c.parquet']"
if [ -d /nowhere ]; then
    UNUSED=1
fi
DATA=(
    data.train_files="$files"  # it's two
    "data.val_files=${{ROOT}}/val.parquet"
)
DATA+=(data.max_prompt_length=${{prompt}} data.max_response_length=$reply)
NONE=()
case "${{DEVICE:-gpu}}" in
    gpu | tpu)
        if [ "$ROUNDS" = 7 ] && [[ -n $MODEL ]]; then RATE=7e-6; elif [ -z "${{EXTRA:-}}" ]; then :; else RATE=1; fi
        ;;
    *) DATA+=(data.seed=5) ;;
esac
set -u  # not; RATE=8
(cd /; RATE=7)
: <<'END'
RATE=6
END
if [[ $ROUNDS -gt 5 && $MODEL == *th* ]]; then ROUNDS=${{ROOT##*/}}${{MODEL%r}}${{MODEL#*t}}${{DATA[1]%%/*}}; fi
echo "Next: {START} now" > /dev/null
[ "$ENGINE" != sglang ] && ENGINE=other
RATE=9 true
{START} \
    algorithm.adv_estimator=grpo "${{DATA[@]}}" "${{NONE[@]}}" \
    {M}.path="$MODEL" {R}.name=$ENGINE {R}.n=4 \
    {A}.optim.lr=$RATE trainer.total_epochs=$ROUNDS ${{UNSET:+never=1}} \
    'trainer.logger=["console","tensorboard"]' trainer.experiment_name=a\ b'$c'"\"" \
    ++{R}.n=8 +{A}.use_kl_loss=true $@ 2>&1 | cat
echo done
"""


def words(text, **environment):
    return arguments(text.encode(), environment)


def translation_of(*overrides):
    return translate(read_overrides(overrides))


def test_a_script_gives_the_words_that_bash_would(tmp_path):
    printer = tmp_path / "python3"
    printer.write_text('#!/bin/sh\nshift 2; printf "%s\\n" "$@"\n')
    printer.chmod(0o755)
    for given in ({}, {"MODEL": "other", "ROUNDS": "7"}, {"EXTRA": "10"}, {"DEVICE": "npu"}):
        environment = {"ROOT": "/d", "PATH": f"{tmp_path}:{os.environ['PATH']}"} | given
        ran = subprocess.run(["bash", "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True)
        expected = [line for line in ran.stdout.splitlines()[:-1] if not line.startswith("+ ")]
        assert words(SCRIPT, **environment) == expected
        assert words(SCRIPT.replace("\n", "\r\n"), **environment) == expected
        assert arguments(SCRIPT.encode("utf-16"), environment) == expected
        log = f"\x1b[36m(pid=1)\x1b[0m it's starting\n{ran.stderr}12:00 step:1 (can't parse\n"
        assert words(log) == expected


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
    output = reelrl("from-verl", script, "algorithm.use_kl_in_reward=True", code=2, env=environment)
    assert "unsupported: algorithm.use_kl_in_reward" in output and "rollout:" not in output


def test_nothing_is_run(tmp_path):
    mark = tmp_path / "ran"
    script = f"touch {mark}\nA=`touch {mark}`\n{START} trainer.project_name=$(touch {mark}) {M}.path=$A *.seed=1"
    translation = translation_of(*words(script)[:2], *words(f"{START} trainer.nnodes=$(touch {mark})"))
    assert not mark.exists() and list(translation.ignored) == ["trainer.nnodes"]
    assert translation.unsupported.keys() == {"trainer.project_name", f"{M}.path"}
    assert all("is not run here" in reason for reason in translation.unsupported.values())


@pytest.mark.parametrize(
    "before",
    [
        "N=1\nif [ -f x ]; then N=2; fi",
        "N=1\nif which x; then\n  N=2\nelse\n  N=3\nfi",
        "N=1\ncase $(uname) in\n  a) N=2 ;;\n  *) ;;\nesac",
        "N=1\n[ -f x ] && N=2",
        "for N in 1 2; do",
        "N=$((2 ** 99999999))",
        "M=ab; N=${M/a/1}",
        "N=1; let N=N*2",
        "N=1; ((N *= 2))",
        "N=1; export A N=2",
        "N=1; read -r N <<E\n2\nE",
        "N=(1); N[0]=2",
        "N=1; unset N",
        "set -- 2; N=${1:-1}",
        "",
    ],
)
def test_a_value_that_depends_on_a_run_is_not_guessed(before):
    script = f"{before}\n{START} {R}.n=$N"
    assert list(translation_of(*words(script)).unsupported) == [f"{R}.n"]
    assert not translation_of(*words(script), f"{R}.n=2").unsupported


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("python3 -m recipe.other a.b=1", "has no `python3 -m verl.trainer.main_ppo`"),
        (f"{START} a.b=1 \\ \n c.d=2", "line 2 has an argument, and the command has ended"),
        (f"{START} a.b=1 \\\n # c.d=1 \\\n c.d=2", "line 3 has an argument"),
        (f"{START} a.b=1\n{START} a.b=2", "lines 1, 2 start different commands"),
        (f"{START} a.b='1", "line 1 lacks a closing '"),
        (f"{START} a.b=[1, 2]", "not closed"),
        (f"{START} a.b=1 stray", "'stray' is not key=value"),
        (f"{START} a.b=1 $(cat more)", "is not run here"),
        (f"{START} a.b=1\n5 c.d=2", "line 2 has an argument"),
        (f'C=({START} a.b=1)\n"${{C[@]}}" c.d=2', "inside quotes or an array"),
        (f"C=(\n{START}\na.b=1\n)", "inside quotes or an array"),
        (f"bash -c '{START} a.b=1'", "inside quotes or an array"),
        (f'run() {{ {START} a.b=1 "$@"; }}\nrun c.d=2', "how its function run is called"),
        (f"N=1\nrun() {{ {START} a.b=$N; }}\nN=2; run", "how its function run is called"),
        ("python3 -m recipe.dapo.main_dapo a.b=1", "it starts recipe.dapo.main_dapo"),
        (f"{START} a.b=" + "${A:-" * 500, "nested too deeply"),
        (f"{START} {A}.optim.lr=-1", f"train.lr = -1 in verl's {A}.optim.lr is not valid"),
    ],
)
def test_a_command_that_cannot_be_read_says_why(text, message):
    with pytest.raises(InputError, match=message):
        translation_of(*words(text))


@pytest.mark.parametrize(
    "text",
    [
        f"$ {START} \\\n> a.b=1 \\\n> c.d=[x,y]",
        f"+ ray job submit -- {START} a.b=1 'c.d=[x,y]'\nRunning entrypoint: {START} a.b=1 c.d=[x, y]",
        "Error executing job with overrides: ['a.b=1', 'c.d=[x,y]']",
        f'main() {{\n  {START} a.b=1 c.d=[x,y] $UNSET "$@"\n}}\nmain "$@"\n',
        f'N=2; USE=true; if $USE; then N=1; fi; if [ -n "$DEBUG" ]; then N=3; fi\n{START} a.b=$N c.d=[x,y]',
    ],
)
def test_other_ways_in_which_a_command_arrives(text):
    assert words(text) == ["a.b=1", "c.d=[x,y]"]


def test_values_are_read_as_hydra_does():
    given = [
        "a=[x, 'y,z',[1]]",
        "b={c:1e-6,d:{e:NULL}}",
        "f='007'",
        "g=1_000",
        "h=${g}",
        "i=n${g}",
        "j=hdfs://x",
        "k=007",
    ]
    assert read_overrides(given) == {
        **{"a": ["x", "y,z", [1]], "b.c": 1e-6, "b.d.e": None, "f": "007"},
        **{"g": 1000, "h": 1000, "i": "n1000", "j": "hdfs://x", "k": "007"},
    }


def test_where_the_command_is_silent_the_defaults_are_verls():
    ours = translation_of(f"{R}.name=vllm").settings
    expected = {"objective.advantage": "ppo", "rollout.samples": 1, "model.freeze_vision": False, "train.save_freq": 0}
    expected |= {"train.prompts_per_step": 1024, "train.mini_batch_prompts": 256, "rollout.tensor_parallel": 2}
    assert ours.items() >= (expected | {"rollout.overlong": "stop", "train.data_epochs": 30}).items()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["algorithm.norm_adv_by_std_in_grpo=False"], {"objective.advantage": "dr_grpo"}),
        ([f"{A}.clip_ratio=0.3", f"{A}.clip_ratio_high=null"], {"objective.clip_low": 0.2, "objective.clip_high": 0.3}),
        (["algorithm.adv_estimator=ppo", "trainer.critic_warmup=3"], {"critic.warmup_steps": 2, "critic.lr": 1e-5}),
        (["algorithm.rollout_correction.rollout_is=token"], {"objective.importance_cap": 2}),
        (["custom_reward_function.path=r.py"], {"reward.function": "r.py:compute_score"}),
        ([f"{A}.optim.lr_warmup_steps_ratio=0.1", "trainer.total_training_steps=50"], {"train.warmup_steps": 5}),
        (
            [f"{M}.lora_rank=8", f"{M}.target_modules=[q_proj]", f"{M}.exclude_modules=.*visual.*"],
            {"model.lora.alpha": 16, "model.lora.targets": r"^(?!(.*visual.*)$)((.*\.)?(q_proj))$"},
        ),
        (
            [f"{C}.enabled=true", f"{C}.mask.enabled=true", f"{C}.mask.p=0.8", f"{C}.powersgd.rank=5"],
            {"compress.activations.method": "mask", "compress.activations.drop": 0.8},
        ),
    ],
)
def test_keys_that_depend_on_others(given, expected):
    translation = translation_of("algorithm.adv_estimator=grpo", *given)
    assert not translation.unsupported and translation.settings.items() >= expected.items()


def test_the_forks_compression_keys():
    keys = (
        "enabled=true compression_type=powersgd clean_cadence=3 mask.enabled=false powersgd.rank=77 powersgd.pp_size=4"
    )
    keys += (
        " anchor.enabled=true anchor.cadence=10 anchor.delay_K=5 anchor.owns_q=false anchor.replay_paired_batch=true"
    )
    keys += " anchor.lookahead_anchor=true anchor.lookahead_mode=fixed_linear anchor.lookahead_strength=0.5"
    keys += " spectral.enabled=true spectral.correction_mode=signed_ema spectral.signed_ema_alpha=0.1"
    keys += " spectral.beta_anc=0 spectral.cadence=2"
    given = ["algorithm.adv_estimator=grpo", *(f"+{C}.{key}" for key in keys.split())]
    assert yaml.safe_load(as_yaml(translation := translation_of(*given)))["compress"] == {
        "activations": {"method": "powersgd", "pp_size": 4, "rank": 77, "clean_cadence": 3, "seed": 0},
        "anchor": {"enabled": True, "cadence": 10, "delay": 5, "beta": 0, "owns_q": False}
        | {"lookahead": "fixed_linear", "strength": 0.5},
        "merger": {"method": "signed_ema", "alpha": 0.1, "cadence": 2},
    }
    assert not translation.ignored and not translation.unsupported
    off = translation_of(*given, f"{C}.enabled=false")
    assert len(off.ignored) == len(keys.split()) and not any(key.startswith("compress") for key in off.settings)


@pytest.mark.parametrize(
    "override",
    [
        "algorithm.adv_estimator=remax",
        "algorithm.use_kl_in_reward=True",
        "reward_model.enable=True",
        "data.truncation=left",
        "data.shuffle=False",
        "critic.model.path=another",
        "critic.new_idea=1",
        f"{A}.policy_loss.loss_mode=kl_cov",
        f"{A}.optim.lr_warmup_steps_ratio=0.1",
        f"{A}.optim.lrr=1",
        f"{A}.fsdp_config.optimiser_offload=True",
        f"{R}.multi_turn.enabel=True",
        f"{R}.engine_kwargs.vllm.quantization=fp8",
        f"{R}.multi_turn.enable=True",
        f"{R}.n=many",
        "--config-name=mine",
    ],
)
def test_a_key_that_would_change_the_result_is_never_dropped(override):
    assert list(translation_of(override).unsupported) == [override.partition("=")[0]]


@pytest.mark.parametrize(("estimator", "steps"), [slow("grpo", 4), slow("gae", 3)])
def test_its_settings_train_for_verls_number_of_steps(model_folder, tmp_path, estimator, steps):
    prompts = [[{"role": "user", "content": "Why? " * (400 if i == 4 else i + 1)}] for i in range(5)]
    rows = [{"prompt": prompt, "data_source": "s", "reward_model": {"ground_truth": "a"}} for prompt in prompts]
    given = [f"{M}.path={model_folder('llama')}", f"data.train_files={write_rows(tmp_path / 'rows.parquet', rows)}"]
    given += [
        f"algorithm.adv_estimator={estimator}",
        f"{R}.n=2",
        "data.train_batch_size=2",
        "data.max_response_length=4",
    ]
    given += ["data.max_prompt_length=200", "data.filter_overlong_prompts=True", "trainer.logger=console"]
    given += ["trainer.total_epochs=2", f"trainer.total_training_steps={3 if steps == 3 else 'null'}"]
    given += ["custom_reward_function.path=pkg://toy_rewards", "custom_reward_function.name=letters"]
    (tmp_path / "ours.yaml").write_text(
        as_yaml(translation_of(*given, f"trainer.default_local_dir={tmp_path / 'run'}"))
    )
    history = train([str(tmp_path / "ours.yaml"), "model.device=cpu"])
    assert [line["step"] for line in history] == list(range(1, steps + 1))
    assert sum(line["rows/skipped"] for line in history) >= 1 and ("critic/loss" in history[0]) == (estimator == "gae")
