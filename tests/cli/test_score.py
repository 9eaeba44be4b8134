"""`reelrl score` on files of recorded replies."""

import json

import pytest
from typer.testing import CliRunner

from recording_rewards import recorded
from reelrl.cli import app
from reelrl.errors import InputError
from reelrl.rewards import Turn
from reelrl.types import ToolCall
from samples import noise

ROWS = [
    {"question": "<image>How many?", "image": "absent.png", "answer": "6", "response": r"\boxed{6}", "why": "stop"},
    {"question": "How many?", "answer": "6", "response": "6 or 7", "why": "stop"},
    {"question": "How many?", "answer": "6", "response": None, "why": "stop"},
    {"question": "How many?", "response": "6", "why": "stop"},  # the reply must not become the ground truth
    {"question": "Which?", "options": ["$4$", "$6$"], "answer": "B", "response": "The answer is 6", "why": "length"},
    {"question": "How many?", "answer": "6", "response": "", "why": "stop"},
]


def score(tmp_path, rows, *arguments):
    (path := tmp_path / "replies.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return CliRunner().invoke(app, ["score", str(path), "--reply", "response", *arguments], catch_exceptions=False)


def test_each_row_gets_its_score_in_order_or_null_with_a_reason(tmp_path):
    result = score(tmp_path, ROWS, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["scores"]) == (0, [1, 0, None, None, 1, 0])
    assert found["answers"][:2] == ["6", "6 or 7"] and found["no_answer"][5] == "its answer is empty"
    assert "row 2: response is None" in result.stderr and "no ground truth" in found["errors"][3]


def test_the_options_say_what_a_run_would_have_known(tmp_path):
    assert json.loads(score(tmp_path, ROWS, "--json", "--stop-reason", "why").stdout)["scores"][4] == 0
    assert "no answer in 4 rows: it never stopped thinking" in score(tmp_path, ROWS, "--thinking").stdout


def test_a_file_needs_no_prompts_and_a_reply_may_be_messages(tmp_path):
    rows = [{"answer": "a", "response": [{"role": "assistant", "content": "abc"}]}]
    assert json.loads(score(tmp_path, rows, "--json", "reward.function=toy_rewards:letters").stdout)["scores"] == [0.5]


def test_too_many_errors_fail_the_command_and_a_missing_column_is_named(tmp_path):
    assert score(tmp_path, ROWS[2:4]).exit_code == 1
    with pytest.raises(InputError, match="has no column response; did you mean responses"):
        score(tmp_path, [{"answer": "6", "responses": "6"}])


@pytest.mark.slow
def test_consecutive_rows_of_one_question_are_a_batch_with_their_columns_and_tokens(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(completions, completion_ids, level, **kwargs):\n"
        "    assert completions[0][0]['role'] == 'assistant'\n"
        "    return [100 * len(completions) + 10 * (n or 0) + len(ids) for n, ids in zip(level, completion_ids)]\n"
    )
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    cells = [("a.png", None, 3), ("a.png", 1, "many"), ("a.png", 2, [5, 6]), ("b.png", 3, "4")]
    rows = [{"prompt": prompt, "image": i, "level": n, "ids": t, "response": "Red, then."} for i, n, t in cells]
    function = f"reward.function={tmp_path}/mine.py:f"
    found = json.loads(score(tmp_path, rows, "--json", "--tokens", "ids", function).stdout)
    assert found["scores"] == [203, None, 222, 134] and "ids is 'many'" in found["errors"][1]
    assert json.loads(score(tmp_path, rows, "--json", function).stdout)["scores"] == [304, 314, 324, 134]
    with pytest.raises(InputError, match="takes the column level"):
        score(tmp_path, ROWS, function)


@pytest.mark.slow
def test_a_reward_that_asks_gets_the_rows_media_and_the_calls_in_its_messages(tmp_path):
    noise(40, 30).save(tmp_path / "a.png")
    call = {"function": {"name": "zoom", "arguments": {"x": 1}}}
    reply = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done."}]
    row = {"question": "What?", "why": "turns", "response": [*reply, {"role": "assistant", "content": "Red"}]}
    settings = ["reward.function=recording_rewards:episode", f"reward.kwargs.folder={tmp_path}"]
    rows = [row | {"image": name} for name in ("a.png", "absent.png")]
    found = json.loads(score(tmp_path, rows, "--json", "--stop-reason", "why", *settings).stdout)
    assert found["scores"] == [1, None] and "absent.png" in found["errors"][1]
    (given,) = recorded(tmp_path)
    assert given["media"][0].frames[0].tobytes() == noise(40, 30).tobytes() and given["stop_reason"] == "turns"
    assert given["turns"] == [Turn("", "Done."), Turn("Red")]
    assert given["tool_calls"] == [ToolCall(0, "zoom", '{"x": 1}')]
