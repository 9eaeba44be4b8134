"""Both kernels of tree attention against a dense mask. FlexAttention runs forward only, as a CPU allows."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from oracle import episode, examples, random_replies
from reelrl.batching.tree import TokenTree, TreeOptions
from reelrl.models.kernels import Kernels
from reelrl.models.tree_attention import FLEX_BLOCK, TreeAttention
from reelrl.types import Span

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=[(300, 7), (256, 129), (5, 1200)], ids=str)
def tree(request):
    """Return two prompts' trees, whose spans end inside blocks and on their edges."""
    prompts = [Span(None, tuple(ids)) for ids in random_replies(request.param)]
    first, seen, *others = random_replies([128, 140, 1, 3, 129, 260])
    paths = [*((first, seen, other) for other in others), *((other,) for other in others)]
    episodes = [episode(prompt, *path) for prompt in prompts for path in paths]
    return TokenTree(examples(episodes), TreeOptions(0), frozenset())


def inputs_and_expected(tree, window=None):
    query, key, value = torch.randn(3, 1, 4, tree.length, 16, generator=torch.Generator().manual_seed(0))
    key, value, index = key[:, :2], value[:, :2], torch.arange(tree.length)
    mask = (index <= index[:, None]) & (index[:, None] < tree.subtree_end)
    if window:
        mask &= tree.offsets[:, None] - tree.offsets < window
    return (query, key, value), scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


@pytest.mark.parametrize("window", [None, 200])
def test_blocks_of_sdpa_equal_a_dense_mask(tree, window):
    inputs, expected = inputs_and_expected(tree, window)
    found = TreeAttention(tree, [window], CPU, Kernels()).attend(0, *inputs, None)
    torch.testing.assert_close(found.transpose(1, 2), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attentions_mask_equals_a_dense_mask(tree):
    inputs, expected = inputs_and_expected(tree)
    mask = TreeAttention(tree, [None], CPU, Kernels()).block_mask
    with torch.compiler.set_stance("force_eager"):
        reference = create_block_mask(mask.mask_mod, None, None, tree.length, tree.length, CPU, FLEX_BLOCK)
    torch.testing.assert_close(flex_attention(*inputs, block_mask=mask, enable_gqa=True), expected)
    # Only the compiled kernel reads which blocks are empty or full.
    assert torch.equal(mask.to_dense(), reference.to_dense())
    assert torch.equal(full_blocks(mask), full_blocks(reference)) and full_blocks(mask).any()


def full_blocks(mask):
    counts, indices = mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0].long()
    return torch.zeros_like(indices).scatter(1, indices, (torch.arange(indices.shape[1]) < counts[:, None]).long())
