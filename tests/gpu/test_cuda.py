"""The CPU suite's claims on a GPU, with tiny models of every family."""

import asyncio

import pytest
import torch

from arms import ARMS, SMALL
from oracle import random_replies
from rank_gradients import assert_as_one_process
from reelrl.config import load_settings
from reelrl.engines.servers.broadcast import NcclBroadcast
from reelrl.jobs.rollout_worker import RolloutWorker
from reelrl.jobs.smoke import smoke
from runs import outcome, train
from same_precision import errors_against_plain
from tiny import FAMILIES

pytestmark = pytest.mark.gpu


@pytest.fixture
def in_bfloat16(device):
    """Return the settings of a deterministic run in bfloat16, which is the default precision on CUDA."""
    return (
        ["model.device=cuda", "train.deterministic=true"]
        if device == "cuda"
        else ["model.device=cpu", "model.dtype=bfloat16"]
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.25)])
@pytest.mark.parametrize("name", FAMILIES)
def test_fast_path_matches_plain_transformers(make_policy, questions, device, name, dtype, tolerance):
    """In float32 the plain model runs on the CPU, so that the two share no kernel."""
    arguments = [f"model.dtype={dtype}", "model.freeze_vision=false", "model.activation_checkpointing=true"]
    policy, settings = make_policy(name, f"model.device={device}", *arguments)
    plain_device = "cpu" if dtype == "float32" else device
    errors = errors_against_plain(policy, settings, plain_device, questions.values(), random_replies([1, 2, 9, 70]))
    assert errors.logprobs < tolerance and errors.gradients < tolerance


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_bfloat16_run_resumes_exactly(run_arguments, tmp_path, in_bfloat16, name, offload):
    settings = [*in_bfloat16, "objective.kl_coef=0.01"]
    settings += [f"model.offload_optimizer={offload}", f"model.offload_reference={offload}"]
    for folder, steps in (("unbroken", 3), ("run", 1), ("run", 3)):
        history = train(run_arguments(folder, *settings, f"train.steps={steps}", model=name))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert max(value for line in history for key, value in line.items() if key.startswith("logprob_gap/")) < 0.25


@pytest.mark.parametrize("codec", ["powersgd", "mask"])
def test_a_compressed_run_resumes_exactly(run_arguments, tmp_path, in_bfloat16, codec):
    settings = [
        *in_bfloat16,
        *SMALL,
        *ARMS["4_signed_ema_b50_lookahead"],
        f"compress.activations.method={codec}",
    ]
    for folder, steps in (("unbroken", 4), ("run", 1), ("run", 4)):
        history = train(run_arguments(folder, *settings, f"train.steps={steps}", model="qwen3_5"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken") and history[-1]["anchor/projections"] == 2


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05)])
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_two_shards_on_one_gpu(model_folder, questions, device, name, dtype, tolerance):
    """Over gloo: NCCL takes one rank for each GPU."""
    settings = [
        f"model.device={device}",
        f"model.dtype={dtype}",
        "model.activation_checkpointing=true",
        "parallel.replicas=1",
    ]
    assert_as_one_process(2, model_folder(name), questions, *settings, tolerance=tolerance)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_bfloat16_run_with_tools(run_arguments, in_bfloat16, name):
    history = train(run_arguments("run", *in_bfloat16, "rollout.max_turns=3", model=f"{name}+tools"))
    assert history[-1]["tools/calls"] > history[-1]["tools/errors"]
    assert max(value for line in history for key, value in line.items() if key.startswith("logprob_gap/")) < 0.25


@pytest.mark.parametrize("name", FAMILIES)
def test_smoke_in_bfloat16(run_arguments, in_bfloat16, name):
    settings = [*in_bfloat16, "model.freeze_vision=false", "rollout.context=300", "train.prompts_per_step=12"]
    checks = list(smoke(load_settings(run_arguments("run", *settings, model=name))))
    print(*(check.message for check in checks), sep="\n")
    assert [check.ok for check in checks] == [True] * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_an_offloaded_trainer_leaves_the_gpu_and_goes_on_as_if_it_had_not(run_arguments, tmp_path, monkeypatch):
    train(run_arguments("unbroken", "model.device=cuda", "train.deterministic=true", "train.steps=3"))
    left, sample = [], RolloutWorker.sample

    def after_offloading(self, *arguments, **options):
        count, before = sum(weight.numel() for weight in self.policy.parameters()), torch.cuda.memory_allocated()
        with self.runner.offloaded():
            left.append((before - torch.cuda.memory_allocated()) / count)
        return sample(self, *arguments, **options)

    monkeypatch.setattr(RolloutWorker, "sample", after_offloading)
    train(run_arguments("run", "model.device=cuda", "train.deterministic=true", "train.steps=3"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert left[0] >= 2 and left[-1] > left[0]  # bytes for each weight; Adam's moments come later


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_vllms_broadcast_joins_and_sends_in_a_group_of_one(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    sender = NcclBroadcast("a server", torch.device("cuda", 0), 1)
    weights = [torch.ones(3, 5, device="cuda", dtype=dtype).T for dtype in (torch.bfloat16, torch.float32)]
    sender.join()
    sender.send(weights)
    assert len(sender.id) == 128 and all(weight.sum() == 15 for weight in weights)
    asyncio.run(sender.close())
