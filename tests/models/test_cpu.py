"""The layers that are tuned for a CPU give what torch's own do."""

import weakref
from copy import deepcopy

import pytest
import torch

from oracle import backward, encode, episode, random_replies, trainer_logprobs
from reelrl.engines import embedded
from reelrl.engines.base import SamplingParams
from reelrl.models import cpu
from reelrl.models.cpu import ADDS_IN_PLACE, LARGE_WEIGHT, tune_for_cpu
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Episode, Span
from scripted import event_loop


@pytest.mark.parametrize("name", ["qwen3_vl", "llama"])
def test_gradients_that_are_added_in_place_equal_autograds(make_policy, questions, name):
    found = []
    for in_place in (True, False):
        policy, settings = make_policy(name, "model.freeze_vision=false", "train.micro_batch_tokens=8")
        weights = policy.trainable_weights()
        for weight in weights.values():
            setattr(weight, ADDS_IN_PLACE, in_place)
        prompt = encode(policy, settings, questions["text" if name == "llama" else "both"])
        backward(policy, settings, [episode(prompt, ids) for ids in random_replies([5, 4, 1, 400])])
        found.append({key: weight.grad for key, weight in weights.items()})
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shape", [(0,), (1,), (4, 1), (5,), (8, 1), (3, 41)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_large_layer_on_a_cpu_gives_what_torchs_own_does(shape, bias):
    torch.manual_seed(0)
    plain = torch.nn.Linear(257, LARGE_WEIGHT // 256, bias)
    tune_for_cpu(tuned := deepcopy(plain))
    setattr(tuned.weight, ADDS_IN_PLACE, True)
    wide, found = torch.randn(*shape, 2 * 257), []
    for layer in (plain, tuned):
        inputs = wide[..., ::2].requires_grad_()  # not contiguous, and neither is the gradient of a sum
        (layer(inputs).square().sum() + layer(inputs).sum()).backward()
        with torch.inference_mode():
            found.append([layer(inputs), inputs.grad, *(weight.grad for weight in layer.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "more"),
    [("qwen2_5_vl", []), ("qwen3_5", []), ("qwen3_5", ["model.lora.rank=2"]), ("llama", ["model.dtype=bfloat16"])],
    ids=["biases", "recurrent", "lora", "bfloat16"],
)
def test_packed_weights_serve_one_version_of_the_weights_and_only_the_sampler(make_policy, monkeypatch, name, more):
    policy, settings = make_policy(name, *more)
    if not cpu._can_pack(policy.dtype):
        pytest.skip("oneDNN has no such products on this CPU")
    products, prompt, params = weakref.WeakSet(), Span(None, tuple(range(30, 50))), SamplingParams(4)
    original, runner = cpu._PackedProduct, ModelRunner(policy, settings)
    monkeypatch.setattr(cpu, "_PackedProduct", lambda layers: products.add(made := original(layers)) or made)
    monkeypatch.setattr(cpu, "LARGE_WEIGHT", 600)
    monkeypatch.setattr(embedded, "PACKING_PAYS_FROM", 4)
    with event_loop() as loop:
        engine = embedded.EmbeddedEngine(policy, settings.rollout, loop)
        for _ in range(2):
            for weight in policy.trainable_weights().values():
                weight.data.add_(torch.randn_like(weight) * 0.05)
            engine.load_weights(runner.weights())
            found = loop.run_all(engine.generate(prompt, params, seed) for seed in range(3))
            assert len(products) == 4 * len(policy.blocks) + 1  # attention's inputs and output, the MLP's, the head
            trained = trainer_logprobs(policy, settings, [Episode((completion,)) for completion in found])
            for ours, theirs in zip(found, trained, strict=True):
                assert ours.logprobs == pytest.approx(theirs.tolist(), abs=0.1 if name == "llama" else 1e-4)
        engine.sleep()
    assert not products
