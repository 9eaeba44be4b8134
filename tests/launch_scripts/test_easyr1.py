"""EasyR1's scripts and configs become settings, and each of their keys is accounted for."""

import json
from pathlib import Path

import pytest
import yaml

from reelrl.config import load_settings
from reelrl.config.load import settings_from
from reelrl.errors import InputError
from reelrl.launch_scripts.convert import convert
from reelrl.launch_scripts.shell.command import EASYR1
from reelrl.launch_scripts.text import as_yaml
from releases import write_tree
from runs import lines, train
from samples import write_rows

A = "worker.actor"
CONFIG = """
data:
  train_files: team/shapes@train
  val_files: team/shapes@test
  prompt_key: task
  format_prompt: ./recipes/brief.jinja
algorithm: {use_kl_loss: true, kl_penalty: low_var_kl, kl_coef: 2e-2}
worker:
  actor:
    model: {model_path: team/small}
    offload: {offload_params: true}
  rollout:
    n: 4
    temperature: 0.9
    val_override_config: {top_p: 0.5}
  reward:
    reward_function: ./recipes/length.py:score
    reward_function_kwargs: {scale: 2}
"""
SCRIPT = """#!/bin/bash
SAMPLES=6
python3 -m verl.trainer.main config=recipes/base.yaml worker.rollout.n=$SAMPLES \\
    worker.rollout.val_override_config='{"n":2}' trainer.experiment_name=shapes_$(date +%s)
"""
REWARD = """
def score(inputs, scale):
    return [{"overall": scale * len(row["response"]), "truth": int(row["ground_truth"])} for row in inputs]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {"base.yaml": CONFIG, "run.sh": SCRIPT, "length.py": REWARD, "brief.jinja": "{{ content }} Be brief."}
    write_tree(tmp_path / "project/recipes", files)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def translation_of(file, *more):
    return convert(Path(file).read_bytes(), Path(file), EASYR1, more)


def test_a_script_is_layered_over_its_config_and_easyr1s_defaults(project):
    translation = translation_of("recipes/run.sh")
    from_script = {"rollout.samples": 6, "eval.samples": 2, "run.experiment": "shapes_unknown"}
    from_config = {"objective.kl_coef": 0.02, "objective.kl_estimator": "k3", "eval.top_p": 0.5}
    from_config |= {"eval.temperature": 0.9, "data.val": ["team/shapes@test"], "data.columns.prompt": "task"}
    from_config |= {"reward.function": "./recipes/length.py:score", "reward.kwargs": {"scale": 2}}
    defaults = {"objective.clip_high": 0.3, "train.prompts_per_step": 512, "data.image.min_pixels": 262144}
    defaults |= {"train.seed": 1, "train.data_epochs": 15, "rollout.overlong": "skip", "model.freeze_vision": False}
    assert translation.settings.items() >= (from_script | from_config | defaults).items()
    assert not translation.unsupported and list(translation.ignored) == [f"{A}.offload.offload_params"]


@pytest.mark.parametrize("file", ["run.sh", "base.yaml"])
def test_files_are_found_from_another_folder(project, monkeypatch, file):
    monkeypatch.chdir(project.parent)
    settings = translation_of(f"project/recipes/{file}").settings
    assert settings["reward.function"] == f"{project}/recipes/length.py:score"
    assert (settings["data.format_prompt"], settings["model.path"]) == (f"{project}/recipes/brief.jinja", "team/small")


def test_the_config_that_a_run_saved_as_json(project):
    config = yaml.safe_load(CONFIG.replace("2e-2", "0.02"))
    config["worker"]["reward"] |= {"reward_function": "./recipes/length.py", "reward_function_name": "score"}
    config["worker"]["actor"] |= {"kl_coef": 0.02, "disable_kl": False, "global_batch_size_per_device": -1}
    Path("saved.json").write_text(json.dumps(config, indent=2))
    saved = translation_of("saved.json")
    assert not saved.unsupported and saved.settings == translation_of("recipes/base.yaml").settings


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["algorithm.disable_kl=True"], {"objective.kl_coef": 0, "objective.kl_reward_coef": None}),
        (["~algorithm"], {"objective.kl_coef": None, "objective.kl_reward_coef": 0.001}),
        (
            ["algorithm.adv_estimator=reinforce_plus_plus", "algorithm.use_kl_loss=false", "algorithm.kl_penalty=kl"],
            {"objective.advantage_kwargs": {"gamma": 1}, "objective.kl_reward_estimator": "k1"},
        ),
        (
            [f"{A}.loss_type=sapo", f"{A}.tau_negative=2"],
            {"objective.loss_kwargs": {"tau_pos": 1, "tau_neg": 2}, "objective.aggregation": "token-mean"},
        ),
        (
            [f"{A}.loss_type=gspo_token", f"{A}.loss_avg_mode=seq", f"{A}.clip_ratio_low=3e-4"],
            {
                "objective.loss": "gspo_token",
                "objective.aggregation": "seq-mean-token-mean",
                "objective.clip_low": 3e-4,
            },
        ),
        (
            ["algorithm.online_filtering=True", "algorithm.filter_key=truth"],
            {"train.refill_rounds": 19, "train.filter_part": "truth", "train.filter_low": 0.01},
        ),
        (["algorithm.online_filtering=True"], {"train.filter_part": None, "train.filter_high": 0.99}),
        (["trainer.max_steps=7", "trainer.total_epochs=1"], {"train.steps": 7, "train.data_epochs": None}),
        ([f"{A}.optim.lr_warmup_ratio=0.1"], {"train.warmup_ratio": 0.1}),
        (
            [f"{A}.optim.lr_warmup_ratio=0.1", f"{A}.optim.lr_warmup_steps=0"],
            {"train.warmup_steps": 0, "train.warmup_ratio": None},
        ),
        (
            [f"{A}.model.lora.rank=8", f"{A}.model.lora.target_modules=q_proj,v_proj"],
            {"model.lora.alpha": 64, "model.lora.targets": r"^((.*\.)?(q_proj|v_proj))$"},
        ),
        (
            ["data.train_files=/rows/a.jsonl@train", "data.val_files=team/other"],
            {"data.train": ["/rows/a.jsonl"], "data.val": ["team/other@train"]},
        ),
        (["data.filter_overlong_prompts=false"], {"rollout.overlong": "truncate_right"}),
        (["data.override_chat_template=chat.jinja"], {"model.chat_template": "chat.jinja"}),
        (
            ["data.image_dir=/media", "data.image_key=photo", "data.max_pixels=null"],
            {"data.media_root": "/media", "data.columns.images": "photo", "data.image.max_pixels": 12845056},
        ),
        (["worker.reward.skip_special_tokens=false"], {"reward.special_tokens": True}),
        (["worker.rollout.val_override_config.max_tokens=9"], {"eval.max_new_tokens": 9}),
        ([f"{A}.optim.lr_scheduler_type=cosine", f"{A}.optim.min_lr_ratio=0.1"], {"train.min_lr_ratio": 0.1}),
        (["trainer.experiment_name=null"], {"run.experiment": "demo"}),
        (["worker.reward.reward_function=mine.py"], {"reward.function": "mine.py:main"}),
        (
            ["algorithm.adv_estimator=gae", "worker.critic.model.model_path=team/small", "trainer.critic_warmup=3"],
            {"objective.advantage": "ppo", "critic.lr": 1e-6, "critic.warmup_steps": 2},
        ),
    ],
)
def test_keys_that_depend_on_others(project, given, expected):
    translation = translation_of("recipes/base.yaml", *given)
    assert not translation.unsupported and {key: translation.settings.get(key) for key in expected} == expected
    Path("out.yaml").write_text(as_yaml(translation))
    assert load_settings(["out.yaml"]) == settings_from(translation.settings, {})


@pytest.mark.parametrize(
    "given",
    [
        ["algorithm.adv_estimator=grpo_passk"],
        ["algorithm.kl_penalty=full"],
        ["algorithm.use_kl_loss=false", "algorithm.kl_type=adaptive"],
        ["algorithm.adv_estimator=gae", "worker.critic.model.model_path=another"],
        ["worker.rollout.val_override_config.presence_penalty=1"],
        [f"{A}.model.tokenizer_path=another"],
        [f"{A}.model.override_config.router_aux_loss_coef=0.1"],
        [f"{A}.offload.offload_optimiser=true"],
        ["trainer.load_checkpoint_path=checkpoints/global_step_5"],
        ["worker.reward.reward_function=null"],
    ],
)
def test_a_key_that_would_change_the_result_is_never_dropped(project, given):
    assert given[-1].partition("=")[0] in translation_of("recipes/base.yaml", *given).unsupported


@pytest.mark.parametrize(
    ("config", "message"),
    [(None, "recipes/base.yaml is neither here"), ("data: [", "base.yaml line 1"), ("- a", "holds no keys")],
)
def test_a_config_that_cannot_be_read_says_why(project, config, message):
    Path("recipes/base.yaml").write_text(config) if config else Path("recipes/base.yaml").unlink()
    with pytest.raises(InputError, match=message):
        translation_of("recipes/run.sh")


@pytest.mark.slow
def test_its_settings_train_with_its_reward_and_its_format_prompt(project, model_folder):
    rows = write_rows(project / "rows.parquet", [{"task": f"What is {i} + 3?", "answer": "3"} for i in range(4)])
    given = [
        f"{A}.model.model_path={model_folder('llama')}",
        f"data.train_files={rows}@train",
        f"data.val_files={rows}",
    ]
    given += ["data.rollout_batch_size=2", f"{A}.global_batch_size=2", "data.max_response_length=4"]
    given += ["trainer.total_epochs=1", "trainer.logger=[console]", "trainer.save_checkpoint_path=run"]
    Path("ours.yaml").write_text(as_yaml(translation_of("recipes/run.sh", *given)))
    history = train(["ours.yaml", "model.device=cpu", "rollout.engine=embedded", "reward.workers=1"])
    assert [line["step"] for line in history] == [0, 1, 2] and history[1]["reward/part/function/truth"] == 3
    assert lines(project / "run/trajectories/train_000001.jsonl")[0]["question"].endswith("Be brief.")
    assert len(list(Path("run/checkpoints").iterdir())) == 1  # EasyR1 saves after the last step, whatever save_freq is
