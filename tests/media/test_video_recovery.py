"""Bad videos and bad decoders cost a row at most, and never the run."""

import io
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from test_videos import QUIET_X265, VARIABLE, add_sound

import toy_decoders
from cluster import on_ranks, train_rank
from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.data.stream import Stream
from reelrl.errors import InputError, Unusable
from reelrl.media import decoders, load_media, probe, recovery
from reelrl.media.recovery import READERS, Recovery
from runs import lines, outcome, status, train
from samples import clock_frames, cut_video, noise, noise_video, question, row, write_rows, write_video
from scripted import ScriptedEngine, run_group
from tiny import call

TIMES = [i / 10 for i in range(60)]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
needs_decord = pytest.mark.skipif(not find_spec("decord"), reason="decord has no wheel for this machine")


def load(path, *arguments, folder=None):
    settings = load_settings(["data.video.max_frames=100", *arguments]).data
    return load_media(
        question("<video>", videos=[{"video": str(path), "nframes": 100}]), settings, Recovery(True, folder)
    )[0]


def marked(times):
    """Return frames whose left half encodes the time, with a red corner that shows which way is up."""
    frames = clock_frames(times, (96, 64))
    for seed, frame in enumerate(frames):
        frame.paste(noise(32, 32, seed), (64, 32))
        frame.paste("red", (80, 0, 96, 16))
    return frames


def assert_upright_and_timed(medium):
    for frame, stamp in zip(medium.frames, medium.timestamps, strict=True):
        pixels = np.asarray(frame, dtype=float)
        assert frame.size == (96, 64) and abs(pixels[4:12, 84:92] - (255, 0, 0)).max() < 40
        assert (pixels[:, :48].mean() - 20) / 20 == pytest.approx(stamp, abs=0.15)


def only(monkeypatch, **readers):
    monkeypatch.setattr(recovery, "READERS", READERS | {key.replace("_", " "): value for key, value in readers.items()})


KINDS = {
    "av1": (TIMES[:8], {"codec": "libsvtav1"}),
    "hevc": (TIMES, {"codec": "libx265", **QUIET_X265}),
    "vp9": (TIMES[:20], {"codec": "libvpx-vp9"}),
    "variable rate": (VARIABLE, {}),
    "one frame": ([0], {}),
    **{f"turned by {angle}": (TIMES[:9], {"rotation": angle}) for angle in (90, 180, 270)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_gives_the_same_upright_frames_and_times(tmp_path, monkeypatch, kind):
    times, options = KINDS[kind]
    stored = [frame.rotate(-options.get("rotation", 0), expand=True) for frame in marked(times)]
    path = write_video(tmp_path / "clip.mp4", stored, times, **options)
    first = load(path)
    for name, reader in READERS.items():
        if name == "decord" and (kind == "av1" or not find_spec("decord")):  # its wheel has no AV1 decoder
            continue
        monkeypatch.setattr(recovery, "READERS", {name: reader})
        medium = load(path)
        assert medium.timestamps == pytest.approx(times, abs=1e-3) and not medium.recovered
        assert_upright_and_timed(medium)
        assert abs(np.asarray(medium.frames, dtype=float) - np.asarray(first.frames))[:, :, :60].max() <= 8


def test_a_truncated_video_gives_the_frames_that_exist(tmp_path):
    medium = load(cut_video(tmp_path / "cut.mp4", marked(TIMES), TIMES))
    assert medium.recovered == f"by surviving frames: {tmp_path / 'cut.mp4'} is cut short"
    assert 30 < len(medium.frames) < 45 and medium.timestamps[0] == 0
    assert_upright_and_timed(medium)


@pytest.mark.parametrize("lost", [0, 23])
def test_frames_that_depend_on_a_corrupt_one_are_left_out(tmp_path, lost):
    options = {"x264-params": "keyint=10:scenecut=0:bframes=0"}
    path = write_video(tmp_path / "clip.mp4", marked(TIMES), TIMES, **options)
    whole, content = load(path), bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        packet = list(container.demux())[lost]
        content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)
    medium = load(path)
    intact = [i for i in range(60) if not lost <= i < lost // 10 * 10 + 10]
    assert medium.timestamps == tuple(whole.timestamps[i] for i in intact) and medium.recovered
    assert medium.frames == tuple(whole.frames[i] for i in intact)


@pytest.mark.parametrize(("suffix", "first"), [("mkv", 0), ("mkv", 13), ("avi", 13)])
def test_packets_that_the_container_steps_over_are_missed(tmp_path, suffix, first):
    options = {"x264-params": "keyint=10:scenecut=0:bframes=0", "container_options": {"cluster_time_limit": "950"}}
    path = write_video(tmp_path / f"clip.{suffix}", marked(TIMES), TIMES, **options)
    assert not load(path).recovered
    with av.open(str(path)) as container:
        start, end = (packet.pos - 4 for i, packet in enumerate(container.demux()) if i in (first, 37))
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(end - start) + content[end:])
    if suffix == "avi":
        with pytest.raises(Unusable, match="that its index lists are missing"):
            load(path)
    else:
        assert "that its index lists are missing" in load(path).recovered
        assert_upright_and_timed(load(path))


def test_a_span_that_was_lost_gives_no_frame_from_elsewhere(tmp_path):
    video = {"video": str(cut_video(tmp_path / "cut.mp4", marked(TIMES), TIMES)), "video_start": 5}
    with pytest.raises(Unusable, match="no frame left in the span"):
        load_media(question("<video>", videos=[video]), load_settings().data, Recovery(True))


def sound_only():
    with av.open(sound := io.BytesIO(), "w", format="mp4") as output:
        output.mux(add_sound(output))
    return sound.getvalue()


def test_what_holds_no_video_has_its_own_reason(tmp_path):
    cases = {
        "is empty": b"",
        "has only sound": sound_only(),
        "is a Git LFS pointer": LFS,
        "can't be decoded": bytes(999),
    }
    for reason, content in cases.items():
        (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(Unusable, match=rf"row 7: \S*bad.mp4 {reason}"):
            load(tmp_path / "bad.mp4")


def started(path):
    return list(map(int, path.with_suffix(".pids").read_text().split()))


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return not state or state.startswith("Z")


@pytest.mark.slow
@needs_decord
@pytest.mark.parametrize(
    ("fault", "reason"), [("spins", "it hung for 2 s"), ("crashes", "status -11"), ("swells", "memory_mb")]
)
def test_decord_takes_over_when_pyav_fails(tmp_path, monkeypatch, fault, reason):
    path = write_video(tmp_path / "clip.mp4", marked(VARIABLE), VARIABLE)
    only(monkeypatch, PyAV=getattr(toy_decoders, fault))
    first, second = (
        load(path, "data.video.timeout_s=8", "data.video.memory_mb=1024", folder=tmp_path / "bad") for _ in range(2)
    )
    assert first.recovered.startswith("by decord") and reason in first.recovered and first == second
    assert_upright_and_timed(first)
    assert fault == "swells" or [is_gone(pid) for pid in started(path)] == [True]


@pytest.mark.slow
def test_the_fallbacks_go_in_order(tmp_path, monkeypatch):
    only(monkeypatch, PyAV=toy_decoders.crashes)
    av1 = write_video(tmp_path / "av1.mp4", marked(TIMES[:8]), TIMES[:8], "libsvtav1")
    assert load(av1).recovered.startswith("by sequential decoding")
    medium = load(cut_video(tmp_path / "cut.mp4", marked(TIMES), TIMES), "data.video.timeout_s=12")
    assert medium.recovered.startswith("by surviving frames")  # the real decord has had its try
    assert_upright_and_timed(medium)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "tries"), [pytest.param("spins", 4, marks=pytest.mark.slow), ("crawls", 1)])
def test_all_readers_share_one_deadline_and_a_timeout_is_cached(tmp_path, monkeypatch, fault, tries):
    path, real, spent = noise_video(tmp_path / "clip.mp4", 2), decoders.call, []
    monkeypatch.setattr(recovery, "READERS", dict.fromkeys(READERS, getattr(toy_decoders, fault)))

    def call_and_count(function, arguments, settings, timeout_s, stall_s):
        assert sum(spent) + timeout_s == pytest.approx(2)
        result, seconds = real(function, arguments, settings, timeout_s, stall_s)
        spent.append(seconds)
        return result, seconds

    monkeypatch.setattr(decoders, "call", call_and_count)
    for _ in range(2):
        with pytest.raises(Unusable, match=r"took over 2 s"):
            load(path, "data.video.timeout_s=2", folder=tmp_path / "bad")
    assert len(spent) <= tries and [is_gone(pid) for pid in started(path)] == [True] * len(spent)
    monkeypatch.undo()
    assert not load(noise_video(path, 3), "data.video.timeout_s=2", folder=tmp_path / "bad").recovered


def test_a_probe_that_spins_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_probe", toy_decoders.spins)
    with pytest.raises(InputError, match=r"it hung for 0.5 s"):
        probe.probe_video(tmp_path / "clip.mp4", load_settings(["data.video.timeout_s=0.5"]).data.video)
    assert is_gone(*started(tmp_path / "clip.mp4"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the scheduling policy")
def test_encoding_av1_does_not_give_the_tests_real_time_priority(tmp_path):
    write_video(tmp_path / "av1.mp4", marked(TIMES[:2]), TIMES[:2], "libsvtav1")
    assert os.sched_getscheduler(0) != os.SCHED_FIFO


@pytest.mark.slow
def test_a_spinning_decoder_does_not_outlive_a_killed_trainer(tmp_path):
    code = (
        "import pathlib, sys, toy_decoders; from reelrl.config.schema import VideoSettings; "
        "from reelrl.media import decoders; "
        "decoders.call(toy_decoders.spins, (pathlib.Path(sys.argv[1]),), VideoSettings(), 2, 2)"
    )
    trainer = subprocess.Popen([sys.executable, "-c", code, tmp_path / "a"], cwd=Path(__file__).parents[1] / "support")
    try:
        while not (tmp_path / "a.pids").exists() or not started(tmp_path / "a"):
            assert trainer.poll() is None
            time.sleep(0.02)
    finally:
        trainer.kill()
        trainer.wait()
    (pid,), limit = started(tmp_path / "a"), time.monotonic() + 60
    while not is_gone(pid):
        if time.monotonic() > limit:
            os.kill(pid, signal.SIGKILL)
            pytest.fail("the decoder lives on")
        time.sleep(0.2)
    assert time.monotonic() < limit, "the decoder ended late, and kept this test from running in the meantime"


def test_a_clip_that_can_not_be_read_is_an_error_and_the_episode_goes_on(make_policy, tmp_path):
    policy, settings = make_policy("qwen3_vl", "rollout.max_turns=3", f"run.dir={tmp_path}")
    path, clip = cut_video(tmp_path / "cut.mp4", marked(TIMES), TIMES), call("crop_video", start_time=0, end_time=1)
    (episode,) = run_group(policy, settings, question("<video>", videos=[path]), [clip, "a"]).episodes
    assert [event.action for event in episode.events] == ["recovered"] and episode.observations[0].media
    engine = ScriptedEngine(policy.family.tokenizer, [clip, "a"])
    generate = engine.generate
    engine.generate = lambda *arguments: (path.write_bytes(b""), generate(*arguments))[1]
    (episode,) = run_group(policy, settings, question("<video>", videos=[path]), engine).episodes
    assert "is empty" in episode.events[0].reason and episode.calls[0].error == "that part of the video can't be read"


def damaged_rows(folder):
    """Write 30 videos, of which 3 are truncated and 3 hold no video, and return a run's settings."""
    paths = [noise_video(folder / f"{i}.mp4", 4) for i in range(30)]
    for i in (0, 11, 22):
        cut_video(paths[i], marked(TIMES), TIMES)
    for i, content in ((1, b""), (12, LFS), (23, sound_only())):
        paths[i].write_bytes(content)
    shard = write_rows(folder / "rows.parquet", [row(f"<video>{i}", videos=[path]) for i, path in enumerate(paths)])
    return [
        f"data.train={shard}",
        f"data.val={shard}",
        "train.prompts_per_step=9",
        "train.steps=6",
        "rollout.samples=2",
    ]


@pytest.mark.slow
def test_two_ranks_finish_with_a_fifth_of_the_videos_damaged(run_arguments, tmp_path):
    """27 rows are usable, so six steps of nine are two epochs, but for skips after the last usable row."""
    data = damaged_rows(tmp_path)
    history, _ = on_ranks(2, train_rank, run_arguments("two", *data))
    assert status(tmp_path / "two") == "finished"
    assert [
        (line["val/rows/recovered"], line["val/rows/skipped"], line["val/questions"])
        for line in (history[0], history[-1])
    ] == [(3, 3, 27)] * 2
    steps = [lines(path) for path in sorted((tmp_path / "two/trajectories").glob("train_*"))]
    drawn = Stream(Dataset(settings := load_settings(data).data, "train"), settings, 0)
    for line, groups in zip(history[1:], steps, strict=True):
        numbers = []
        while sum(number not in (1, 12, 23) for number in numbers) < 9:
            numbers.append(int(drawn.take(1)[0].text))
        assert sorted(numbers) == sorted(int(group["question"]) for group in groups)
        assert line["rows/skipped"] == sum(number in (1, 12, 23) for number in numbers)
        assert line["rows/recovered"] == sum(number in (0, 11, 22) for number in numbers)
    assert sum(line["rows/recovered"] for line in history[1:]) == 6


@pytest.mark.slow
@pytest.mark.parametrize("job", ["train", "sft"])
def test_a_run_over_bad_media_resumes_exactly(run_arguments, tmp_path, job):
    cut = cut_video(tmp_path / "cut.mp4", marked(TIMES), TIMES)
    rows = [
        row("<image>", [{"bytes": b"spoilt"}]),
        row("<video>", videos=[cut]),
        row("<image>", [Image.new("RGB", (9, 9))]),
    ]
    data = f"data.train={write_rows(tmp_path / 'rows.parquet', rows)}"
    for folder, steps in (("unbroken", 2), ("run", 1), ("run", 2)):
        history = train(run_arguments(folder, data, f"train.steps={steps}"), job)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert history[-1]["rows/recovered"] == 2 and history[-1]["rows/skipped"] > 0
    (line,) = train(run_arguments("skip", data, "train.steps=1", "data.bad_media=skip"), job)
    assert line["rows/recovered"] == 0 and line["rows/skipped"] >= 6
