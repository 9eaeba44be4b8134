"""The same claims on a GPU. Skipped where there is none."""

import pytest
import torch

from arms import ARMS, SMALL
from oracle import both_ways, episodes, gradient_error, load_plain
from rank_gradients import assert_as_one_process
from reelrl.config import load_settings
from reelrl.engines.embedded import EmbeddedEngine
from reelrl.engines.servers.parking import parked
from reelrl.jobs.smoke import smoke
from runs import outcome, train
from tiny import FAMILIES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.25)])
@pytest.mark.parametrize("name", FAMILIES)
def test_fast_path_matches_plain_transformers_on_the_cpu(make_policy, questions, monkeypatch, name, dtype, tolerance):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    arguments = [f"model.dtype={dtype}", "model.freeze_vision=false", "model.activation_checkpointing=true"]
    policy, settings = make_policy(name, "model.device=cuda", *arguments)
    plain = load_plain(settings.model.path, policy)
    for question in questions.values():
        assert both_ways(policy, settings, plain, question, episodes([1, 2, 9, 70])) < tolerance
    assert gradient_error(policy, plain) < tolerance


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_bfloat16_run_resumes_exactly(run_arguments, tmp_path, name, offload):
    settings = ["model.device=cuda", "objective.kl_coef=0.01"]
    settings += [f"model.offload_optimizer={offload}", f"model.offload_reference={offload}"]
    for folder, steps in (("unbroken", 3), ("run", 1), ("run", 3)):
        history = train(run_arguments(folder, *settings, f"train.steps={steps}", model=name))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert max(value for line in history for key, value in line.items() if key.startswith("logprob_gap/")) < 0.25


@pytest.mark.parametrize("codec", ["powersgd", "mask"])
def test_a_compressed_run_resumes_exactly(run_arguments, tmp_path, codec):
    settings = [
        "model.device=cuda",
        *SMALL,
        *ARMS["4_signed_ema_b50_lookahead"],
        f"compress.activations.method={codec}",
    ]
    for folder, steps in (("unbroken", 4), ("run", 1), ("run", 4)):
        history = train(run_arguments(folder, *settings, f"train.steps={steps}", model="qwen3_5"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken") and history[-1]["anchor/projections"] == 2


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05)])
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_two_shards_on_one_gpu(model_folder, questions, name, dtype, tolerance):
    """Over gloo: NCCL takes one rank for each GPU."""
    settings = [
        "model.device=cuda",
        f"model.dtype={dtype}",
        "model.activation_checkpointing=true",
        "parallel.replicas=1",
    ]
    assert_as_one_process(2, model_folder(name), questions, *settings, tolerance=tolerance)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_bfloat16_run_with_tools(run_arguments, name):
    history = train(run_arguments("run", "model.device=cuda", "rollout.max_turns=3", model=f"{name}+tools"))
    assert history[-1]["tools/calls"] > history[-1]["tools/errors"]
    assert max(value for line in history for key, value in line.items() if key.startswith("logprob_gap/")) < 0.25


@pytest.mark.parametrize("name", FAMILIES)
def test_smoke_in_bfloat16(run_arguments, name):
    settings = ["model.device=cuda", "model.freeze_vision=false", "rollout.context=300", "train.prompts_per_step=12"]
    checks = list(smoke(load_settings(run_arguments("run", *settings, model=name))))
    print(*(check.message for check in checks), sep="\n")
    assert [check.ok for check in checks] == [True] * 3


def test_a_parked_trainer_leaves_the_gpu_and_goes_on_as_if_it_had_not(run_arguments, tmp_path, monkeypatch):
    train(run_arguments("unbroken", "model.device=cuda", "train.steps=3"))
    left, run = [], EmbeddedEngine.run

    def after_parking(self, work):
        weights = list(self._policy.model.parameters())
        before = torch.cuda.memory_allocated()
        with parked(self._policy.device):
            left.append((before - torch.cuda.memory_allocated()) / sum(weight.numel() for weight in weights))
        return run(self, work)

    monkeypatch.setattr(EmbeddedEngine, "run", after_parking)
    train(run_arguments("run", "model.device=cuda", "train.steps=3"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert left[0] >= 2 and left[-1] > left[0]  # bytes for each weight; Adam's moments come later
