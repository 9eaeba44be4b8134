"""Test that video frames look as a player shows them, and are chosen and labelled by presentation time."""

import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import count

import av
import numpy as np
import pytest
from av.stream import Disposition
from PIL import Image, ImageOps

from reelrl.config.schema import VideoSettings
from reelrl.errors import InputError
from reelrl.media import container, video
from reelrl.media.load import _assumed_rate
from reelrl.media.probe import VideoInfo, probe_video
from samples import clock_frames, encoded, load_medium, noise, on_own_thread, time_shown, write_video

TENTHS = [i / 10 for i in range(91)]
VARIABLE = [i / 30 for i in range(30)] + list(range(1, 10))
QUIET_X265 = {"x265-params": "log-level=none"}


def load(entry, *arguments):
    options = dict(entry) if isinstance(entry, dict) else {"video": entry}
    return load_medium("video", options.pop("video"), *arguments, **options)


def probe(path, **settings):
    return probe_video(path, VideoSettings(**settings))


@on_own_thread
def write(path, frames, codec="libx264", options=None, rate=10, prepare=None, **tags):
    """Write frames at a constant rate. `tags` are set on the stream, which `prepare` may change further."""
    frames = [av.VideoFrame.from_image(frame) if isinstance(frame, Image.Image) else frame for frame in frames]
    with av.open(str(path), "w") as output:
        stream = output.add_stream(codec, rate, options, width=frames[0].width, height=frames[0].height, **tags)
        if prepare:
            prepare(stream)
        for i, frame in enumerate(frames):
            frame.pts, frame.time_base = i, Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def remux(source, path, shift_s=0, drop=0):
    """Trim as `ffmpeg -c copy` does. In an MP4, an edit list hides the frames that come before zero."""
    with av.open(str(source)) as original, av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(original.streams.video[0])
        for packet in [packet for packet in original.demux() if packet.size][drop:]:
            shift = round(shift_s / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
            output.mux(packet)
    return path


def add_sound(output):
    stream = output.add_stream("aac", 8000, layout="mono")
    sound = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
    sound.sample_rate = 8000
    return stream.encode(sound) + stream.encode()


def moving(count, size=(64, 64)):
    ground = noise(size[0] // 4 + count, size[1] // 4).resize((size[0] + 4 * count, size[1]))
    return [ground.crop((i, 0, i + size[0], size[1])) for i in range(count)]


def centre(frame):
    return frame.getpixel((frame.width // 2, frame.height // 2))


def clock(path, times, **options):
    return write_video(path, clock_frames(times), times, **options)


def assert_true_times(medium, expected):
    assert medium.timestamps == pytest.approx(expected, abs=1e-3)
    assert [time_shown(frame) for frame in medium.frames] == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("keyframe_every", ["5", "250"])
def test_frames_are_spread_from_first_to_last(tmp_path, suffix, keyframe_every):
    path = clock(tmp_path / f"clip.{suffix}", TENTHS, g=keyframe_every)
    assert_true_times(load({"video": path, "nframes": 4}), [0, 3, 6, 9])


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    path = clock(tmp_path / "clip.mp4", VARIABLE)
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


@pytest.mark.parametrize("frames", [1, 3, 31])
def test_the_count_is_capped_to_a_short_clip(tmp_path, frames):
    assert_true_times(load({"video": clock(tmp_path / "clip.mp4", TENTHS[:frames]), "nframes": 32}), TENTHS[:frames])


@pytest.mark.parametrize(("start", "end", "shown"), [(1.2, 1.3, 1), (1.9, 1.9, 1), (3.5, 9, 3)])
def test_a_span_within_one_frame_shows_that_frame(tmp_path, start, end, shown):
    path = clock(tmp_path / "clip.mp4", range(4))
    assert_true_times(load({"video": path, "video_start": start, "video_end": end}), [shown])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("av1.mp4", "libsvtav1", {"preset": "12"}),
        ("vp9.webm", "libvpx-vp9", {}),
        ("vp8.webm", "libvpx", {}),
        ("hevc.mov", "libx265", QUIET_X265),
        ("h264.flv", "libx264", {}),
        ("h264.avi", "libx264", {"x264-params": "bframes=3:b-adapt=0"}),
        ("mpeg4.avi", "mpeg4", {}),
        ("mpeg4-b.avi", "mpeg4", {"bf": "2"}),
        ("mpeg2.mpg", "mpeg2video", {"bf": "2"}),
        ("wmv2.wmv", "wmv2", {}),
        ("raw.h264", "libx264", {}),
        ("raw.hevc", "libx265", QUIET_X265),
    ],
)
def test_any_codec_and_container_under_any_name(tmp_path, name, codec, options):
    path = write(tmp_path / name, clock_frames(TENTHS[:31]), codec, options).rename(tmp_path / "clip.jpg")
    for source in (path, path.read_bytes()):
        assert_true_times(load({"video": source, "nframes": 4}), [0, 1, 2, 3])
    assert probe(path) == VideoInfo(pytest.approx(3.1), pytest.approx(10), 31, 64, 64, name_of_codec(name), None)


def name_of_codec(name):
    stem, suffix = name.split(".")
    return {"raw": suffix, "mpeg4-b": "mpeg4", "mpeg2": "mpeg2video"}.get(stem, stem)


def test_a_stream_without_times_or_rate_plays_at_25(tmp_path):
    frames = [encoded(frame, "JPEG") for frame in clock_frames([0, 0.04, 0.08])]
    assert_true_times(load(b"".join(frames)), [0, 0.04, 0.08])


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_is_a_video(kind):
    first, *rest = [frame.convert("RGBA") for frame in clock_frames([0, 0.5, 2, 3])]
    for frame in (first, *rest):
        frame.putpixel((0, 0), (0, 0, 0, 0))
    content = encoded(first, kind, save_all=True, append_images=rest, duration=[500, 1500, 1000, 2000], lossless=True)
    medium = load(content)
    assert_true_times(medium, [0, 0.5, 2, 3])
    assert {frame.getpixel((0, 0)) for frame in medium.frames} == {(255, 255, 255)}
    assert (probe(content).frames, probe(content).duration) == (4, 5)


def test_an_edit_list_hides_frames(tmp_path):
    path = remux(clock(tmp_path / "whole.mp4", TENTHS), tmp_path / "trimmed.mp4", shift_s=-3)
    medium = load({"video": path, "nframes": 3})
    assert medium.timestamps == (0, 3, 6) and probe(path).frames == 61
    assert [time_shown(frame) for frame in medium.frames] == pytest.approx([3, 6, 9], abs=0.15)


def test_a_recording_may_start_late_and_between_keyframes(tmp_path):
    whole = clock(tmp_path / "whole.ts", TENTHS, **{"x264-params": "keyint=10:scenecut=0"})
    path = remux(whole, tmp_path / "late.ts", shift_s=5000, drop=4)
    medium = load({"video": path, "nframes": 3})
    assert medium.timestamps == (0, 4, 8) and probe(path).damage is None
    assert [time_shown(frame) for frame in medium.frames] == pytest.approx([1, 5, 9], abs=0.15)


@pytest.mark.parametrize("suffix", ["h264", "ts"])
def test_the_size_and_the_clock_may_change_mid_stream(tmp_path, suffix):
    parts = [
        write(tmp_path / f"{colour}.{suffix}", [Image.new("RGB", size, colour)] * 3).read_bytes()
        for colour, size in (("red", (64, 64)), ("blue", (128, 64)))
    ]
    medium = load({"video": b"".join(parts), "nframes": 6})
    assert medium.timestamps == pytest.approx(TENTHS[:6]) and {frame.size for frame in medium.frames} == {(128, 64)}
    assert [int(np.argmax(centre(frame))) for frame in medium.frames] == [0, 0, 0, 2, 2, 2]
    assert medium.frames[0].getpixel((8, 32)) == (255, 255, 255)
    with pytest.raises(InputError, match=r"128x64.*data.video.limit_pixels"):
        load(b"".join(parts), "data.video.limit_pixels=5000")


def test_a_frame_list_of_mixed_sizes_keeps_each_shape():
    sizes = [(32, 64), (128, 64), (64, 32)]
    frames = load({"video": [encoded(Image.new("RGB", size, "red")) for size in sizes], "sample_fps": 1}).frames
    assert [ImageOps.invert(frame).getbbox() for frame in frames] == [(48, 0, 80, 64), (0, 0, 128, 64), (0, 0, 128, 64)]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_display_matrix_is_applied(tmp_path, degrees, mirrored):
    frame = Image.new("RGB", (64, 32))
    frame.paste("red", (0, 0, 16, 16))
    path = write(tmp_path / "phone.mp4", [frame] * 2, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    expected = frame.rotate(degrees, expand=True)
    expected = ImageOps.mirror(expected) if mirrored else expected
    assert np.abs(np.asarray(load(path).frames[0], int) - expected).mean() < 5
    assert (probe(path).width, probe(path).height) == expected.size


@pytest.mark.parametrize(("degrees", "size"), [(0, (128, 48)), (90, (48, 128))])
def test_pixels_are_made_square(tmp_path, degrees, size):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    path = write(tmp_path / "dvd.mp4", [noise(64, 48)] * 2, prepare=prepare)
    assert load(path).frames[0].size == (probe(path).width, probe(path).height) == size


def flat(path, rgb, matrix, tag, size=(64, 64), pix_fmt="yuv420p", color_range=1, **tags):
    """Write one colour, given from 0 to 1, converted with `matrix` and tagged with FFmpeg's number `tag`."""
    pixels = np.full((size[1], size[0], 3), np.array(rgb) * 65535).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(pixels, "rgb48le")
    frame = frame.reformat(format=pix_fmt, dst_colorspace=matrix, dst_color_range=color_range)
    return write(path, [frame], options={"qp": "1"}, pix_fmt=pix_fmt, colorspace=tag, color_range=color_range, **tags)


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize(("matrix", "tag"), [("ITU601", 6), ("ITU709", 1), ("BT2020", 9)])
def test_the_colour_matrix_and_range_are_honoured(tmp_path, matrix, tag, color_range, pix_fmt):
    path = flat(tmp_path / "clip.mp4", np.array([30, 200, 60]) / 255, matrix, tag, (64, 64), pix_fmt, color_range)
    assert centre(load(path).frames[0]) == pytest.approx((30, 200, 60), abs=3)


@pytest.mark.parametrize(("size", "matrix"), [((640, 480), "ITU601"), ((1280, 720), "ITU709")])
def test_an_untagged_matrix_goes_by_the_size(tmp_path, size, matrix):
    path = flat(tmp_path / "clip.mp4", np.array([30, 200, 60]) / 255, matrix, 2, size)
    assert centre(load(path).frames[0]) == pytest.approx((30, 200, 60), abs=3)


@pytest.mark.parametrize(("transfer", "grey", "white", "peak"), [(16, 0.38, 0.58, 0.75), (18, 0.38, 0.75, 1)])
def test_hdr_is_neither_washed_out_nor_clipped(tmp_path, transfer, grey, white, peak):
    """Check PQ and HLG at ITU-R BT.2408's levels for a grey card and for white, and at 1000 nits."""

    def shown(*rgb):
        tags = {"color_trc": transfer, "color_primaries": 9, "pix_fmt": "yuv420p10le"}
        return centre(load(flat(tmp_path / "hdr.mp4", rgb, "BT2020", 9, **tags)).frames[0])

    assert shown(grey, grey, grey) == pytest.approx((101,) * 3, abs=4)
    assert 225 < shown(white, white, white)[0] < shown(peak, peak, peak)[0] - 10
    srgb_red = (0.532, 0.327, 0.220) if transfer == 16 else (0.708, 0.267, 0.130)
    red, *others = shown(*srgb_red)
    assert red > 225 and max(others) < 30


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"), [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "qtrle", "argb")]
)
def test_transparency_goes_onto_white(tmp_path, name, codec, pix_fmt):
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[:, 32:, 3] = 255
    path = write(
        tmp_path / name, [av.VideoFrame.from_ndarray(pixels, "rgba") for _ in range(3)], codec, pix_fmt=pix_fmt
    )
    for frame in load(path).frames:
        assert [frame.getpixel((x, 8))[0] for x in (8, 56)] == pytest.approx([255, 0], abs=3)


@pytest.mark.parametrize(("size", "shown"), [((33, 17), (33, 17)), ((1, 1), (1, 1)), ((2048, 9), (2048, 21))])
def test_odd_and_extreme_sizes(tmp_path, size, shown):
    (frame,) = load(write(tmp_path / "clip.mkv", [Image.new("RGB", size, "red")], "ffv1")).frames
    assert frame.size == shown and centre(frame) == pytest.approx((255, 0, 0), abs=3)


def test_cover_art_is_not_the_video(tmp_path):
    def write_with_cover(path, frames):
        with av.open(str(path), "w") as output:
            cover = output.add_stream("png", width=256, height=256, pix_fmt="rgb24")
            cover.disposition = Disposition.attached_pic
            clip = output.add_stream("libx264", 1, width=64, height=64) if frames else None
            packets = add_sound(output) + cover.encode(av.VideoFrame.from_image(noise(256, 256))) + cover.encode()
            for frame in [*map(av.VideoFrame.from_image, frames), None] if frames else []:
                packets += clip.encode(frame)
            output.mux(packets)
        return path

    assert_true_times(load(write_with_cover(tmp_path / "film.mp4", clock_frames(range(4)))), [0, 1, 2, 3])
    with pytest.raises(InputError, match="only sound"):
        load(write_with_cover(tmp_path / "song.mp4", []))


@pytest.mark.parametrize(
    ("suffix", "codec", "params", "times", "shift_s"),
    [
        ("mp4", "libx264", "", TENTHS, 0),
        ("mp4", "libx264", ":open-gop=1", TENTHS, 0),
        ("mp4", "libx264", ":open-gop=1", TENTHS, -2.35),
        ("mp4", "libx264", "", VARIABLE, 0),
        ("mkv", "libx264", ":open-gop=1", VARIABLE, 0),
        ("ts", "libx264", ":open-gop=1", TENTHS, 100),
        ("mp4", "libx265", ":open-gop=1:temporal-layers=3:log-level=none", TENTHS, 0),
    ],
)
@pytest.mark.usefixtures("decoding_here")
def test_seeking_gives_the_frames_of_plain_decoding(tmp_path, monkeypatch, suffix, codec, params, times, shift_s):
    options = {f"{codec[3:]}-params": "keyint=14:min-keyint=14:scenecut=0:bframes=3:b-adapt=0" + params}
    whole = write_video(tmp_path / "whole.mp4", moving(len(times)), times, codec, **options)
    path = remux(whole, tmp_path / f"clip.{suffix}", shift_s)
    with av.open(str(path)) as plain:
        frames = list(plain.decode())
    converter = video.FrameConverter(1, lambda size: size)
    expected = {round(frame.time - frames[0].time, 3): converter.convert(frame) for frame in frames}
    monkeypatch.delattr(video._Reader, "from_start")
    for threads, wanted in ((1, 5), (2, 23), (8, 3), (3, 100)):
        monkeypatch.setattr(video, "_threads", lambda track, threads=threads: threads)
        medium = load({"video": path, "nframes": wanted}, "data.video.max_frames=100")
        assert list(medium.frames) == [expected[round(time, 3)] for time in medium.timestamps]
    assert len(medium.frames) == len(expected)


def test_keyframes_that_give_no_picture_are_decoded_through(tmp_path):
    path = clock(tmp_path / "call.mp4", TENTHS, **{"x264-params": "intra-refresh=1:keyint=10:bframes=0"})
    assert_true_times(load({"video": path, "nframes": 4}), [0, 3, 6, 9])


def test_each_kind_of_bad_file_has_its_own_reason(tmp_path):
    whole = write(tmp_path / "whole.mp4", moving(4)).read_bytes()
    with av.open(sound := io.BytesIO(), "w", format="mp4") as output:
        output.mux(add_sound(output))
    start, end = whole.index(b"mdat") + 4, whole.rindex(b"moov") - 4
    cases = {
        "does not exist": None,
        "is empty": b"",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
        "HTML page": b"<!DOCTYPE html><title>403</title>",
        "text file": b"ffconcat version 1.0\nfile whole.mp4\n",
        "only sound": sound.getvalue(),
        "no decoder": whole.replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzz"),
        "no frame that decodes": whole[:start] + bytes(end - start) + whole[end:],
        "can't be decoded": whole[:end],
    }
    for problem, content in cases.items():
        if content is not None:
            (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(InputError, match=rf"^test.parquet row 7: \S*bad.mp4 [^;]*{problem}.*; "):
            load(tmp_path / "bad.mp4")
        with pytest.raises(InputError, match=problem):
            probe(tmp_path / "bad.mp4")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_file_that_is_cut_short_is_told_apart(tmp_path, suffix):
    frames, options = [noise(64, 64, seed) for seed in range(60)], {"movflags": "faststart"} if suffix == "mp4" else {}
    path = write_video(tmp_path / f"cut.{suffix}", frames, TENTHS[:60], container_options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    assert probe(path).damage == "cut short" and 20 < probe(path).frames < 60
    with pytest.raises(InputError, match=r"row 7: .* is cut short; replace"):
        load(path)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_that_is_cut_short_is_refused(kind):
    whole = encoded(noise(64, 64), kind, save_all=True, append_images=moving(3), duration=100)
    with pytest.raises(InputError, match=r"row 7: the embedded video .*; replace"):
        load(whole[: len(whole) * 7 // 10])


def test_a_hole_in_a_file_is_damage(tmp_path):
    content = bytearray(write(tmp_path / "clip.mp4", [noise(64, 64, seed) for seed in range(30)]).read_bytes())
    content[len(content) // 2 : len(content) * 3 // 5] = bytes(len(content) * 3 // 5 - len(content) // 2)
    assert probe(bytes(content)).damage == "some frames don't decode" and probe(bytes(content)).frames < 30
    with pytest.raises(InputError, match="is damaged: some frames don't decode; replace"):
        load({"video": bytes(content), "nframes": 30})


def test_limits_and_spans_are_refused_by_name(tmp_path):
    path = clock(tmp_path / "clip.mp4", range(4))
    with pytest.raises(InputError, match=r"64x64.*data.video.limit_pixels"):
        load(path, "data.video.limit_pixels=4095")
    with pytest.raises(InputError, match=r"64x64.*data.video.limit_pixels"):
        probe(path, limit_pixels=4095)
    assert len(load(path, "data.video.limit_pixels=4096").frames) == 4
    with pytest.raises(InputError, match="4 s long, has no frame from 5 to 7 s"):
        load({"video": path, "video_start": 5, "video_end": 7})


@pytest.mark.usefixtures("decoding_here")
def test_a_probe_runs_out_of_time_only_when_it_stalls(tmp_path, monkeypatch):
    path = clock(tmp_path / "clip.mp4", TENTHS)
    monkeypatch.setattr(container, "monotonic", count().__next__)  # each look at the clock takes a second
    assert probe(path, timeout_s=20).frames == 91
    with pytest.raises(InputError, match=r"data.video.timeout_s"):
        probe(path, timeout_s=0.5)
    with pytest.raises(InputError, match=r"took over 20 s.*data.video.timeout_s"):
        load(path, "data.video.timeout_s=20")


def test_probes_may_run_side_by_side(tmp_path):
    paths = [clock(tmp_path / f"{frames}.mp4", TENTHS[:frames]) for frames in (10, 40, 90)]
    with ThreadPoolExecutor(6) as pool:
        assert [facts.frames for facts in pool.map(probe, paths * 4)] == [10, 40, 90] * 4
