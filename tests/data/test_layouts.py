"""Test that every layout gives the same Questions, and that a bad row gets a clear error."""

import base64
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pandas as pd
import pytest

from reelrl.config import load_settings
from reelrl.data.dataset import Dataset, check_files
from reelrl.data.locate import KnownFiles
from reelrl.data.stream import Stream
from reelrl.data.turns import assistant_turns
from reelrl.errors import InputError
from reelrl.types import MediaOptions, Message
from samples import encoded, noise, row
from tables import essence, read, save

PNG = encoded(noise(8, 8))
BASE64 = base64.b64encode(PNG).decode()
CASES = [("1", "image", "a.png", 'Which "colour", 红?', "red"), ("2", "video", "v/b.mp4", "How many,\nin all?", "3")]
CASES += [("3", "text", None, "Why?", "So.")]


def user(content):
    return [{"role": "user", "content": content}]


def verl(name, kind, path, text, answer):
    media = {f"{kind}s": [{kind: path}]} if path else {}
    prompt = user(f"<{kind}>{text}" if path else text)
    return {
        "prompt": prompt,
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"id": name},
    } | media


def easyr1(name, kind, path, text, answer):
    media = {"images": [], "videos": []} | ({f"{kind}s": [path]} if path else {})
    return {"id": name, "problem": f"<{kind}>{text}" if path else text, "answer": answer} | media


def trl(name, kind, path, text, answer):
    parts = [{"type": kind}] * bool(path) + [{"type": "text", "text": text}]
    return {"id": name, "prompt": user(parts), "solution": answer} | ({kind: path} if path else {})


def swift(name, kind, path, text, answer):
    messages = user(f"<{kind}>{text}" if path else text)
    media = {f"{kind}s": path} if path else {}
    return {"id": name, "messages": messages, "solution": f"<answer> {answer} </answer>"} | media


def swift_flat(name, kind, path, text, answer):
    return {"id": name, "query": text, "response": answer} | ({kind: path} if path else {})


def swift_pairs(name, kind, path, text, answer):
    return {"id": name, "conversation": [{"human": text, "assistant": answer}]} | ({f"{kind}s": [path]} if path else {})


def video_r1(name, kind, path, text, answer):
    facts = {"problem_id": int(name), "problem": text, "data_type": kind, "problem_type": "free-form", "options": []}
    return facts | {"solution": f"<answer>{answer}</answer>", "path": f"./{path}" if path else ""}


def mini_o3(name, kind, path, text, answer):
    media = {f"{kind}s": [path]} if path else {}
    return {"doc_id": name, "problem": f"<{kind}>\n{text}" if path else text, "solution": answer} | media


def deepeyes(name, kind, path, text, answer):
    return verl(name, kind, path, text, answer) | {"env_name": "visual_toolbox_v2", "ability": "vl_chart"}


def llava(name, kind, path, text, answer):
    turns = [{"from": "human", "value": f"<image>\n{text}" if path else text}, {"from": "gpt", "value": answer}]
    return {"id": name, "conversations": turns} | ({kind: path} if path else {})


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "v").mkdir()
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "v/b.mp4").write_bytes(b"film")
    return tmp_path


@pytest.fixture
def one(folder):
    """Return a function that reads a row and returns its only Question."""

    def parse(content, *arguments):
        (question,) = read(save(folder / "rows.jsonl", [content]), *arguments)
        return question

    return parse


def expected():
    for name, kind, path, text, answer in CASES:
        media = [(kind, PNG if kind == "image" else b"film", MediaOptions())] if path else []
        yield name, "s", (Message("user", (0, text) if path else (text,)),), media, answer


@pytest.mark.parametrize("suffix", ["parquet", "json", "jsonl", "csv"])
@pytest.mark.parametrize(
    "layout", [verl, easyr1, trl, swift, swift_flat, swift_pairs, video_r1, mini_o3, deepeyes, llava]
)
def test_each_layout_in_each_format_gives_the_same_questions(folder, layout, suffix):
    path = save(folder / f"rows.{suffix}", [layout(*case) | {"data_source": "s"} for case in CASES])
    assert list(map(essence, read(path))) == list(expected())


@pytest.mark.parametrize("layout", [verl, easyr1, trl, llava])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda frame, path: frame.to_csv(path)),
        ("a.tsv.gz", lambda frame, path: frame.to_csv(path, sep="\t", index=False)),
        ("a.json", lambda frame, path: frame.to_json(path)),
        ("a.json", lambda frame, path: frame.to_json(path, orient="index")),
        ("a.json", lambda frame, path: frame.to_json(path, orient="table")),
        ("a.json", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
    ],
)
def test_a_shard_saved_again_by_pandas(folder, layout, name, write):
    shard = save(folder / "rows.parquet", [layout(*case) | {"data_source": "s"} for case in CASES])
    write(pd.read_parquet(shard), folder / name)
    assert list(map(essence, read(folder / name))) == list(expected())


def test_numpy_lists_in_a_cell_keep_their_items_apart(one, folder):
    question = one({"problem": "?", "images": "['a.png' 'b c.png'\n 'a.png']"})
    assert [ref.source.name for ref in question.media] == ["a.png", "b c.png", "a.png"]


@pytest.mark.parametrize(
    "entry",
    [
        "a.png",
        "./a.png",
        "{folder}/a.png",
        "file://{folder}/a.png",
        "/home/author/data/a.png",
        "C:\\Users\\author\\a.png",
        f"data:image/png;base64,{BASE64}",
        BASE64,
        {"bytes": BASE64, "path": "elsewhere.png"},
        {"bytes": None, "path": "a.png"},
        {"image": "a.png"},
        {"image_url": "a.png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}},
    ],
    ids=lambda entry: str(entry)[:30],
)
def test_spellings_of_an_image(one, folder, entry):
    entry = entry.replace("{folder}", str(folder)) if isinstance(entry, str) else entry
    part = {"type": "image", "image": entry}
    for content in ({"prompt": "?", "images": [entry]}, {"prompt": "?", "image": entry}, {"prompt": user([part])}):
        assert essence(one(content))[3] == [("image", PNG, MediaOptions())]


@pytest.mark.parametrize("entry", [PNG, {"bytes": PNG, "path": "elsewhere.png"}, {"bytes": b"", "path": "a.png"}])
def test_embedded_images(folder, entry):
    (question,) = read(save(folder / "rows.parquet", [{"problem": "?", "images": [entry]}]))
    assert essence(question)[3] == [("image", PNG, MediaOptions())]


@pytest.mark.parametrize(
    ("videos", "content"),
    [
        (["v/b.mp4"], b"film"),
        ("v\\b.mp4", b"film"),
        ("v/b", b"film"),
        ([{"type": "video", "video": "file:///mnt/author/v/b.mp4", "fps": None}], b"film"),
        (["data:video/mp4;base64," + base64.b64encode(b"film").decode()], b"film"),
        ([{"video": ["a.png", "a.png"]}], [PNG, PNG]),
        ([["a.png", {"image": "a.png"}]], [PNG, PNG]),
        (["a.png", "a.png"], [PNG, PNG]),
        ("frames", [b"9", b"10"]),
    ],
)
def test_spellings_of_a_video(one, folder, videos, content):
    (folder / "frames").mkdir()
    for number in ("9", "10"):
        (folder / f"frames/{number}.jpg").write_text(number)
    assert essence(one({"prompt": "<video>?", "videos": videos}))[3] == [("video", content, MediaOptions())]


def test_markers_take_media_in_order_across_messages(one, folder):
    content = row("", ["a.png", {"image": "file:///b.png"}], [{"video": "c.mp4", "fps": 1, "nframes": None}])
    content["prompt"] = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "<image>one<video>"},
        {"role": "user", "content": [{"type": "text", "text": "two"}, {"type": "image"}]},
    ]
    question = one(content)
    assert [message.parts for message in question.messages] == [("Be brief.",), (0, "one", 1), ("two", 2)]
    assert [ref.source for ref in question.media] == [folder / "a.png", folder / "c.mp4", Path("/b.png")]
    assert (question.modality, question.media[1].options.fps) == ("video", 1)


def test_unmarked_media_go_first_and_a_row_without_media_keeps_its_markers(one):
    question = one({"system": "Look.", "query": "Is <image> in it?", "image": "a.png", "video": "v/b.mp4"})
    assert [(m["role"], m["content"]) for m in question.conversation] == [
        ("system", "Look."),
        ("user", "<video>Is <image> in it?"),
    ]
    assert one({"problem": "What is <image> in SVG?", "images": []}).messages[0].parts == ("What is <image> in SVG?",)


def test_video_r1_shows_its_options_and_teaches_its_reasoning(one):
    content = video_r1("7", "video", "v/b.mp4", "Which?", "B")
    question = one(
        content | {"problem_type": "multiple choice", "options": ["A. x", "B. y"], "process": "<think>!</think>"}
    )
    assert (question.text, question.answer) == ("Which?\nOptions:\nA. x\nB. y", "B")
    assert question.extra["problem_type"] == "multiple choice"
    assert assistant_turns(question, "{answer}")[0][1].text == "<think>!</think>\n<answer>B</answer>"
    assert one(content | {"options": ["unused"]}).text == "Which?"
    assert one({"problem": "?", "solution": "<answer>A</answer>", "video_filename": "v/b.mp4"}).modality == "video"


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_each_pair_in_a_llava_row_is_a_question(folder, suffix):
    rows = [llava(str(i), "video", "v/b.mp4", "First?", "1") for i in range(5)]
    for content in rows[::2]:
        content["conversations"] += [{"from": "human", "value": "Second?"}, {"from": "gpt", "value": "2"}]
    path = save(folder / f"rows.{suffix}", rows)
    found = [(q.id, q.conversation[0]["content"], q.answer) for q in read(path)]
    assert found[:3] == [("0#0", "<video>First?", "1"), ("0#1", "<video>Second?", "2"), ("1", "<video>First?", "1")]
    settings = load_settings([f"data.train={path}"]).data
    stream = Stream(Dataset(settings, "train"), settings, 0)
    assert sorted(q.id for q in stream.take(8)) == sorted(q.id for q in stream.take(8)) == [name for name, *_ in found]
    dialogue = read(path, "data.split_pairs=false")[0]
    assert ([m.role for m in dialogue.messages], dialogue.answer) == (["user", "assistant", "user"], "2")


def test_a_dialogue_with_later_media_stays_whole(one):
    content = llava("1", "image", "a.png", "Where?", "Zoom.") | {"image": ["a.png", "a.png"]}
    content["conversations"] += [{"from": "human", "value": "Here: <image>"}, {"from": "gpt", "value": "Left."}]
    assert [reply.text for _, reply in assistant_turns(one(content), "")] == ["Zoom.", "Left."]


def test_other_columns_reach_the_reward(one):
    question = one({"prompt": "?", "answer": "4", "solution": "2 + 2", "Level": 3, "extra_info": '{"unit": "m"}'})
    assert (question.answer, question.extra) == ("4", {"answer": "4", "solution": "2 + 2", "Level": 3, "unit": "m"})


def test_a_class_label_is_its_name(folder):
    features = datasets.Features(question=datasets.Value("string"), label=datasets.ClassLabel(names=["cat", "dog"]))
    datasets.Dataset.from_dict({"question": ["?"], "label": [1]}, features).to_parquet(folder / "a.parquet")
    assert read(folder / "a.parquet")[0].answer == "dog"


def test_swift_options_for_a_row(one):
    options = {"max_pixels": 4096, "fps": 1, "enable_thinking": False}
    question = one(
        {"query": "?", "videos": [{"video": "a.mp4", "nframes": 4}, "b.mp4"], "chat_template_kwargs": options}
    )
    assert [(r.options.max_pixels, r.options.fps) for r in question.media] == [(4096, None), (4096, 1)]
    assert question.thinking is False


def test_columns_can_be_mapped(one, folder):
    content = {"Riddle": "?", "question": "no", "left": "a.png", "right": "b.png", "gold": {"Text": "x"}, "set": "s"}
    mapping = "{prompt: riddle, images: [left, right], answer: gold.text, source: set, ignore: thumb}"
    (folder / "map.yaml").write_text(f"data.columns: {mapping}")
    question = one(content | {"answer": "no", "thumb": "t.png"}, str(folder / "map.yaml"))
    assert (question.messages[0].parts, question.answer, question.source) == ((0, 1, "?"), "x", "s")
    with pytest.raises(InputError, match=r"data.columns.answer names gould, .*did you mean gold"):
        one(content, "data.columns.answer=gould")


def test_a_format_prompt(one, folder):
    (path := folder / "r1.jinja").write_text("{{ content | trim }} Answer in {{ extra_info.unit }}.\n")
    setting = f"data.format_prompt={path}"
    assert one({"problem": "<image>How far? ", "image": "a.png", "unit": "m"}, setting).messages[0].parts == (
        0,
        "How far? Answer in m.",
    )
    with pytest.raises(InputError, match=r"row 0.*r1.jinja fails on it .*unit"):
        one({"problem": "?"}, setting)


def test_urls_are_fetched_once_and_only_when_allowed(one, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        with pytest.raises(InputError, match=r"not fetched; set data.allow_urls"):
            one({"prompt": "?", "image": url})
        for _ in range(2):
            check_files(question := one({"prompt": "?", "image": url}, "data.allow_urls=true"))
            assert question.media[0].source.read_bytes() == PNG
        assert asked == ["/a.png"]
        with pytest.raises(InputError, match="status 404"):
            check_files(one({"prompt": "?", "image": url + "x"}, "data.allow_urls=true"))
        server.shutdown()


def test_an_authors_path_is_matched_by_its_longest_end():
    known = KnownFiles(["videos/a/1.mp4", "videos/b/1.mp4", "videos/a/2.mp4", "videos/caf\u00e9.mp4"])
    assert known.match("/mnt/x/b/1.mp4") == known.match("D:\\x\\b\\1.mp4") == "videos/b/1.mp4"
    assert known.match("file:///mnt/x/2.mp4") == "videos/a/2.mp4"
    assert known.match("/x/cafe\u0301.mp4") == known.match("file:///x/caf%C3%A9.mp4") == "videos/caf\u00e9.mp4"
    assert known.match("/mnt/x/b/2.mp4") is None
    with pytest.raises(InputError, match=r"could be videos/a/1.mp4 or videos/b/1.mp4"):
        known.match("/mnt/x/1.mp4")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (row("<image><image>", ["a.png"]), "2 <image> markers but the row has 1 image;"),
        (row("<image><video>", ["a.png"]), "1 <video> marker but the row has 0 videos;"),
        (row([{"role": "user", "content": [{"type": "image"}]}]), "1 <image> marker but the row has 0 images;"),
        (row("<image>", [{"bytes": None, "path": None}]), "neither bytes nor a path"),
        (row("<image>", ["data:image/png;base64,a*b"]), "broken base64"),
        (row("<image>", ["s3://bucket/a.png"]), "download it"),
        (row("<video>", videos=[{"video": []}]), "list of frames is empty"),
        (row("<video>", videos=[{"video": "a.mp4", "fps": 0}]), "fps = 0"),
        (row("<video>", videos=[{"video": "a.mp4", "fps": 1, "nframes": 4}]), "both fps and nframes"),
        (row("<video>", videos=[{"video": "a.mp4", "max_frame": 2}]), "did you mean max_frames"),
        (row("?") | {"prompt": []}, "prompt is empty"),
        (row(" "), "prompt is empty"),
        (row("?") | {"prompt": [{"role": "user"}]}, "lacks its role or content"),
        (row([{"role": "narrator", "content": "?"}]), "the role 'narrator'"),
        (row("?") | {"extra_info": "none"}, "not a mapping"),
        (row("?") | {"deep": json.loads("[" * 101 + "]" * 101)}, "more than 100 deep"),
        ({"prompt": "[{'role': 'user', 'content': 'cut"}, "cut or broken"),
        ({"question": "?", "query": "!"}, "could each be the question"),
        ({"question": "?", "Question": "!"}, "has both"),
        ({"question": "?", "photo": "a.png"}, "set data.columns.images=photo"),
        ({"question": "?", "image": "a.png", "image_2": "b.png"}, "image_2 holds an image or video"),
        ({"question": "?", "audios": ["a.wav"]}, "holds sound"),
        ({"question": "?", "chat_template_kwargs": {"chat_template": "x"}}, "it may hold"),
        ({"prompt": "?", "completion": "Wrong.", "label": False}, "preference data"),
        ({"question": "?", "image": "v/b.mp4"}, "is a video"),
        ({"question": "?", "video": {"video": "v/b.mp4", "start": 1}}, "give video_start"),
        ({"question": "?", "images": ["/x/cats/a.png", "/x/dogs/a.png"]}, "would both be"),
        ({"problem": "?", "data_type": "video", "path": ""}, "has no path"),
    ],
)
def test_a_bad_row_is_named(one, content, problem):
    with pytest.raises(InputError, match=rf"rows.jsonl row 0( \(line 1\))?: .*{problem}"):
        one(content)
