"""The `verl` route gives the score that verl's `default_compute_score` gives for a row's `data_source`."""

import re
import string
from collections.abc import Callable
from typing import Any

from reelrl.errors import InputError, require_extra
from reelrl.rewards.verl_math import last_boxed, math_form, minerva_form

Scores = dict[str, float]  # `score` is the reward, and `acc` says whether the answer is right
TAIL = 300  # characters; two of the scorers read only the reply's end
BOX_TAIL = 100
MAX_ANSWER_TAGS = 10
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def gsm8k(reply: str, truth: str) -> Scores:
    """Score 1 if the last number after `#### `, without its commas, is the ground truth's text."""
    numbers = re.findall(r"#### (-?[0-9.,]+)", reply[-TAIL:])
    return _right_or_wrong(bool(numbers) and numbers[-1].replace(",", "") == truth)


def hendrycks_math(reply: str, truth: str) -> Scores:
    """Score 1 if the last box has the ground truth's normal form."""
    _, unbraced, rest = reply.rpartition(r"\boxed ")
    if (answer := rest.partition("$")[0] if unbraced else last_boxed(reply, r"\boxed")) is None:
        return _right_or_wrong(False)
    form = math_form(answer)
    return _right_or_wrong(answer == truth or (form is not None and form == math_form(truth)))


def math_dapo(reply: str, truth: str) -> Scores:
    """Score 1 or -1 for the last `Answer:` line. Without one, a box at the reply's end has to hold the exact text."""
    if stated := re.findall(r"answer\s*:\s*([^\n]+)", reply[-TAIL:], re.I):
        return _right_or_wrong(minerva_form(stated[-1]) == minerva_form(truth), wrong=-1.0)
    return _right_or_wrong(last_boxed(reply[-BOX_TAIL:], r"\boxed{") == truth, wrong=-1.0)


def geo3k(reply: str, truth: str) -> Scores:
    """Score 0.9 for a boxed answer that mathruler accepts, and 0.1 for a think block that is followed by a box."""
    from mathruler.grader import extract_boxed_content, grade_answer

    is_right = bool(grade_answer(extract_boxed_content(reply), truth))
    after_box = reply.partition("</think>")[2].partition(r"\boxed{")[2]
    has_format = reply.startswith("<think>") and "}" in after_box
    return {"score": 0.9 * is_right + 0.1 * has_format, "acc": float(is_right), "format": float(has_format)}


def search_r1(reply: str, truth: Any) -> Scores:
    """Score 1 if the last answer tags hold one of the truth's `target`s, or a quarter if the reply is full of tags."""
    answers = re.findall(r"<answer>(.*?)</answer>", reply, re.S)
    scores = _right_or_wrong(bool(answers) and _words(answers[-1]) in map(_words, _targets(truth)))
    has_many_tags = max(reply.count("<answer>"), reply.count("</answer>")) > MAX_ANSWER_TAGS
    return scores | {"score": scores["score"] / 4} if has_many_tags else scores


def _targets(truth: Any) -> list[str]:
    targets = truth.get("target") if isinstance(truth, dict) else None
    targets = [targets] if isinstance(targets, str) else targets
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise ValueError(f"verl's scorer needs a ground truth like {{'target': ['text']}}, and it is {truth!r:.60}")
    return targets


def _words(text: str) -> list[str]:
    """Return the words without case, punctuation and articles, as SQuAD's exact match compares them."""
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _right_or_wrong(is_right: bool, wrong: float = 0.0) -> Scores:
    return {"score": 1.0 if is_right else wrong, "acc": float(is_right)}


_SEARCH_SETS = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")
SCORERS: dict[str, Callable[[str, Any], Scores]] = {
    "openai/gsm8k": gsm8k,
    "hiyouga/geometry3k": geo3k,
    **dict.fromkeys(("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"), hendrycks_math),
    **dict.fromkeys(("math_dapo", "math", "math_dapo_reasoning"), math_dapo),
    **{f"searchR1_{name}": search_r1 for name in _SEARCH_SETS},
}
_NUMINA_SETS = ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
_ONLY_IN_VERL = {f"numina_{name}": "prime_math" for name in _NUMINA_SETS} | dict.fromkeys(
    ("codecontests", "apps", "codeforces", "taco"), "code execution"
)


def scorer_for(source: str) -> Callable[[str, Any], Scores]:
    """Return the scorer for a data source, or raise an InputError that says how else to score it."""
    if scorer := math_dapo if source.startswith("aime") else SCORERS.get(source):
        if scorer is geo3k:
            require_extra("verl-rewards", f"verl's scorer for {source}", "mathruler", "pylatexenc")
        return scorer
    if source in _ONLY_IN_VERL:
        raise InputError(
            f"verl scores the data_source {source} by {_ONLY_IN_VERL[source]}, which reelrl lacks; install verl, set "
            "reward.function=verl.utils.reward_score:default_compute_score, and send the source to `function` in "
            "reward.routes"
        )
    raise InputError(
        f"verl has no built-in scorer for the data_source {source}; in reward.routes, send it to another reward, such "
        "as `auto`, or to your own `function`"
    )


def check_truth(source: str, truth: Any) -> None:
    """Raise ValueError if the source's scorer can't use this ground truth, so that no reply could ever be right."""
    if scorer_for(source) is search_r1:
        _targets(truth)
    elif not isinstance(truth, str):
        raise ValueError(f"verl's scorer for {source} compares text, and the ground truth is {truth!r:.60}")


def winning_reply(source: str, truth: Any) -> str:
    """Return the ground truth as a reply in the form that the source's scorer reads."""
    if (scorer := scorer_for(source)) is search_r1:
        return "".join(f"<answer>{target}</answer>" for target in _targets(truth)[:1])
    if scorer is gsm8k:
        return f"#### {truth}"
    return f"Answer: {truth}" if scorer is math_dapo else rf"\boxed{{{truth}}}"


def verl_score(source: str, reply: str, truth: Any) -> Scores:
    """Score a reply as verl would for this data source."""
    check_truth(source, truth)
    return scorer_for(source)(reply, truth)
