"""Reward functions in verl's, EasyR1's and TRL's conventions: how each is recognised, called and checked."""

import asyncio
import json
import re
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from textwrap import dedent

import pytest

from marks import slow
from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.rewards import Response, Scorer
from reelrl.rewards.conventions import Convention, read_signature
from reelrl.types import Reward
from samples import question


def signature_of(parameters, reward_type=None, **kwargs):
    names = {}
    exec(f"from typing import *\ndef f({parameters}): ...", names)
    return read_signature(names["f"], kwargs, reward_type)


@pytest.mark.parametrize(
    ("parameters", "reward_type", "expected"),
    [
        ("", None, Convention.VERL),
        ("**kwargs", "batch", Convention.VERL),
        ("solution_str, ground_truth, method='strict'", "batch", Convention.VERL),
        ("solution_str=None, solution_strs=None, completions=None", None, Convention.VERL),
        ("ground_truth, prompts=None, **kwargs", None, Convention.VERL),
        ("tool_calls", None, Convention.VERL),
        ("predict_str, ground_truth, use_boxed=True, format_score=0.1", None, Convention.POSITIONAL),
        ("model_output, ground_truth, extra_info=None", "batch", Convention.POSITIONAL),
        ("data_sources, solution_strs, ground_truths, extra_infos", None, Convention.VERL_BATCH),
        ("reward_inputs, format_weight=0.1", None, Convention.EASYR1_BATCH),
        ("x: List[Dict[str, Any]], **kwargs", None, Convention.EASYR1_BATCH),
        ("x, /", "batch", Convention.EASYR1_BATCH),
        ("completions", "batch", Convention.EASYR1_BATCH),
        ("reward_inputs", "sequential", Convention.EASYR1),
        ("reward_input: 'dict[str, Any]', tool_calls", None, Convention.EASYR1),
        ("predicts, ground_truths, format_weight=0.1", None, Convention.POSITIONAL_BATCH),
        ("predicts, ground_truths", "batch", Convention.POSITIONAL_BATCH),
        ("solution_strs, ground_truths", None, Convention.VERL_BATCH),
        ("completions, ground_truths", None, Convention.TRL),
        ("completions", None, Convention.TRL),
        ("completions, ground_truth, **kwargs", None, Convention.TRL),
        ("completion_ids, **kwargs", None, Convention.TRL),
        ("completions=None, solution=None, **kwargs", None, Convention.TRL),
    ],
)
def test_the_signature_tells_the_convention(parameters, reward_type, expected):
    assert signature_of(parameters, reward_type).convention is expected


@pytest.mark.parametrize(
    ("parameters", "reward_type", "problem"),
    [
        ("reward_input", None, "set REWARD_TYPE"),
        ("text", None, "name it solution_str"),
        ("words: str", None, "name it solution_str"),
        ("reward_inputs", "batched", "REWARD_TYPE is 'batched'"),
        ("completions, **kwargs", "batch", "remove REWARD_TYPE"),
        ("solution_str, completions", None, "solution_str of verl's convention and completions of TRL's"),
        ("solution_str, threshold", None, "'threshold'; set each in reward.kwargs"),
        ("reward_inputs, max_length", "batch", "'max_length'; set each in reward.kwargs"),
        ("reward_inputs, max_length", None, "'max_length'; set each in reward.kwargs"),
        ("data_source, solution_string, ground_truth", None, "'solution_string'; did you mean solution_str"),
        ("solution_str, ground_truths", None, "did you mean ground_truth"),
        ("predict_str, ground_truth, tool_call", None, "did you mean tool_calls"),
        ("solution_str, /", None, "positional only"),
    ],
)
def test_an_unclear_signature_is_refused(parameters, reward_type, problem):
    with pytest.raises(TypeError, match=problem):
        signature_of(parameters, reward_type)


def test_the_settings_fill_parameters_and_a_misspelt_one_is_refused():
    assert signature_of("reward_inputs, max_length", max_length=5).convention is Convention.EASYR1_BATCH
    with pytest.raises(TypeError, match="did you mean format_weight"):
        signature_of("reward_inputs, format_weight=0.1", format_wieght=1)


def test_a_default_is_kept_where_the_parameter_may_be_the_functions_own_option():
    found = signature_of("solution_str, media, tool_calls=None, stop_reason='', response_length=None, turns=3")
    assert found.keywords == ("solution_str", "tool_calls", "stop_reason", "media")
    assert found.kept_defaults == ("response_length", "turns")
    assert signature_of("solution_str, tool_calls=False").kept_defaults == ("tool_calls",)


@pytest.fixture
def scorer(tmp_path, monkeypatch):
    """From the source of mine.py and further settings to a Scorer. By default its reward is the function `f`."""
    monkeypatch.chdir(tmp_path)

    def make(source, *arguments):
        (tmp_path / "mine.py").write_text(dedent(source).lstrip())
        named = [] if any("reward.functions" in argument for argument in arguments) else ["reward.function=mine.py:f"]
        settings = load_settings([*named, "reward.workers=1", *arguments])
        made = stack.enter_context(closing(Scorer(settings.reward)))
        made.set_run(settings)
        return made

    with ExitStack() as stack:
        yield make


def score(scorer, asked, *replies):
    return asyncio.run(scorer.score_group(asked, [Response(r) if isinstance(r, str) else r for r in replies]))


def test_easyr1_gets_the_group_as_a_batch_with_the_settings_options(scorer):
    source = """
        def f(reward_inputs, weight, strict=True):
            assert reward_inputs[1] == {"response": "b", "response_length": 3, "ground_truth": "a"} and not strict
            right = [each["response"] == each["ground_truth"] for each in reward_inputs]
            return [{"overall": weight * r, "accuracy": r, "score": 9, "size": len(right), "x": None} for r in right]
    """
    made = scorer(source, "reward.kwargs.weight=0.5", "reward.kwargs.strict=false")
    assert score(made, question("?"), "a", Response("b", token_ids=(7, 8, 9))) == [
        Reward(right / 2, right, {"function": right / 2, "function/accuracy": right, "function/size": 2})
        for right in (1, 0)
    ]


@pytest.mark.slow
def test_reward_type_is_that_of_the_file_that_is_named(scorer, tmp_path):
    (tmp_path / "helper.py").write_text(
        "def f(x): return dict(overall=len(x['response']), accuracy=-1, accuracy_normalized=0)"
    )
    made = scorer("from helper import f\nREWARD_TYPE = 'sequential'")
    rewards = score(made, question("?"), "a", "bb")
    assert [(reward.value, reward.accuracy) for reward in rewards] == [(1, 0), (2, 0)] and not made.needs_group


@pytest.mark.slow
@pytest.mark.parametrize(
    ("third", "settings", "text"),
    [
        ("use_boxed=True", [], "a"),
        ("extra_info=None", [], "a<|im_end|>"),
        ("extra_info=None", ["reward.special_tokens=false"], "a"),
        ("use_boxed=True", ["reward.special_tokens=true"], "a<|im_end|>"),
    ],
)
def test_the_positional_forms_and_their_special_tokens(scorer, third, settings, text):
    extra_info = {"question": "Q", "num_turns": 2, "rollout_reward_scores": {}}
    expected = (text, "a", extra_info if "extra_info" in third else True)
    source = f"def f(predict_str, ground_truth, {third}): return tuple(locals().values()) == {expected}"
    reply = Response("a", raw_transcript="a<|im_end|>")
    assert score(scorer(source, *settings), question("?", question="Q"), reply)[0].value == 1


@pytest.mark.slow
def test_verls_batch_form_and_a_rows_own_num_turns(scorer):
    source = """
        def f(data_sources, solution_strs, ground_truths, extra_infos, turns):
            assert (data_sources, ground_truths, [t[0].reply for t in turns]) == (["test"] * 2, ["a"] * 2, ["a", "b"])
            return [{"score": extra["num_turns"], "acc": s == "a"} for s, extra in zip(solution_strs, extra_infos)]
    """
    rewards = score(scorer(source), question("?", num_turns=7), "a", "b")
    assert [(reward.value, reward.accuracy) for reward in rewards] == [(7, 1), (7, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "def f(predict, ground_truth): return dict(overall=0.5 + (predict == ground_truth), accuracy=predict == 'a')",
        "def f(predicts, ground_truths):\n"
        "    return [dict(overall=0.5 + (p == t), accuracy=p == t) for p, t in zip(predicts, ground_truths)]",
    ],
)
def test_easyr1s_older_forms(scorer, source):
    assert [(r.value, r.accuracy) for r in score(scorer(source), question("?"), "a", "b")] == [(1.5, 1), (0.5, 0)]


GRADERS = """
    def accuracy_reward(completions): return [None]
    def math_reward(completions): return [None]
    def code_reward(completions): return [0.25]
    def format_reward(completions): return [1.0]
    def ungraded(solution_str): return {"score": 1.0, "acc": None}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "route", "expected"),
    [
        ("accuracy_reward format_reward", "function", (1, None)),
        ("math_reward format_reward", "function", (1, None)),
        ("math_reward", "{function: 1, format: 1}", (1, None)),
        ("ungraded", "function", (1, None)),
        ("accuracy_reward format_reward", "{function: 1, exact: 1}", (1, 0)),
        ("math_reward code_reward", "function", (0.25, 0.25)),
    ],
)
def test_a_reply_that_nothing_grades_has_no_accuracy(scorer, names, route, expected):
    functions = ",".join(f"mine.py:{name}" for name in names.split())
    made = scorer(GRADERS, f"reward.functions={functions}", f"reward.routes={{test: {route}}}")
    (reward,) = score(made, question("?"), "<think>So.</think><answer>wrong</answer>")
    assert (reward.value, reward.accuracy) == expected


@pytest.mark.slow
def test_a_function_that_the_routes_leave_no_source_is_warned_about(scorer, caplog):
    routes = scorer("def f(solution_str): return 1", "reward.routes={shapes/*: choice}").routes
    routes.check_sources({"shapes/a", "other"})
    assert "scores no data_source" not in caplog.text
    routes.check_sources({"shapes/a"})
    assert "reward.function scores no data_source" in caplog.text and "reward.routes={}" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "truth", "text"),
    [("rule_score", "B", "The answer is B. But wait,"), ("box_iou", [2, 2, 8, 8], "[2, 2, 8, 8]")],
)
def test_a_built_in_rule_gives_nothing_for_a_turn_that_never_stopped_thinking(scorer, call, truth, text):
    made = scorer(f"import reelrl\ndef f(turns, ground_truth): return reelrl.{call}(turns[-1], ground_truth)")
    replies = Response(text, True, True), Response(f"So.</think>{text}", True)
    assert [reward.value for reward in score(made, question("?", answer=truth), *replies)] == [0, 1]


TRL = """
    import numpy

    async def accuracy(prompts, completions, solution, level, trainer_state, log_metric, log_extra, **kwargs):
        assert prompts == [[{"role": "user", "content": "Why?"}]] * 3 and level == [4] * 3
        assert (trainer_state.global_step, trainer_state.max_steps) == (0, 6)
        assert kwargs == {"data_source": ["test"] * 3, "completion_ids": kwargs["completion_ids"], "hint": [None] * 3}
        log_metric("size", len(prompts))
        log_extra("place", [0, 1, 2])
        log_extra("note", ["text"] * 3)
        texts = [completion[0]["content"] for completion in completions]
        return [None if text == "n/a" else text == truth for text, truth in zip(texts, solution)]

    def get_length_reward(scale):
        def length(completions: list[str], **kwargs):
            return numpy.array([scale * len(text) for text in completions])
        return length
"""


def test_trl_functions_are_summed_by_weight_where_they_apply(scorer):
    second = "{function: mine.py:get_length_reward, weight: 0.5, kwargs: {scale: 10}}"
    made = scorer(TRL, f"reward.functions=[mine.py:accuracy, {second}]", "train.steps=3", "train.epochs_per_step=2")
    made.check(question("Other", hint="a column that only this row fills"))
    made.check(asked := question("Why?", level=4))
    made.check_columns()
    right, wrong, skipped = score(made, asked, "a", "bb", "n/a")
    assert [(r.value, r.accuracy) for r in (right, wrong)] == [(6, 1), (10, 0)]
    logged = {"function/accuracy/size": 3, "function/accuracy/place": 2}
    assert skipped.parts == {"function": 15, "function/length": 30} | logged
    assert (skipped.accuracy, skipped.not_applicable, right.not_applicable) == (None, ("function/accuracy",), ())


@pytest.mark.slow
def test_a_plain_prompt_gives_trl_plain_text_and_a_reply_that_nothing_scores_is_no_wrong_answer(scorer):
    source = """
        def f(prompts, completions, **kwargs):
            return [{"a": 1, "b": None, "c": float("nan")}[c] for c in completions] if prompts[0] == "?" else None
    """
    asked = replace(question("?"), is_plain_prompt=True)
    right, *skipped = score(scorer(source), asked, *"abc")
    assert right.value == 1 and all(r.value is None and "no other reward applies" in r.error for r in skipped)
    routed = scorer(source, "reward.routes={test: {function: 1, exact: 2}}")
    assert [(reward.value, reward.accuracy) for reward in score(routed, asked, *"ab")] == [(3, 1), (0, 0)]


@pytest.mark.slow
def test_trls_own_rewards(scorer):
    from trl import rewards

    functions = [
        {"function": "trl.rewards:think_format_reward"},
        {"function": "trl.rewards:accuracy_reward", "weight": 2},
        {"function": "trl.rewards:get_repetition_penalty_reward", "kwargs": {"ngram_size": 2}},
    ]
    texts, ids = [r"<think>So.</think> \boxed{12}", r"\boxed{13}"], [(1, 2, 3), (4, 4, 4, 4)]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    columns = zip(
        rewards.think_format_reward(completions),
        rewards.accuracy_reward(completions, ["12", "12"]),
        rewards.get_repetition_penalty_reward(2)(list(map(list, ids))),
        strict=True,
    )
    made = scorer("", f"reward.functions={json.dumps(functions)}", "reward.timeout_s=120")
    found = score(
        made, question("?", answer="12"), *(Response(t, token_ids=i) for t, i in zip(texts, ids, strict=True))
    )
    assert [reward.value for reward in found] == [a + 2 * b + c for a, b, c in columns] == [3, pytest.approx(-2 / 3)]


@pytest.mark.slow
def test_a_column_that_no_row_has_is_refused_before_any_reply(scorer):
    made = scorer("def f(completions, levle, **kwargs): ...")
    made.check(question("?", level=1))
    with pytest.raises(InputError, match=r"mine.py:1 takes the column levle.*did you mean level"):
        made.check_columns()


@pytest.mark.slow
def test_a_built_in_rule_in_place_of_a_function_is_sent_to_the_routes(scorer):
    with pytest.raises(InputError, match="name a built-in rule in a route"):
        scorer("", "reward.function=math")


@pytest.mark.slow
def test_a_wrong_signature_names_its_line_and_the_conventions(scorer):
    with pytest.raises(InputError, match=r"mine.py:2: missing a required argument: 'a'.*verl's.*EasyR1's.*TRL's"):
        scorer("import os\ndef f(a, b): ...")


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def f(completions): return [1]", "a list of 1 for a batch of 2, not a list that has a number or None"),
        slow("def f(completions): return 1.0", "returned 1.0, not a list"),
        slow("def f(completions): return [1, '0']", "a list with '0', not"),
        slow("def f(inputs): return [1, 0]", "a list with 1, not a list that has a dict with a numeric `overall`"),
        slow("def f(x: dict): return {'score': 1}", "{'score': 1}, not a dict with a numeric `overall`"),
        slow("def f(predict_str, ground_truth): pass", "returned None, not a number or a dict"),
    ],
)
def test_a_wrong_result_stops_at_once(scorer, source, problem):
    with pytest.raises(InputError, match=f"mine.py:1 .*{re.escape(problem)}"):
        score(scorer(source), question("?"), "a", "b")


@pytest.mark.slow
def test_a_batch_that_raises_fails_its_own_group_only(scorer):
    made = scorer("def f(completions: list[str]):\n return [1 / len(text) for text in completions]")
    groups = [[(question("?"), Response(text)) for text in texts] for texts in (["a", ""], ["a", "bb"])]
    rewards = made.score_groups(groups)
    assert [reward.value for reward in rewards] == [None, None, 1, 0.5]
    assert all(re.search("ZeroDivisionError.*mine.py:2", reward.error) for reward in rewards[:2])


class KeepAlive(BaseHTTPRequestHandler):
    """This server answers with the client's port, which stays the same for as long as the connection does."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"%05d" % self.client_address[1])

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_an_async_client_keeps_its_connection_between_calls(scorer):
    source = """
        import httpx
        client = httpx.AsyncClient(trust_env=False)
        async def f(solution_str):
            return int((await client.get(solution_str)).text)
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), KeepAlive) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rewards = score(scorer(source), question("?"), *[f"http://127.0.0.1:{server.server_port}"] * 4)
        server.shutdown()
    assert [reward.error for reward in rewards] == [None] * 4 and len({reward.value for reward in rewards}) == 1


def test_the_length_penalty_grows_over_the_buffer_and_leaves_the_accuracy():
    limits = ["rollout.max_new_tokens=10", "rollout.max_turns=2", "reward.overlong_buffer.penalty_factor=0.5"]
    settings = load_settings([*limits, "reward.overlong_buffer.len=8"])
    with closing(Scorer(settings.reward)) as made:
        made.set_run(settings)
        rewards = score(made, question("?"), *(Response("a", token_ids=(0,) * n) for n in (1, 12, 14, 20)))
    assert [reward.value for reward in rewards] == [1, 1, 0.875, 0.5]
    assert (rewards[3].accuracy, rewards[3].parts) == (1, {"exact": 1, "overlong": -0.5})
    settings = load_settings([*limits, "reward.overlong_buffer.len=21"])
    with closing(Scorer(settings.reward)) as made, pytest.raises(InputError, match="more than the 20 tokens"):
        made.set_run(settings)
