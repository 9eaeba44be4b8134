"""Test `data import` from local files and from a loopback Hub."""

import json
import os

import datasets
import pytest

from hub_server import Hub
from reelrl.config import load_settings
from reelrl.data import importing
from reelrl.data.dataset import Dataset
from reelrl.data.import_sources import open_sources
from reelrl.data.inventory import select_data
from reelrl.data.manifest import Manifest
from reelrl.errors import InputError
from reelrl.types import no_progress
from releases import reelrl, run, snapshot
from samples import encoded, noise, noise_video, row, write_rows
from tables import essence, read, save


def imported(source, out, *arguments, val=None, shard_bytes=10**8, workers=2, skip_bad=False):
    settings = load_settings(arguments).data
    opened = open_sources(str(source), val and str(val), settings, out, "*", None, no_progress)
    return importing.Import(opened, settings, out, shard_bytes, skip_bad).run(workers)


@pytest.fixture
def source(tmp_path):
    """Return a folder with a train and a test file, which hold 30 rows of three data sources."""
    (folder := tmp_path / "source").mkdir()
    noise_video(folder / "clip.mp4", 4)
    noise_video(folder / "unused.mp4", 2)
    rows = []
    for i in range(30):
        (folder / f"{i}.png").write_bytes(encoded(noise(128, 128, i)))
        media = [{"image": f"{i}.png"}, {"video": "clip.mp4"}, {}][i % 3]
        rows.append({"id": i, "problem": f"Q{i}?", "answer": str(i), "data_source": f"set/{i % 3}", "level": i} | media)
    save(folder / "train.json", rows[:24])
    save(folder / "test.csv", rows[24:])
    return folder


def test_the_shards_hold_the_same_questions_within_their_size(source, tmp_path):
    report = imported(source, out := tmp_path / "out", shard_bytes=150_000)
    assert (report["rows"], report["videos"]) == ({"train": 24, "val": 6}, 1)
    for split in ("train", "val"):
        assert list(map(essence, read(out, split=split))) == list(map(essence, read(source, split=split)))
    manifest = Manifest.read(out / "manifest.json")
    assert len(manifest.shards) > 6 and max(shard.size for shard in manifest.shards) <= 150_000
    sums = "".join(f"{entry.sha256}  {entry.path}\n" for entry in (*manifest.shards, *manifest.videos))
    run("sha256sum", "--strict", "-c", cwd=out, input=sums)
    assert {*select_data(out).files, "import_report.json"} == {name for name, file in snapshot(out).items() if file}
    imported(source, tmp_path / "alone", shard_bytes=150_000, workers=1)
    assert snapshot(tmp_path / "alone") == snapshot(out)


def test_datasets_loads_all_the_shards_together(source, tmp_path):
    imported(source, out := tmp_path / "out")
    files = sorted(map(str, out.glob("shards/train-*")))
    loaded = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))
    assert len(files) == 3 and sorted(int(r["reward_model"]["ground_truth"]) for r in loaded) == list(range(24))
    assert loaded[0]["prompt"] == [{"role": "user", "content": "<image>Q0?"}] and loaded[0]["extra_info"]["level"] == 0
    assert loaded[0]["images"][0]["bytes"] == (source / "0.png").read_bytes()


def test_values_that_no_one_schema_holds_come_back_as_they_were(source, tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "SCHEMA_ROWS", 1)
    values = [{"a": 1.5}, {"a": 1}, {"b": [1, "x"]}, "007", 3, 2.5, [1.0, 2.0], True, {}, 2**70]
    rows = [{"prompt": "?", "reward_model": {"ground_truth": v}, "extra_info": {"v": v, "id": "q"}} for v in values]
    videos = [["0.png", "1.png"], {"video": "clip.mp4", "fps": 1}, {"video": "clip.mp4", "nframes": 2}]
    more = {"extra_info": {"id": "v"}, "response": "So.", "chat_template_kwargs": {"enable_thinking": False}}
    rows += [{"prompt": "?", "videos": chosen} | more for chosen in (videos, videos[:1], videos[1:2], videos[2:])]
    imported(path := save(source / "odd.jsonl", rows), tmp_path / "out")
    before, after = ([(essence(q), q.extra, q.reply, q.thinking) for q in read(p)] for p in (path, tmp_path / "out"))
    assert after == before
    assert [type(found[0][-1]) for found in after] == [type(found[0][-1]) for found in before]


def test_an_interrupted_import_keeps_its_finished_parts(source, tmp_path, monkeypatch):
    imported(source, tmp_path / "unbroken")
    written, original = [], importing.Import._write

    def write(self, part, form):
        if part.number == 4 and 4 not in written:
            written.append(4)
            raise KeyboardInterrupt
        written.append(part.number)
        return original(self, part, form)

    monkeypatch.setattr(importing.Import, "_write", write)
    with pytest.raises(KeyboardInterrupt):
        imported(source, out := tmp_path / "out", workers=1)
    assert not (out / "manifest.json").exists()
    next(out.glob("shards/train-00001-*")).write_bytes(b"lost")
    for _ in range(2):
        imported(source, out)
    assert sorted(written) == [0, 1, 1, 2, 3, 4, 4, 5]
    assert snapshot(out) == snapshot(tmp_path / "unbroken")


def test_nothing_else_is_overwritten(source, tmp_path):
    with pytest.raises(InputError, match="is not empty"):
        imported(source, source)
    imported(source, tmp_path / "out")
    with pytest.raises(InputError, match="other rows or settings"):
        imported(source / "train.json", tmp_path / "out")


def test_duplicates_and_overlap_are_found_by_content(source, tmp_path):
    (source / "copy.png").write_bytes((source / "0.png").read_bytes())
    train = [("What?", "0.png"), ("What?", "1.png"), (" what? ", "copy.png")]
    val = [("What?", "copy.png"), ("Who?", "1.png"), ("What?", "2.png")]
    paths = [
        save(source / f"{n}.jsonl", [{"query": q, "image": i} for q, i in rows]) for n, rows in enumerate((train, val))
    ]
    report = imported(paths[0], tmp_path / "out", val=paths[1])
    named = {
        kind: [[name.rpartition("/")[2].partition(" (")[0] for name in like.values()] for like in report[kind]]
        for kind in ("duplicates", "overlap", "shared_media")
    }
    assert named == {
        "duplicates": [["0.jsonl row 2", "0.jsonl row 0"]],
        "overlap": [["1.jsonl row 0", "0.jsonl row 0"]],
        "shared_media": [["1.jsonl row 1", "0.jsonl row 1"]],
    }


@pytest.mark.slow
def test_a_bad_row_stops_the_import_unless_it_may_be_left_out(source, tmp_path):
    (source / "3.png").unlink()
    command = ("data", "import", source, "--out", tmp_path / "out")
    assert "train.json row 3" in reelrl(*command, code=2)
    output = reelrl(*command, "--skip-bad")
    assert "23 training and 6 validation" in output and "1 row unreadable" in output and "3.png" in output


@pytest.mark.slow
def test_from_the_hub(source, tmp_path):
    with Hub() as hub:
        files = {path.name: path.read_bytes() for path in source.iterdir()}
        hub.commit("dataset", "team/set", files | {"README.md": b"# Set"})
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_DISABLE_XET": "1"}
        hub.faults["GET .*/3.png"] = ["corrupt"]
        command = ("data", "import", "team/set", "--out", tmp_path / "out")
        assert "3.png of team/set arrived with other bytes" in reelrl(*command, env=env, code=1)
        reelrl(*command, env=env)
        assert hub.downloads().count("clip.mp4") == 1 and "unused.mp4" not in hub.downloads()
        one_split = reelrl("data", "import", "team/set@test", "--out", tmp_path / "test", "--json", env=env)
        report = one_split.partition("\n")[0]  # standard output, and then standard error
        assert json.loads(report)["rows"] == {"train": 6, "val": 0}
        assert "has no data set team/none" in reelrl("data", "import", "team/none", *command[3:], env=env, code=2)
        hub.shutdown()
    for split in ("train", "val"):
        assert list(map(essence, read(tmp_path / "out", split=split))) == list(map(essence, read(source, split=split)))
    assert not (tmp_path / "out/.import").exists()


def test_a_folder_above_an_import_gives_its_rows_once(tmp_path):
    rows = write_rows(tmp_path / "rows.parquet", [row("a"), row("b")])
    reelrl("data", "import", rows, "--out", tmp_path / "data/own")
    assert len(Dataset(load_settings([f"data.train={tmp_path / 'data'}"]).data, "train")) == 2
