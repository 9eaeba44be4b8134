"""What plain transformers gives: one whole sequence at a time, through the model's own forward pass."""

import random
from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from reelrl.batching.examples import Example
from reelrl.batching.micro_batch import LogprobOptions, split_by_example
from reelrl.media import load_media
from reelrl.models.families import load_family
from reelrl.models.source import ModelSource
from reelrl.trainer.runner import ModelRunner
from reelrl.types import Completion, Episode, Span


def load_plain(folder, policy):
    """A fresh copy of the model, with gradients on for the weights that the policy trains."""
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(folder, dtype=torch.float32)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in policy.trainable_weights())
    return model.eval()


def encode(policy, settings, question):
    return policy.family.encode(question, load_media(question, settings.data))


def random_replies(lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(20, 256), k=n) for n in lengths]


def episode(prompt, *parts, **fields):
    """An episode from lists of ids: a reply, an observation, a reply, and so on."""
    spans = [prompt]
    for ids in parts:
        spans.append(Span(spans[-1], tuple(ids)))
    return Episode(tuple(Completion(span, (0.0,) * len(span.tokens)) for span in spans[1::2]), **fields)


def examples(episodes):
    return [Example.of(each, (0, number)) for number, each in enumerate(episodes)]


def micro_batches(policy, settings, episodes, temperature=1.0):
    return ModelRunner(policy, settings).pack(examples(episodes), LogprobOptions(temperature)).micro_batches


def _by_episode(batches, values):
    return [own for _, own in sorted(split_by_example(batches, values), key=lambda pair: pair[0].index)]


def trainer_logprobs(policy, settings, episodes, temperature=1.0):
    """For each episode, the log-probs of its sampled tokens as the trainer computes them."""
    batches = micro_batches(policy, settings, episodes, temperature)
    return _by_episode(batches, ModelRunner(policy, settings).compute_logprobs(batches))


def sampled_logprobs(episode):
    return torch.tensor([value for completion in episode.completions for value in completion.logprobs])


def coefficients(number, length):
    """A different weight for each token of each episode, so that errors can't cancel."""
    return torch.cos(torch.arange(length) + 3.0 * number)


def backward(policy, settings, episodes, temperature=1.0):
    """Add the gradient of the log-probs, weighted by `coefficients`, and return each episode's log-probs."""
    batches, found = micro_batches(policy, settings, episodes, temperature), []
    for batch in batches:
        logprobs, _ = policy(batch)
        pairs = zip(batch.tree.examples, batch.lengths, strict=True)
        if logprobs.requires_grad:
            logprobs.backward(torch.cat([coefficients(example.index[1], n) for example, n in pairs]).to(policy.device))
        found.append(logprobs.detach())
    return _by_episode(batches, found)


def plain_inputs(family, prompt):
    return {"input_ids": torch.tensor([prompt.tokens]), **family.normalise(prompt.media.inputs if prompt.media else {})}


@cache
def _family_in(folder):
    return load_family(ModelSource(folder, Path(folder)))


def plain_logprobs(model, prompt, ids, blocked, temperature=1.0):
    inputs, reply = plain_inputs(_family_in(model.name_or_path), prompt), torch.tensor([list(ids)])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], dim=1)
    for key in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[key] = torch.cat([inputs[key], torch.zeros_like(reply)], dim=1)
    model.base_model.rope_deltas = None
    logits = model(**inputs, use_cache=False).logits[0, prompt.end - 1 : -1] / temperature
    logits = logits.index_fill(-1, torch.tensor(blocked, dtype=torch.long), -torch.inf)
    return logits.log_softmax(-1).gather(-1, reply.T)[:, 0]


def both_ways(policy, settings, plain, question, replies, temperature=1.0):
    """Add the gradient of the same loss to both models. Returns the largest difference in log-probs."""
    prompt = encode(policy, settings, question)
    return episodes_both_ways(policy, settings, plain, [episode(prompt, ids) for ids in replies], temperature)


def episodes_both_ways(policy, settings, plain, episodes, temperature=1.0):
    """Do the same for episodes of any prompts, whose observations are text."""
    expected = []
    for each in episodes:
        prompt, *later = each.spans
        ids = later[-1].all_tokens[prompt.end :]
        values = plain_logprobs(plain, prompt, ids, policy.family.blocked_ids, temperature)
        expected.append(torch.cat(values.split([len(span.tokens) for span in later])[::2]))
    total = sum((values * coefficients(number, len(values))).sum() for number, values in enumerate(expected))
    if total.requires_grad:
        total.backward()
    found = backward(policy, settings, episodes, temperature)
    return max(float((ours - theirs.detach()).abs().max()) for ours, theirs in zip(found, expected, strict=True))


def gradient_error(policy, plain):
    """The worst relative L2 error over the trained tensors. A gradient near 0 is held to the others' size."""
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
    found = {name: weight.grad for name, weight in policy.model.named_parameters() if weight.grad is not None}
    assert expected and found.keys() == expected.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    return max(float((found[name].float().cpu() - g).norm() / max(g.norm(), floor)) for name, g in expected.items())
