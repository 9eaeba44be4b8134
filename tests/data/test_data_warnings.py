"""Test that rows which are probably misread get a warning, and that ordinary rows get none."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from reelrl.checks.startup import open_data
from reelrl.config import load_settings
from reelrl.data import data_warnings as warnings_module
from reelrl.data.data_warnings import data_warnings
from releases import reelrl_in_process
from samples import row
from tables import read, save

PLAIN = {"question": "Which animal is it?", "answer": "cat"}
PETS = ["cat", "dog"]


@pytest.fixture
def warnings(tmp_path):
    """Return a function that gives the warnings of a file's last row. The file is a row, or else its text."""

    def find(content, *arguments, suffix="jsonl"):
        path = tmp_path / f"rows.{suffix}"
        path.write_text(content, encoding="utf-8") if isinstance(content, str) else save(path, [content])
        return data_warnings(read(path, *arguments)[-1])

    return find


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"options": PETS}, "choices that the prompt lacks, in options"),
        ({"Choices": '["cat", "dog"]', "answer": 0}, "in choices"),
        ({"choices": "cat | dog"}, "in choices"),
        ({"choices": {"text": PETS, "label": ["1", "2"]}, "answer": "1"}, "in choices"),
        ({"candidates": {"A": "cat", "B": "dog"}, "answer": ["A", "B"]}, "in candidates"),
        ({"A": "cat", "B": "dog", "C": "owl"}, "in a, b, c"),
        ({"Option A": 17, "Option B": 18, "answer": 17}, "in option_a, option_b"),
        ({"choice1": "cat", "choice2": "dog"}, "in choice1, choice2"),
        ({"extra_info": {"options": PETS}, "answer": "(b)"}, "in options"),
        ({"extra_info": {"options": PETS}, "question": "Which of the following?"}, "in options"),
        ({"Hint": "It purrs."}, "a column hint that the model never sees"),
        ({"context": ["It purrs.", "It naps."]}, "a column context"),
        ({"passage": "It purrs."}, "a column passage"),
        ({"text": "It purrs."}, "a column text"),
        ({"images": ["a.png"], "image": "b.png"}, "media in image that the model never sees"),
        ({"images": ["left/1.png"], "image_path": "right/1.png"}, "media in image_path"),
        ({"videos": ["a.mp4"], "video": "b.mp4"}, "data.columns.videos"),
        ({"image": "a.png", "diagram": "b.png"}, "media in diagram"),
        ({"answer": "\x1b[32mcat\x1b[0m"}, "escape code"),
        ({"answer": "cat\0"}, "a NUL"),
        ({"image": ""}, "an empty image cell"),
        ({"video": None}, "an empty video cell"),
        ({"images": [""]}, "an empty images cell"),
        ({"answer": None, "text": "It purrs."}, "taken from text, which may be a passage"),
        ({"answer": None, "text": "It purrs.", "gold": "cat"}, "set data.columns.answer=gold"),
        ({"answer": None, "output": "A dog.", "correct_answer": "cat"}, "set data.columns.answer=correct_answer"),
    ],
    ids=str,
)
def test_content_that_is_lost(warnings, change, words):
    (warning,) = warnings(PLAIN | change)
    assert words in warning


@pytest.mark.parametrize("media", [{}, {"image": "a.png"}])
@pytest.mark.parametrize(
    "marker",
    [
        *("<image2>", "<image 2>", "<image_2>", "<img>", "[IMG]", "[Image 1]", "<|image_pad|>", "<|vision_start|>"),
        *("<Video>", "<IMAGE>", "<ImageHere>", "<start_of_image>", '<img src="a.png">', "![](a.png)", "{image}"),
    ],
)
def test_a_marker_that_stays_as_text(warnings, marker, media):
    (warning,) = warnings({"question": f"See {marker} and say why.", "answer": "a"} | media)
    assert "stays as text" in warning and marker[:2] in warning


@pytest.mark.parametrize("column", ["question", "answer"])
@pytest.mark.parametrize(
    "latex", [r"\boxed{7}", r"\frac{3}{4}", r"2 \times 3", r"\theta", r"\text{cm}", r"\rho", r"a \neq b", r"$\nu$"]
)
def test_latex_with_single_backslashes(warnings, column, latex):
    line = json.dumps(PLAIN | {column: latex})
    assert warnings(line) == []
    (warning,) = warnings(line.replace("\\\\", "\\"))
    assert "where LaTeX has a backslash" in warning


@pytest.mark.parametrize(
    "cell", ["#N/A", "#DIV/0!", "#NAME?", "#WERT!", "#####", "Err:502", "nan", "=B2*2", "4.56789E+12", "4-Mar"]
)
def test_what_a_spreadsheet_left_behind(warnings, cell):
    assert "a ground truth that a spreadsheet" in warnings(f"question,answer\nWhy?,{cell}\n", suffix="csv")[0]
    assert "a question that a spreadsheet" in warnings(f"question,answer\n{cell},a\n", suffix="csv")[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("question,,answer\nWhy?,in metres,3\n", "column 2, which has no name"),
        (",question,answer\nin metres,Why?,3\n", "column 1, which has no name"),
        ("question,answer,Unnamed: 2\nWhy?,3,4\n", "column 3, which has no name"),
        ("question,answer,image\nWhy?,3,a.png\nHow?,4,\n", "an empty image cell"),
        ("question,answer,image\nHow?,4\n", "an empty image cell"),
        ('question\tanswer\tlevel\n"Why?\t3\nHow long is 5"\t4\n', "may be several rows"),
        (",Unnamed: 0,question,answer\n0,0,Why?,3\n", None),
        ("question,,answer\nWhy?,,3\n", None),
        ('id\tquestion\tanswer\n1\t"Why?\nSay."\t3\n', None),
        ("question,answer,image,video\nWhy?,3,,a.mp4\n", None),
    ],
)
def test_cells_of_a_csv_file(warnings, content, words):
    assert [words in warning for warning in warnings(content, suffix="csv")] == [True] * bool(words)


@pytest.mark.parametrize(
    "content",
    [
        row("<image>How far? Think first.", ["a.png"], answer="3", question="<image>How far?", index=0, split="train"),
        row("Which animal?", answer="cat", options=PETS, context="for the judge") | {"ability": "vision"},
        row("Why?") | {"images": None, "videos": None},
        PLAIN | {"images": [], "videos": None},
        PLAIN | {"images": ["pets/a.png", "b.png"], "image": "./a.png", "file_name": "a.png"},
        PLAIN | {"image": "data:image/png;base64,AAAA", "image_path": "a.png", "original": "b.jpg"},
        {
            "question": "It purrs.\n(A) Cat (B) $1 / 2$",
            "answer": "A",
            "options": ["A. cat", "1/2"],
            "hint": "It purrs.",
        },
        PLAIN | {"options": ["A", "B", "C"], "answer": "B", "num_options": 3, "solution": "It purrs."},
        {"question": "Is a[img] < image, or \\text{image}?\n\tan answer\tto it\ne) $5\neq. 3", "answer": "#FF0000"},
        {"question": "Why?", "response": "Because."},
        *(PLAIN | {"answer": answer} for answer in ("N/A", "None", "#1", "=", "6.02E+23", "x=2", "a\r\nb")),
    ],
    ids=lambda content: str(content)[-40:],
)
def test_an_ordinary_row_has_no_warning(warnings, content):
    assert warnings(content) == []


def test_following_a_warning_ends_it(warnings, tmp_path):
    (template := tmp_path / "f.jinja").write_text("{{ extra_info.hint }} {{ content }} {{ extra_info.options | join }}")
    assert warnings(PLAIN | {"hint": "It purrs.", "options": PETS}, f"data.format_prompt={template}") == []
    assert warnings(PLAIN | {"hint": "It purrs."}, "data.columns.ignore=hint") == []
    assert warnings(PLAIN | {"images": ["a.png"], "image": "b.png"}, "data.columns.images=[images, image]") == []
    assert warnings({"question": "?", "output": "A dog.", "gold": "cat"}, "data.columns.answer=gold") == []


@pytest.mark.repository
@pytest.mark.parametrize("folder", ["data", "data/probe", "data/probe-traces"])
def test_the_sample_has_no_warning(folder):
    questions = read(Path(__file__).parents[2] / folder, split=None)
    assert questions and not any(map(data_warnings, questions))


def test_training_and_import_log_each_warning_once(tmp_path, monkeypatch, caplog):
    path = save(tmp_path / "rows.csv", [PLAIN | {"image": ""}] * 3)
    monkeypatch.setattr(warnings_module, "_logged", set())
    with ExitStack() as stack:
        open_data(stack, load_settings([f"data.train={path}"]), "train")
    assert caplog.text.count("an empty image cell") == 1 and "rows.csv row 0" in caplog.text
    monkeypatch.setattr(warnings_module, "_logged", set())
    assert reelrl_in_process("data", "import", path, "--out", tmp_path / "out").count("an empty image cell") == 1
