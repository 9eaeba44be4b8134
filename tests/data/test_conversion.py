"""Test `data video-metadata` on a release whose rows hold their author's paths."""

import json
import shutil
import sys
from pathlib import Path

import datasets
import pytest
from transformers.video_utils import VideoMetadata

from reelrl.cli import convert_video_metadata
from reelrl.config import load_settings
from reelrl.data import dataset, video_facts
from reelrl.data.conversion import Conversion
from reelrl.data.manifest import FileEntry, Manifest, ShardEntry
from reelrl.errors import InputError
from releases import faults, packed, reelrl, run, snapshot, write_tree
from samples import noise, row, write_rows, write_video
from tables import essence, read

ENTRIES = [
    {"video": "/mnt/author/clips/a/1.mp4"},
    {"video": "file:///mnt/author/clips/b/1.mp4", "fps": 4},
    {"video": "D:\\clips\\phone.mp4", "nframes": 32},
    {"video": "/mnt/author/clips/a/1.mp4"},
]
CLIPS = {"videos/a/1.mp4": (20, 0), "videos/b/1.mp4": (30, 0), "videos/phone.mp4": (7, 90)}  # frames, rotation


@pytest.fixture
def release(tmp_path):
    data = (
        write_tree(
            tmp_path / "source", {"run.py": "", "tools/convert.py": Path(convert_video_metadata.__file__).read_text()}
        )
        / "data"
    )
    for name, (count, rotation) in CLIPS.items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        frames, times = [noise(96, 64, i) for i in range(count)], [i / 10 for i in range(count)]
        write_video(data / name, frames, times, rotation=rotation, container_options={"movflags": "faststart"})
    keys = dict.fromkeys(("video", "fps", "nframes"))
    write_rows(
        data / "videos/0.parquet", [row("<video>?", videos=[keys | e], id=str(i)) for i, e in enumerate(ENTRIES)]
    )
    write_rows(data / "images/0.parquet", [row("<image>?", [noise(8, 8)], id="image")])
    facts = {"split": "train", "source": "test"}
    shards = [
        ShardEntry.describe(data, f"{kind}/0.parquet", rows=n, **facts) for kind, n in (("images", 1), ("videos", 4))
    ]
    Manifest(shards=shards, videos=[FileEntry.describe(data, name) for name in CLIPS]).write(data / "manifest.json")
    return packed(tmp_path / "source", tmp_path / "release")


def convert(folder):
    return Conversion(folder, load_settings().data).run()


def local_rows(release):
    for path in sorted(release.glob("data/local/*/*.parquet")):
        yield from datasets.Dataset.from_parquet(str(path), cache_dir=str(release.parent / "cache"))


@pytest.mark.slow
def test_the_script_changes_no_verified_file_and_is_safe_to_repeat(release):
    output = run(sys.executable, release / "tools/convert.py", cwd="/")
    assert "3 videos, 3 probed now; 0 missing, 0 damaged, 0 unused" in output
    run("sha256sum", "--strict", "-c", "SHA256SUMS", cwd=release)
    assert faults(release) == {}
    before = snapshot(release)
    assert json.loads(reelrl("data", "video-metadata", release / "data", "--json"))["probed"] == 0
    assert snapshot(release) == before


def test_the_metadata_suits_transformers_and_the_rows_stay_the_same(release):
    unconverted = read(release)
    convert(release)
    videos = json.loads((release / "data/local/video_metadata.json").read_text())["videos"]
    phone = VideoMetadata(**videos["videos/phone.mp4"]["metadata"])
    assert (phone.total_num_frames, phone.width, phone.height) == (7, 64, 96)
    assert (phone.fps, phone.duration) == pytest.approx((10, 0.7), rel=0.15)
    assert videos["videos/phone.mp4"]["codec"] == "h264"
    counts = {
        r["extra_info"]["id"]: VideoMetadata(**r["video_metadata"][0]).total_num_frames for r in local_rows(release)
    }
    assert counts == {"0": 20, "1": 30, "2": 7, "3": 20}
    assert read(release) == unconverted
    local = {q.id: essence(q) for q in read(release / "data/local/*/*.parquet")}
    assert [local[q.id] == essence(q) for q in unconverted[1:]] == [True, True, False, True]  # nframes is capped


def test_qwen_vl_utils_takes_the_converted_entries(release, monkeypatch):
    pytest.importorskip("decord", reason="it is the only reader of qwen-vl-utils that needs no system FFmpeg")
    monkeypatch.setenv("FORCE_QWENVL_VIDEO_READER", "decord")
    from qwen_vl_utils import fetch_video

    convert(release)
    frames = {r["extra_info"]["id"]: len(fetch_video(r["videos"][0])) for r in local_rows(release)}
    assert frames == {"0": 4, "1": 10, "2": 6, "3": 4}


@pytest.mark.slow
def test_missing_unused_and_damaged_videos_are_listed(release):
    convert(release)
    videos = release / "data/videos"
    shutil.move(videos / "b/1.mp4", videos / "stray.mp4")
    (videos / "a/1.mp4").write_bytes((whole := (videos / "a/1.mp4").read_bytes())[: len(whole) * 7 // 10])
    report = convert(release)
    assert (list(report.missing), list(report.damaged)) == (["videos/b/1.mp4"], ["videos/a/1.mp4"])
    assert (report.unused, report.left_out) == (["videos/stray.mp4"], 3)
    assert [r["extra_info"]["id"] for r in local_rows(release)] == ["2"]
    assert "missing: videos/b/1.mp4, named by" in reelrl("data", "video-metadata", release, code=1)


def test_training_takes_what_the_conversion_found(release, monkeypatch, caplog):
    data = load_settings([f"data.train={release}"]).data
    convert(release)
    monkeypatch.setattr(dataset, "file_digests", lambda paths: [pytest.fail("read again") for _ in paths])
    assert dataset.Dataset(data, "train").check(lambda question: None) == 5
    facts = video_facts.ProbeCache.read(release / "data")
    facts.videos["videos/phone.mp4"].problem = "phone.mp4 is damaged"
    facts.write(release / "data")
    dataset.Dataset(data, "train").check(lambda question: None)
    assert "1 video will be recovered or skipped. First phone.mp4" in caplog.text
    with pytest.raises(InputError, match=r"phone.mp4 is damaged"):
        dataset.Dataset(data.model_copy(update={"bad_media": "stop"}), "train").check(lambda question: None)


def test_without_a_manifest_the_folder_stands_for_one(release):
    (release / "data/manifest.json").unlink()
    for _ in range(2):
        report = convert(release)
        assert report.ok and (report.videos, report.rows) == (3, 4)
    assert {r["videos"][0]["video"] for r in local_rows(release)} == {str(release / "data" / name) for name in CLIPS}
