"""Packed weights and fused blocks give the trainer's log-probs, for one version of the weights."""

import weakref

import pytest
import torch

from oracle import encode, trainer_logprobs
from reelrl.engines import embedded, fused_block, packed_weights
from reelrl.engines.base import SamplingParams
from reelrl.models import cpu
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Episode, Span
from scripted import event_loop


@pytest.mark.parametrize("is_intel", [True, False])
@pytest.mark.parametrize("rows", [1, 8, 200])
def test_both_layouts_give_the_layers_own_outputs(monkeypatch, is_intel, rows):
    if not packed_weights.can_pack(torch.float32):
        pytest.skip("oneDNN has no such products on this CPU")
    monkeypatch.setattr(cpu, "is_intel", lambda: is_intel)
    layers, inputs = [torch.nn.Linear(20, 48), torch.nn.Linear(20, 16, bias=False)], torch.randn(rows, 1, 20)
    with torch.no_grad():
        product = packed_weights._PackedProduct(layers)
        torch.testing.assert_close([product.output(i, inputs) for i in range(2)], [layer(inputs) for layer in layers])


@pytest.mark.parametrize(
    ("name", "more", "is_fused"),
    [
        ("llama", [], True),
        ("llama", ["model.dtype=bfloat16"], True),
        ("llama", ["model.lora.rank=2", "model.lora.targets=v_proj"], False),
        ("mistral", ["model.activation_checkpointing=true"], True),
        ("qwen3_vl", [], True),
        ("qwen2_5_vl", [], False),
        ("qwen3_5", [], False),
        ("qwen3_5", ["model.lora.rank=2"], False),
    ],
)
def test_the_copies_serve_one_version_and_only_the_sampler(make_policy, questions, monkeypatch, name, more, is_fused):
    policy, settings = make_policy(name, *more)
    if not packed_weights.can_pack(policy.dtype):
        pytest.skip("oneDNN has no such products on this CPU")
    prompt = encode(policy, settings, questions["both"]) if name == "qwen3_vl" else Span(None, tuple(range(30, 50)))
    products, blocks, runner = weakref.WeakSet(), weakref.WeakSet(), ModelRunner(policy, settings)
    for module, kind, made in ((packed_weights, "_PackedProduct", products), (fused_block, "_FusedBlock", blocks)):
        make = getattr(module, kind)
        monkeypatch.setattr(module, kind, lambda *given, make=make, made=made: made.add(new := make(*given)) or new)
    monkeypatch.setattr(cpu, "LARGE_WEIGHT", 600)
    monkeypatch.setattr(embedded, "PACKING_PAYS_FROM", 4)
    tolerance = 1e-4 if policy.dtype == torch.float32 else 0.1
    with event_loop() as loop:
        engine = embedded.EmbeddedEngine(policy, settings.rollout, loop)
        for _ in range(2):
            for weight in policy.trainable_weights().values():
                weight.data.add_(torch.randn_like(weight) * 0.05)
            engine.load_weights(runner.weights())
            found = loop.run_all(engine.generate(prompt, SamplingParams(4), seed) for seed in range(3))
            assert len(products) == 4 * len(policy.blocks) + 1  # attention's inputs and output, the MLP's, the head
            assert len(blocks) == is_fused * len(policy.blocks)
            trained = trainer_logprobs(policy, settings, [Episode((completion,)) for completion in found])
            for ours, theirs in zip(found, trained, strict=True):
                assert ours.logprobs == pytest.approx(theirs.tolist(), abs=tolerance)
        engine.sleep()
    assert not products
