"""Test that only the drawn rows' URLs are fetched, and that a bad row past the start-up check is skipped."""

import json
import os
import threading
from collections import Counter
from contextlib import closing

import pytest

from cluster import on_ranks, train_rank
from media_server import media_server
from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.data.stream import Stream
from reelrl.errors import InputError, ReelError, Unusable
from reelrl.media import download, load_media
from reelrl.media.recovery import Recovery
from reelrl.rollout import loading
from releases import reelrl_in_process
from runs import lines, outcome, train
from samples import encoded, noise, noise_video
from tables import read, save

URLS = "data.allow_urls=true"
SETTINGS = load_settings([URLS]).data
PNG = encoded(noise(8, 8))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with media_server() as server:
        yield server


def rows_at(server, count):
    return [
        {"id": i, "question": f"What is {i}?", "answer": "a", "image": f"{server.url}/{i}.png"} for i in range(count)
    ]


def asking(tmp_path, url):
    (question,) = read(save(tmp_path / "one.jsonl", [{"question": "?", "image": url}]), URLS)
    return question


def cached(tmp_path):
    return list((tmp_path / "cache/reelrl").glob("*"))


def stream_of(path, *arguments):
    settings = load_settings([f"data.train={path}", URLS, *arguments]).data
    return Stream(Dataset(settings, "train"), settings, 0)


def test_only_the_drawn_rows_are_fetched_and_in_parallel(server, tmp_path):
    dataset = Dataset(SETTINGS, "train", [str(save(tmp_path / "rows.jsonl", rows_at(server, 300)))])
    assert dataset.check(lambda question: None) == 300
    drawn = Stream(dataset, SETTINGS, 0).take(4)
    assert server.asked == []
    together = threading.Barrier(4, timeout=30)
    server.before_reply = lambda path: together.wait()
    with closing(loading.MediaLoader(SETTINGS, Recovery())) as loader:
        assert [media[0].frames[0].size for media in loader.load(drawn)] == [(64, 64)] * 4
    assert sorted(server.asked) == sorted(f"/{question.id}.png" for question in drawn)


@pytest.mark.parametrize("budget", [0, 1])
def test_the_whole_next_step_is_fetched_ahead_and_only_once(server, tmp_path, budget):
    def kind(question, media):
        return media[0].kind

    upcoming = stream_of(save(tmp_path / "rows.jsonl", rows_at(server, 50))).peek(5)
    arrived = threading.Semaphore(0)
    server.before_reply = lambda path: arrived.release()
    with closing(loading.MediaLoader(SETTINGS.model_copy(update={"prefetch_mb": budget}), Recovery())) as loader:
        loader.prefetch(upcoming, len, kind)
        assert all(arrived.acquire(timeout=30) for _ in upcoming)
        assert all(loader.submit(question, kind).result() == "image" for question in upcoming)
    assert len(server.asked) == 5


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Type": "image/png"}, b"\xef\xbb\xbf\n<!DOCTYPE html><p>Sign in</p>"),
        ({}, "<html>请登录</html>".encode("gbk")),
        ({}, b'{"error": "quota"}'),
        ({"Content-Type": "text/plain"}, b"Slow down"),
        ({}, b""),
        ({"Content-Length": len(PNG) + 9}, PNG),
    ],
    ids=["html", "gbk", "json", "text", "empty", "cut"],
)
def test_what_is_no_medium_is_not_cached(server, tmp_path, headers, body):
    server.replies["/a.png"] = 200, headers, body
    question = asking(tmp_path, f"{server.url}/a.png")
    with pytest.raises(Unusable, match=r"row 0.*/a.png can't be downloaded"):
        load_media(question, SETTINGS)
    assert cached(tmp_path) == []
    server.replies["/a.png"] = 200, {"Content-Type": "text/html"}, PNG  # mislabelled, but an image
    assert load_media(question, SETTINGS)[0].frames[0].size == (8, 8)


def test_a_page_that_an_earlier_version_cached_is_fetched_again(server, tmp_path):
    question = asking(tmp_path, f"{server.url}/a.png")
    (path := question.media[0].source).parent.mkdir(parents=True)
    path.write_text("<html>Try later</html>")
    assert load_media(question, SETTINGS)[0].frames[0].size == (64, 64)


def test_a_length_past_the_limit_is_refused_before_the_body(server, tmp_path):
    server.replies["/big.png"] = 200, {"Content-Length": download.MAX_BYTES + 1}, b""  # reading it would fail otherwise
    with pytest.raises(Unusable, match="it is over 4 GiB"):
        load_media(asking(tmp_path, f"{server.url}/big.png"), SETTINGS)


def test_a_cache_that_cannot_be_written_stops_the_run(server, tmp_path):
    (tmp_path / "cache").write_text("in the way")
    with pytest.raises(ReelError, match=r"can't write in .*XDG_CACHE_HOME") as raised:
        load_media(asking(tmp_path, f"{server.url}/a.png"), SETTINGS)
    assert not isinstance(raised.value, InputError)


def test_the_data_commands_fetch_images_videos_and_frames(server, tmp_path):
    server.replies["/v.mp4"] = 200, {}, noise_video(tmp_path / "v.mp4", 4).read_bytes()
    server.replies["/gone.png"] = 404, {}, b""
    frames = [f"{server.url}/{i}.png" for i in range(2)]
    media = [{"image": frames[0]}, {"video": f"{server.url}/v.mp4"}, {"video": frames}]
    rows = [{"question": f"{i}?", "answer": "a"} | each for i, each in enumerate(media)]
    path = save(tmp_path / "rows/rows.jsonl", rows)
    converted = json.loads(reelrl_in_process("data", "video-metadata", path.parent, URLS, "--json").splitlines()[0])
    assert (converted["videos"], converted["rows"]) == (1, 3)
    save(path, [*rows, {"question": "?", "answer": "a", "image": f"{server.url}/gone.png"}])
    found = json.loads(reelrl_in_process("data", "check", path, URLS, "--json", code=1).splitlines()[0])
    assert [problem["row"] for problem in found["problems"]] == [3] and "404" in found["problems"][0]["message"]
    reelrl_in_process("data", "import", path, URLS, "--out", tmp_path / "out", "--skip-bad")
    assert len([load_media(question, SETTINGS) for question in read(tmp_path / "out")]) == 3


def llava(number, image):
    turns = [{"from": role, "value": f"{role} {i}"} for i in range(3) for role in ("human", "gpt")]
    return {"id": number, "image": image, "conversations": turns}


@pytest.mark.parametrize("layout", ["plain", "pairs"])
def test_a_bad_row_keeps_its_place_in_the_order(tmp_path, layout):
    plain = [{"id": i, "question": f"{i}?", "answer": "a"} for i in range(9)]
    good = plain if layout == "plain" else [llava(i, "a.png") for i in range(9)]
    bad = [*good[:4], plain[4] | {"question": " "} if layout == "plain" else llava(4, "s3://b/a.png"), *good[5:]]
    streams = [stream_of(save(tmp_path / f"{name}.jsonl", rows)) for name, rows in (("good", good), ("bad", bad))]
    expected, found = (stream.take(54) for stream in streams)
    assert [None if q.problem else q.id for q in found] == [None if q.id[0] == "4" else q.id for q in expected]
    assert streams[0].position == streams[1].position
    skipped = next(question for question in found if question.problem)
    with pytest.raises(Unusable, match=r"^\S+bad.jsonl row 4 \(line 5\): (its prompt|the prompt|s3:)"):
        load_media(skipped, SETTINGS)
    with pytest.raises(InputError) as raised:
        load_media(skipped, load_settings(["data.bad_media=stop"]).data)
    assert not isinstance(raised.value, Unusable)


def test_a_bad_row_does_not_hide_the_rest_of_its_block(tmp_path):
    path = save(tmp_path / "rows.jsonl", [{"question": ""}, {"question": "Fine?"}])
    dataset = Dataset(SETTINGS, "train", [str(path)])
    assert dataset[1].text == "Fine?"
    with pytest.raises(InputError, match="row 0"):
        dataset[0]
    with pytest.raises(InputError, match="row 0"):
        dataset.check(lambda question: None)


@pytest.fixture
def flawed(server, tmp_path):
    """Return settings for twelve rows, of which four past the start-up check are bad, each in its own way."""
    rows = rows_at(server, 12)
    rows[4]["question"], rows[4]["image"], rows[6]["answer"], server.replies["/8.png"] = "", "", "", (403, {}, b"")
    for number in (3, 5, 7, 9, 11):
        rows[number]["image"] = f"{server.url}/shared.png"
    text = list(map(json.dumps, rows))
    text[10] = text[10][:20]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(text) + "\n")
    data = [f"data.train={path}", f"data.val={path}", URLS, "data.check_rows=3"]
    return [*data, "reward.function=", "rollout.samples=2", "rollout.max_new_tokens=2", "train.steps=3"]


def skipped_rows(folder):
    found = [line for path in sorted(folder.glob("trajectories/*.jsonl")) for line in lines(path)]
    return Counter(int(line["origin"].split()[2]) for line in found if not line["episodes"])


@pytest.mark.slow
@pytest.mark.parametrize("job", ["train", "sft"])
def test_a_run_skips_and_counts_bad_rows_and_resumes_exactly(flawed, run_arguments, tmp_path, job):
    history = train(run_arguments("unbroken", *flawed, "train.test_freq=1"), job)
    assert history[0]["val/loss_skipped" if job == "sft" else "val/rows/skipped"] == 4
    assert sum(line["rows/skipped"] for line in history[1:]) >= 4
    assert skipped_rows(tmp_path / "unbroken").keys() == {4, 6, 8, 10}
    for steps in (1, 3):
        train(run_arguments("run", *flawed, "train.test_freq=1", f"train.steps={steps}"), job)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    with pytest.raises(InputError, match="max_skip_rate"):
        train(run_arguments("strict", *flawed, "data.max_skip_rate=0"), job)


def rank_with_cache(rendezvous, cache, arguments):
    os.environ.update(XDG_CACHE_HOME=cache, no_proxy="127.0.0.1")
    return train_rank(rendezvous, arguments)


@pytest.mark.slow
def test_two_ranks_share_the_cache_and_skip_the_same_rows(server, flawed, run_arguments, tmp_path):
    # The first validation gives each rank rows with this URL, and neither gets a reply until both have asked.
    together = threading.Barrier(2, timeout=download.READ_TIMEOUT_S - 5)
    server.before_reply = lambda path: path == "/shared.png" and together.wait()
    first, second = on_ranks(2, rank_with_cache, str(tmp_path / "cache"), run_arguments("two", *flawed))
    assert first == second and first[0]["val/rows/skipped"] == 4 and server.asked.count("/shared.png") == 2
    assert not together.broken and len(cached(tmp_path)) == 4
    alone = train(run_arguments("one", *flawed))
    assert [line.get("rows/skipped") for line in first] == [line.get("rows/skipped") for line in alone]
    assert skipped_rows(tmp_path / "two") == skipped_rows(tmp_path / "one")
