"""verl's keys become settings, and each of them is accounted for."""

import pytest
import yaml

from marks import slow
from reelrl.config import load_settings
from reelrl.config.load import settings_from
from reelrl.launch_scripts.text import as_yaml
from runs import train
from samples import write_rows
from scripts import START, A, M, R, translation_of, words

C, CORRECTION = f"{A}.comm_eff", "algorithm.rollout_correction"
MEGATRON = f"{A}.megatron.override_transformer_config"
BUFFER = "reward.reward_kwargs.overlong_buffer_cfg"
PENALTY = [f"+{BUFFER}={{enable:True,len:64,penalty_factor:0.5,log:False}}", "+reward.reward_kwargs.max_resp_len=256"]


def test_where_the_command_is_silent_the_defaults_are_verls():
    ours = translation_of(f"{R}.name=vllm").settings
    expected = {"objective.advantage": "ppo", "rollout.samples": 1, "model.freeze_vision": False, "train.save_freq": 0}
    expected |= {"train.prompts_per_step": 1024, "train.mini_batch_prompts": 256, "rollout.tensor_parallel": 2}
    expected |= {"reward.routes": {"*": "verl"}, "data.max_prompt_tokens": 512}
    assert ours.items() >= (expected | {"rollout.overlong": "stop", "train.data_epochs": 30}).items()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["algorithm.norm_adv_by_std_in_grpo=False"], {"objective.advantage": "dr_grpo"}),
        ([f"{A}.clip_ratio=0.3", f"{A}.clip_ratio_high=null"], {"objective.clip_low": 0.2, "objective.clip_high": 0.3}),
        (["algorithm.adv_estimator=ppo", "trainer.critic_warmup=3"], {"critic.warmup_steps": 2, "critic.lr": 1e-5}),
        (["algorithm.rollout_correction.rollout_is=token"], {"objective.importance_cap": 2}),
        (["custom_reward_function.path=r.py"], {"reward.function": "r.py:compute_score"}),
        (
            ["reward.custom_reward_function={path:r.py,name:f,reward_kwargs:{a:1e-3,b:{c:'7'}}}"],
            {"reward.function": "r.py:f", "reward.kwargs": {"a": 0.001, "b": {"c": "7"}}, "reward.routes": None},
        ),
        (
            [*PENALTY, "reward.reward_manager.name=dapo"],
            {
                "reward.overlong_buffer.len": 64,
                "reward.overlong_buffer.penalty_factor": 0.5,
                "reward.overlong_buffer.max_tokens": 256,
            },
        ),
        (PENALTY, {"reward.overlong_buffer.len": None}),  # verl's naive manager does not read it
        ([f"{A}.optim.lr_warmup_steps_ratio=0.1"], {"train.warmup_ratio": 0.1}),
        (
            [f"{A}.optim.lr_warmup_steps_ratio=0.1", f"{A}.optim.lr_warmup_steps=3"],
            {"train.warmup_steps": 3, "train.warmup_ratio": None},
        ),
        (
            ["algorithm.adv_estimator=reinforce_plus_plus", "algorithm.gamma=0.9", "algorithm.use_kl_in_reward=True"],
            {"objective.advantage_kwargs": {"gamma": 0.9}, "objective.kl_reward_coef": 0.001}
            | {"objective.kl_reward_estimator": "k1", "objective.kl_coef": 0},
        ),
        (
            ["algorithm.adv_estimator=gdpo", "+algorithm.gdpo_reward_keys=[a,b]", "algorithm.use_kl_in_reward=True"],
            {"objective.advantage_kwargs": {"parts": ["a", "b"]}, "objective.kl_reward_coef": None},
        ),
        ([f"{A}.use_kl_loss=True", f"{A}.kl_loss_type=mse"], {"objective.kl_estimator": "k2"}),
        (
            [f"{A}.policy_loss.loss_mode=sapo", f"{A}.tau_neg=2.0"],
            {"objective.loss_kwargs": {"tau_pos": 1, "tau_neg": 2}, "objective.aggregation": "seq-mean-token-mean"},
        ),
        (
            [f"{A}.policy_loss.loss_mode=geo_mean"],
            {"objective.loss": "gmpo", "objective.aggregation": "seq-mean-token-mean"},
        ),
        (
            [f"{CORRECTION}.rollout_rs='token_k1,seq_max_k2'", f"{CORRECTION}.rollout_rs_threshold='0.6_1.6,2.5'"],
            {"objective.rejection": {"token_k1": [0.6, 1.6], "seq_max_k2": 2.5}},
        ),
        (
            [
                f"{CORRECTION}={{bypass_mode:true,loss_type:reinforce,rollout_is:sequence,rollout_is_batch_normalize:true}}"
            ],
            {"objective.loss": "gpg", "objective.importance_level": "sequence", "objective.importance_normalize": True},
        ),
        (
            [f"{CORRECTION}={{bypass_mode:true,rollout_is:token}}", f"{A}.policy_loss.loss_mode=cispo"],
            {"objective.bypass_mode": True, "objective.loss": "clipped", "objective.importance_cap": None},
        ),
        (
            ["algorithm.filter_groups={enable:true,metric:acc,max_num_gen_batches:10}"],
            {"train.refill_rounds": 9, "train.filter_part": "acc"},
        ),
        (
            ["data.shuffle=False", "data.truncation=left", "data.train_max_samples=9", "data.val_max_samples=-1"],
            {"data.shuffle": False, "rollout.overlong": "truncate_left", "data.max_train_rows": 9}
            | {"data.max_val_rows": None},
        ),
        (
            ["+data.apply_chat_template_kwargs.enable_thinking=False"],
            {"data.chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            [f"{M}.lora_adapter_path=/adapter", f"{M}.lora_rank=8"],
            {"model.lora.adapter": "/adapter", "model.lora.rank": None},
        ),
        ([f"+{MEGATRON}={{moe_aux_loss_coeff:0,moe_permute_fusion:true}}"], {}),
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
def test_keys_that_depend_on_others(given, expected, tmp_path):
    translation = translation_of("algorithm.adv_estimator=grpo", *given)
    assert not translation.unsupported and {key: translation.settings.get(key) for key in expected} == expected
    (tmp_path / "out.yaml").write_text(as_yaml(translation))
    assert load_settings([str(tmp_path / "out.yaml")]) == settings_from(translation.settings, {})


@pytest.mark.parametrize("key", ["trainer.experiment_name", "trainer.project_name", "trainer.default_local_dir"])
def test_a_name_that_holds_the_date_gets_a_stand_in_and_a_note(key):
    translation = translation_of(*words(f"NOW=$(date +%m%d)\n{START} {key}=run_${{NOW}}_b"))
    assert not translation.unsupported and "run_unknown_b" in translation.settings.values()
    assert any(key in note and "$(date +%m%d)" in note for note in translation.notes)


@pytest.mark.parametrize("drop", ["~trainer.my_flag", "~trainer.my_flag=1", "~+trainer.my_flag", "~*.my_*", "~trainer"])
def test_hydras_tilde_drops_a_key(drop):
    translation = translation_of("+trainer.my_flag=1", f"{R}.n=4", drop)
    assert not translation.unsupported and translation.dropped == ["trainer.my_flag"]
    assert translation.settings["rollout.samples"] == 4 and "#   trainer.my_flag" in as_yaml(translation)


def test_a_dropped_key_has_its_default_until_it_is_given_again(caplog):
    assert translation_of(f"{R}.n=4", f"~{R}.n").settings["rollout.samples"] == 1
    assert translation_of(f"{R}.n=4", f"~{R}.n", f"+{R}.n=2").settings["rollout.samples"] == 2
    assert list(translation_of("+trainer.my_flag=1", "~trainer.my_flg").unsupported) == ["trainer.my_flag"]
    assert "nothing is dropped; did you mean trainer.my_flag?" in caplog.text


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
        "algorithm.adv_estimator=optimal_token_baseline",
        "reward_model.enable=True",
        "reward_model.reward_manager=mine",
        "reward_model.reward_kwargs.bonus=1",
        f"{CORRECTION}.rollout_is=geometric",
        f"{MEGATRON}.moe_aux_loss_coeff=0.01",
        f"{MEGATRON}.moe_z_loss_coeff=0.001",
        f"{MEGATRON}.moe_router_load_balancing_type=seq_aux_loss",
        f"{MEGATRON}.hidden_dropout=0.1",
        f"{MEGATRON}.fp8=e4m3",
        f"{A}.megatron.router_replay.mode=R3",
        f"{M}.override_config.router_aux_loss_coef=0.01",
        f"{R}.engine_kwargs.vllm.override_generation_config.repetition_penalty=1.1",
        "critic.model.path=another",
        "critic.new_idea=1",
        f"{A}.policy_loss.loss_mode=kl_cov",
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


@pytest.mark.parametrize(
    "given",
    [
        ["algorithm.use_kl_in_reward=True", "algorithm.kl_ctrl.type=adaptive"],
        [f"{CORRECTION}.rollout_is=token", f"{CORRECTION}.rollout_is_threshold=0.5_5.0"],
        [f"{CORRECTION}.rollout_rs=token_k1", f"{CORRECTION}.rollout_rs_threshold='1,2'"],
        [f"{CORRECTION}.rollout_rs=token_k1", f"{CORRECTION}.rollout_rs_threshold=null"],
        [f"{A}.policy_loss.loss_mode=sapo", f"{A}.policy_loss.tau_pos=3"],
        [*PENALTY, "reward.reward_manager.name=dapo", f"{BUFFER}.len=null"],
    ],
)
def test_a_method_with_an_option_that_cannot_be_kept_is_refused(given):
    assert list(translation_of(*given).unsupported) == [given[-1].partition("=")[0]]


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
