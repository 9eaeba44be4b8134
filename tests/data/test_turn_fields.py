"""Loss flags, reasoning and tool calls on a row's turns: reading them, and keeping them through an import."""

import json

import datasets
import pytest

from reelrl.checks.inspection import Inspection
from reelrl.cli.data_reports import print_question
from reelrl.config import load_settings
from reelrl.data import importing
from reelrl.data.data_warnings import data_warnings
from reelrl.data.dataset import Dataset
from reelrl.data.turns import assistant_turns
from reelrl.errors import InputError
from reelrl.types import FunctionCall, Message
from tables import read, save

WEATHER = {"name": "weather", "description": "Look it up.", "parameters": {"type": "object", "default": None}}
OSLO, LIMA = ({"name": "weather", "arguments": {"city": city, "days": 2}} for city in ("Oslø", "Lima"))


def turn(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


ASK = turn("user", "Rain?")
TRACE = [
    ASK,
    turn("assistant", "No.", weight=0, rater="ann"),
    turn("user", "Look."),
    turn("assistant", reasoning="I need the forecast.", tool_calls=[{"id": "c1", "function": OSLO}]),
    turn("tool", "wet", name="weather", tool_call_id="c1"),
    turn("assistant", "Yes.", thinking="It says wet."),
]


@pytest.fixture
def one(tmp_path):
    def read_one(messages, suffix="jsonl", **columns):
        (question,) = read(save(tmp_path / f"rows.{suffix}", [{"messages": messages} | columns]))
        return question

    return read_one


def taught(question):
    return [reply.text for _, reply in assistant_turns(question, "{answer}")]


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("loss", False, True),
        ("loss", "False", None),
        ("weight", 0, 1),
        ("loss_scale", 0.0, 1.0),
        ("step_loss_mask", 0, 1),
        ("train", False, True),
        ("masked", True, False),
    ],
)
def test_a_flagged_turn_is_context_only(one, key, off, on):
    question = one(
        [ASK | {key: off}, turn("assistant", "No.", **{key: off}), ASK, turn("assistant", "Yes.", **{key: on})]
    )
    assert taught(question) == ["Yes."] and question.messages[1].text == "No." and not list(data_warnings(question))


def test_a_last_turn_that_is_left_out_or_calls_a_tool_is_no_ground_truth(one):
    question = one([ASK, turn("assistant", "Yes."), ASK, turn("assistant", "No.", loss=False)])
    assert (taught(question), question.answer) == (["Yes."], None)
    assert one([ASK, turn("assistant", "Let me look.", tool_calls=[OSLO])]).answer is None


def test_a_row_with_no_turn_to_learn_is_noted_and_refused(one):
    question = one([ASK, turn("assistant", "No.", loss=False)], answer="Yes.")
    assert ["SFT refuses" in warning for warning in data_warnings(question)] == [True]
    with pytest.raises(InputError, match=r"row 0.* marks every assistant turn"):
        taught(question)


def test_llava_pairs_keep_their_reasoning_and_a_flag_keeps_them_together(tmp_path):
    def pairs(**fields):
        turns = [("human", "<image>Who?", {}), ("gpt", "Ann", fields), ("human", "Where?", {}), ("gpt", "Here", {})]
        row = {"image": "a.png", "conversations": [{"from": role, "value": text} | more for role, text, more in turns]}
        return read(save(tmp_path / "rows.jsonl", [row]))

    assert [question.reply.reasoning for question in pairs(reasoning="Her hat.")] == ["Her hat.", ""]
    assert list(map(taught, pairs(loss=False))) == [["Here"]]


@pytest.mark.parametrize(
    "reply",
    [
        turn("assistant", "Yes.", reasoning_content="Clouds."),
        turn("assistant", "Yes.", reasoning="Clouds.", reasoning_content="Clouds.\n"),
        turn("assistant", "Yes.", thinking="<think>\nClouds.\n</think>"),
        turn("assistant", "<think>Clouds.</think>\nYes.", reasoning="Clouds."),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(one, reply):
    question = one([ASK, reply])
    assert (question.reply, question.answer) == (Message("assistant", ("Yes.",), "Clouds."), "Yes.")


def openai(call, encode):
    return {"type": "function", "function": call | {"arguments": encode(call["arguments"])}}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("calls", "role"),
    [
        ([turn("assistant", "Wait.", tool_calls=[openai(c, json.dumps) for c in (OSLO, LIMA)])], "tool"),
        ([turn("assistant", "Wait.", tool_calls=[openai(c, dict) for c in (OSLO, LIMA)])], "tool"),
        ([turn("assistant", "Wait."), *(turn("tool_call", json.dumps(c)) for c in (OSLO, LIMA))], "tool_response"),
        ([turn("gpt", "Wait."), turn("function_call", json.dumps([OSLO, LIMA]))], "observation"),
        ([turn("assistant", "Wait.", function_call=OSLO), turn("tool_call", str(LIMA))], "function"),
    ],
)
def test_every_spelling_of_a_call_reads_the_same(one, calls, role, suffix):
    question = one([ASK, *calls, turn(role, "wet"), turn("assistant", "Yes.")], suffix, tools=json.dumps([WEATHER]))
    expected = tuple(FunctionCall("weather", f'{{"city": "{city}", "days": 2}}') for city in ("Oslø", "Lima"))
    assert question.messages[1:] == (Message("assistant", ("Wait.",), calls=expected), Message("tool", ("wet",)))
    assert question.tools == ({"type": "function", "function": WEATHER},) and not list(data_warnings(question))


def test_a_call_turn_may_think_first_and_a_result_may_be_a_mapping(one):
    call = '<think>Look.</think>\n<tool_call>{"name": "weather", "arguments": {"unit": null}}</tool_call>'
    _, asked, result = one([ASK, turn("function_call", call), turn("tool", {"text": "wet", "mm": 3})]).messages
    assert asked == Message("assistant", (), "Look.", (FunctionCall("weather", '{"unit": null}'),))
    assert result.text == '{"text": "wet", "mm": 3}'


def test_a_completion_of_several_messages_is_taught_whole(one):
    question = one(TRACE[:1], completion=TRACE[3:])
    assert [reply.reasoning for _, reply in assistant_turns(question, "")] == ["I need the forecast.", "It says wet."]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (turn("assistant", "No.", weight=0.5), "weight = 0.5"),
        (turn("assistant", "No.", mask=True), "mask = True"),
        (turn("assistant", [{"type": "text", "text": "No.", "train": False}]), "a part of a message has train"),
        (turn("assistant", "No.", thinking=[{"text": "?"}]), "give its reasoning as text"),
        (turn("assistant", "No.", thinking="A", reasoning="B"), "different texts"),
        (turn("assistant", "<think>A</think>No.", reasoning="B"), "reasoning twice"),
        (turn("assistant", tool_calls=[{"function": {"arguments": "{}"}}]), "a tool call is"),
        (turn("assistant", tool_calls=[{"name": "weather", "arguments": '{"city": '}]), "give a mapping"),
        (turn("assistant", tool_calls=[{"name": "weather", "input": {"city": "Lima"}}]), "has input"),
        (turn("tool_call", "weather(Lima)"), "a tool call is"),
        (turn("user", "?", tool_calls=[OSLO]), "move the calls"),
    ],
)
def test_what_cannot_be_taught_as_written_is_refused(one, message, problem):
    with pytest.raises(InputError, match=rf"row 0.*{problem}"):
        one([ASK, message])


def test_keys_and_tools_that_are_not_read_are_noted(one):
    question = one([ASK | {"loss": True}, turn("assistant", "No.", refusal="Sorry.", audio=None)], tools=["weather"])
    notes = [warning.partition(",")[0] for warning in data_warnings(question)]
    assert notes == [
        "a key refusal on a turn of the assistant",
        "a key loss on a turn of the user",
        "a column tools that holds no function schemas",
    ]


@pytest.mark.parametrize(("schema_rows", "shards"), [(64, 1), (1, 2)])
def test_an_import_keeps_every_field(tmp_path, monkeypatch, schema_rows, shards):
    monkeypatch.setattr(importing, "SCHEMA_ROWS", schema_rows)
    rows = [{"messages": [ASK, turn("assistant", "Yes.")]}, {"messages": TRACE, "tools": json.dumps([WEATHER])}]
    rows += [{"messages": TRACE[:end]} for end in (2, 4, 5)] + [{"messages": [*TRACE[:2], TRACE[-1]]}]
    path, settings = save(tmp_path / "rows.jsonl", rows), load_settings([]).data
    importing.Import({"train": Dataset(settings, "train", [str(path)])}, settings, tmp_path / "out", 10**8).run(1)
    before, after = ([(q.messages, q.reply, q.tools, q.answer) for q in read(p)] for p in (path, tmp_path / "out"))
    files = sorted(map(str, tmp_path.glob("out/shards/*")))
    assert after == before and len(files) == shards
    if shards == 1:
        loaded = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))
        assert loaded[1]["prompt"][3]["tool_calls"][0]["function"]["name"] == "weather"


def test_show_prints_them(tmp_path, capsys):
    path = save(tmp_path / "rows.jsonl", [{"messages": TRACE, "tools": [WEATHER]}])
    print_question(Inspection(str(path), load_settings([])).show(0))
    assert capsys.readouterr().out.splitlines()[1:11] == [
        "tools: weather",
        "[user] Rain?",
        "[assistant, not learnt] No.",
        "[user] Look.",
        "[assistant] ",
        "  reasoning: I need the forecast.",
        '  calls weather with {"city": "Oslø", "days": 2}',
        "[tool] wet",
        "[assistant] Yes.",
        "  reasoning: It says wet.",
    ]
