"""Pixels are bytes until the tower, which takes a long video in pieces and never makes the host wait."""

import copy

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import tiny
from oracle import encode
from reelrl.models.families import family_class, qwen_tower, smolvlm
from reelrl.types import Medium
from samples import encoded, noise, question

CPU, META = torch.device("cpu"), torch.device("meta")


def without_weights(name, attention="sdpa"):
    config = tiny.configure(name)[0]
    family = family_class(config)(config, None)
    with META:
        return family, family.auto_class.from_config(copy.deepcopy(config), attn_implementation=attention).eval()


@pytest.mark.parametrize("options", [{}, {"do_rescale": False}, {"do_normalize": False}, {"image_std": 0.3}])
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_normalised_bytes_are_the_processors_floats_bit_for_bit(monkeypatch, name, options):
    config, processor = tiny.configure(name)
    for kind, mean in (("image", [0.48, 0.45, 0.4]), ("video", [0.1, 0.2, 0.7])):
        vars(getattr(processor, f"{kind}_processor")).update({"image_mean": mean} | options)
    family, frames = family_class(config)(config, processor), tuple(noise(130, 70, seed) for seed in range(3))
    media = [Medium("image", frames[:1], (), 56**2, 128**2), Medium("video", frames, (0.0, 1.0, 2.0), 56**2, 128**2)]
    asked = question("<image><video>", [frames[0]], [{"video": [{"bytes": encoded(frames[0])}], "sample_fps": 1}])
    kept = family.encode(asked, media).media.inputs
    monkeypatch.setattr(f"{type(family).__module__}.AS_BYTES", {})
    expected, found = family.encode(asked, media).media.inputs, family.normalise(kept)
    for key in family.pixel_keys:
        assert kept[key].dtype == torch.uint8 and len(np.unique(kept[key])) > 200
        assert expected[key].dtype == torch.float32 and torch.equal(found[key], expected[key])
        assert family.normalise(expected)[key] is expected[key]  # as an older checkpoint holds them


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_the_pieces_give_the_features_and_gradients_of_one_call(make_policy, questions, monkeypatch, name):
    policy, settings = make_policy(name, "model.freeze_vision=false")
    family, base, inputs = (
        policy.family,
        policy.model.base_model,
        encode(policy, settings, questions["both"]).media.inputs,
    )
    floats, weights = family.normalise(inputs), list(policy.trainable_weights().values())

    def values_and_gradients(outputs):
        fields = [[own.pooler_output, *own.get("deepstack_features", ())] for own in outputs]
        values = torch.cat([part for own in fields for field in own for part in field])
        return values, torch.autograd.grad(values.cos().sum(), weights, materialize_grads=True)

    whole = [
        getattr(base, f"get_{kind}_features")(floats[key], floats.get(f"{kind}_grid_thw"), return_dict=True)
        for key, kind in family.pixel_keys.items()
    ]
    for module in (qwen_tower, smolvlm):
        monkeypatch.setattr(module, "PIECE_PATCHES", 192 if name == "smolvlm" else 64)
    pieces = list(family.features(policy.model, inputs, CPU).values())
    assert 1 < len(pieces[-1].pooler_output) < (17 if name == "smolvlm" else 6)  # several pieces of several frames
    torch.testing.assert_close(values_and_gradients(pieces), values_and_gradients(whole), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_blank_prompt_runs_through_the_tower_on_meta_tensors(name, attention):
    family, model = without_weights(name, attention)
    prompt = family.blank_prompt(500, 64**2)
    placeholders = sum(token in family.placeholder_ids for token in prompt.tokens)
    (pixels,) = (tensor for key, tensor in prompt.media.inputs.items() if key in family.pixel_keys)
    assert len(prompt.tokens) == 500 and placeholders > 150 and prompt.tokens[-1] not in family.blocked_ids
    assert pixels.dtype == torch.uint8 and pixels.untyped_storage().nbytes() == 1
    (output,) = family.features(model, prompt.media.inputs, META).values()
    assert sum(map(len, output.pooler_output)) == placeholders and all(leaf.is_meta for leaf in tree_leaves(output))
    if name != "smolvlm":
        assert prompt.media.positions.shape == (3, 500) and prompt.next_position == prompt.media.positions.max() + 1


@pytest.mark.parametrize(("name", "tokens"), [("llama", 500), ("llava", 500), ("qwen3_vl", 9), ("smolvlm", 9)])
def test_a_blank_prompt_is_text_where_it_can_show_no_frame(name, tokens):
    family, _ = without_weights(name)
    prompt = family.blank_prompt(tokens, 64**2)
    assert len(prompt.tokens) == tokens and not prompt.media and set(prompt.tokens).isdisjoint(family.placeholder_ids)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_a_long_video_takes_one_attention_call_for_each_layer_and_piece(monkeypatch, name):
    family, model = without_weights(name)
    shapes, attend = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, *rest, **options: shapes.append(query.shape) or attend(query, *rest, **options),
    )
    family.features(model, family.blank_prompt(10_000, 512**2).media.inputs, META)
    assert [(frames, patches) for frames, _, patches, _ in shapes] == [(16, 1024)] * 4 + [(5, 1024)] * 2
