"""Training goes on from an adapter that peft has saved, and peft's own loading is the oracle."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from cluster import on_ranks, train_rank
from mock_servers import MockSglang
from oracle import encode, episode, random_replies, trainer_logprobs
from reelrl.config import load_settings
from reelrl.distributed.layout import Launch
from reelrl.dry_run.step import DryRunPlan, dry_run
from reelrl.errors import InputError
from reelrl.jobs import launch
from reelrl.jobs.export import export
from reelrl.models.adapter_files import CONFIG, WEIGHTS
from reelrl.models.source import ModelSource, find_model
from runs import distance, lines, outcome, train, weights
from samples import row, write_rows


def base_model(folder):
    has_tower = "vision_config" in (folder / "config.json").read_text()
    return (AutoModelForImageTextToText if has_tower else AutoModelForCausalLM).from_pretrained(folder)


@pytest.fixture
def adapter(model_folder, tmp_path):
    """From a tiny model's name and LoraConfig's keywords to the folder of an adapter with random weights."""

    def save(name, folder="adapter", seed=0, **options):
        torch.manual_seed(seed)
        options = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
        get_peft_model(base_model(model_folder(name)), LoraConfig(**options)).save_pretrained(tmp_path / folder)
        return tmp_path / folder

    return save


def merged(base, adapter, out):
    """The model with the adapter merged by peft, as a folder."""
    shutil.copytree(base, out)
    PeftModel.from_pretrained(base_model(base), adapter).merge_and_unload().save_pretrained(out)
    return out


def logprobs(made, asked):
    policy, settings = made
    return trainer_logprobs(policy, settings, [episode(encode(policy, settings, asked), *random_replies([8]))])[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_vl", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 9}}),
        pytest.param("qwen2_5_vl", {"target_modules": ["qkv", "o_proj"], "lora_dropout": 0.5}, marks=pytest.mark.slow),
        pytest.param("gpt2", {"task_type": "CAUSAL_LM", "fan_in_fan_out": True}, marks=pytest.mark.slow),
    ],
)
def test_the_policy_is_pefts_and_the_reference_is_the_base_model(
    make_policy, model_folder, adapter, questions, tmp_path, name, options
):
    stored, asked = adapter(name, **options), questions["text" if name == "gpt2" else "image"]
    made = make_policy(name, f"model.lora.adapter={stored}", "model.freeze_vision=false")
    expected = logprobs(make_policy(merged(model_folder(name), stored, tmp_path / "merged")), asked)
    base = logprobs(make_policy(name), asked)
    assert (expected - base).abs().max() > 1e-2
    with made[0].adapters.disabled():
        torch.testing.assert_close(logprobs(made, asked), base, atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs(made, asked), expected, atol=1e-4, rtol=0)
    assert len(made[0].trainable_weights()) == len(load_file(stored / WEIGHTS))


@pytest.mark.slow
def test_a_frozen_towers_adapters_do_not_train_and_do_not_spoil_its_cache(make_policy, adapter, questions):
    first, second = (make_policy("qwen3_vl", f"model.lora.adapter={adapter('qwen3_vl')}") for _ in range(2))
    assert first[0].trainable_weights() and not any("visual" in name for name in first[0].trainable_weights())
    with first[0].adapters.disabled():  # the reference fills the cache here, and the policy does so in the second
        logprobs(first, questions["image"])
    assert torch.equal(logprobs(first, questions["image"]), logprobs(second, questions["image"]))


@pytest.mark.slow
def test_an_adapter_with_the_layer_names_of_transformers_4(make_policy, adapter, questions):
    stored = adapter("qwen2_5_vl", target_modules=["q_proj", "qkv"])
    expected = logprobs(make_policy("qwen2_5_vl", f"model.lora.adapter={stored}"), questions["image"])
    tensors = load_file(stored / WEIGHTS)
    old = {k.replace(".language_model.", ".").replace(".model.visual.", ".visual."): v for k, v in tensors.items()}
    assert old.keys().isdisjoint(tensors)
    save_file(old, stored / WEIGHTS)
    assert torch.equal(
        logprobs(make_policy("qwen2_5_vl", f"model.lora.adapter={stored}"), questions["image"]), expected
    )


def configured(**changes):
    return lambda folder: (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist; check the path"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "has no adapter_model.safetensors"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "is damaged"),
        (lambda folder: (folder / CONFIG).write_text("{"), "adapter_config.json can't be read"),
        (configured(use_dora=True), "has use_dora = True, and only plain LoRA"),
        (configured(peft_type="IA3"), "has peft_type = 'IA3'"),
        (configured(init_lora_weights="pissa"), "has init_lora_weights = 'pissa'"),
        (configured(modules_to_save=["lm_head"]), "has modules_to_save"),
        (configured(target_modules=["q_proj", "v_proj", "embed_tokens"]), "adapts model.embed_tokens"),
        (configured(target_modules=["c_attn"]), "does not fit the model"),
        (configured(target_modules=["q_proj"]), "has no place for .*v_proj"),
        (configured(target_modules=["q_proj", "v_proj", "k_proj"]), "lacks .*k_proj"),
        (configured(r=3), "does not fit the model .size mismatch"),
        (configured(r="four"), "does not fit the model"),
    ],
)
def test_an_adapter_that_cant_be_used_is_refused(make_policy, adapter, damage, message):
    damage(stored := adapter("llama", target_modules=["q_proj", "v_proj"]))
    with pytest.raises(InputError, match=f"^model.lora.adapter: .*{message}"):
        make_policy("llama", f"model.lora.adapter={stored}")


@pytest.mark.slow
def test_an_adapter_on_the_hub_has_the_digest_of_its_folder(model_folder, adapter, hub_here):
    def digest(*arguments):
        return find_model(load_settings([f"model.path={model_folder('llama')}", *arguments]).model).digest

    first, second = adapter("llama"), adapter("llama", "other", seed=1)
    commits = [hub_here.commit("model", "o/a", {p.name: p.read_bytes() for p in f.iterdir()}) for f in (first, second)]
    on_hub = [digest("model.lora.adapter=o/a", f"model.lora.revision={commit}") for commit in commits]
    assert on_hub == [digest(f"model.lora.adapter={folder}") for folder in (first, second)]
    assert len({*on_hub, digest()}) == 3


@pytest.mark.slow
def test_a_run_goes_on_from_the_adapter_resumes_and_is_exported(
    run_arguments, model_folder, adapter, mixed_shard, tmp_path
):
    stored, other = adapter("qwen3_vl"), adapter("qwen3_vl", "other", seed=1)
    given = f"model.lora.adapter={stored}", f"data.val={mixed_shard}", "objective.kl_coef=0.1", "train.test_freq=1"
    history = train(run_arguments("run", *given))
    assert history[1]["kl"] > 1e-4 and history[1]["logprob_gap/image"] < 1e-4  # the reference has no adapter
    on_ranks(2, train_rank, run_arguments("ranks", *given, "parallel.replicas=1"))
    assert distance(weights(tmp_path / "ranks"), weights(tmp_path / "run")) < 1e-3

    train(run_arguments("resumed", *given, "train.stop_step=1"))
    for changed in (other, ""):
        with pytest.raises(InputError, match="different experiment: the content of model"):
            train(run_arguments("resumed", *given, f"model.lora.adapter={changed}"))
    moved = stored.rename(tmp_path / "moved")
    train(run_arguments("resumed", *given, f"model.lora.adapter={moved}"))
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")

    with pytest.raises(InputError, match=f"and model.lora.adapter to {stored}"):
        export(tmp_path / "run", tmp_path / "export", None, None, 10**9, str(other))
    export(tmp_path / "run", tmp_path / "export", None, None, 10**9, str(moved))
    _, own = launch.evaluate(load_settings([str(tmp_path / "run"), f"model.lora.adapter={moved}"]))
    _, exported = launch.evaluate(load_settings(run_arguments("eval", given[1], f"model.path={tmp_path / 'export'}")))
    for first, second in zip(lines(own), lines(exported), strict=True):
        assert first["episodes"][0]["logprobs"] == pytest.approx(second["episodes"][0]["logprobs"], abs=1e-3)


@pytest.mark.slow
def test_a_dry_run_needs_only_the_adapters_configuration(model_folder, adapter):
    stored = adapter("qwen3_5")
    (stored / WEIGHTS).unlink()
    settings = load_settings([f"model.lora.adapter={stored}", "objective.kl_coef=1", "data.video.max_pixels=16384"])
    source = ModelSource("qwen3_5", model_folder("qwen3_5"))
    assert dry_run(DryRunPlan(settings, source, Launch(0, 8, 0, 8), 300, 100)).syncs == {}


@pytest.mark.slow
def test_a_server_samples_from_the_adapter_at_the_first_step(run_arguments, model_folder, adapter, tmp_path):
    shard = write_rows(tmp_path / "text.parquet", [row(f"Question {i}?") for i in range(4)])
    given = f"data.train={shard}", f"model.lora.adapter={adapter('llama')}", "rollout.engine=sglang", "train.steps=1"
    with MockSglang(model_folder("llama")) as server:
        (line,) = train(run_arguments("run", *given, f"rollout.url={server.url}", model="llama"))
    assert line["logprob_gap/text"] < 1e-4
