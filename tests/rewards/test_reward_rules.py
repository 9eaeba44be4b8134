"""Test that the rule-based rewards accept any wording of one answer, and refuse a reply that gives several."""

import pytest

from reelrl.rewards.rules import RULES, infer_rule

COLORS = {"options": ["red", "dark red", "blue", "green"], "option_aliases": ["红", "深红", "蓝", "绿"]}
LETTERED = {"options": ["A. cat", "B. dog", "C. bird"]}

# rule: [(ground truth, extra_info, right replies, wrong replies)]
CASES = {
    "exact": [
        (
            "Eiffel Tower",
            {},
            [
                "the eiffel  tower.",
                "<think>Louvre?</think><answer>Eiffel Tower</answer>",
                "The answer is: Eiffel Tower",
            ],
            ["", "Louvre", "Eiffel Tower or Louvre", "<answer>Louvre</answer><answer>Eiffel Tower</answer>"],
        ),
        (["NYC", "New York"], {}, ["nyc", "New York."], ["York", "<think>NYC"]),
    ],
    "choice": [
        (
            "B",
            {},
            ["B", "b", "(B)", "B.", "The answer is B because A is wrong", r"\boxed{B}", "I think it is B", "答案是B"],
            ["", "A", "A B C D", "A or B", "a, b", "Bird", "<answer>A</answer> <answer>B</answer>"],
        ),
        ("B", LETTERED, ["dog", "B. dog", "A dog"], ["B. cat", "cat, dog, bird"]),
        (
            "red",
            COLORS,
            [" Red.", "The shape is RED", "红色", "It is colored red, a red square"],
            ["dark red", "red or blue", "red, dark red, blue, green", "colored", "深红色", "A"],
        ),
    ],
    "numeric": [
        (
            "3",
            {},
            ["3", "Three.", "There are 3 circles", "3.0", "三个", r"\boxed{6/2}", "1 + 2, so the answer is 3"],
            ["", "4", "3 or 4", "1 2 3 4", "-3", "13", "3.5", "thirty"],
        ),
        (1250, {}, ["1,250", "one thousand two hundred and fifty", "一千二百五十", "1.25e3"], ["1, 250", "1251"]),
        ("0.5", {}, [".5", "1/2", r"\frac{1}{2}"], ["5", "0.51"]),
    ],
    "math": [
        (
            r"\frac{1}{2}",
            {},
            [r"\boxed{0.5}", r"So we get $\frac{2}{4}$.", "<answer>1/2</answer>"],
            ["", r"\boxed{2}", r"\boxed{1} \boxed{0.5}", "1 or 0.5", "no idea"],
        ),
        ("x^2 + 2x + 1", {}, [r"\boxed{(x+1)^2}"], [r"\boxed{(x-1)^2}"]),
    ],
    "temporal_iou": [
        ([10, 20], {}, ["10 - 20", "from 0:10 to 0:20", "<answer>[10.0, 20.0]</answer>"], ["", "20 to 10", "0-5"]),
        ("[10, 20]", {}, ["10s to 20s"], ["10-20 or 30-40", "<answer>10-20</answer><answer>0-9</answer>"]),
    ],
    "format": [
        (
            None,
            {},
            ["<think>hm</think><answer>1</answer>", "hm</think>\n<answer>1</answer>\n"],
            ["1", "<think>hm</think><answer></answer>", "<think></think><answer>1</answer><answer>2</answer>"],
        )
    ],
}


@pytest.mark.parametrize(
    ("rule", "truth", "extra", "reply", "score"),
    [
        (rule, truth, extra, reply, score)
        for rule, cases in CASES.items()
        for truth, extra, right, wrong in cases
        for score, replies in ((1, right), (0, wrong))
        for reply in replies
    ],
)
def test_rule(rule, truth, extra, reply, score):
    assert RULES[rule](reply, truth, extra) == score


def test_temporal_iou_gives_partial_credit():
    assert RULES["temporal_iou"]("15 to 30", [10, 20], {}) == 0.25


@pytest.mark.parametrize(
    ("rule", "truth"), [("exact", None), ("choice", "purple"), ("numeric", "many"), ("temporal_iou", [5, 2])]
)
def test_an_unusable_truth_is_an_error_and_not_a_zero(rule, truth):
    with pytest.raises(ValueError, match=r"ground.truth"):
        RULES[rule]("reply", truth, {})


def test_the_truths_form_picks_the_rule():
    truths = {"C": "choice", "<answer>B</answer>": "choice", "1,024": "numeric", r"\sqrt{2}": "math", "Paris": "exact"}
    assert {truth: infer_rule(truth, {}) for truth in truths} == truths
    assert infer_rule([1.5, 3], {}) == "temporal_iou"


@pytest.mark.parametrize(
    ("kind", "answer", "truth", "score"),
    [
        ("multiple choice", " B ", "B", 1),
        ("multiple choice", "B. a cat", "B", 0),
        ("multiple choice", "A</answer><answer>B", "B", 0),
        ("numerical", "1,234.501", "1234.5", 1),
        ("numerical", "3.0", "3", 0),
        ("numerical", "nan", "3", 0),
        ("OCR", "no right turn here", "no left turn", 1 / 3),
        ("OCR", "a b c d e", "stop", 0),
        ("free-form", "The cats run", "the cat runs", 1),
        ("free-form", "a red car", "a red bus stops", (4 / 7 + 2 / 5 + 4 / 7) / 3),
        ("free-form", "红色的车", "红色的车", 1),
        ("regression", "9", "10", 0.9),
        ("regression", "25", "10", 0),
        ("regression", "0", "0", 1),
    ],
)
def test_video_r1_scores(kind, answer, truth, score):
    extra, reply = {"problem_type": kind}, f"<think>A?</think><answer>{answer}</answer>"
    assert RULES[infer_rule(truth, extra)](reply, f"<answer>{truth}</answer>", extra) == pytest.approx(score)
