"""What the model is shown: whole media, true times, and the ids that its own processor would give."""

import json
import re
import shutil

import pytest
import torch

from oracle import encode, episode, plain_inputs, trainer_logprobs
from reelrl.engines.kv_cache import KVCache
from reelrl.engines.prefill import Prefix, prefill
from reelrl.errors import InputError
from reelrl.rollout.encoding import Encoder
from samples import clock_frames, encoded, noise, question, write_video
from tiny import FAMILIES


def shown(policy, prompt):
    return policy.family.tokenizer.decode(prompt.tokens)


@pytest.fixture(scope="module")
def ten_seconds(tmp_path_factory):
    """Frames 0, 90, 180 and 270 of 10 s at 30 fps, as a file and as a frame list."""
    times = [i / 30 for i in range(300)]
    path = write_video(tmp_path_factory.mktemp("clock") / "clip.mp4", clock_frames(times), times)
    frames = [{"bytes": encoded(frame)} for frame in clock_frames([0, 3, 6, 9])]
    entries = {"video": str(path), "nframes": 4, "video_end": 9}, {"video": frames, "sample_fps": 1 / 3}
    return [question("<video>When?", videos=[entry]) for entry in entries]


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("qwen3_vl", r"<([\d.]+) seconds>", ["1.5", "7.5"]),
        ("qwen3_5", r"<([\d.]+) seconds>", ["1.5", "7.5"]),
        ("smolvlm", r"Frame from ([\d.]+)s", ["0", "3", "6", "9"]),
        ("llava", r"Frame from ([\d.]+)s", ["0", "3", "6", "9"]),
    ],
)
def test_true_times_reach_the_prompt(make_policy, ten_seconds, name, pattern, expected):
    policy, settings = make_policy(name)
    for asked in ten_seconds:
        assert re.findall(pattern, shown(policy, encode(policy, settings, asked))) == expected


def test_true_times_reach_qwen25s_positions(make_policy, ten_seconds):
    policy, settings = make_policy("qwen2_5_vl")
    for asked in ten_seconds:
        media = encode(policy, settings, asked).media
        inputs = media.inputs
        assert inputs["second_per_grid_ts"].tolist() == pytest.approx([6])
        first, second = media.positions[0][inputs["mm_token_type_ids"][0] == 2].unique()
        assert second - first == 6 * policy.model.config.vision_config.tokens_per_second


@pytest.mark.parametrize("name", FAMILIES[1:])
def test_clips_of_different_lengths_share_a_prompt(make_policy, questions, name):
    policy, settings = make_policy(name)
    assert encode(policy, settings, questions["both"]).media.inputs["video_grid_thw"][:, 0].tolist() == [4, 2]


@pytest.mark.parametrize("count", [1, 3, 31])
@pytest.mark.parametrize("name", FAMILIES[1:])
def test_an_odd_frame_is_paired_with_itself(make_policy, tmp_path, name, count):
    policy, settings = make_policy(name, "data.video.max_frames=32")
    times = [i / 10 for i in range(count)]
    path = write_video(tmp_path / "clip.mp4", clock_frames(times), times)
    prompt = encode(policy, settings, question("<video>", videos=[{"video": str(path), "nframes": 32}]))
    assert prompt.media.inputs["video_grid_thw"][0, 0] == (count + 1) // 2
    assert prefill(policy, KVCache(prompt.end, 1), Prefix(), prompt).last_hidden.isfinite().all()


@pytest.mark.parametrize("name", [*FAMILIES, "llava", "gemma3"])
def test_every_family_takes_extreme_shapes(make_policy, name):
    policy, settings = make_policy(name)
    shapes = [{"bytes": encoded(noise(*size))} for size in ((2048, 9), (1, 3000), (1, 1), (5, 3))]
    squeezed = {"bytes": encoded(noise(64, 64)), "resized_width": 900, "resized_height": 2}
    asked = [question("<image>", [image]) for image in (*shapes, squeezed)]
    asked += [question("<video>", videos=[{"video": [frame] * 2, "sample_fps": 1}]) for frame in shapes]
    for each in asked:
        assert trainer_logprobs(policy, settings, [episode(encode(policy, settings, each), [30])])[0].isfinite().all()


@pytest.mark.parametrize("name", [*FAMILIES, "llava", "gemma3"])
def test_an_image_is_encoded_as_by_the_models_own_processor(make_policy, name):
    policy, settings = make_policy(name, "data.image.max_pixels=1000000")
    image = noise(256, 128) if name == "smolvlm" else noise(448, 224)
    content = [{"type": "text", "text": "看 "}, {"type": "image", "image": image}, {"type": "text", "text": "?"}]
    expected = policy.family.processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    inputs = plain_inputs(policy.family, encode(policy, settings, question("看 <image>?", [image])))
    for key in ("input_ids", "pixel_values"):
        torch.testing.assert_close(inputs[key], expected[key])


@pytest.mark.parametrize(("pixels", "tiles", "side"), [(32 * 32, 1, 32), (64 * 64, 1, 64), (128 * 128, 5, 64)])
def test_smolvlms_tiles_follow_the_pixel_budget(make_policy, pixels, tiles, side):
    policy, settings = make_policy("smolvlm", f"data.image.max_pixels={pixels}")
    prompt = encode(policy, settings, question("<image>", [noise(256, 256)]))
    assert prompt.media.inputs["pixel_values"].shape == (1, tiles, 3, side, side)
    assert prompt.tokens.count(policy.family.placeholder_ids[0]) == tiles * (side // 16) ** 2


def test_a_prompt_is_refused_rather_than_cut(make_policy):
    policy, settings = make_policy(
        "qwen2_5_vl", "rollout.context=60", "rollout.overlong=stop", "data.image.max_pixels=50176"
    )
    with pytest.raises(InputError, match=r"test.parquet row 7: its \d+ prompt tokens .* context of 60; lower data.im"):
        Encoder(policy.family, [], settings).encode_prompts([question("x" * 20 + "<image>", [noise(224, 224)])], 4)


@pytest.mark.parametrize(("name", "with_image"), [("smolvlm", False), ("qwen3_vl", False), ("qwen2_5_vl", True)])
def test_a_placeholder_written_in_a_row_is_refused(make_policy, name, with_image):
    policy, settings = make_policy(name)
    token = policy.family.tokenizer.decode(policy.family.placeholder_ids[-1:])
    asked = question(f"<image> What is {token}?", [noise(64, 64)]) if with_image else question(f"What is {token}?")
    with pytest.raises(InputError, match=f"row 7: .*{re.escape(token)}"):
        encode(policy, settings, asked)


def test_a_text_model_refuses_media(make_policy, questions):
    with pytest.raises(InputError, match="row 7 has media, and the model reads only text"):
        encode(*make_policy("llama"), questions["image"])


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "can't be used"),
        (lambda folder: (folder / "config.json").write_text(json.dumps({"model_type": "t5"})), "decoder-only"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors does not exist"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"x" * 99), "does not load"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
    ],
)
def test_a_damaged_model_folder_is_named(make_policy, model_folder, tmp_path, damage, problem):
    damage(folder := shutil.copytree(model_folder("llama"), tmp_path / "model"))
    with pytest.raises(InputError, match=f"model.path: .*{problem}"):
        make_policy(folder)
