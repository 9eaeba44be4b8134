"""Test routing, and custom functions in real worker processes."""

import re
from contextlib import ExitStack, closing

import pytest

import toy_rewards
from reelrl.checks.ground_truth import problem_with_truth
from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.rewards import Response, Scorer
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
        ("reward.function=toy_rewards:absent", "has no absent; its functions are: letters"),
        ("reward.function=shutil:copy", "missing a required argument"),
        ("reward.function=toy_rewards", "module:name"),
        ("reward.routes={a: choise}", "did you mean choice"),
        ("reward.routes={a: judge}", "set reward.judge.url"),
    ],
)
def test_bad_settings_are_refused_at_once(scorer, argument, problem):
    with pytest.raises(InputError, match=problem):
        scorer(argument)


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
        ([], [80, 40, 400, 200], "like a box.*route it to box_iou"),
        ([], "[[80, 40, 400, 200], [1, 2, 3, 4]]", "like a box"),
        ([], "1, 2, 3, 4", None),
        (["reward.routes={test: numeric}"], [80, 40, 400, 200], None),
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
    found = problem_with_truth(scorer(*settings, "reward.workers=1"), question("?", answer=truth))
    assert re.search(problem, found) if problem else found is None
