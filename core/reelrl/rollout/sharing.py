"""Have each rank make the groups of some questions, and give all ranks the results, without the pixels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from reelrl.config.schema import DataSettings
from reelrl.parallel.balance import assign
from reelrl.parallel.ranks import Ranks
from reelrl.types import Episode, Group, Question

PIXELS_A_TOKEN, CHARACTERS_A_TOKEN = 1024, 4


def _estimated_tokens(question: Question, settings: DataSettings) -> float:
    """Nothing is decoded yet, so the budgets stand for the media."""
    pixels = {"image": settings.image.max_pixels, "video": settings.video.max_pixels * settings.video.max_frames / 2}
    return 1 + len(question.text) / CHARACTERS_A_TOKEN + sum(pixels[m.kind] for m in question.media) / PIXELS_A_TOKEN


def _without_pixels(episode: Episode) -> Episode:
    return replace(episode, observations=[replace(o, encoded=o.encoded.ids_only()) for o in episode.observations])


def make_groups(
    ranks: Ranks,
    questions: Sequence[Question],
    settings: DataSettings,
    reply_tokens: float,
    make: Callable[[list[Question]], list[list[Group]]],
) -> list[Group]:
    """`make` gives each question's groups. They come back in the questions' order, whatever the number of ranks."""
    holders = assign([_estimated_tokens(question, settings) + reply_tokens for question in questions], ranks.size)
    own: list[list[Group]] = []

    def work() -> list[list[Any]]:
        own.extend(make([q for q, holder in zip(questions, holders, strict=True) if holder == ranks.rank]))
        return [[(g.prompt.ids_only(), list(map(_without_pixels, g.episodes))) for g in made] for made in own]

    sent, kept = list(map(iter, ranks.together(work, may_stop=True))), iter(own)
    groups = []
    for question, holder in zip(questions, holders, strict=True):
        found = next(kept) if holder == ranks.rank else [Group(question, *pair) for pair in next(sent[holder])]
        groups += [replace(group, holder=holder) for group in found]
    return groups
