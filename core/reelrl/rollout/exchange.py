"""Divide the questions among the ranks, and give every rank all resulting groups, without their pixels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from reelrl.config.schema import DataSettings
from reelrl.distributed.balance import assign
from reelrl.distributed.ranks import Ranks
from reelrl.types import Group, Question, RolloutBatch, Skip

PIXELS_PER_TOKEN, CHARS_PER_TOKEN = 1024, 4  # rough figures, for balancing the ranks


def assign_owners(questions: Sequence[Question], settings: DataSettings, reply_tokens: float, ranks: int) -> list[int]:
    """Return the rank that samples each question. Nothing is decoded yet, so the pixel budgets stand for the media."""
    pixels = {"image": settings.image.max_pixels, "video": settings.video.max_pixels * settings.video.max_frames / 2}
    costs = [
        1 + len(q.text) / CHARS_PER_TOKEN + sum(pixels[m.kind] for m in q.media) / PIXELS_PER_TOKEN + reply_tokens
        for q in questions
    ]
    return assign(costs, ranks)


def make_groups(
    ranks: Ranks,
    questions: Sequence[Question],
    owners: Sequence[int],
    make: Callable[[list[Question]], Sequence[list[Group] | Skip]],
) -> RolloutBatch:
    """Call `make` on this rank's questions. All groups come back in the questions' order, on any number of ranks."""
    own: list[list[Group] | Skip] = []

    def work() -> list[list[Group] | str]:
        own.extend(make([question for question, owner in zip(questions, owners, strict=True) if owner == ranks.rank]))
        return [made.reason if isinstance(made, Skip) else list(map(_without_pixels, made)) for made in own]

    sent, local = list(map(iter, ranks.run_and_gather(work, may_stop=True))), iter(own)
    groups, skips = [], []
    for question, owner in zip(questions, owners, strict=True):
        made = next(local) if owner == ranks.rank else next(sent[owner])
        if isinstance(made, list):
            groups += [replace(g, owner=owner, question=g.question if g.from_env else question) for g in made]
        else:
            skips.append(made if isinstance(made, Skip) else Skip(question, made))
    return RolloutBatch(tuple(groups), tuple(skips), tuple(questions))


def _without_pixels(group: Group) -> Group:
    """Drop the question's files. The spans drop their own tensors when they are pickled."""
    return replace(group, question=group.question.without_pixels())
