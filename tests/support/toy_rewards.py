"""Users' reward functions, good and bad."""

import os
import time
from pathlib import Path


def letters(solution_str):
    """The share of ASCII letters and digits, which a random byte model can learn to raise."""
    return sum(char.isascii() and char.isalnum() for char in solution_str) / max(6, len(solution_str))


def constant():
    return 0.1


def letters_but_wrong(solution_str):
    """Pays as `letters` does, for an answer that is never right."""
    return {"score": letters(solution_str), "acc": 0}


def letters_are_wrong(solution_str):
    """Pays as `letters` does, for the opposite of a right answer."""
    return {"score": letters(solution_str), "acc": 1 - letters(solution_str)}


def half_letters(solution_str):
    """Is easy to raise, and stops at a half."""
    return letters(solution_str) / 2


def flat_on_text(data_source, solution_str):
    return 0.5 if data_source == "text" else letters(solution_str)


def fails_on_text(data_source, solution_str):
    return float("nan") if data_source == "text" else letters(solution_str)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    right = solution_str == ground_truth
    return {"score": 5 * right + extra_info["bonus"], "acc": right, "source_length": len(data_source), "note": "text"}


async def awaited(**keywords):
    return len(keywords)


def misbehaves(solution_str):
    match solution_str:
        case "raise":
            raise KeyError("no such thing")
        case "hang":
            time.sleep(1000)
        case "die":
            os._exit(3)
    return {"nan": float("nan"), "inf": float("inf"), "none": None, "text": "1"}.get(solution_str, 1)


def meets_others(solution_str, extra_info):
    """Returns only once three calls are in progress together."""
    folder = Path(extra_info["folder"])
    (folder / solution_str).touch()
    while len(list(folder.iterdir())) < 3:
        time.sleep(0.01)
    return 1
