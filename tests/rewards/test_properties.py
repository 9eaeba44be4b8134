"""No wrapping loses the reward of a right answer, and none keeps it once the value has changed."""

import random

import pytest

from scoring import reward_of

UNITS = ["", "", " cm", r" \text{ cm}^2", " m²", r"\,\mathrm{kg}", "°", r"^\circ", " apples", " square units", " km/h"]
MATH = ["{}", "{}", "${}$", r"\({}\)", "$${}$$", r"\[ {} \]", r"$\mathbf{{{}}}$"]
MARKDOWN = ["{}", "{}", "**{}**", "*{}*", "`{}`", "__{}__"]
MARKS = [
    "<answer>{}</answer>",
    "The answer is {}.",
    "**Answer:** {}",
    "Final answer: {}",
    "So the result is {}.",
    "答案是{}。",
    "{}",
]
BEFORE = ["", "<think>It may be 3 or 77.</think>", "We add the 2 rows of the 13 shelves up.\n\n"]
AFTER = [
    "",
    "\nI counted the 3 rows twice to be sure.",
    "\n\nLet me know if you need more.",
    "\nThis uses all 11 of the clues.",
]


def wrapped(rng, value, has_unit):
    text = value + (rng.choice(UNITS) if has_unit else "")
    if is_boxed := rng.random() < 0.3:
        text = rf"\boxed{{{text}}}"
    text, mark = rng.choice(MARKDOWN).format(rng.choice(MATH).format(text)), rng.choice(MARKS)
    before = rng.choice(BEFORE if is_boxed or mark != "{}" else BEFORE[:2])
    return before + mark.format(text) + rng.choice(AFTER)


def integer(rng):
    n = rng.randint(3, 9999)
    wrong = [
        f"{n + 1}",
        f"-{n}",
        f"{n}0",
        f"{n}.5",
        rf"\sqrt{{{n}}}",
        rf"{n}\pi",
        f"{n}^2",
        f"{n}x",
        rf"\frac{{1}}{{{n}}}",
    ]
    return str(n), [str(n), f"{n:,}", f"{n}.0", f"{n - 1} + 1 = {n}", f"x = {n}"], [*wrong, f"{n} or {n + 1}"]


def fraction(rng):
    top, bottom = rng.choice([1, 3, 7, 9]), rng.choice([4, 8, 20])
    right = [f"{top}/{bottom}", rf"\dfrac{{{2 * top}}}{{{2 * bottom}}}", str(top / bottom)]
    return (
        rf"\frac{{{top}}}{{{bottom}}}",
        right,
        [f"{bottom}/{top}", str(top), f"-{top}/{bottom}", f"{top}/{bottom + 1}"],
    )


def radical(rng):
    a, b = rng.randint(2, 4), rng.choice([3, 5])
    return (
        rf"{a}\sqrt{{{b}}}",
        [rf"{a} \sqrt{b}", f"{a}√{b}", rf"\sqrt{{{a * a * b}}}"],
        [str(a), str(b), rf"{a}\sqrt{{7}}"],
    )


def letter(rng):
    right, wrong = rng.sample("BCDE", 2)
    return right, [right, f"({right})"], [wrong, f"({wrong})", f"{right} or {wrong}"]


@pytest.mark.parametrize("kind", [integer, fraction, radical, letter])
@pytest.mark.parametrize("seed", range(3))
def test_only_the_value_decides(kind, seed):
    rng = random.Random(seed)
    for _ in range(60):
        truth, right, wrong = kind(rng)
        for score, values in ((1, right), (0, wrong)):
            reply = wrapped(rng, rng.choice(values), has_unit=kind is not letter)
            assert reward_of(reply, truth).value == score, (truth, reply)
