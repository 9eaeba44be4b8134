"""Work that is done once, or ahead of time, gives what doing it again would."""

import gc

import pytest
import torch

from oracle import sampled_logprobs
from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.data.stream import Stream
from reelrl.engines import prefix_cache
from reelrl.engines.base import SamplingParams
from reelrl.models.features import ENTRY_BYTES, FeatureCache
from reelrl.rollout import loading
from reelrl.types import EncodedMedia
from runs import outcome, train
from scripted import run_group


@pytest.mark.slow
def test_a_frozen_tower_runs_once_for_each_medium_and_the_run_is_the_same(run_arguments, tmp_path, monkeypatch):
    from reelrl.models.families.qwen import Qwen3VL

    calls, features = [], Qwen3VL.features
    monkeypatch.setattr(Qwen3VL, "features", lambda *given: calls.append(bool(given[2])) or features(*given))
    train(run_arguments("kept", "train.steps=6"))
    kept = sum(calls)
    train(run_arguments("again", "train.steps=6", "model.feature_cache_mb=0"))
    assert 0 < kept <= (sum(calls) - kept) / 2 and outcome(tmp_path / "kept") == outcome(tmp_path / "again")


def test_the_cache_keeps_to_its_budget_and_holds_the_rest_only_while_it_is_in_use():
    cache = FeatureCache(2 * (ENTRY_BYTES + 4))

    def look_up(media):
        return [cache.get(own, lambda: {"image": torch.rand(1)}) for own in media]

    media = [EncodedMedia(digest, (), 1) for digest in (b"a", b"b", b"c")]
    first, second = look_up(media), look_up(media)
    assert all(a is b for a, b in zip(first, second, strict=True)) and first[0] is not first[1]
    del media
    gc.collect()
    later = look_up([EncodedMedia(digest, (), 1) for digest in (b"a", b"b", b"c")])
    assert [a is b for a, b in zip(first, later, strict=True)] == [True, True, False]


def test_features_in_use_keep_to_a_budget_too_and_the_newest_always_stays(monkeypatch):
    monkeypatch.setattr("reelrl.models.features.MIN_IN_USE_BYTES", 2 * (ENTRY_BYTES + 4))
    cache, computed, media = FeatureCache(0), [], {key: EncodedMedia(key.encode(), (), 1) for key in "abcL"}
    for key in "ababcbcaLLa":
        cache.get(media[key], lambda key=key: computed.append(key) or {"image": torch.rand(9999 if key == "L" else 1)})
    assert "".join(computed) == "abcaLa"


def test_media_are_told_apart_by_their_pixels_and_shapes(make_policy):
    family, flat = make_policy("smolvlm")[0].family, torch.zeros(4)
    inputs = [{"input_ids": torch.ones(1, 2).long(), "pixel_values": own} for own in (flat, flat.view(2, 2), flat + 1)]
    assert len({family.make_span(None, own) for own in inputs * 2}) == 3


def test_a_peek_moves_nothing(mixed_shard):
    settings = load_settings([f"data.train={mixed_shard}"]).data
    plain, peeked = (Stream(Dataset(settings, "train"), settings, 0) for _ in range(2))
    for count in (3, 1, 11, 2):
        ahead = peeked.peek(5)
        assert peeked.position == plain.position
        assert (taken := peeked.take(count)) == plain.take(count) and taken[:5] == ahead[:count]


@pytest.mark.parametrize(("job", "steps"), [("train", 1), ("train", 2), ("sft", 2)])
def test_the_next_steps_media_are_decoded_ahead_and_only_once(run_arguments, monkeypatch, job, steps):
    loads, load, expect, expected = [], loading.load_media, loading.MediaLoader.prefetch, []
    monkeypatch.setattr(loading, "load_media", lambda q, *rest: loads.append(q) or load(q, *rest))
    monkeypatch.setattr(loading.MediaLoader, "prefetch", lambda *given: expected.extend(given[1]) or expect(*given))
    train(run_arguments("run", f"train.steps={steps}"), job)
    assert len(expected) == 4 * (steps - 1)
    assert all(sum(loaded is question for loaded in loads) == 1 for question in expected if question.media)
    assert steps == 1 or any(question.media for question in expected)


def test_the_setting_for_activation_reuse_is_still_accepted():
    assert load_settings(["train.reuse_mb=500"]).train.reuse_mb == 500


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_5"])
def test_each_token_of_an_episode_is_run_once(make_policy, questions, monkeypatch, name):
    tools = ["rollout.max_turns=4", "tools.describe=false", "tools.unit=thousandths"]
    lengths, prefill, found = [], prefix_cache.prefill, []

    def counting(policy, cache, past, context):
        lengths.append(context.end - past.length if context.parent else 0)
        return prefill(policy, cache, past, context)

    monkeypatch.setattr(prefix_cache, "prefill", counting)
    for budget in (65536, 1):
        policy, settings = make_policy(f"{name}+tools", *tools, f"rollout.batch_tokens={budget}")
        group = run_group(policy, settings, questions["both"], samples=6, params=SamplingParams(8))
        found.append((group.episodes, sum(lengths)))
        lengths.clear()
    (cached, once), (again, repeated) = found
    observations = {span for each in cached for span in each.spans[2::2]}
    assert repeated > once == sum(1 + len(span.tokens) for span in observations)  # and each reply's last token
    for ours, theirs in zip(cached, again, strict=True):
        assert ours.spans == theirs.spans
        torch.testing.assert_close(sampled_logprobs(ours), sampled_logprobs(theirs), atol=1e-4, rtol=0)
