"""SmolVLM2-256M itself."""

import math
from pathlib import Path

import pytest
import torch

from oracle import both_ways, encode, gradient_error, load_plain, trainer_logprobs
from reelrl.data.dataset import Dataset
from reelrl.data.sample import draw_sample
from reelrl.engines.base import SamplingParams
from reelrl.engines.packed_weights import can_pack
from reelrl.types import Episode
from runs import train
from scripted import generate

pytestmark = pytest.mark.real_model
ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.mark.slow
def test_sampler_trainer_and_plain_transformers_agree(make_policy):
    budgets = ["data.image.max_pixels=65536", "data.video.max_pixels=16384", "data.video.max_frames=4"]
    policy, settings = make_policy(MODEL, f"data.val={ROOT / 'data'}", *budgets)
    plain = load_plain(MODEL, policy)
    for question in Dataset(settings.data, "val").examples():
        prompt = encode(policy, settings, question)
        assert prompt.tokens.count(policy.model.config.image_token_id) == 16
        (replies,) = generate(policy, settings, [(prompt, [0, 1])], SamplingParams(5, 5, 0.6))
        trained = trainer_logprobs(policy, settings, [Episode((reply,)) for reply in replies], 0.6)
        for reply, values in zip(replies, trained, strict=True):
            torch.testing.assert_close(torch.tensor(reply.logprobs), values, atol=1e-4, rtol=0)
        assert both_ways(policy, settings, plain, question, [reply.span.tokens for reply in replies], 0.6) < 1e-4
    assert gradient_error(policy, plain) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 2e-4), ("bfloat16", 0.5)])
def test_replies_from_packed_weights_and_drafts_agree_with_the_trainer_and_train(tmp_path, dtype, gap):
    if not can_pack(getattr(torch, dtype)):
        pytest.skip(f"this CPU has no {dtype} products")
    settings = [f"data.train={ROOT / 'data'}", "data.val=[]", f"run.dir={tmp_path}", f"model.dtype={dtype}"]
    settings += ["rollout.min_new_tokens=24", "rollout.max_new_tokens=24", "rollout.samples=4", "rollout.speculate=4"]
    settings += [
        "reward.function=toy_rewards:letters",
        "reward.routes={}",
        "train.prompts_per_step=1",
        "train.steps=2",
        "train.save_freq=0",
    ]
    for step in train([str(ROOT / "commands/base.yaml"), *settings, "model.device=cpu"]):
        gaps = [value for key, value in step.items() if key.startswith("logprob_gap/")]
        assert 0 < step["grad_norm"] < math.inf and max(gaps) < gap


@pytest.mark.learning
@pytest.mark.parametrize(
    ("seed", "more"), [(0, []), (1, []), (2, []), (0, ["objective.advantage=ppo", "critic.lr=3e-5"])]
)
def test_the_base_settings_learn(tmp_path, seed, more):
    draw_sample(tmp_path / "data", seed)
    places = [f"data.train={tmp_path / 'data'}", f"data.val={tmp_path / 'data'}", f"run.dir={tmp_path / 'run'}"]
    before, *_, after = train([str(ROOT / "commands/base.yaml"), *places, *more, "train.save_freq=0"])
    for key in ("val/accuracy/image", "val/accuracy/video"):
        assert after[key] >= max(0.65, before[key] + 0.15)
    assert " finding " not in (tmp_path / "run/train.log").read_text()
