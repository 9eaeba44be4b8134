"""Test that the rule-based rewards accept any wording of one answer, and refuse a reply that gives several."""

import pytest

from reelrl.rewards.rules import RULES, infer_rule
from samples import question
from scoring import reward_of

COLORS = {"options": ["red", "dark red", "blue", "green"], "option_aliases": ["红", "深红", "蓝", "绿"]}
FRACTIONS = {"options": [r"$\frac{3}{8}$", r"$\frac{5}{9}$", r"$2 \sqrt{2}$"]}
ANGLES = {"options": [r"$35^{\circ}$", r"$80^{\circ}$", "It cannot be determined"]}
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
        ({"target": ["Lyon", "Lugdunum"]}, {}, ["<answer>Lugdunum</answer>", "lyon"], ["Paris", "target"]),
        (
            "green",
            {},
            [
                "The answer is green.\n\nAsk me if you need more.",
                "**Green**",
                r"\boxed{\text{green}}",
                "Answer: green. It is a leaf.",
            ],
            [
                "The answer is green.\nOr perhaps red.",
                "Green. Red. Blue.",
                "not green",
                r"\boxed{red} or \boxed{green}",
            ],
        ),
        ("3-9", {}, ["3 - 9"], ["3-8", "-6"]),
    ],
    "choice": [
        (
            "B",
            {},
            ["B", "b", "(B)", "B.", "The answer is B because A is wrong", r"\boxed{B}", "I think it is B", "答案是B"],
            ["", "A", "A B C D", "A or B", "a, b", "Bird", "<answer>A</answer> <answer>B</answer>"],
        ),
        (
            "B",
            {},
            [
                "**B**",
                "Answer: B. Option A is too small.",
                "It is not A, it is (B).",
                "**Final Answer**\n\nB",
                "B\n\nIn A the line is bent.",
            ],
            [
                "(A) or B",
                "B or C",
                "A\nB\nC",
                r"\boxed{B} or C",
                "The answer is B. Or maybe C.",
                "(B), (C)",
                "The answer is not B",
            ],
        ),
        (
            "B",
            FRACTIONS,
            [r"It is $\boxed{\frac{5}{9}}$.", "10/18", r"(B) $\frac59$"],
            [r"\boxed{3/8}", "5", "(B) 3/8", "5/9 or 3/8"],
        ),
        ("C", FRACTIONS, [r"\boxed{\sqrt{8}}", "2√2"], ["2"]),
        (
            "B",
            ANGLES,
            ["80°", r"$\boxed{80^\circ}$" + "\nSo the answer is (B)."],
            [r"\boxed{80}. The answer is (A).", "180"],
        ),
        ("C", ANGLES, ["It cannot be determined."], ["35"]),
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
        (
            "7",
            {},
            [
                r"\boxed{7 \text{ cm}^2}",
                "7 m²",
                "5 + 2 = 7",
                r"\boxed{x = 5 + 2 = 7}",
                r"\boxed{7^\circ}",
                r"\$7.00",
                "Two and five.\n#### 7\nI went over the 2 rows again.",
                "Answer: 7\nExplanation: 5 on the left and 2 on the right.",
                "#### Step 1\nThere are 2 rows.\n#### Step 2\nSo the total is 7.",
                "7 (5 on the left and 2 on the right)",
                "There are 7 cups on the 2 shelves.",
                "It is 7, not 8.",
            ],
            [
                r"\boxed{\sqrt{7}}",
                r"\boxed{7\pi}",
                r"\boxed{7\sqrt{7}}",
                r"\boxed{7y}",
                r"\boxed{-\$7}",
                r"\boxed{7!}",
                "7²",
                "7½",
                "7 million",
                "seven eighths",
                "more than 7",
                "6 or 7",
                r"6 or \boxed{7}",
                "between 7 and 9",
                "x = 6, y = 7",
                "The answer is 7.\nOr else the answer is 8.",
                r"\boxed{7}. Actually, the answer is 8.",
                "5\n6\n7",
                r"\boxed{7 \pm 1}",
            ],
        ),
        ("12 cm", {}, ["12", "12 centimetres", r"12\,\mathrm{cm}"], ["12 km", "12 inches"]),
        ("25%", {}, ["25", "0.25", r"25\%", "25 percent"], ["2.5", "0.25%"]),
        ("2.5", {}, [r"2\frac{1}{2}", "2 1/2", "2½"], ["21/2", "1"]),
        ("0.5", {}, [".5", "1/2", r"\frac{1}{2}"], ["5", "0.51"]),
    ],
    "math": [
        (
            r"\frac{1}{2}",
            {},
            [r"\boxed{0.5}", r"So we get $\frac{2}{4}$.", "<answer>1/2</answer>"],
            ["", r"\boxed{2}", r"\boxed{1} \boxed{0.5}", "1 or 0.5", "no idea"],
        ),
        (r"2\pi", {}, [r"\boxed{2\pi \approx 6.28}", "The arc is 2π cm."], ["2", "6.28", r"\pi"]),
        ("(1, 2)", {}, [r"\boxed{\left(1,2\right)}", "The point is (1, 2)."], ["(2, 1)", "1", "(1, 2) or (2, 1)"]),
        ("-1, 4", {}, [r"\boxed{4, -1}", "x = -1 or x = 4"], ["4", "-1, 4, 5"]),
        ("y = 2x + 1", {}, [r"\boxed{y = 1 + 2x}"], ["y = 2x - 1"]),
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
    assert reward_of(reply, truth, rule, **extra).value == score


def test_temporal_iou_gives_partial_credit():
    assert reward_of("15 to 30", [10, 20]).value == 0.25
    assert reward_of("11.0-21.5", "11.5 - 21.5").value == pytest.approx(10 / 10.5)


@pytest.mark.parametrize(
    ("rule", "truth"),
    [("exact", None), ("choice", "purple"), ("numeric", "many"), ("exact", {"x": 1}), ("temporal_iou", [5, 2])],
)
def test_an_unusable_truth_is_an_error_and_not_a_zero(rule, truth):
    with pytest.raises(ValueError, match=r"ground.truth"):
        RULES[rule](question("?", answer=truth), None)


def test_the_truths_form_picks_the_rule():
    truths = {"C": "choice", "<answer>B</answer>": "choice", "1,024": "numeric", r"\sqrt{2}": "math", "Paris": "exact"}
    truths |= {"[1.5, 9]": "temporal_iou", "0:05-0:10": "temporal_iou", "2024-01-05": "exact", "40°": "numeric"}
    assert {truth: infer_rule(question("?", answer=truth)) for truth in truths} == truths
    assert infer_rule(question("?", answer=[1.5, 3])) == "temporal_iou"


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
    assert reward_of(reply, f"<answer>{truth}</answer>", **extra).value == pytest.approx(score)
