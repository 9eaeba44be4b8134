"""The plain delta rule and the recurrence over a tree, against transformers' own functions."""

from functools import partial

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from allocations import Allocations
from reelrl.models import delta_rule, tree_recurrence
from reelrl.models.delta_rule import PackedSequences, gated_delta_rule
from reelrl.models.kernels import Kernels
from reelrl.models.tree_recurrence import TreeRecurrence, enable_tree_recurrence
from trees import branching_episodes, delta_rule_inputs, outputs_and_gradients, relative_errors, tree_of

CPU = torch.device("cpu")
LENGTHS = [1, 64, 5, 9, 65, 100, 300, 2]


def ours(lengths, query, key, value, decay, beta, state=None):
    return gated_delta_rule(query, key, value, decay, beta, state, PackedSequences(lengths, query.device))


def one_by_one(lengths, query, key, value, decay, beta, state=None):
    sequences = zip(*(tensor[None].split(lengths, dim=1) for tensor in (query, key, value, decay, beta)), strict=True)
    rule = partial(qwen.torch_chunk_gated_delta_rule, output_final_state=True, use_qk_l2norm_in_kernel=True)
    results = [rule(*own, initial_state=None if state is None else state[[n]]) for n, own in enumerate(sequences)]
    return torch.cat([output[0] for output, _ in results]), torch.cat([final for _, final in results])


@pytest.mark.parametrize("working_elements", [1 << 23, 50_000, 1], ids=["whole", "two chunks", "one chunk"])
@pytest.mark.parametrize("has_state", [False, True])
def test_outputs_states_and_gradients_are_transformers(has_state, working_elements, monkeypatch):
    monkeypatch.setattr(delta_rule, "WORKING_ELEMENTS", working_elements)
    inputs = delta_rule_inputs(LENGTHS, 2, 16)[: 5 + has_state]
    found, expected = (outputs_and_gradients(partial(rule, LENGTHS), inputs) for rule in (ours, one_by_one))
    assert all(error < 1e-5 for error in relative_errors(found, expected))


def test_bfloat16_with_a_decay_that_underflows():
    inputs = delta_rule_inputs(LENGTHS, 2, 16, torch.bfloat16)
    inputs[3] *= 1000
    found, expected = (outputs_and_gradients(partial(rule, LENGTHS), inputs) for rule in (ours, one_by_one))
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in expected]
    assert all(error < 1e-2 for error in relative_errors(found, expected))


def test_the_bytes_written_are_linear_in_the_length_and_the_working_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(delta_rule, "WORKING_ELEMENTS", 100_000)

    def measure(length):
        inputs = delta_rule_inputs([length], 1, 8)
        with Allocations(CPU) as allocations:
            outputs_and_gradients(partial(ours, [length]), inputs)
        return allocations, sum(tensor.nbytes for tensor in inputs)

    (short, short_inputs), (long, long_inputs) = measure(2048), measure(8192)
    assert long.total < 4.1 * short.total
    assert long.peak - short.peak < 5 * (long_inputs - short_inputs)


@pytest.mark.parametrize("batch_tokens", [32768, 128])
def test_a_layer_on_a_tree_equals_transformers_layer_on_each_path(batch_tokens, monkeypatch):
    monkeypatch.setattr(tree_recurrence, "BATCH_TOKENS", batch_tokens)
    monkeypatch.setattr(delta_rule, "WORKING_ELEMENTS", batch_tokens * 32)
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    torch.manual_seed(0)
    layer = qwen.Qwen3_5GatedDeltaNet(qwen.Qwen3_5TextConfig(hidden_size=16, linear_value_head_dim=16, **sizes), 0)
    layer.A_log.data.fill_(-5)  # a slow decay, so that a wrong state shows
    enable_tree_recurrence(layer)
    tree = tree_of(branching_episodes([257, 1]))
    paths = [torch.cat([torch.arange(node.start, node.end) for node in path]) for path in tree.paths]

    def on_the_tree(hidden):
        output = layer(hidden, tree_recurrence=TreeRecurrence(tree, 4, CPU, Kernels()))
        return [output[:, path] for path in paths]

    inputs = [torch.randn(1, tree.length, 16)]
    expected = outputs_and_gradients(lambda hidden: [layer(hidden[:, path]) for path in paths], inputs)
    assert all(error < 1e-5 for error in relative_errors(outputs_and_gradients(on_the_tree, inputs), expected))
