"""Test routing, custom functions in real worker processes, and a judge on loopback."""

import json
import re
import socket
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import toy_rewards
from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.rewards import Response, Scorer
from reelrl.rewards.judge import _request_completion
from reelrl.types import Reward
from samples import question


def score(scorer, pairs):
    return scorer.score([(asked, Response(reply)) for asked, reply in pairs])


@pytest.fixture
def scorer():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(Scorer(load_settings(arguments).reward)))


@pytest.mark.slow
def test_routes_parts_and_clamp(scorer):
    routes = "reward.routes={'quiz/*': {choice: 1, format: 0.5}, quiz/sums: math}"
    replies = [
        (question("?", answer="B", source="quiz/a"), "<think>.</think><answer>B</answer>"),
        (question("?", answer="B", source="quiz/a"), "<think>.</think><answer>C</answer>"),
        (question("?", answer="1/2", source="quiz/sums"), r"\boxed{0.5}"),
        (question("?", answer="7", source="other"), "Seven."),
    ]
    assert score(scorer(routes, "reward.clamp=[0, 1.25]"), replies) == [
        Reward(1.25, 1, {"choice": 1, "format": 1}, answer="B"),
        Reward(0.5, 0, {"choice": 0, "format": 1}, answer="C"),
        Reward(1, 1, {"math": 1}, answer="0.5"),
        Reward(1, 1, {"numeric": 1}, answer="Seven."),
    ]


@pytest.mark.parametrize("location", ["toy_rewards", toy_rewards.__file__])
def test_a_verl_function_gets_its_keywords(scorer, location):
    (reward,) = score(scorer(f"reward.function={location}:compute_score"), [(question("?", bonus=2), "a")])
    assert reward == Reward(7, 1, {"function": 7, "function/acc": 1, "function/source_length": 4})


def test_an_async_function(scorer):
    assert score(scorer("reward.function=toy_rewards:awaited"), [(question("?"), "")])[0].value == 4


def test_failures_are_errors_and_not_wrong_answers(scorer):
    expected = {
        "raise": f"KeyError: 'no such thing', at {toy_rewards.__file__}:",
        "hang": "timed out after 1 s",
        "die": "ended with status 3",
        "nan": "returned nan",
        "inf": "returned inf",
        "none": "not a number",
        "text": "not a number",
    }
    pool = scorer("reward.function=toy_rewards:misbehaves", "reward.timeout_s=1", "reward.workers=1")
    *failed, fine = score(pool, [(question("?"), reply) for reply in [*expected, "fine"]])
    for reward, message in zip(failed, expected.values(), strict=True):
        assert reward.value is None and reward.accuracy is None and message in reward.error
    assert fine.value == 1


@pytest.mark.slow
def test_calls_run_concurrently(scorer, tmp_path):
    asked = question("?", folder=str(tmp_path))
    rewards = score(scorer("reward.function=toy_rewards:meets_others"), [(asked, reply) for reply in "abc"])
    assert [reward.value for reward in rewards] == [1, 1, 1]


@pytest.mark.parametrize(
    ("argument", "problem"),
    [
        ("reward.function=no_such_module:score", "No module named"),
        ("reward.function=toy_rewards:absent", "no attribute"),
        ("reward.function=shutil:copy", "missing a required argument"),
        ("reward.function=toy_rewards", "module:name"),
        ("reward.routes={a: choise}", "did you mean choice"),
        ("reward.routes={a: judge}", "set reward.judge.url"),
    ],
)
def test_bad_settings_are_refused_at_once(scorer, argument, problem):
    with pytest.raises(InputError, match=problem):
        scorer(argument)


class Judge(BaseHTTPRequestHandler):
    """This judge responds as the candidate's answer tells it to."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        order = body["messages"][-1]["content"].splitlines()[-1]
        self.server.seen.append((order, self.path, self.headers["Authorization"], body))
        first_time = sum(seen[0] == order for seen in self.server.seen) == 1
        if order == "hang":
            self.server.released.wait()
            return
        self.send_response({"refuse": 401, "throttle": 429, "busy": 503 if first_time else 200}.get(order, 200))
        self.end_headers()
        self.wfile.write(
            json.dumps({"choices": [{"message": {"content": order.replace("busy", "Correct.")}}]}).encode()
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "test-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.seen, server.released = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.settings = "reward.routes={test: judge}", f"reward.judge.url={server.url}", "reward.judge.model=j"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.mark.slow
def test_judge(scorer, judge):
    asked, orders = question("What is it?", answer="a heron"), ("CORRECT", "INCORRECT", "busy", "maybe", "refuse")
    rewards = score(scorer(*judge.settings, "reward.workers=1"), [(asked, order) for order in orders])
    assert [reward.value for reward in rewards] == [1, 0, 1, None, None]
    for reward, problem in zip(rewards[3:], ("neither CORRECT nor", "HTTP 401"), strict=True):
        assert problem in reward.error
    assert [seen[0] for seen in judge.seen] == ["CORRECT", "INCORRECT", "busy", "busy", "maybe", "refuse"]
    _, path, authorization, body = judge.seen[0]
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", "Bearer test-key", "j")
    assert "What is it?" in str(body) and "a heron" in str(body)


@pytest.mark.slow
def test_a_judge_that_hangs_times_out(scorer, judge):
    (reward,) = score(scorer(*judge.settings, "reward.timeout_s=0.5"), [(question("?"), "hang")])
    assert reward.value is None and "timed out" in reward.error


def test_a_throttled_or_unreachable_judge_is_retried_twice(judge):
    delays, body = [], {"messages": [{"content": "throttle"}]}
    request = _request_completion.retry_with(sleep=delays.append)
    with pytest.raises(ConnectionError, match="HTTP 429"):
        request(judge.url, body, {})
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="can't be reached"):
            request(f"http://127.0.0.1:{not_listening.getsockname()[1]}", body, {})
    assert delays == [0.5, 2] * 2 and len(judge.seen) == 3


def test_rules_read_the_last_turn_and_a_function_the_whole_episode():
    settings = load_settings(["reward.function=toy_rewards:letters", "reward.routes={test: {exact: 1, function: 1}}"])
    with closing(Scorer(settings.reward)) as scorer:
        (reward,) = scorer.score([(question("?", answer="a"), Response("a", transcript="<answer>b</answer>!a"))])
    assert reward.parts == {"exact": 1, "function": 14 / 20}


def test_an_expression_that_hangs_math_verify_is_an_error(scorer):
    (reward,) = score(scorer("reward.timeout_s=2"), [(question("?", answer="5"), r"\boxed{9^{9^{9^{9}}} - 9^{9^{9}}}")])
    assert reward.value is None and "timed out" in reward.error


@pytest.mark.parametrize(
    ("settings", "truth", "problem"),
    [
        ([], {"target": ["Lyon", "Lugdunum"]}, None),
        ([], [2, 5.5], None),
        ([], "3-9", "like a time span"),
        (["reward.routes={test: choice}"], "B", None),
        ([], "a <think> tag", "does not win"),
        (["reward.function=toy_rewards:letters"], "a", None),
        (["reward.function=own.py:boxed"], "12", None),
        (["reward.function=own.py:boxed"], 12, "does not win"),
        (["reward.function=own.py:broken"], "12", "fails on the ground truth .*KeyError"),
    ],
)
def test_the_ground_truth_has_to_win_as_a_reply(scorer, tmp_path, monkeypatch, settings, truth, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "def boxed(solution_str, ground_truth): return solution_str.partition('boxed{')[2][:-1] == ground_truth\n"
        "def broken(extra_info): return extra_info['level']\n"
    )
    found = scorer(*settings, "reward.workers=1").problem_with_truth(question("?", answer=truth))
    assert re.search(problem, found) if problem else found is None
