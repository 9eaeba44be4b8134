"""The embedded engine's FlashAttention calls and CUDA graphs, on a GPU."""

from contextlib import nullcontext

import pytest
import torch

from fake_cuda import fake_cuda
from oracle import trainer_logprobs
from reelrl.engines import decoding, prefill, scheduler
from reelrl.engines.base import SamplingParams
from reelrl.types import Episode, Span
from scripted import generate

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_graphs_change_no_bit_and_agree_with_the_trainer(make_policy, monkeypatch, device, name):
    """The long prompt is prefilled in chunks and read in parts. Rows end, are refilled, and are padded."""
    arguments = [f"model.device={device}", "model.dtype=bfloat16", "rollout.batch_rows=10"]
    policy, settings = make_policy(name, *arguments)
    policy.stop_ids = list(range(8))
    prompts = [Span(None, tuple(30 + i * i % 97 for i in range(length))) for length in (1100, 9)]
    requests, params, captures = [(prompt, range(7)) for prompt in prompts], SamplingParams(50), []
    monkeypatch.setattr(prefill, "CHUNK", 500)
    monkeypatch.setattr(scheduler, "RESERVE", 32)
    with fake_cuda(interval=16) if device == "cpu" else nullcontext(), monkeypatch.context() as patches:
        capture = decoding.run_and_capture
        patches.setattr(decoding, "run_and_capture", lambda *given: captures.append(1) or capture(*given))
        eager = generate(policy, make_policy(name, *arguments, "rollout.cuda_graphs=false")[1], requests, params)
        assert not captures
        assert generate(policy, settings, requests, params) == eager and captures
    for group in eager:
        trained = trainer_logprobs(policy, settings, [Episode((completion,)) for completion in group])
        gaps = torch.cat([torch.tensor(c.logprobs) - t.cpu() for c, t in zip(group, trained, strict=True)]).abs()
        assert gaps.max() < 0.25 and gaps.mean() < 0.03
