"""The `verl` route, and its scores against those of the published verl."""

import importlib.util
import random
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest

from reelrl.checks.ground_truth import problem_with_truth
from reelrl.checks.startup import checked_inputs
from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.rewards import Response, Scorer
from reelrl.rewards.verl_math import math_form, minerva_form
from reelrl.rewards.verl_scorers import SCORERS, scorer_for, verl_score
from samples import question

VERL = Path(__file__).parents[2] / ".venv/verl/verl/utils/reward_score"
ROUTE = "reward.routes={'*': verl}"
# Pieces of answers, among them whatever a rule of verl's acts on.
WORDS = r"""1 2 12 0 007 -3 0.5 .5 1,000 1/2 -0/2 x x= y_1= = . , $ \$ % \% \\% { } ( ) {. / \! \\ \; {,} ,\!
\frac \frac12 \frac1{2} \frac{1}{2} \dfrac \tfrac \sqrt \sqrt3 \sqrt{3} \left \right ^\circ ^{\circ} \text{ \text{m}
\text{s} \text{.} \text{and} \textbf{ \overline{ \mbox{ \boxed{ \mathrm{th} \dots \ldots square ways integers dollars
mph inches hours km units sue points feet minutes digits cents degrees cm gm pounds meters meals edges students
childrentickets multiples ^2 ^3 " ² The the an a Paris é"""
PIECES = [*WORDS.split(), " ", " ", "\n", " .", "\\ ", "a ", "an ", r"\text{ cm}", "\\text{\ns}", "\\text{\n}"]
PLAIN = ["1", "2", "12", "0.5", "1/2", "1,000", "-3", r"\frac{1}{2}", "x", "The Paris"]
FORMS = [
    *("#### @", "####@", "#### @.", "#### 9 #### @", "Answer: @", "**answer** : @", "ANSWER :\n@\nBye", "Answer: 9\n@"),
    *(r"\boxed{@}", r"$\boxed @$", r"\boxed {@}", r"\fbox{@}", r"\boxed{9} \boxed{@}", r"\boxed{@} \boxed"),
    *(r"<think>a</think>\boxed{@}", r" <think>a</think>\boxed{@}", r"<think>\boxed{@}</think>", r"a</think>\boxed{@}"),
    *("<answer>@</answer>", "<answer>9</answer><answer>\n@ </answer>", "<answer>@", "@", ""),
    *("<answer>@</answer>" * 11, r"\boxed{@"),
]


def latex(rng):
    return "".join(rng.choices(PIECES, k=rng.randint(1, 5)))


@pytest.fixture(scope="module")
def verl():
    if not VERL.is_dir():
        pytest.skip("run `make test-verl`")
    spec = importlib.util.spec_from_file_location("verl_scorers", VERL / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # its scorers are imported when they are first called
    with patch.dict(sys.modules, {"verl.utils.import_utils": MagicMock()}):
        spec.loader.exec_module(module)
    for name in ("math_reward", "math_dapo"):
        importlib.import_module(f"{spec.name}.{name}")
    return module


@pytest.mark.verl
@pytest.mark.slow
def test_the_normal_forms_are_verls(verl):
    rng = random.Random(0)
    for text in (latex(rng) for _ in range(20_000)):
        try:
            expected = verl.math_reward.strip_string(text)
        except (AssertionError, IndexError):
            expected = None
        assert (math_form(text), minerva_form(text)) == (expected, verl.math_dapo.normalize_final_answer(text)), text


@pytest.mark.verl
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", [*SCORERS, "aime24"])
def test_the_scores_are_verls(verl, source):
    rng, seen = random.Random(source), set()
    for _ in range(600 if "geometry" in source else 1500):
        truth = rng.choice(PLAIN) if rng.random() < 0.6 else latex(rng)
        answer = rng.choice([truth, truth, truth + rng.choice(PIECES), rng.choice(PIECES) + truth, rng.choice(PLAIN)])
        reply = rng.choice(["", "", "So. " * 90]) + rng.choice(FORMS).replace("@", answer)
        reply += rng.choice(["", "", "\n" + "z" * rng.choice([85, 280, 290, 400])])
        if "searchR1" in source:
            truth = {"target": rng.choice([truth, ["Rome", truth]])}
        expected, found = verl.default_compute_score(source, reply, truth), verl_score(source, reply, truth)
        if isinstance(expected, dict):
            assert found["acc"] == expected["acc"]
            expected = expected["score"]
        assert found["score"] == expected, (reply, truth)
        seen.add(expected)
    assert len(seen) == (4 if "geometry" in source else 3 if "searchR1" in source else 2)


@pytest.mark.slow
def test_the_route_gives_verls_score_and_counts_only_the_answer_as_accuracy():
    cases = [
        ("openai/gsm8k", "1000", "So. #### 1,000", 1, 1),
        ("openai/gsm8k", "1000", r"\boxed{1000}", 0, 0),
        ("HuggingFaceH4/MATH-500", r"\frac{1}{2}", r"\boxed{0.5}", 1, 1),
        ("aime25", "7", "Answer: 8", -1, 0),
        ("hiyouga/geometry3k", "2", r"<think>.</think>\boxed{3}", 0.1, 0),
        ("hiyouga/geometry3k", "2", r"\boxed{2.0}", 0.9, 1),
        ("searchR1_nq", {"target": ["Paris"]}, "<answer>the paris.</answer>", 1, 1),
    ]
    with closing(Scorer(load_settings([ROUTE, "reward.workers=1"]).reward)) as scorer:
        for source, truth, reply, value, accuracy in cases:
            (reward,) = scorer.score([(asked := question("?", answer=truth, source=source), Response(reply))])
            assert (reward.value, reward.accuracy) == (value, accuracy)
            assert problem_with_truth(scorer, asked) is None
        assert "does not win" in problem_with_truth(scorer, question("?", answer="1,000", source="openai/gsm8k"))


@pytest.mark.parametrize(
    ("source", "truth", "problem"),
    [
        ("mine", '"1"', "no built-in scorer for the data_source mine; in reward.routes"),
        ("taco", '"1"', "taco by code execution, which reelrl lacks"),
        ("numina_cn_k12", '"1"', "numina_cn_k12 by prime_math"),
        ("searchR1_nq", '"1"', "line 2.: verl's scorer needs a ground truth like"),
        ("openai/gsm8k", "1", "line 2.: verl's scorer for openai/gsm8k compares text"),
    ],
)
def test_what_verl_would_not_score_is_refused_before_the_model_is_looked_for(tmp_path, source, truth, problem):
    row = '{"data_source": "%s", "prompt": "?", "reward_model": {"ground_truth": %s}}\n'
    (path := tmp_path / "rows.jsonl").write_text(row % ("math", '"1"') + row % (source, truth))
    settings = load_settings([ROUTE, f"data.train={path}", f"model.path={tmp_path / 'absent'}"])
    with pytest.raises(InputError, match=problem), checked_inputs(settings, "train"):
        pass


def test_geo3k_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "mathruler", None)
    with pytest.raises(InputError, match=r"needs mathruler; .*verl-rewards"):
        scorer_for("hiyouga/geometry3k")
