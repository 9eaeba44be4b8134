"""What plain transformers gives: one whole sequence at a time, through the model's own forward pass."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from reelrl.media import load_media
from reelrl.models import scoring
from reelrl.types import Episode, StopReason


def load_plain(folder, policy):
    """A fresh copy of the model, with gradients on for the weights that the policy trains."""
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(folder, dtype=torch.float32)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in policy.trainable_weights())
    return model.eval()


def encode(policy, settings, question):
    return policy.family.encode(question, load_media(question, settings.data))


def episodes(lengths, seed=0):
    rng = random.Random(seed)
    return [Episode(rng.choices(range(20, 256), k=n), [True] * n, [0.0] * n, 0.0, StopReason.LENGTH) for n in lengths]


def plain_logprobs(model, prompt, ids, blocked, temperature=1.0):
    inputs, reply = dict(prompt.inputs), torch.tensor([ids])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], dim=1)
    for key in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[key] = torch.cat([inputs[key], torch.zeros_like(reply)], dim=1)
    model.base_model.rope_deltas = None
    logits = model(**inputs, use_cache=False).logits[0, len(prompt) - 1 : -1] / temperature
    logits = logits.index_fill(-1, torch.tensor(blocked, dtype=torch.long), -torch.inf)
    return logits.log_softmax(-1).gather(-1, reply.T)[:, 0]


def _coefficients(row, length):
    """A different weight for each token, so that errors can't cancel."""
    return torch.cos(torch.arange(length) + 3.0 * row)


def both_ways(policy, settings, plain, question, replies, temperature=1.0):
    """Add the gradient of the same loss to both models. Returns the largest difference in log-probs."""
    prompt, found = encode(policy, settings, question), {}
    expected = [plain_logprobs(plain, prompt, e.ids, policy.family.placeholder_ids, temperature) for e in replies]
    total = sum((values * _coefficients(row, len(values))).sum() for row, values in enumerate(expected))
    if total.requires_grad:
        total.backward()

    def loss(scores):
        found.update(zip(scores.rows, scores.logprobs.detach().cpu(), strict=True))
        weights = torch.stack([_coefficients(row, scores.logprobs.shape[1]) for row in scores.rows])
        return (scores.logprobs * weights.to(policy.device)).sum()

    scoring.backward(policy, prompt, replies, loss, temperature)
    return max(float((found[row][: len(values)] - values.detach()).abs().max()) for row, values in enumerate(expected))


def gradient_error(policy, plain):
    """The worst relative L2 error over the trained tensors. A gradient near 0 is held to the others' size."""
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
    found = {name: weight.grad for name, weight in policy.model.named_parameters() if weight.grad is not None}
    assert expected and found.keys() == expected.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    return max(float((found[name].float().cpu() - g).norm() / max(g.norm(), floor)) for name, g in expected.items())
