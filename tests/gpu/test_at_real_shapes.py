"""Qwen3-VL's and Qwen3.5's real shapes, on prompts of over 1,000 tokens, where attention kernels split the keys.

These are the most telling tests, in that order. The file's name makes pytest run it first.
"""

from functools import cache

import pytest

import real_shapes
from oracle import random_replies
from runs import outcome, train
from same_precision import errors_against_plain
from samples import noise, noise_video, question, row, write_rows

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", real_shapes.FAMILIES)]

MEDIA = ["data.image.max_pixels=1048576", "data.video.max_pixels=65536", "data.video.max_frames=32"]


@pytest.fixture(scope="module")
def real_model(tmp_path_factory, device):
    """Return a function from a family's name to its model's folder."""

    @cache
    def build(name):
        print(real_shapes.build(name, folder := tmp_path_factory.mktemp(name), device))
        return folder

    return build


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return noise_video(tmp_path_factory.mktemp("video") / "clip.mp4", 32, (256, 256))


@pytest.fixture
def job(real_model, video, device, name, scratch):
    """Return a function that trains in a named folder, on one image and one video in each step."""
    rows = [row("<image>What is this?", [noise(1024, 1024)]), row("<video>What happens?", videos=[video])]
    common = [
        f"model.path={real_model(name)}",
        f"model.device={device}",
        "model.dtype=bfloat16",
        "model.activation_checkpointing=true",
        f"data.train={write_rows(scratch / 'rows.parquet', rows)}",
        *MEDIA,
        "reward.function=toy_rewards:letters",
        "reward.workers=1",
        "rollout.samples=4",
        "rollout.max_new_tokens=48",
        "train.prompts_per_step=2",
        "train.lr=1e-4",
        "run.skip_checks=[release, versions, disk]",
    ]

    def run(folder, *settings):
        history = train([*common, f"run.dir={scratch / folder}", *settings])
        assert all(step["prompt_length"] > 1000 and step["grad_norm"] > 0 for step in history)
        return history

    return run


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("float32", 1e-3)])
def test_shared_prefix_matches_plain_transformers(make_policy, real_model, video, device, name, dtype, tolerance):
    """All but the embedding table is trained: two float32 copies of its gradient would crowd the GPU."""
    arguments = [f"model.device={device}", f"model.dtype={dtype}", "model.activation_checkpointing=true", *MEDIA]
    arguments += ["model.freeze_vision=false", "model.trainable=^(?!.*embed_tokens)"]
    policy, settings = make_policy(real_model(name), *arguments)
    asked = question("<video> then <image> Compare.", [noise(256, 384)], [video])
    errors = errors_against_plain(policy, settings, device, [asked], random_replies([1, 70, 300]))
    assert errors.keys > 1300
    assert errors.logprobs < tolerance and errors.gradients < tolerance


def test_the_sampler_agrees_with_the_trainer_before_and_after_a_full_update(job):
    history = job("run", "train.steps=2", "train.save_freq=0")
    gaps = [step[f"logprob_gap/{modality}"] for step in history for modality in ("image", "video")]
    print("log-prob gaps:", *(f"{gap:.1e}" for gap in gaps))
    assert len(gaps) == 4 and all(gap < 0.25 for gap in gaps)


def test_resume_is_bit_exact(job, scratch):
    """Only attention's weights are trained, because a checkpoint of all would take up to 35 GB."""
    for folder, steps in (("unbroken", 2), ("run", 1), ("run", 2)):
        job(
            folder,
            f"train.steps={steps}",
            "model.trainable=attn",
            "train.keep_checkpoints=1",
            "train.deterministic=true",
        )
    (metrics, files), (expected_metrics, expected_files) = outcome(scratch / "run"), outcome(scratch / "unbroken")
    assert metrics == expected_metrics
    # By name, or pytest would try to show a diff of gigabytes.
    different = [key for key in files | expected_files if files.get(key) != expected_files.get(key)]
    assert not different
