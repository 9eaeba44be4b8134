"""The tiled output layer gives the log-probs, entropies and gradients of whole logits, and holds only a tile."""

from types import SimpleNamespace

import pytest
import torch

from reelrl.batching.micro_batch import LogprobOptions
from reelrl.models import head as module
from reelrl.models.head import Head


def make_head(vocabulary, width, chunk, bias=False, dtype=torch.float32, **config):
    torch.manual_seed(0)
    layer = torch.nn.Linear(width, vocabulary, bias=bias, dtype=dtype)
    text = SimpleNamespace(vocab_size=vocabulary, **config)
    model = SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: text), get_output_embeddings=lambda: layer)
    return Head(model, [0, *range(vocabulary - 30, vocabulary)], chunk, torch.device("cpu")), layer


def whole(head, hidden, labels, options):
    logprobs = head.distribution(head.logits(hidden), options.temperature, options.block_placeholders)
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    return torch.stack([logprobs.gather(1, labels[:, None])[:, 0], *[entropy] * options.with_entropy], 1)


@pytest.mark.parametrize("tile", [1, 90, 2000, 10**6], ids="tiles of {}".format)
@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize(
    ("options", "layer_options"),
    [
        (LogprobOptions(), {}),
        (LogprobOptions(0.7, with_entropy=True), {"bias": True, "logit_scale": 0.5}),
        (LogprobOptions(1.3, with_entropy=True), {"final_logit_softcapping": 2.0, "logits_scaling": 0.5}),
        (LogprobOptions(block_placeholders=False), {"final_logit_softcapping": 2.0}),
    ],
)
def test_tiles_equal_whole_logits(monkeypatch, tile, tokens, options, layer_options):
    monkeypatch.setattr(module, "CHUNK_VOCABULARY", 1)
    tokens = min(tokens, 2 * tile)
    head, layer = make_head(101, 8, tile, **layer_options)
    hidden, labels = (3 * torch.randn(tokens, 8)).requires_grad_(), torch.randint(1, 70, (tokens,))
    weights, found = torch.randn(tokens, 1 + options.with_entropy), []
    for scores in (head.score(hidden, labels, options), whole(head, hidden, labels, options)):
        found.append((scores, *torch.autograd.grad((scores * weights).sum(), [hidden, *layer.parameters()])))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-5)


def test_in_bfloat16_many_tiles_are_as_exact_as_one(monkeypatch):
    monkeypatch.setattr(module, "CHUNK_VOCABULARY", 1)
    torch.manual_seed(1)
    hidden, labels = torch.randn(8192, 16).bfloat16(), torch.randint(1, 30, (8192,))

    def gradient(tile, dtype):
        head, layer = make_head(64, 16, tile, dtype=torch.bfloat16)
        layer.to(dtype)
        head.score(hidden.to(dtype), labels, LogprobOptions()).sum().backward()
        return layer.weight.grad.float()

    exact = gradient(10**6, torch.float32)
    one, many = ((gradient(tile, torch.bfloat16) - exact).norm() / exact.norm() for tile in (10**6, 1024))
    assert many < 1.5 * one < 0.005


@pytest.mark.parametrize("vocabulary", [5_000, 50_000])
def test_memory_does_not_grow_with_the_vocabulary(vocabulary):
    head, layer = make_head(vocabulary, 2, chunk=1)
    hidden, labels = torch.randn(300, 2, requires_grad=True), torch.randint(1, 70, (300,))
    with torch.profiler.profile(profile_memory=True) as profile:
        head.score(hidden, labels, LogprobOptions(with_entropy=True)).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert largest <= max(4 * module.CHUNK_VOCABULARY, layer.weight.nbytes) < 300 * vocabulary
