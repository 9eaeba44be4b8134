"""`data check` and `data show`."""

import json
import logging
from pathlib import Path

import pytest
from PIL import Image

from reelrl.checks.inspection import Inspection
from reelrl.config import load_settings
from reelrl.runs.folder import RunFolder
from releases import reelrl, reelrl_in_process
from runs import lines, train
from samples import clock_frames, encoded, noise, time_shown, write_video
from tables import save


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.png").write_bytes(whole := encoded(noise(64, 96)))
    (tmp_path / "cut.png").write_bytes(whole[:2000])
    write_video(tmp_path / "a.mp4", clock_frames(range(10)), range(10))
    (tmp_path / "empty.mp4").touch()
    return tmp_path


def test_each_bad_row_is_found_in_one_pass(folder):
    good = {"problem": "?", "answer": "a"}
    changes = [
        ({"image": "a.png"}, None),
        ({"image": "cut.png"}, "cut.png"),
        ({"image": "gone.png"}, "does not exist"),
        ({"video": "a.mp4"}, None),
        ({"video": "empty.mp4"}, "empty"),
        ({"video": {"video": "a.mp4", "video_start": 50}}, "video_start"),
        ({"problem": "<image><image>", "image": "a.png"}, "2 <image> markers"),
        (
            {"answer": None},
            "no ground truth (reward_model.ground_truth, answer, solution), or an empty one; "
            "correct the row, or name its column in data.columns.answer",
        ),
        ({"problem_type": "regression"}, "not a number"),
    ]
    path = save(folder / "rows.jsonl", [good | change for change, _ in changes])
    path.write_text(path.read_text() + "{broken\n" + json.dumps(good))
    expected = {row: problem for row, (_, problem) in enumerate(changes) if problem} | {9: "not valid JSON"}
    report = json.loads(reelrl("data", "check", path, "--json", code=1))
    assert (report["rows"], [problem["row"] for problem in report["problems"]]) == (11, list(expected))
    for problem in report["problems"]:
        assert (
            f"rows.jsonl row {problem['row']} " in problem["message"] and expected[problem["row"]] in problem["message"]
        )
    assert "11 rows, 8 with a problem" in reelrl("data", "check", path, code=1)


def test_rows_that_may_be_misread_are_noted(folder):
    changes = {
        "stays as text": {"question": "<img>a.png</img>?"},
        "a column video_id": {"video_id": "a"},
        "does not cut": {"video": "a.mp4", "video_start": 1},
        "choices that the prompt lacks": {"choices": ["cat", "dog"], "answer": 1},
        "a question that the prompt lacks": {"prompt": "Look."},
        "list of structs": {"answer": [{"answer": "a"}]},
    }
    fine = [{"question": "A. cat B. dog", "options": ["cat", "dog"]}, {"prompt": "Say: Which  one?"}]
    rows = [{"question": "Which one?", "answer": "B"} | change for change in (*changes.values(), *fine)]
    found = Inspection(str(save(folder / "rows.jsonl", rows)), load_settings()).check()
    assert list(found.notes.values()) == [[row] for row in range(len(changes))]
    assert all(words in note for words, note in zip(changes, found.notes, strict=True))
    assert found.columns == {
        "question from question, truth from answer": 6,
        "question from prompt, truth from answer": 2,
    }


def test_data_never_reaches_the_terminal_raw(folder):
    text = "x\x1b]0;title\x07\x9b2J\rover"
    good = {"id": text, "question": text, "answer": text, "data_source": text}
    path = save(folder / "rows.jsonl", [good, good | {"data_source": f"{text}."}, good | {"image": f"{text}.png"}])
    for arguments, code in ((["check"], 1), (["show"], 0), (["show", "--row", "2"], 2)):
        output = reelrl_in_process("data", *arguments, path, code=code)
        assert r"x\x1b]0;title\x07\x9b2J" in output and output.replace("\n", "").isprintable()


def test_data_never_reaches_a_runs_log_raw(tmp_path):
    with RunFolder(tmp_path).running("train", load_settings(), {}):
        logging.getLogger("reelrl.data").warning("skipped \x1b[2J")
    assert r"skipped \x1b[2J" in (tmp_path / "train.log").read_text()


@pytest.mark.slow
def test_token_lengths_are_those_that_training_gets(folder, run_arguments):
    rows = [
        {"query": "?" * 10 * i, "answer": "a", "video" if i % 2 else "image": f"a.{'mp4' if i % 2 else 'png'}"}
        for i in range(1, 5)
    ]
    arguments = run_arguments("run", f"data.train={save(folder / 'rows.csv', rows)}", "train.steps=1")
    train(arguments)
    lengths = sorted(len(group["prompt_ids"]) for group in lines(folder / "run/trajectories/train_000001.jsonl"))
    found = Inspection(
        str(folder / "rows.csv"), load_settings([*arguments, f"rollout.context={lengths[1] + 6}"])
    ).check()
    assert (found.tokens["p50"], found.tokens["max"], found.tokens["over_context"]) == (lengths[1], lengths[3], 2)
    assert ["exceed the context" in problem["message"] for problem in found.problems] == [True, True]


@pytest.mark.slow
def test_show_gives_the_frames_and_their_times(folder):
    save(folder / "0.json", [{"query": "Other."}])
    save(folder / "1.json", [{"id": "q", "query": "When?", "image": "a.png", "video": "a.mp4", "answer": 3}])
    command = ("data", "show", folder, "--row", "1", "data.video.max_frames=4")
    shown = json.loads(reelrl(*command, "--json", "--save", folder / "seen"))
    assert (shown["id"], shown["answer"]) == ("q", 3)
    assert shown["messages"] == [{"role": "user", "content": "<image><video>When?"}]
    image, video = shown["media"]
    assert (image["kind"], image["width"], image["height"], video["timestamps"]) == ("image", 64, 96, [0, 3, 6, 9])
    assert Image.open(image["files"][0]).tobytes() == noise(64, 96).tobytes()
    assert [time_shown(Image.open(path)) for path in video["files"]] == pytest.approx([0, 3, 6, 9], abs=0.15)
    assert "video: 64x64, 4 frames at 0, 3, 6, 9 s" in reelrl(*command)
    assert "from 0 to 1" in reelrl("data", "show", folder, "--row", "2", code=2)


def test_a_row_can_switch_thinking_on(folder, model_folder):
    rows = [{"query": "?", "chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)]
    settings = load_settings([f"model.path={model_folder('qwen3_5')}"])
    inspection = Inspection(str(save(folder / "rows.json", rows)), settings)
    assert ["</think>" in inspection.show(row)["prompt"] for row in (0, 1)] == [False, True]


@pytest.mark.slow
@pytest.mark.repository
def test_the_sample_is_clean():
    found = Inspection(str(Path(__file__).parents[2] / "data"), load_settings(), "val").check()
    assert (found.rows, found.problems, found.modalities) == (96, [], {"image": 48, "video": 48})
    assert found.notes == {}


def test_a_row_that_cannot_be_won_is_noted_or_refused(folder):
    truths = [{"target": ["Bergen"]}, "an open <think> tag", "4-11", {"latitude": 60.4}, r"\frac{3}{7}"]
    found = Inspection(
        str(save(folder / "rows.jsonl", [{"question": "?", "answer": t} for t in truths])), load_settings()
    ).check()
    assert {note.partition(";")[0]: rows for note, rows in found.notes.items()} == {
        "a ground truth that does not win when it is the reply": [1],
        "a ground truth like a time span, which is matched exactly": [2],
    }
    assert [problem["row"] for problem in found.problems] == [3] and "none of the fields" in found.problems[0][
        "message"
    ]
