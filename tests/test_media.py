"""Decoding: upright RGB pixels, and frames chosen and labelled by presentation time."""

import av
import numpy as np
import pytest
from PIL import Image

from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.media import load_media
from reelrl.media.load import _assumed_rate
from samples import clock_frames, encoded, noise, question, time_shown, write_video


def load(entry, *arguments, kind="video"):
    (medium,) = load_media(question(f"<{kind}>?", **{f"{kind}s": [entry]}), load_settings(arguments).data)
    return medium


def clock(path, times, **options):
    return str(write_video(path, clock_frames(times), times, **options))


def assert_true_times(medium, expected):
    assert medium.timestamps == pytest.approx(expected, abs=1e-3)
    assert [time_shown(frame) for frame in medium.frames] == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("keyframe_every", ["5", "250"])
def test_frames_are_spread_from_first_to_last(tmp_path, suffix, keyframe_every):
    path = clock(tmp_path / f"clip.{suffix}", [i / 10 for i in range(91)], g=keyframe_every)
    assert_true_times(load({"video": path, "nframes": 4}), [0, 3, 6, 9])


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    path = clock(tmp_path / "clip.mp4", [i / 30 for i in range(30)] + list(range(1, 10)))
    assert_true_times(load({"video": path, "nframes": 4}), [0, 3, 6, 9])
    assert_true_times(load({"video": path, "video_start": 5, "video_end": 7}), [5, 6, 7])


def test_times_count_from_the_first_frame(tmp_path):
    path = write_video(tmp_path / "late.mkv", clock_frames(range(4)), [100, 101, 102, 103])
    assert_true_times(load(path), [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("options", "arguments", "count"),
    [
        ({}, [], 20),
        ({}, ["data.video.fps=0.1"], 4),
        ({"fps": 1}, [], 10),
        ({"max_frames": 6}, [], 6),
        ({"nframes": 50}, ["data.video.max_frames=8"], 8),
        ({"nframes": 500}, ["data.video.max_frames=1000"], 100),
    ],
)
def test_frame_count(tmp_path, options, arguments, count):
    path = clock(tmp_path / "clip.mp4", [i / 10 for i in range(100)])
    assert len(load({"video": path, **options}, *arguments).frames) == count


def test_a_frame_list_without_its_rate_is_reported(caplog):
    _assumed_rate.cache_clear()
    assert load({"video": [encoded(noise(8, 8))] * 3}).timestamps == (0, 0.5, 1)
    assert "no sample_fps" in caplog.text


def test_frames_shrink_to_the_budget(tmp_path):
    path = write_video(tmp_path / "clip.mp4", [noise(128, 64)] * 2, [0, 1])
    assert load(path, "data.video.max_pixels=2048").frames[0].size == (64, 32)
    assert load(path).frames[0].size == (128, 64)


@pytest.mark.parametrize(("rotation", "size", "corner"), [(90, (32, 64), (4, 60)), (180, (64, 32), (60, 28))])
def test_rotated_video_is_upright(tmp_path, rotation, size, corner):
    frame = Image.new("RGB", (64, 32))
    frame.paste("red", (0, 0, 16, 16))
    upright = load(write_video(tmp_path / "phone.mp4", [frame] * 2, [0, 1], rotation=rotation)).frames[0]
    assert upright.size == size and upright.getpixel(corner)[0] > 200


def test_bad_videos_are_named_with_their_row(tmp_path):
    frames, times = [noise(64, 64, seed) for seed in range(60)], [i / 30 for i in range(60)]
    whole = write_video(tmp_path / "whole.mp4", frames, times, container_options={"movflags": "faststart"})
    (tmp_path / "cut.mp4").write_bytes(whole.read_bytes()[: whole.stat().st_size * 7 // 10])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video\n")
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        container.mux(stream.encode(sound) + stream.encode())
    for name, problem in {"cut": "cut short", "empty": "decoded", "text": "decoded", "sound": "no video"}.items():
        with pytest.raises(InputError, match=rf"test.parquet row 7: .*{name}.mp4 .*{problem}.*; replace"):
            load(tmp_path / f"{name}.mp4")
    with pytest.raises(InputError, match=r"64x64.*data.video.limit_pixels"):
        load(whole, "data.video.limit_pixels=4000")
    with pytest.raises(InputError, match=r"data.video.timeout_s"):
        load(whole, "data.video.timeout_s=1e-9")
    with pytest.raises(InputError, match="no frame from 5 to 7 s"):
        load({"video": str(whole), "video_start": 5, "video_end": 7})


def load_image(content, *arguments):
    return load({"bytes": content}, *arguments, kind="image").frames[0]


def test_images_look_as_in_a_viewer():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert load_image(encoded(noise(64, 32), "JPEG", exif=exif)).size == (32, 64)
    for mode in ("RGBA", "LA"):
        assert load_image(encoded(Image.new(mode, (4, 4)))).getpixel((0, 0)) == (255, 255, 255)
    ramp = Image.fromarray(np.linspace(0, 65535, 1024).astype(np.uint16)[None])
    assert len(np.unique(np.asarray(load_image(encoded(ramp))))) == 256


def test_bad_images_are_named_with_their_row():
    whole = encoded(noise(64, 64))
    for content, problem in ((b"<html>", "known image format"), (whole[:3000], "can't be decoded")):
        with pytest.raises(InputError, match=f"row 7: .*{problem}"):
            load_image(content)
    with pytest.raises(InputError, match=r"64x64.*data.image.limit_pixels"):
        load_image(whole, "data.image.limit_pixels=100")
