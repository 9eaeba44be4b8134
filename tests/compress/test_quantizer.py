"""The quantising codec, and codecs that act on one kind of token."""

import pytest
import torch

from reelrl.compress.quantizer import Quantizer, hadamard
from reelrl.config import load_settings
from reelrl.errors import InputError
from runs import train


def quantizer(width, *arguments):
    settings = load_settings([f"compress.activations.{argument}" for argument in arguments])
    return Quantizer(settings.compress.activations, width, torch.device("cpu"))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.fixture
def rows():
    return torch.randn(200, 576, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("bits", "limit"), [(2, 0.42), (4, 0.11), (8, 0.007)])
def test_what_is_restored_could_have_been_sent_in_the_counted_bytes(rows, bits, limit):
    codec = quantizer(576, f"bits={bits}")
    restored = codec.round_trip(rows)
    assert limit / 2 < error(restored, rows) < limit
    rotated, original = (each.view(-1, 64) @ hadamard(64) for each in (restored, rows))
    integers = rotated / (original.abs().amax(-1, keepdim=True) / 2 ** (bits - 1)).bfloat16() - 0.5
    torch.testing.assert_close(integers, integers.round(), atol=1e-3, rtol=0)
    assert len(integers.round().unique()) == 2**bits
    assert codec.bytes_per_token(2) == 576 * bits / 8 + 9 * 2


def test_the_rotation_saves_the_channels_beside_large_ones(rows):
    rows[:, ::64] *= 20
    step = rows.view(-1, 64).abs().amax(-1, keepdim=True) / 8
    unrotated = (((rows.view(-1, 64) / step).floor().clamp(-8, 7) + 0.5) * step).view_as(rows)
    assert error(quantizer(576).round_trip(rows), rows) < error(unrotated, rows) / 2


def test_the_gradient_is_quantised_too_at_any_width_and_scale(rows):
    codec, hidden, gradient = quantizer(100), rows[:, :100].clone().requires_grad_(), 1e-20 * rows[:, 100:200]
    gradient[0] = 0
    codec(0, hidden, None, 1).backward(gradient)
    assert torch.equal(hidden.grad, codec.round_trip(gradient)) and not hidden.grad[0].any()
    assert 0.01 < error(1e20 * hidden.grad, 1e20 * gradient) < 0.12
    assert codec.round_trip(rows[:, :100].bfloat16()).dtype == torch.bfloat16
    with pytest.raises(InputError, match="not a power of two"):
        quantizer(100, "tile=48")


def test_a_run_with_it_counts_its_bytes_and_stays_close_to_the_sampler(run_arguments):
    (line,) = train(run_arguments("run", "compress.activations.method=quantize", "train.steps=1"))
    assert line["activations/modelled_bytes"] / line["activations/modelled_bytes_dense"] == (32 / 2 + 2) / (32 * 4)
    assert 0.01 < line["activations/error/text"] < 0.12 and 1e-6 < line["rollout/kl"] < 0.02 and line["grad_norm"] > 0


@pytest.mark.slow
def test_tokens_of_the_other_kind_cross_whole(run_arguments):
    settings = ["compress.activations.method=powersgd", "compress.activations.rank=2", "train.steps=1"]
    (text,), (visual,), (both,) = (
        train(run_arguments(kind, *settings, f"compress.activations.tokens={kind}"))
        for kind in ("text", "visual", "all")
    )
    assert text["activations/error/visual"] == 0 < text["activations/error/text"]
    assert visual["activations/error/text"] == 0 < visual["activations/error/visual"]
    assert visual["logprob_gap/text"] < 1e-4 < visual["logprob_gap/image"]
    saved = [
        line["activations/modelled_bytes_dense"] - line["activations/modelled_bytes"] for line in (text, visual, both)
    ]
    assert saved[2] > max(saved[:2]) and min(saved) != 0
