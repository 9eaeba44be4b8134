"""Both kernels of tree attention against a dense mask. FlexAttention runs forward only, as a CPU allows."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from reelrl.models import attention
from reelrl.models.kernels import Kernels
from reelrl.models.tree_attention import FLEX_BLOCK, TreeAttention
from trees import branching_episodes, one_group, outputs_and_gradients, tree_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=[(300, 7), (256, 129), (5, 1200)], ids=str)
def tree(request):
    return tree_of(branching_episodes(request.param))


def random_inputs(tree):
    query, key, value = torch.randn(3, 1, 4, tree.length, 16, generator=torch.Generator().manual_seed(0))
    return query, key[:, :2], value[:, :2]


def dense_attention(tree, window, *inputs):
    index = torch.arange(tree.length)
    mask = (index <= index[:, None]) & (index[:, None] < tree.subtree_end)
    if window:
        mask &= tree.offsets[:, None] - tree.offsets < window
    return scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True)


@pytest.mark.parametrize(("window", "mask_elements"), [(None, 1 << 24), (200, 1 << 24), (500, 0)])
def test_blocks_of_sdpa_equal_a_dense_mask(tree, window, mask_elements, monkeypatch):
    monkeypatch.setattr(attention, "MASK_ELEMENTS", mask_elements)
    inputs, blocks = random_inputs(tree), TreeAttention(tree, [window], CPU, Kernels())
    found = outputs_and_gradients(lambda *states: [blocks.attend(0, *states, 0.3).transpose(1, 2)], inputs)
    expected = outputs_and_gradients(lambda *states: [dense_attention(tree, window, *states)], inputs)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-5)


def test_long_replies_need_no_mask_and_keep_no_copy_of_the_prompts_keys(monkeypatch):
    monkeypatch.setattr(TreeAttention, "_mask", lambda *_: pytest.fail("a mask was built"))
    tree, saved = tree_of(one_group(1000, *[130] * 8)), {}
    inputs = [states.clone().requires_grad_() for states in random_inputs(tree)]

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        output = TreeAttention(tree, [None], CPU, Kernels()).attend(0, *inputs, None)
    assert sum(saved.values()) < 1.1 * sum(tensor.nbytes for tensor in (*inputs, output))


def test_flex_attentions_mask_is_small_at_full_length():
    mask = TreeAttention(tree_of(one_group(40_000, 34_000, 34_000)), [None], torch.device("meta"), Kernels()).block_mask
    assert sum(part.nbytes for part in mask.as_tuple() if isinstance(part, torch.Tensor)) < 12e6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attentions_mask_equals_a_dense_mask(tree):
    inputs = random_inputs(tree)
    expected = dense_attention(tree, None, *inputs)
    mask = TreeAttention(tree, [None], CPU, Kernels()).block_mask
    with torch.compiler.set_stance("force_eager"):
        reference = create_block_mask(mask.mask_mod, None, None, tree.length, tree.length, CPU, FLEX_BLOCK)
    torch.testing.assert_close(flex_attention(*inputs, block_mask=mask, scale=0.3, enable_gqa=True), expected)
    # Only the compiled kernel reads which blocks are empty or full.
    assert torch.equal(mask.to_dense(), reference.to_dense())
    assert torch.equal(full_blocks(mask), full_blocks(reference)) and full_blocks(mask).any()


def full_blocks(mask):
    counts, indices = mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0].long()
    return torch.zeros_like(indices).scatter(1, indices, (torch.arange(indices.shape[1]) < counts[:, None]).long())
