"""The layers that are tuned for a CPU give what torch's own do."""

from copy import deepcopy

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from oracle import backward, encode, episode, random_replies
from reelrl.models.cpu import ADDS_IN_PLACE, LARGE_WEIGHT, tune_for_cpu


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


@pytest.mark.parametrize("shape", [(0,), (1,), (4, 1), (5,), (8, 1), (3, 41), (2, 70)])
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


@pytest.mark.parametrize("trains", [True, False])
def test_the_fused_norm_gives_what_transformers_own_does(trains):
    torch.manual_seed(0)
    plain = LlamaRMSNorm(24, eps=0.1).requires_grad_(trains)
    plain.weight.data.normal_()
    tune_for_cpu(tuned := deepcopy(plain))
    given, direction, found = torch.randn(3, 2, 5, 24), torch.randn(3, 5, 2, 24), []
    for norm in (plain, tuned):
        inputs = given.clone().requires_grad_()
        output = norm(inputs.transpose(1, 2))
        (output * direction).sum().backward()
        found.append([output, inputs.grad, norm.weight.grad])
    assert "RMSNorm" in output.grad_fn.name()
    torch.testing.assert_close(*found)
