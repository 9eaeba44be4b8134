"""`reelrl score` on files of recorded replies."""

import json

import pytest
from typer.testing import CliRunner

from reelrl.cli import app
from reelrl.errors import InputError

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
