"""The judge, against a server on loopback."""

import base64
import io
import json
import socket
import threading
import time
from contextlib import closing
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from reelrl.config import load_settings
from reelrl.config.schema import JudgeSettings
from reelrl.errors import InputError
from reelrl.rewards import Response, Scorer
from reelrl.rewards.judge import ask_judge
from reelrl.rewards.verdict import read_verdict
from samples import noise, noise_video, question
from scripted import run_group


class Handler(BaseHTTPRequestHandler):
    """It gives the server's `replies` in turn, each (status, headers, text), and repeats the last. None hangs."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append((self.path, self.headers["Authorization"], body))
        if not (reply := server.replies[min(len(server.seen), len(server.replies)) - 1]):
            server.released.wait()
            return
        self.send_response(reply[0])
        for header in reply[1].items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply[2]}}]}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "test-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.replies, server.released = [], [says("CORRECT")], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.settings = "reward.routes={test: judge}", f"reward.judge.url={server.url}", "reward.judge.model=j"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def says(text):
    return 200, {}, text


def throttled(retry_after):
    return 429, {"Retry-After": retry_after}, ""


def open_scorer(judge, *arguments):
    return closing(Scorer(load_settings([*judge.settings, "reward.workers=1", *arguments]).reward))


def ask(url, delays, **settings):
    return ask_judge(
        JudgeSettings(url=url, model="j", **settings), [{"role": "user", "content": "?"}], 30, delays.append
    )


VERDICTS = {
    1: [
        "CORRECT",
        "**Correct.**",
        "<think>It is not correct. Or is it?</think>\nCORRECT",
        "The candidate's answer is correct.",
        "Yes, the answer is correct because both name a heron.",
        "The wording is not the same. The correct answer is a heron.\n\nVerdict: CORRECT",
        "CORRECT - the same bird",
        '{"verdict": "correct"}',
        "<answer>Yes</answer>",
        "Both name a heron.\nJudgement: 1",
        "There is no difference in meaning, so the answer is CORRECT.",
        "Although the wording is not identical, the candidate is correct.",
        "No issues: CORRECT",
        "The candidate's answer matches the reference, so it is correct.",
        'The candidate answer "cat" is correct.',
        'The candidate answer "not a cat" is correct.',
        "Reference: No\nCandidate: No\nCORRECT",
        "Candidate: correct",
        "It does not differ from the reference and is therefore correct.",
        "The answer 3.5 is correct.",
        "That is the correct answer.",
        "I would grade this as CORRECT.",
        "CORRECT. The spelling is incorrect, but the meaning is the same.",
        "CORRECT, no issues.",
        "Correct. The candidate gives the correct answer.",
        "It is correct. No issues.",
        "At first it looks incorrect.\n\n**Final verdict:** Correct",
        "The candidate gives the correct answer.\nCORRECT",
    ],
    0: [
        "INCORRECT",
        "It isn't correct.",
        "It isn’t correct.",
        "not quite correct",
        "This cannot be considered correct",
        "That is far from correct",
        "NOT_CORRECT",
        "Not **correct**",
        "That is not the correct answer.",
        "INCORRECT. The correct answer is a heron.",
        "Incorrect: it does not name a heron.",
        "No.",
        "1. The birds differ.\nScore: 0",
        "NOT CORRECT",
        "The answer is not CORRECT.",
        "The birds differ, so the candidate isn't correct.",
        "The first half is correct.\nINCORRECT",
        "The reasoning is correct, but the answer is INCORRECT.",
        "Incorrect. Correct answer: a heron",
        "non-correct",
        "Incorrect, the correct option is B.",
        "Wrong.",
    ],
    0.75: ["0.75", "Nearly.\n**Score:** 0.75", "It is partly correct.\nScore: 0.75"],
    None: [
        "",
        "maybe",
        "Partially correct",
        "almost correct",
        "Anything but correct.",
        "I doubt that it is correct.",
        "Correct? No.",
        "Correct. Not!",
        "Correct: no",
        "Correct: 0",
        '{"correct": false}',
        "It is correct, but only in part.",
        "CORRECT. No, wait: INCORRECT.",
        "CORRECT or INCORRECT",
        "It is not incorrect.",
        "It fails to give the correct answer.",
        "Is it wrong?\nYes",
        "<think>It is correct.",
        "No issues.",
        "PARTIALLY CORRECT",
        "The answer is (partly) correct.",
        "Verdict: Partially CORRECT",
        "CORRECT/INCORRECT",
        "It is not\nCORRECT",
        "It is not: CORRECT",
        "It is not, strictly speaking, correct.",
        "It is not both complete and correct.",
        "It is neither complete nor correct.",
        "I don't think it is CORRECT.",
        "I do not think, however, the answer is correct.",
        "I would not mark it as CORRECT.",
        "No part of it is CORRECT.",
        "No answer is correct.",
        "If the bird is a heron, the answer is correct.",
        "The reference is correct.",
        "The reference is CORRECT, and the candidate is not.",
        "The reasoning is correct. The result is wrong.",
        "There is nothing incorrect in it.",
        "The spelling is incorrect, but the meaning is the same.",
        "The candidate does not contradict the correct answer.",
        "CORRECT\nScore: 0",
        "Score: 7",
        "Score: -1",
        "-1",
        "Score: 1/10",
    ],
}


@pytest.mark.parametrize(("reply", "expected"), [(reply, v) for v, replies in VERDICTS.items() for reply in replies])
def test_only_a_plain_verdict_scores_1(reply, expected):
    if expected is None:
        with pytest.raises(ValueError, match="neither CORRECT nor"):
            read_verdict(reply)
    else:
        assert read_verdict(reply) == expected


@pytest.mark.slow
def test_verdicts_become_rewards_and_failures_become_errors(judge):
    judge.replies = [says("CORRECT"), says("INCORRECT"), throttled("1"), says("Correct."), says("maybe"), (401, {}, "")]
    with open_scorer(judge) as scorer:
        rewards = scorer.score([(question("What is it?", answer="a heron"), Response("An egret"))] * 5)
    assert [reward.value for reward in rewards] == [1, 0, 1, None, None] and len(judge.seen) == 6
    assert "neither CORRECT nor" in rewards[3].error and "HTTP 401" in rewards[4].error
    path, authorization, body = judge.seen[0]
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", "Bearer test-key", "j")
    assert body["messages"][1]["content"] == "Question:\nWhat is it?\n\nReference:\na heron\n\nCandidate:\nAn egret"


@pytest.mark.slow
def test_a_judge_that_hangs_times_out(judge):
    judge.replies = [None]
    with open_scorer(judge, "reward.timeout_s=0.5") as scorer:
        (reward,) = scorer.score([(question("?"), Response("A"))])
    assert reward.value is None and "timed out" in reward.error


def test_a_busy_or_unreachable_judge_is_retried_twice(judge):
    judge.replies, delays = [(503, {}, ""), throttled("soon")], []
    with pytest.raises(ConnectionError, match="HTTP 429"):
        ask(judge.url, delays)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="can't be reached"):
            ask(f"http://127.0.0.1:{not_listening.getsockname()[1]}", delays)
    assert delays == [0.5, 2] * 2 and len(judge.seen) == 3


def test_retry_after_is_obeyed_for_as_long_as_the_time_limit_allows(judge):
    judge.replies, delays = [throttled("0"), *[throttled("5")] * 3, says("CORRECT"), throttled("12")], []
    assert ask(judge.url, delays) == 1 and delays == [0.5, 5, 5, 5]
    with pytest.raises(ConnectionError, match=r"asks for a wait of 12 s; raise reward\.timeout_s"):
        ask(judge.url, delays := [])
    assert delays == [12, 12]
    judge.replies = [throttled(formatdate(time.time() + 3600, usegmt=True))]
    with pytest.raises(ConnectionError, match=r"asks for a wait of 3\d\d\d s"):
        ask(judge.url, delays := [])
    assert not delays


def test_the_temperature_can_be_changed_or_left_out(judge):
    judge.replies = [(400, {}, "Unsupported parameter: temperature"), says("CORRECT")]
    with pytest.raises(ConnectionError, match=r"set reward\.judge\.temperature=null"):
        ask(judge.url, [])
    for value in ("0.6", "null"):
        ask(judge.url, [], temperature=load_settings([f"reward.judge.temperature={value}"]).reward.judge.temperature)
    assert [body.get("temperature", "none") for *_, body in judge.seen] == [0, 0.6, "none"]


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [
        ("absent.jinja", "absent.jinja' is neither a template nor a readable file"),
        ("Is {answer} equal to {ground_truth}?", r"has {answer} in single braces; .* {{ answer }}"),
        ("Is {{ answer }} equal to {ground_truth}?", "has {ground_truth} in single braces"),
        ("Is it right? " * 30, r"is neither a template nor a readable file; .* {{ answer }}"),
        ("Is {{ answer right?", "can't be used"),
        ("Is {{ answer }} like {{ truth }}?", "unknown variable truth"),
        ("Is it {{ ground_truth }}?", "does not show the reply"),
        ("Grade {{ answer }} by {{ extra_info.rubric }}", "fails on it .*rubric"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_request(judge, prompt, problem):
    with pytest.raises(InputError, match=problem), open_scorer(judge, f"reward.judge.prompt={prompt}") as scorer:
        scorer.check(question("?"))
    assert not judge.seen


@pytest.mark.slow
def test_the_judge_gets_its_prompt_and_the_media_that_the_model_saw(judge, make_policy, tmp_path):
    template = "{{ question }}|{{ ground_truth }}|{{ answer }}|{{ response }}|{{ extra_info.rubric }}"
    (prompt := tmp_path / "judge.jinja").write_text(template)
    own = f"reward.judge.prompt={prompt}", "reward.judge.media=true", "rollout.max_new_tokens=60"
    policy, settings = make_policy("qwen3_vl", *judge.settings, *own)
    judge.replies, image, video = [says("Score: 0.5")], noise(64, 96), noise_video(tmp_path / "a.mp4", 4)
    asked = question("<image><video>Why?", [image], [video], answer="A", rubric="Be kind.")
    group = run_group(policy, settings, asked, ["So <answer>{{ 6 }}</answer>"])
    assert group.episodes[0].reward.value == 0.5
    (message,) = judge.seen[0][2]["messages"]
    *captions, text = [part["text"] for part in message["content"] if part["type"] == "text"]
    assert text == "Why?|A|{{ 6 }}|So <answer>{{ 6 }}</answer>|Be kind."
    urls = [part["image_url"]["url"] for part in message["content"] if part["type"] == "image_url"]
    shown, *frames = (Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls)
    described = group.prompt.media.descriptions[1]
    assert shown.tobytes() == image.tobytes() and captions[0] == "Frame from 0s:"
    assert [list(frame.size) for frame in frames] == [described["view_size"]] * len(described["timestamps"])
