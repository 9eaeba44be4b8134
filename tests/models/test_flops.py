"""The operations behind the MFU, against PyTorch's own counter."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions
from reelrl.models.flops import FlopCounter
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Completion, Episode, Span


def packed(policy, settings, samples):
    prompt = Span(None, tuple(range(40)))
    episodes = [Episode((Completion(Span(prompt, (n,) * 9), (0.0,) * 9),)) for n in range(samples)]
    (batch,) = ModelRunner(policy, settings).pack(list(map(Example.of, episodes)), LogprobOptions()).micro_batches
    return batch


def test_the_count_equals_pytorchs_for_the_plain_model(make_policy):
    policy, settings = make_policy("llama")
    with FlopCounterMode(display=False) as counter:
        policy.model.set_attn_implementation("eager")
        policy.model(torch.arange(48)[None], logits_to_keep=9).logits.sum().backward()
    unseen_pairs = 2 * 12 * 32 * (48 * 47 // 2)  # which plain attention computes in both layers, and then masks
    expected = counter.get_total_flops() - unseen_pairs
    assert FlopCounter(policy)(packed(policy, settings, 1)) == pytest.approx(expected, rel=3e-3)  # less the norms


def test_a_shared_prompt_counts_once_and_a_frozen_weight_has_no_gradient(make_policy):
    arguments = ([], ["train.shared_prefix=false"], ["model.trainable=lm_head|embed_tokens"])
    shared, plain, frozen = (FlopCounter(p)(packed(p, s, 8)) for p, s in (make_policy("llama", *a) for a in arguments))
    assert frozen < shared < plain / 2
