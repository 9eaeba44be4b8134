"""Compare a policy with plain transformers in the policy's own precision.

In bfloat16, plain transformers is as far from float32 as the policy is, so float32 is no fair reference.
"""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from oracle import both_ways, gradient_error, load_plain


@dataclass(frozen=True)
class Errors:
    logprobs: float  # the largest absolute difference
    gradients: float  # the largest relative L2 error of a tensor
    keys: int  # the length of the longest sequence that was compared


def errors_against_plain(policy, settings, device, questions, replies):
    """Run the replies to each question through both models, with the plain one on `device`."""
    plain, lengths = load_plain(settings.model.path, policy).to(device), []
    for weight in plain.parameters():  # `plain.to(dtype)` would also round the rotary frequencies
        weight.data = weight.data.to(getattr(torch, settings.model.dtype))
    # `both_ways` holds every reply's graph at once. Checkpointing needs training mode; these models have no dropout.
    plain.train().activation_checkpointing_enable()

    # `both_ways` and `gradient_error` expect a model that takes and returns tensors on the CPU.
    def move_inputs(module, args, kwargs):
        lengths.append(kwargs["input_ids"].shape[1])
        return args, tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), kwargs)

    def move_logits(module, args, output):
        output.logits = output.logits.cpu().float()

    plain.register_forward_pre_hook(move_inputs, with_kwargs=True)
    plain.register_forward_hook(move_logits)
    gaps = torch.tensor([both_ways(policy, settings, plain, question, replies) for question in questions])
    errors = Errors(float(gaps.max()), gradient_error(policy, plain.cpu().float()), max(lengths))
    print(f"log-probs differ by {errors.logprobs:.1e}, gradients by {errors.gradients:.1e}, on {errors.keys:,} keys")
    return errors
