"""The stand-ins for the GPU's kernels, at Qwen3.5-9B's shape."""

from functools import partial

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from allocations import Allocations
from reelrl.config import load_settings
from reelrl.dry_run.stand_ins import stand_in_kernels
from reelrl.models.delta_rule import PackedSequences
from reelrl.models.kernels import Kernels
from reelrl.models.tree_attention import TreeAttention
from reelrl.models.tree_recurrence import TreeRecurrence, enable_tree_recurrence
from trees import one_group, tree_of

META, CONFIG = torch.device("meta"), Qwen3_5TextConfig()
empty = partial(torch.empty, device=META, dtype=torch.bfloat16, requires_grad=True)


def stand_ins(with_fla=True):
    return stand_in_kernels(CONFIG, torch.bfloat16, load_settings([]), with_fla)


def delta_rule_inputs(lengths):
    tokens = sum(lengths)
    vectors = [empty(tokens, heads, 128) for heads in (16, 16, 32)]
    return [*vectors, empty(tokens, 32, dtype=torch.float32), empty(tokens, 32), None, PackedSequences(lengths, META)]


def peak(function):
    with Allocations(META) as allocations:
        output = function()
        output.backward(torch.empty_like(output))
    return allocations.peak


@pytest.mark.parametrize("with_fla", [True, False])
def test_a_recurrent_layer_takes_under_12_gb_on_108_000_tokens(with_fla):
    with META:
        layer = Qwen3_5GatedDeltaNet(CONFIG, 0).bfloat16()
    enable_tree_recurrence(layer)
    tree = tree_of(one_group(40_000, 34_000, 34_000))
    hidden, recurrence = empty(1, tree.length, 4096), TreeRecurrence(tree, 4, META, stand_ins(with_fla))
    assert 8e9 < peak(lambda: layer(hidden, tree_recurrence=recurrence)) < 12e9
    assert all(weight.grad is not None for weight in (hidden, *layer.parameters()))


@pytest.mark.parametrize("lengths", [[700], [2000], [100] * 20], ids=["one segment", "several", "many rows"])
def test_the_plain_delta_rules_stand_in_takes_what_the_rule_takes(lengths):
    real, stand_in = (
        peak(lambda kernels=kernels: kernels.delta_rule(*delta_rule_inputs(lengths))[0])
        for kernels in (Kernels(), stand_ins(with_fla=False))
    )
    assert stand_in == pytest.approx(real, rel=0.15)


def test_flex_attention_holds_its_output_and_the_gradients_and_no_scores():
    tree = tree_of(one_group(4000, 2000, 2000))
    inputs = [empty(1, tree.length, heads, 256).transpose(1, 2) for heads in (16, 4, 4)]
    expected = 2 * inputs[0].nbytes + sum(tensor.nbytes for tensor in inputs)
    attention = TreeAttention(tree, [None], META, stand_ins())
    assert peak(lambda: attention.attend(0, *inputs, None)) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (3, torch.empty(9, 32), "different devices: cpu, meta"),
        (1, empty(9, 16, 128, dtype=torch.float32), "different dtypes"),
        (5, empty(2, 32, 128, 128), "do not match its sequences"),
    ],
)
def test_what_the_kernel_would_refuse_is_refused(place, wrong, message):
    inputs = delta_rule_inputs([9])
    inputs[place] = wrong
    with pytest.raises(RuntimeError, match=f"gated delta rule got .*{message}"):
        stand_ins().delta_rule(*inputs)
