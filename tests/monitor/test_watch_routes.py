"""The pages of `reelrl watch` and their index, without a browser."""

import json
import random
import re
import shutil
from html import unescape

import pytest
from starlette.testclient import TestClient

from made_up_runs import made_up
from reelrl.monitor.watch import index
from reelrl.monitor.watch.app import make_app
from reelrl.monitor.watch.filters import EpisodeFilter
from reelrl.runs.folder import RunFolder
from releases import snapshot
from runs import lines, train
from samples import noise, noise_video, row, write_rows

WORDS = ["red", "Straße", "ÉCLAIR", '"ids":[1],', "100%", "a_b", "日本"]


def write_step(run, split, step, dice):
    def episode():
        value, text = dice.choice([0, 0.5, 1, None]), " ".join(dice.sample(WORDS, 2))
        return {
            "ids": [5, 6, 7],
            "mask": [1, 0, 1],
            "logprobs": [-1.0, 0.0, float("-inf")],
            "stop_reason": dice.choice(["end", "length"]),
            "text": "x" * dice.choice([0, 0, 0, 4 * index.STORED_BYTES]) + text,
            "reward": {"value": value, "error": "failed" if value is None else None},
        }

    groups = [
        {"id": f"q{n}", "source": dice.choice("ab"), "question": f"Why {n}?", "episodes": [episode() for _ in range(3)]}
        for n in dice.sample(range(9), 6)
    ]
    RunFolder(run).write_trajectories(split, step, (json.dumps(group) + "\n" for group in groups))


@pytest.fixture
def run(tmp_path):
    run, dice = made_up(tmp_path / "run", {0: [0.5]}, steps=12, questions=9), random.Random(0)
    for split, step in [("val", 0), ("val", 6), *(("train", step) for step in range(1, 13))]:
        write_step(run, split, step, dice)
    return run


def client_for(*runs):
    return TestClient(make_app(runs), base_url="http://127.0.0.1")


def plain_search(run, wanted):
    """Filter by reading every file whole."""
    found = []
    for path in (run / "trajectories").iterdir():
        split, step = path.stem.split("_")[0], int(path.stem[-6:])
        for line, group in enumerate(lines(path), 1):
            for sample, episode in enumerate(group["episodes"]):
                value = episode["reward"]["value"]
                tests = {
                    "split": lambda x: x == split,  # noqa: B023
                    "min_step": step.__ge__,
                    "max_step": step.__le__,
                    "source": group["source"].__eq__,
                    "question": group["id"].__eq__,
                    "stop_reason": episode["stop_reason"].__eq__,
                    "min_reward": lambda x, value=value: value is not None and value >= x,
                    "max_reward": lambda x, value=value: value is not None and value <= x,
                    "problem": lambda _, value=value: value is None,
                    "text": lambda x, text=f"{group['question']}\n{episode['text']}": x.casefold() in text.casefold(),
                }
                if all(tests[key](given) for key, given in wanted.items()):
                    found.append((step, split, line, sample))
    return sorted(found)


@pytest.mark.parametrize("seconds", [60, 0])
def test_the_pages_of_any_filter_add_up_to_a_plain_search(run, seconds):
    episodes, dice, sizes = index.EpisodeIndex(run), random.Random(1), set()
    options = {"split": ["train", "val"], "min_step": [3], "max_step": [0, 6], "source": "ab", "question": ["q2"]}
    options |= {"min_reward": [0, 0.5], "max_reward": [0], "stop_reason": ["length"], "problem": ["reward_error"]}
    options |= {"text": [*WORDS, "STRASSE", "why 3", "a%b", "1_0"]}
    for number in range(60):
        wanted = {key: dice.choice(options[key]) for key in dice.sample(sorted(options), number % 4)}
        found, before = [], None
        while True:
            page = episodes.search(EpisodeFilter(**wanted, before=before), seconds)
            found += [(r.step, r.split, r.line, each.sample) for r in page.rows for each in r.samples if each.matches]
            assert all(each.tokens == 2 for r in page.rows for each in r.samples)
            if not (before := page.next and "-".join(map(str, page.next))):
                break
        assert sorted(found) == plain_search(run, wanted), wanted
        sizes.add(len(found))
    assert 0 in sizes and max(sizes) == 14 * 6 * 3


def test_a_search_that_runs_out_of_time_gets_further_each_time(run):
    episodes, wanted = index.EpisodeIndex(run), EpisodeFilter(text="nowhere")
    assert [episodes.search(wanted, 0).is_out_of_time for _ in range(14)] == [True] * 13 + [False]


def test_a_page_changes_its_version_with_the_run_and_a_repeated_step_replaces_the_old(run):
    client, url = client_for(run), "/runs/run/episodes?min_step=12"
    version = unescape(re.search(r'data-version="(.*?)"', client.get(url).text)[1])
    assert client.get(url, headers={"If-None-Match": version}).status_code == 304
    group = {"id": "new", "episodes": [{"text": "second attempt"}]}
    RunFolder(run).write_trajectories("train", 12, [json.dumps(group) + "\n", '{"id": "cut sho'])
    page = client.get(url, headers={"If-None-Match": version}).text
    assert page.count('<article class="row') == 1 and "second attempt" in page
    assert "train_000012.jsonl line 2 is damaged" in page


def test_it_serves_nothing_outside_the_run_and_writes_nothing(run, tmp_path):
    (tmp_path / "outside.jsonl").write_text(json.dumps({"episodes": [{"text": "private"}]}) + "\n")
    (run / "trajectories/train_000013.jsonl").symlink_to(tmp_path / "outside.jsonl")
    before, client = snapshot(run), client_for(run)
    assert "private" not in client.get("/runs/run/episodes").text
    for url in ("/runs/run/train/13/1", "/static/%2e%2e/app.py", "/runs/%2e%2e/episodes", "/runs/run/run.json"):
        assert client.get(url).status_code == 404
    assert client.get("/runs/run/train/12/" + "9" * 30).status_code == 404
    assert client.get("/", headers={"Host": "rebound.example"}).status_code == 400
    assert client.post("/").status_code == 405
    wrong = client.get("/runs/run/episodes?min_reward=high")
    assert wrong.status_code == 400 and "min_reward is wrong" in wrong.text
    assert snapshot(run) == before


def test_runs_of_one_name_are_told_apart_and_a_broken_one_hides_no_other(run, tmp_path):
    other = shutil.copytree(run, tmp_path / "copy/run")
    client = client_for(run, other, run)
    (other / "run.json").write_text('{"format": 2}')
    page = client.get("/?metric=grad_norm").text
    assert "step 12 of 12" in page and "has format 2" in page
    assert client.get("/runs/copy%3Arun/episodes").status_code == 200
    shutil.rmtree(other)
    assert "is gone" in client.get("/runs/copy%3Arun/episodes").text


def test_a_secret_in_an_earlier_versions_run_is_masked(run):
    record = json.loads((run / "run.json").read_text())
    record["settings"]["reward"] |= {"function": "mine.py:score", "kwargs": {"api_key": "Sup3r<Secret>Value"}}
    (run / "run.json").write_text(json.dumps(record))
    group = {"episodes": [{"text": "It said Sup3r<Secret>Value", "reward": {"error": "401 Sup3r<Secret>Value"}}]}
    (run / "trajectories/train_000012.jsonl").write_text(json.dumps(group) + "\n")
    client = client_for(run)
    for page in (client.get(f"/runs/run/{path}").text for path in ("episodes", "train/12/1")):
        assert "It said __MASKED__" in page and "Sup3r" not in page


def whole_page(client, url):
    while 'data-version=""' in (page := client.get(url).text):
        pass
    return page


@pytest.mark.slow
def test_a_moved_run_shows_the_frames_that_the_model_saw_from_any_folder(run_arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row("<video>Long?", videos=[noise_video(tmp_path / "a.mp4", 8)]), row("<image>What?", [noise(96, 64)])]
    write_rows(tmp_path / "data/rows.parquet", rows)
    settings = ["data.train=data/rows.parquet", "data.shuffle=false", "train.prompts_per_step=2", "rollout.context=80"]
    train(run_arguments("runs/first", *settings, "train.steps=1"))
    run = (tmp_path / "runs/first").rename(tmp_path / "runs/moved")
    monkeypatch.chdir("/")
    seen = lines(run / "trajectories/train_000001.jsonl")[0]["media"][0]["timestamps"]
    page = whole_page(client_for(run), "/runs/moved/train/1/1")
    assert 0 < len(seen) < 8  # the prompt was shrunk to fit
    assert re.findall(r"<figcaption>(.*?) s<", page) == [f"{time:.2f}" for time in seen]
    (tmp_path / "a.mp4").rename(tmp_path / "away.mp4")
    client = client_for(run)
    assert "Pictures are missing" in whole_page(client, "/runs/moved/train/1/1")
    (tmp_path / "away.mp4").rename(tmp_path / "a.mp4")
    assert "<img" in whole_page(client, "/runs/moved/train/1/1")
    write_rows(tmp_path / "data/rows.parquet", rows[::-1])
    page = whole_page(client_for(run), "/runs/moved/train/1/2")
    assert "data.train has changed since the run" in page and "<img" not in page and page.count("<article") == 4
