"""Test that the sample's answers are true, and that only the right position or time gives them away."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Manifest
from reelrl.data.probe import CORNERS, PATCH, SIDE, draw_probe
from reelrl.data.sample import COLORS, draw_sample
from reelrl.errors import InputError
from reelrl.media import load_media
from samples import row, write_rows

pytestmark = pytest.mark.repository
ROOT = Path(__file__).parents[2]


def read(folder, split):
    settings = load_settings([str(ROOT / "commands/base.yaml"), f"data.{split}={folder}"]).data
    return [(question, load_media(question, settings)[0]) for question in Dataset(settings, split)]


def colors_in(image, share=0.01):
    pixels = np.asarray(image, dtype=int)
    return {name for name, value in COLORS.items() if (abs(pixels - value).max(-1) < 30).mean() > share}


@pytest.fixture(scope="module")
def sample():
    return {split: read(ROOT / "data", split) for split in ("train", "val")}


@pytest.mark.slow
def test_answers_are_true_and_need_place_or_time(sample):
    for question, medium in sample["train"] + sample["val"]:
        deciding = medium.frames[-1] if medium.kind == "video" else medium.frames[0].crop((128, 128, 256, 256))
        assert colors_in(deciding) == {question.answer}
        assert len(set().union(*map(colors_in, medium.frames))) == (3 if medium.kind == "video" else 4)


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_text_says_nothing_of_the_answer(split):
    answers = defaultdict(Counter)
    for question in Dataset(load_settings().data, split, [str(ROOT / "data")]):
        answers[question.text][question.answer] += 1
    assert sum(not text.isascii() for text in answers) == 2
    assert all(len(counts) == 4 and len(set(counts.values())) == 1 for counts in answers.values())


@pytest.mark.slow
def test_validation_is_unseen(sample):
    assert Counter(question.modality for question, _ in sample["val"]) == {"image": 48, "video": 48}
    pixels = [b"".join(frame.tobytes() for frame in medium.frames) for _, medium in sample["train"] + sample["val"]]
    assert len(set(pixels)) == len(pixels)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_seed_decides_the_sample(sample, tmp_path):
    draw_sample(tmp_path, seed=1, val=52)
    other = read(tmp_path, "val")
    assert len(other) == 104 and other[0][1] != sample["val"][0][1]
    manifest = draw_sample(tmp_path)  # in place of the other
    assert {tmp_path / video.path for video in manifest.videos} == set(tmp_path.rglob("*.mp4"))
    for (question, medium), (shipped, shipped_medium) in zip(read(tmp_path, "val"), sample["val"], strict=True):
        assert (question.id, question.text, question.answer) == (shipped.id, shipped.text, shipped.answer)
        assert replace(medium, frames=()) == replace(shipped_medium, frames=())
        assert [frame.size for frame in medium.frames] == [frame.size for frame in shipped_medium.frames]
        difference = abs(np.asarray(medium.frames, dtype=int) - np.asarray(shipped_medium.frames)).mean()
        assert difference <= (2 if medium.kind == "video" else 0)  # x264's output varies slightly with its build


def test_other_data_is_never_overwritten(tmp_path):
    mine = write_rows(tmp_path / "images/train-00000.parquet", [row("Mine")])
    before = mine.read_bytes()
    with pytest.raises(InputError, match="choose a new folder"):
        draw_sample(tmp_path)
    assert mine.read_bytes() == before


def test_the_sample_is_small():
    manifests = [Manifest.read(path) for path in (ROOT / "data").rglob("manifest.json")]
    assert len(manifests) == 3 and sum(entry.size for m in manifests for entry in m.shards + m.videos) < 3_000_000


@pytest.mark.slow
def test_the_probe_hides_its_answer_in_the_corner_that_it_names():
    answers = defaultdict(Counter)
    for question, medium in read(ROOT / "data/probe", "val"):
        left, top = (
            side * (SIDE - PATCH) for side in next(at for name, at in CORNERS.items() if name in question.text)
        )
        assert colors_in(medium.frames[0].crop((left, top, left + PATCH, top + PATCH)), 0) == {question.answer}
        answers[question.text][question.answer] += 1
    assert [sorted(counts.values()) for counts in answers.values()] == [[3] * 4] * 4


def test_the_probe_is_as_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr("reelrl.data.probe.TRAIN_ROWS", 4)
    draw_probe(tmp_path, val=4)
    for name in ("probe", "probe-traces"):
        settings = load_settings().data
        drawn, shipped = (Dataset(settings, "train", [str(folder / name)]) for folder in (tmp_path, ROOT / "data"))
        for first, second in zip(drawn, shipped, strict=False):
            assert (first.messages, first.answer) == (second.messages, second.answer)
            assert load_media(first, settings) == load_media(second, settings)
