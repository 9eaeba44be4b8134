"""Test JSON, CSV and YAML files as people, Windows and spreadsheets save them."""

import json
import random
import resource
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.data.tables import json_rows, spooled
from reelrl.data.values import parse_structured
from reelrl.errors import InputError
from tables import read

ROWS = [
    {"id": "007", "question": 'Which "café",\nor 咖啡?', "answer": "1.50"},
    {"id": "2", "question": "NA", "answer": "None"},
]
CSV = 'id,question,answer\n007,"Which ""café"",\nor 咖啡?",1.50\n2,NA,None\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
CLEAN = {"a.csv": CSV, "a.jsonl": LINES, "a.json": ARRAY}


def found(folder, name, content, *arguments):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [{"id": q.id, "question": q.text, "answer": q.answer} for q in read(folder / name, *arguments)]


def separated(separator):
    return CSV.replace('",\n', "\0").replace(",", separator).replace("\0", '",\n')


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    "resave",
    [
        str,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip(),
        lambda text: f"\n{text}\n  \n\n",
        lambda text: f"```\n{text}\n```\n",
        lambda text: text.replace("é", "e\u0301"),
    ],
)
def test_any_text_file(tmp_path, name, resave):
    assert found(tmp_path, name, resave(CLEAN[name])) == found(tmp_path, name.upper(), resave(CLEAN[name])) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        separated(";"),
        separated("\t"),
        separated(", "),
        "sep=;\n" + separated(";"),
        "Questions, second batch\n,,\n" + CSV,
        CSV.replace("id,question,answer", "ID , Question,ANSWER "),
        CSV.replace("\n2,", "\n,,\n\n2,") + ",,\n",
        CSV.replace("answer\n", "answer,\n").replace("1.50\n", "1.50,\n").replace("None\n", "None,\n"),
        CSV.replace("\n2,", "\n\ufeffid,question,answer\n2,"),
        CSV.replace("answer\n", "answer,image\n"),
    ],
)
def test_csv_from_a_spreadsheet(tmp_path, content):
    assert found(tmp_path, "a.csv", content) == ROWS


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        ARRAY,
        json.dumps(ROWS),
        ARRAY.replace("}\n]", "},\n]"),
        LINES.replace("}\n", "},\n"),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps({"data": ROWS}, indent=1),
        '{"data": [\n' + LINES.replace("}\n", "},\n", 1) + "]}",
        json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
        json.dumps([row | {"image": float("nan"), "id": 2.0 if row["id"] == "2" else row["id"]} for row in ROWS]),
    ],
)
def test_json_in_any_shape(tmp_path, name, content):
    assert found(tmp_path, name, content) == ROWS


def test_json_is_read_alike_wherever_its_chunks_end(tmp_path, monkeypatch):
    rng = random.Random(0)
    rows = [{"id": str(i), "question": "?" + '"\\é]' * rng.randrange(60), "answer": rng.random()} for i in range(200)]
    for size in (16, 61, 256):
        monkeypatch.setattr(json_rows, "CHUNK", size)
        assert found(tmp_path, "a.json", json.dumps(rows, indent=1)) == rows


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Stop" is on which sign?', "red"), ('Who said "go"?', '"Ann"')],
        [('"Left open', "a"), ("Between", "b"), ('A nail of 3"', "c")],
        [("Which mark opens?", '"'), ("Which mark closes?", '"'), ("Last", "z")],
        [('"Size', '5"'), ("Next", "b")],
        [("First", "a"), ('"Never closed', "b")],
    ],
)
def test_quotes_in_plain_tsv_are_text(tmp_path, pairs):
    content = "".join(f"{question}\t{answer}\n" for question, answer in [("question", "answer"), *pairs])
    assert [(row["question"], row["answer"]) for row in found(tmp_path, "a.tsv", content)] == pairs


@pytest.mark.parametrize("quoting", [0, 1])
@pytest.mark.parametrize("text", ['"Stop" it', "two\nlines", "a\ttab", "def f():\n\treturn 1", '"'])
def test_quoted_tsv_keeps_its_cells(tmp_path, text, quoting):
    rows = [{"id": "1", "question": text, "answer": "a"}, {"id": "2", "question": "b", "answer": text}]
    assert found(tmp_path, "a.tsv", pd.DataFrame(rows).to_csv(sep="\t", index=False, quoting=quoting)) == rows


def test_mixed_types_from_datasets_are_parsed(tmp_path):
    parts = [{"type": "video", "video": "a.mp4"}, {"type": "text", "text": "Who?"}]
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    rows = [{"prompt": prompt, "answer": answer} for answer in (["Ann", "Anna"], "Bo")]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(path := tmp_path / "a.parquet")
    first, second = read(path)
    assert [message["content"] for message in first.conversation] == ["Be brief.", "<video>Who?"]
    assert (first.answer, second.answer) == (["Ann", "Anna"], "Bo")
    assert Dataset(load_settings().data, "train", [str(path)]).shards[0].may_have_videos()


def test_arrows_json_type_at_any_depth(tmp_path):
    cells = pa.array(['["a", "b"]', None, "{broken"], pa.json_())
    columns = {
        "question": ["?"] * 3,
        "reward_model": pa.StructArray.from_arrays([cells], ["ground_truth"]),
        "listed": pa.LargeListArray.from_arrays([0, 2, 2, 2], cells),
        "mapped": pa.MapArray.from_arrays([0, 1, 1, 1], pa.array(["k"]), cells[:1]),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    questions = iter(Dataset(load_settings().data, "train", [str(path)]))
    first = next(questions)
    assert (first.answer, first.extra) == (["a", "b"], {"listed": [["a", "b"], None], "mapped": {"k": ["a", "b"]}})
    assert next(questions).answer is None
    with pytest.raises(InputError, match="row 2: its reward_model is typed as JSON, and is not"):
        next(questions)


def test_more_files_than_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr(spooled, "IN_MEMORY_BYTES", 1)
    monkeypatch.setattr(spooled, "_spools", type(spooled._spools)())
    for number in range(60):
        (tmp_path / f"{number:02d}.jsonl").write_text(json.dumps({"question": "?", "answer": number}))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 20, limits[1]))
    try:
        answers = [question.answer for question in read(tmp_path)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert answers == list(range(60))


def test_a_huge_text_is_refused_before_it_is_tokenized(tmp_path):
    with pytest.raises(InputError, match=r"row 0: .*1,000,002 characters, and the limit is 1,000,000; .*limit_chars"):
        found(tmp_path, "a.jsonl", content := json.dumps({"question": "ab" * 500_000, "response": "ok"}))
    assert len(found(tmp_path, "a.jsonl", content, "data.limit_chars=1000002")) == 1
    parts = [{"type": "image", "image": "data:image/png;base64," + "A" * 400}, {"type": "text", "text": "?"}]
    embedded = json.dumps({"prompt": [{"role": "user", "content": parts}]})
    assert found(tmp_path, "a.jsonl", embedded, "data.limit_chars=9")[0]["question"] == "?"


def test_a_huge_bracketed_text_is_not_given_to_pythons_parser():
    assert parse_structured(huge := "[" + "None, " * 40_000 + "]") == huge
    assert parse_structured(f"['{huge}', None]") == [huge, None]


def test_a_legacy_encoding_and_a_decimal_comma_are_settings(tmp_path):
    assert found(tmp_path, "a.csv", CSV.encode("gbk"), "data.encoding=gbk") == ROWS
    german = "question;answer\nWie viel?;1.234,5\nUnd?;1.000\n"
    assert [row["answer"] for row in found(tmp_path, "a.csv", german, "data.decimal_mark=,")] == ["1234.5", "1000"]
    assert found(tmp_path, "a.csv", german, "data.decimal_mark=.")[0]["answer"] == "1.234,5"


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", CSV.encode("gbk"), "not UTF-8 text .*data.encoding"),
        ("a.csv", "question;answer\nWie viel?;1,5\n", r"row 0 \(line 2\): .*decimal comma"),
        ("a.csv", CSV + "3,One, two?,x\n", r"row 2 \(line 5\): .*4 filled cells.*in quotes"),
        ("a.csv", CSV + '3,"Open,x\n4,Next,y\n', "line 5 is not valid CSV"),
        ("a.csv", "question,answer,answer\na,b,c\n", "the column answer twice"),
        ("a.csv", "Frage;Antwort\na;b\n", "no prompt column, only Frage, Antwort"),
        ("a.csv", "question,answer\n", "has no train rows"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.json", "", "has no train rows"),
        ("a.json", ARRAY[:-20], "line 1[01]: .*ends too soon"),
        ("a.json", ARRAY[:-1], "inside its array"),
        ("a.json", ARRAY.replace('"None"', '"None",'), "line 11: .*a comma stands before"),
        ("a.json", str(ROWS), "straight double quotes"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"several lists of rows \(train, test\)"),
        ("a.jsonl", LINES + '{"question": "a", "image": "C:\\data"}\n', r"row 2 \(line 3\): .*backslash"),
        ("a.jsonl", '{"question": "cut\n' + LINES, r"row 0 \(line 1\): .*ends too soon"),
        ("a.jsonl", LINES + '{"question": "a", "question": "b"}\n', "'question' is given twice"),
        ("a.jsonl", LINES + '{"question": "\\ud83d"}\n', "half of a character"),
        ("a.jsonl", LINES + "[1]\n", "write each row as an object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_or_broken_file_says_why(tmp_path, name, content, problem):
    with pytest.raises(InputError, match=f"{name} .*{problem}"):
        found(tmp_path, name, content)


def test_a_source_that_is_spelt_two_ways_is_warned_of(tmp_path, caplog):
    found(tmp_path, "a.csv", "question,data_source\n?,photos\n?,Photos.\n")
    assert "'photos' and 'Photos.' are two sources" in caplog.text


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("```yaml\nrun: {}\n```", "remove the ```"),
        ("run:\xa0\n  dir: a", "no-break spaces"),
        ("run:\n\tdir: a", "no tabs"),
    ],
)
def test_pasted_settings_name_their_fault(tmp_path, text, remedy):
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"a.yaml line .*{remedy}"):
        load_settings([str(tmp_path / "a.yaml")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_from_windows(tmp_path, encoding):
    text = "---\r\nrun:\r\n  project: café  # 项目\r\n  \r\n"
    text += 'train:\r\n  lr: 1e-5 \r\n  steps: "7"\r\n  shared_prefix: FALSE'
    (tmp_path / "a.YAML").write_bytes(text.encode(encoding))
    settings = load_settings([str(tmp_path / "a.YAML")])
    assert (settings.run.project, settings.train.lr, settings.train.steps) == ("café", 1e-5, 7)
    assert not settings.train.shared_prefix
