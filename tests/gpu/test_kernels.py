"""Each GPU kernel against plain PyTorch. With TRITON_INTERPRET=1, fla-core's run on a CPU too, at small sizes."""

import os
from functools import partial

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

from oracle import backward, episode, random_replies
from reelrl.jobs.rollout_worker import _make_repeatable
from reelrl.models import tree_recurrence
from reelrl.models.delta_rule import PackedSequences
from reelrl.models.kernels import FLA_KERNELS, Kernels, compiled_flex_attention, fla_problem, triton_problem
from reelrl.models.tree_attention import TreeAttention
from reelrl.types import Span
from trees import branching_episodes, delta_rule_inputs, outputs_and_gradients, relative_errors, tree_of

pytestmark = pytest.mark.gpu

# Triton's interpreter computes with NumPy, which has no bfloat16.
DTYPES = {"cuda": [torch.bfloat16], "cpu": [torch.float32, torch.float16]}
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 3e-3, torch.float32: 1e-4}


@pytest.fixture
def fla(device, monkeypatch):
    """Return fla-core's kernels, or skip with the reason why they can't run."""
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton runs on a CPU only under its interpreter; run `make test-kernels`")
    if problem := (device == "cuda" and triton_problem()) or fla_problem():
        pytest.skip(problem)
    if device == "cpu":
        from triton import language

        def tensor_range(*bounds):
            return (language.full([], number, language.int32) for number in range(*bounds))

        # The autotuner can't time a kernel there, and so takes the first of its configurations.
        monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [1.0] * 3)
        # A compiled loop counts in tensors, which the kernels rely on. An interpreted one counts in Python's ints.
        monkeypatch.setattr("fla.ops.common.chunk_delta_h.range", tensor_range, raising=False)
    return FLA_KERNELS


@pytest.fixture
def flex(device):
    """Return kernels with FlexAttention, or skip with the reason why it can't run."""
    if problem := "FlexAttention has no backward pass on a CPU" if device == "cpu" else triton_problem():
        pytest.skip(problem)
    return Kernels(flex_attention=compiled_flex_attention)


def assert_agree(function, kernels, inputs, dtype):
    """Compare outputs and gradients with those that plain PyTorch gives in float32, from the same rounded inputs."""
    found = outputs_and_gradients(partial(function, kernels), inputs)
    expected = outputs_and_gradients(partial(function, Kernels()), [tensor.float() for tensor in inputs])
    errors = relative_errors(found, expected)
    print(f"{dtype}: outputs and gradients differ by up to {max(errors):.1e}", end="; ")
    assert found[0].dtype == dtype and all(error < TOLERANCES[dtype] for error in errors), errors


def randn(device, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


@pytest.mark.parametrize("has_state", [False, True])
def test_flas_delta_rule(fla, device, has_state, monkeypatch):
    lengths, heads, size = ([1, 64, 130, 3000], 16, 128) if device == "cuda" else ([1, 64, 130], 1, 32)
    # fla-core calls this to make chunk indices that it was not given, and that waits for the GPU.
    monkeypatch.setattr("fla.ops.utils.index._segmented_arange", lambda _: pytest.fail("a host sync"))

    def run(kernels, query, key, value, decay, beta, state=None):
        return kernels.delta_rule(query, key, value, decay, beta, state, PackedSequences(lengths, query.device))

    for dtype in DTYPES[device]:
        inputs = [tensor.to(device) for tensor in delta_rule_inputs(lengths, heads, size, dtype)]
        assert_agree(run, fla, inputs[: 5 + has_state], dtype)


@pytest.mark.parametrize("has_bias", [False, True])
def test_flas_convolution(fla, device, has_bias):
    tokens, channels = (3000, 8192) if device == "cuda" else (70, 48)

    def run(kernels, inputs, weight, bias=None):
        return [kernels.convolution(inputs, weight, bias, "silu")]

    for dtype in DTYPES[device]:
        assert_agree(run, fla, randn(device, dtype, (tokens, channels), (channels, 4), channels)[: 2 + has_bias], dtype)


def test_flas_gated_norm(fla, device):
    rows, norm = 3000 * 32 if device == "cuda" else 70, Qwen3_5RMSNormGated(128, eps=0.1)
    del norm.weight

    def run(kernels, inputs, gate, weight):
        norm.weight = weight
        return [kernels.gated_norm(norm, inputs, gate)]

    for dtype in DTYPES[device]:
        assert_agree(run, fla, randn(device, dtype, (rows, 128), (rows, 128), 128), dtype)


def test_a_model_on_flas_kernels_follows_a_tree(fla, device, make_policy, monkeypatch):
    monkeypatch.setattr(tree_recurrence, "BATCH_TOKENS", 128)
    dtype = DTYPES[device][0]
    arguments = f"model.device={device}", f"model.dtype={str(dtype).removeprefix('torch.')}"
    prompt, *replies = random_replies([140, 2, 3, 70])
    episodes, results = [episode(Span(None, tuple(prompt)), reply) for reply in replies], []
    for kernels in (fla, Kernels()):
        policy, settings = make_policy("qwen3_5", *arguments)
        policy.kernels = kernels
        logprobs = torch.cat(backward(policy, settings, episodes))
        results.append([logprobs, torch.cat([w.grad.flatten() for w in policy.trainable_weights().values()])])
    errors = relative_errors(*results)
    print(f"log-probs differ by {errors[0]:.1e}, gradients by {errors[1]:.1e}", end="")
    assert all(error < 3 * TOLERANCES[dtype] for error in errors)


def attention_inputs(tree, device, dtype, heads, key_heads, size):
    shapes = [(1, tree.length, count, size) for count in (heads, key_heads, key_heads)]
    return [tensor.transpose(1, 2) for tensor in randn(device, dtype, *shapes)]


def attend(tree, kernels, *inputs):
    return [TreeAttention(tree, [None], inputs[0].device, kernels).attend(0, *inputs, None)]


@pytest.mark.parametrize("shape", [(32, 8, 128), (16, 4, 256), (2, 1, 256)], ids=str)
def test_flex_attention(flex, device, shape):
    """The shapes are Qwen3-VL-8B's, Qwen3.5-9B's and a part of its heads. A second length must work as the first."""
    for prompts in ((1500, 7), (2048,)):
        tree = tree_of(branching_episodes(prompts))
        inputs = attention_inputs(tree, device, torch.bfloat16, *shape)
        assert_agree(partial(attend, tree), flex, inputs, torch.bfloat16)


@pytest.fixture
def deterministic():
    """Do what `train.deterministic=true` does, for one test."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    _make_repeatable(True)
    yield
    torch.use_deterministic_algorithms(before[0], warn_only=before[1])


@pytest.mark.parametrize(("kind", "dtype"), [("sdpa", "bfloat16"), ("sdpa", "float32"), ("flex", "bfloat16")])
def test_attentions_backward_pass_repeats_on_thousands_of_keys(request, deterministic, device, kind, dtype):
    kernels = request.getfixturevalue("flex") if kind == "flex" else Kernels()
    tree = tree_of(branching_episodes([4000 if device == "cuda" else 1100]))
    inputs = attention_inputs(tree, device, getattr(torch, dtype), 4, 2, 128 if device == "cuda" else 16)
    first, *others = (outputs_and_gradients(partial(attend, tree, kernels), inputs) for _ in range(5))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
