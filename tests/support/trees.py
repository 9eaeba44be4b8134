"""Token trees and inputs for the tests of kernels, and a way to compare two kernels' gradients."""

import torch

from oracle import episode, examples, random_replies
from reelrl.batching.tree import TokenTree, TreeOptions
from reelrl.types import Span


def branching_episodes(prompt_lengths):
    """Return episodes of one and two turns for each prompt, whose spans end inside blocks and on their edges."""
    prompts = [Span(None, tuple(ids)) for ids in random_replies(prompt_lengths)]
    first, seen, *others = random_replies([128, 140, 1, 3, 129, 260])
    paths = [*((first, seen, other) for other in others), *((other,) for other in others)]
    return [episode(prompt, *path) for prompt in prompts for path in paths]


def tree_of(episodes):
    return TokenTree(examples(episodes), TreeOptions(0), frozenset())


def one_group(prompt_length, *reply_lengths):
    prompt, *replies = random_replies([prompt_length, *reply_lengths])
    span = Span(None, tuple(prompt))
    return [episode(span, reply) for reply in replies]


def delta_rule_inputs(lengths, heads, size, dtype=torch.float32):
    """Return queries, keys, values, log-decays, betas and states, with two value heads for each key head.

    The decay is slow, so that a wrong state still shows several chunks later.
    """
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
    vectors = [torch.randn(tokens, count, size, generator=generator).to(dtype) for count in (heads, heads, 2 * heads)]
    decay, beta = torch.rand(2, tokens, 2 * heads, generator=generator)
    state = torch.randn(len(lengths), 2 * heads, size, size, generator=generator)
    return [*vectors, -0.02 * decay, beta.to(dtype), state]


def outputs_and_gradients(function, inputs):
    """Return the function's outputs, followed by its inputs' gradients under a random weighting of the outputs."""
    inputs, generator = [tensor.detach().requires_grad_() for tensor in inputs], torch.Generator().manual_seed(1)
    outputs = function(*inputs)
    weights = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs, inputs, weights)]


def relative_errors(found, expected):
    return [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in zip(found, expected, strict=True)]
