"""The dry run at the size that users train at, and against the memory of a real step."""

import gc
from collections import Counter
from pathlib import Path

import pytest
import torch

import tiny
from full_size import WINDOWS, write_config
from reelrl.config import load_settings
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.dry_run import step
from reelrl.dry_run.meta_device import DeviceError
from reelrl.dry_run.step import DryRunPlan, dry_run
from reelrl.models.families import load_family
from reelrl.models.head import Head
from reelrl.models.source import ModelSource

CLUSTER = str(Path(__file__).parents[2] / "commands/cluster.yaml")
NODE = Launch(0, 8, 0, 8)


def plan(folder, *settings, window=(300, 100), launch=NODE, **options):
    return DryRunPlan(load_settings(settings), ModelSource(folder.name, folder), launch, *window, **options)


@pytest.mark.slow
@pytest.mark.repository
@pytest.mark.parametrize("tokens", WINDOWS)
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl"])
def test_a_9b_model_and_its_reference_fit_8_gpus(tmp_path, name, tokens):
    report = dry_run(plan(write_config(name, tmp_path), CLUSTER, "objective.kl_coef=0.1", window=WINDOWS[tokens]))
    assert report.micro_batch_tokens >= tokens - 1
    assert 9e9 * 16 / 8 < report.peak < 70e9  # at least the shards of the weights, the gradients and Adam's moments
    assert report.syncs == {}
    assert "FlexAttention" in report.stand_ins and any("fla-core" in n for n in report.stand_ins) == (name == "qwen3_5")


@pytest.mark.parametrize(
    "settings",
    [
        "parallel.sequence=4 parallel.replicas=2 compress.gradients.method=powersgd model.freeze_vision=false",
        pytest.param(
            "objective.advantage=ppo model.offload_optimizer=true objective.entropy_coef=1", marks=pytest.mark.slow
        ),
        pytest.param(
            "objective.loss=gmpo objective.kl_reward_coef=1 objective.importance_cap=2 objective.rejection.token_k1=2",
            marks=pytest.mark.slow,
        ),
        pytest.param("model.lora.rank=2 objective.kl_coef=1 compress.activations.method=mask", marks=pytest.mark.slow),
        pytest.param("objective.kl_coef=1 model.offload_reference=true parallel.replicas=8", marks=pytest.mark.slow),
        pytest.param(
            "objective.kl_coef=1 model.offload_reference=true compress.activations.method=powersgd",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_other_ways_to_train_do_not_wait_for_the_gpu(model_folder, settings):
    report = dry_run(plan(model_folder("qwen3_5"), "data.video.max_pixels=16384", *settings.split()))
    assert report.syncs == {} and report.peaks[step.UPDATE] > report.peaks[step.OPTIMIZER]


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 8])
def test_with_a_lag_the_engine_keeps_its_memory_during_the_update(model_folder, replicas):
    settings = ["data.video.max_pixels=16384", f"parallel.replicas={replicas}"]
    plain, lagged = (dry_run(plan(model_folder("qwen3_vl"), *settings, f"rollout.lag={lag}")) for lag in (0, 1))
    assert lagged.syncs == {} and lagged.peaks[step.UPDATE] > max(plain.peaks[step.UPDATE], plain.peaks[step.ROLLOUT])


@pytest.mark.slow
def test_a_fault_in_the_real_step_is_found(model_folder, monkeypatch):
    score, small = Head.score, plan(model_folder("llama"), launch=Launch())
    monkeypatch.setattr(
        Head, "score", lambda head, hidden, *rest: score(head, hidden * float(hidden.detach().sum()), *rest)
    )
    assert [place.split(":")[0] for place in dry_run(small).syncs] == ["reading a value at dry_run/test_step.py"]
    monkeypatch.setattr(Head, "score", lambda head, hidden, *rest: score(head, hidden.float(), *rest))
    with pytest.raises(DeviceError, match=r"torch\.bfloat16 and torch\.float32, at models/head\.py"):
        dry_run(small)


class NoDevice:
    def __init__(self):
        self.peaks = Counter()

    def begin(self, phase):
        pass


def measured_peak(planned):
    """Return the most bytes that torch's CPU allocator held during the same step, with real weights and tensors."""
    family = load_family(planned.source)
    examples = step.example_batch(planned, family)
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        real = step.Step(planned, family, Ranks(), NoDevice())
        real.run(examples)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    mapped = (planned.source.folder / "model.safetensors").stat().st_size * (planned.settings.model.dtype == "auto")
    return int(sizes.cumsum(0).max()) + mapped  # float32 weights are mapped from their file, and not allocated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", "model.activation_checkpointing=false"),
        ("qwen3_5", "model.activation_checkpointing=true model.mlp_chunk=512 model.dtype=bfloat16"),
    ],
)
def test_on_the_cpu_the_estimate_is_within_15_percent_of_a_real_step(tmp_path, name, settings):
    model = tiny.build(
        name, tmp_path, hidden_size=128, intermediate_size=512, vocab_size=8000, vision_options={"out_hidden_size": 128}
    )
    settings = [
        "model.device=cpu",
        "rollout.samples=2",
        "train.prompts_per_step=1",
        "data.video.max_pixels=16384",
        *settings.split(),
    ]
    planned = plan(model, *settings, window=(1000, 700), launch=Launch(), on_gpu=False)
    report = dry_run(planned)
    measured = measured_peak(planned)
    print(f"{name}: computed {report.peak:,} bytes, measured {measured:,}")
    assert report.peak == pytest.approx(measured, rel=0.15)
