"""Find ground truths that their rewards would misread. Each note is worded to follow "rows with"."""

from reelrl.rewards import Response, Scorer
from reelrl.rewards.coordinates import find_boxes, truth_text
from reelrl.rewards.grounding import grounding_rule
from reelrl.rewards.grounding_rules import GROUNDING_RULES
from reelrl.rewards.rule import accepted_answers
from reelrl.rewards.rules import written_span
from reelrl.rewards.verl_scorers import winning_reply
from reelrl.rewards.video_r1 import problem_type
from reelrl.types import Medium, Question

_REPLY_FORMS = (
    "<think>So.</think><answer>{}</answer>",
    "<think>So.</think> \\boxed{{{}}}",
    "<think>So.</think><answer>\\boxed{{{}}}</answer>",
    "{}",
    "#### {}",
    "Answer: {}",
)


def problem_with_truth(scorer: Scorer, question: Question, pixels: tuple[Medium, ...] = ()) -> str | None:
    """Score the ground truth as a reply, and say what is wrong if that does not win. No judge is asked."""
    media = tuple(medium.describe() for medium in pixels)
    if grounded := [name for name in scorer.routes.for_source(question.source) if name in GROUNDING_RULES]:
        try:
            for name in grounded:
                grounding_rule(name, question, media, scorer.settings.grounding)
        except ValueError:  # `Scorer.check` has found all that can be seen without the image
            return "a ground truth that lies outside its image; correct the row, or set reward.grounding.truth_unit"
        return None
    if note := unrouted_box(scorer, question):
        return note
    try:
        route, truth = scorer.routes.for_question(question), accepted_answers(question.answer)
        if "judge" in route or list(route) == ["format"] or ("function" in route and scorer.compares_samples):
            return None
        answer = " - ".join(truth) if "temporal_iou" in route else truth[0]
    except ValueError:  # `Scorer.check` has refused it, unless the user's function reads it
        return None
    has_unknown_maximum = "function" in route or problem_type(question.extra) == "free-form"  # ROUGE-2 of one word
    # The user's function may want any one of the usual ways to mark an answer.
    replies = [form.format(answer) for form in (_REPLY_FORMS if "function" in route else ["<answer>{}</answer>"])]
    for reply in [winning_reply(question.source, question.answer)] if "verl" in route else replies:
        (reward,) = scorer.score([(question, Response(reply, media=media, pixels=pixels))])
        if reward.error:
            return f"a reward that fails on the ground truth ({reward.error:.200}); try it with `reelrl score`"
        if (reward.accuracy or 0) > (0 if has_unknown_maximum else 0.999):
            break
    else:
        return "a ground truth that does not win when it is the reply; correct the row, or set reward.routes"
    if written_span(question.answer) and not route.keys() & {"temporal_iou", "function", "verl"}:
        return "a ground truth like a time span, which is matched exactly; for overlap, route it to temporal_iou"
    return None


def unrouted_box(scorer: Scorer, question: Question) -> str | None:
    """Return a note if `auto` scores a ground truth that has the form of a box, which it takes for plain numbers."""
    if "auto" in scorer.routes.for_source(question.source):
        text = truth_text(question.answer)
        if ("[" in text or "box" in text) and find_boxes(text):
            return "a ground truth like a box, which is read as plain numbers; for overlap, route it to box_iou"
    return None
