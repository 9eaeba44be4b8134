"""Test shards, manifests and the order in which rows are sampled."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reelrl.config import load_settings
from reelrl.data import shards
from reelrl.data.dataset import Dataset
from reelrl.data.stream import Stream
from reelrl.data.writing import write_shard
from reelrl.errors import InputError
from releases import flip
from samples import row, write_rows

SAMPLE = Path(__file__).parents[2] / "data"


def dataset(path, *arguments, split="train"):
    return Dataset(load_settings([f"data.{split}={path}", *arguments]).data, split)


def stream(path, *arguments, seed=0):
    settings = load_settings([f"data.train={path}", *arguments]).data
    return Stream(Dataset(settings, "train"), settings, seed)


def ids(questions):
    return [question.id for question in questions]


@pytest.fixture(scope="module")
def two_sources(tmp_path_factory):
    """Return six shards of 50 rows, in row groups of 10. A third of the rows are from source b."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(6):
        rows = [row("?", source="a" if i % 3 else "b", id=f"{i:03d}") for i in range(50 * shard, 50 * shard + 50)]
        write_rows(folder / f"{shard}.parquet", rows, row_group_size=10)
    return folder


def test_files_folders_and_globs_give_the_same_rows(two_sources):
    listed = json.dumps([str(path) for path in sorted(two_sources.iterdir())])
    for path in (two_sources, two_sources / "*.parquet", listed):
        assert sorted(ids(dataset(path))) == [f"{i:03d}" for i in range(300)]


def test_a_folder_gives_the_files_that_are_named_for_the_split(tmp_path, caplog):
    for name in ("data/train-00000-of-00001", "more", "data/test-00000-of-00001"):
        write_rows(tmp_path / f"{name}.parquet", [row("?", id=name[:9])])
    (tmp_path / "dataset_info.json").write_text('{"features": {}}')
    assert (ids(dataset(tmp_path)), ids(dataset(tmp_path, split="val"))) == (["data/trai", "more"], ["data/test"])
    assert "dataset_info.json has no prompt column" in caplog.text
    write_rows(tmp_path / "validation/0.parquet", [row("?", id="validation")])
    assert ids(dataset(tmp_path, split="val")) == ["validation"]


def test_each_epoch_holds_every_row_once_in_a_new_order(two_sources):
    order = stream(two_sources, "data.shuffle_blocks=6")
    first, second = ids(order.take(300)), ids(order.take(300))
    assert sorted(first) == sorted(second) == sorted(set(first))
    assert first != second
    assert len({int(number) // 50 for number in first[:20]}) > 2  # shards mix
    assert first == ids(stream(two_sources, "data.shuffle_blocks=6").take(300))
    assert first != ids(stream(two_sources, "data.shuffle_blocks=6", seed=1).take(300))


def test_only_a_window_of_blocks_is_read(two_sources, monkeypatch):
    read, original = [], shards.Shard.questions
    monkeypatch.setattr(shards.Shard, "questions", lambda *row: read.append(row) or original(*row))
    order = stream(two_sources, "data.shuffle_blocks=6")
    order.seek({"a": 100_000, "b": 50_000})
    order.take(2)
    assert 0 < len(read) <= 6 * 7


@pytest.mark.parametrize("drawn", [0, 1, 37, 299, 300, 301])
def test_the_position_is_the_whole_state(two_sources, drawn):
    unbroken, resumed = (stream(two_sources, "data.shuffle_blocks=6") for _ in range(2))
    unbroken.take(drawn)
    resumed.seek(json.loads(json.dumps(unbroken.position)))
    assert resumed.take(40) == unbroken.take(40)


def test_every_batch_has_the_mix_of_the_weights(two_sources):
    order = stream(two_sources, "data.weights={a: 1, b: 3}")
    for _ in range(40):
        assert Counter(question.source for question in order.take(8)) == {"a": 2, "b": 6}
    assert {question.source for question in stream(two_sources, "data.weights={a: 0, b: 1}").take(9)} == {"b"}


@pytest.mark.parametrize(
    ("weights", "problem"),
    [("{a: 1, bb: 1}", "did you mean b"), ("{a: 1}", "no weight for b"), ("{a: 0, b: 0}", "all 0")],
)
def test_bad_weights(two_sources, weights, problem):
    with pytest.raises(InputError, match=f"data.weights .*{problem}"):
        stream(two_sources, f"data.weights={weights}")


@pytest.mark.repository
@pytest.mark.parametrize(("split", "rows"), [("train", 384), ("val", 96)])
def test_a_manifest_gives_one_split(split, rows):
    for path in (SAMPLE, SAMPLE / "manifest.json"):
        assert Counter(question.extra["split"] for question in dataset(path, split=split)) == {split: rows}


def edit(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.repository
@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("images/train-00001.parquet", Path.unlink, "does not exist"),
        ("images/train-00001.parquet", flip, "differs from its entry"),
        ("videos/mp4/train-video-00007.mp4", Path.unlink, "does not exist"),
        ("videos/mp4/train-video-00007.mp4", flip, "differs from its entry"),
        ("manifest.json", edit('"format": 1', '"format": 2'), "has format 2"),
        ("manifest.json", edit('"images/', '"../images/'), "leaves the manifest's folder"),
        ("manifest.json", edit("{", ""), "not valid JSON"),
    ],
)
def test_damage_is_found_before_training(tmp_path, name, damage, problem):
    folder = shutil.copytree(SAMPLE, tmp_path / "data")
    damage(folder / name)
    with pytest.raises(InputError, match=f"{name} .*{problem}"):
        dataset(folder).check(lambda question: None)


def test_the_start_up_check_shares_its_budget_between_sources(two_sources):
    for budget, expected in ((20, {"a": 10, "b": 10}), (250, {"a": 150, "b": 100}), (999, {"a": 200, "b": 100})):
        seen = []
        assert dataset(two_sources, f"data.check_rows={budget}").check(seen.append) == min(budget, 300)
        assert Counter(question.source for question in seen) == expected


def test_bad_files(tmp_path):
    (tmp_path / "text.parquet").write_text("prompt\nhello\n")
    write_rows(tmp_path / "other.parquet", [{"riddle": "?"}])
    (tmp_path / "pointer.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    write_rows(tmp_path / "lost.parquet", [row("?"), row("<image>", ["gone.png"])])
    for name, problem in {
        "text": "is not readable Parquet",
        "other": "no prompt column, only riddle",
        "pointer": "is a Git LFS pointer",
        "lost": "row 1: .*gone.png does not exist",
        "absent": "does not exist",
    }.items():
        with pytest.raises(InputError, match=f"{name}.parquet .*{problem}"):
            dataset(tmp_path / f"{name}.parquet").check(lambda question: None)


@pytest.mark.slow
def test_a_row_group_of_over_2_gb_is_read_in_small_pieces(tmp_path):
    first = pa.RecordBatch.from_pylist([row("<image>", [{"bytes": bytes(1 << 20)}], id=0)] * 100)
    ids_column = first.schema.get_field_index("extra_info")
    numbered = (pa.array([{"id": start + i} for i in range(100)]) for start in range(0, 2200, 100))
    table = pa.Table.from_batches([first.set_column(ids_column, "extra_info", column) for column in numbered])
    pq.write_table(table, tmp_path / "big.parquet", row_group_size=2200, compression="zstd")
    del table, first
    assert pq.read_metadata(tmp_path / "big.parquet").num_row_groups == 1
    seen = [(question.id, len(question.media[0].source)) for question in dataset(tmp_path / "big.parquet")]
    assert seen == [(str(i), 1 << 20) for i in range(2200)]


def test_written_row_groups_are_bounded_in_bytes(tmp_path):
    rows = [row("<image>", [{"bytes": bytes(1 << 20)}])] * 40
    write_shard(tmp_path / "out.parquet", rows, pa.Table.from_pylist(rows[:1]).schema)
    assert pq.read_metadata(tmp_path / "out.parquet").row_group(0).num_rows <= 16
