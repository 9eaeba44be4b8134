"""Have each rank make the groups of some questions, and give all ranks the results, without the pixels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from reelrl.config.schema import DataSettings
from reelrl.distributed.ranks import Ranks
from reelrl.parallel.balance import assign
from reelrl.types import Batch, Episode, Group, Prompt, Question, Skip

PIXELS_A_TOKEN, CHARACTERS_A_TOKEN = 1024, 4


def _estimated_tokens(question: Question, settings: DataSettings) -> float:
    """Nothing is decoded yet, so the budgets stand for the media."""
    pixels = {"image": settings.image.max_pixels, "video": settings.video.max_pixels * settings.video.max_frames / 2}
    return 1 + len(question.text) / CHARACTERS_A_TOKEN + sum(pixels[m.kind] for m in question.media) / PIXELS_A_TOKEN


def holders_of(questions: Sequence[Question], settings: DataSettings, reply_tokens: float, ranks: int) -> list[int]:
    return assign([_estimated_tokens(question, settings) + reply_tokens for question in questions], ranks)


def _without_pixels(episode: Episode, prompt: Prompt | None) -> Episode:
    observations = [replace(seen, encoded=seen.encoded.ids_only()) for seen in episode.observations]
    return replace(episode, observations=observations, prompt=prompt)


def _to_send(group: Group) -> dict[str, Any]:
    # Episodes that share a prompt here have to share one there.
    own = {id(episode.prompt): episode.prompt.ids_only() for episode in group.episodes if episode.prompt}
    return {
        "prompt": group.prompt.ids_only(),
        "episodes": [_without_pixels(episode, own.get(id(episode.prompt))) for episode in group.episodes],
        "notes": group.notes,
    } | ({"question": group.question.without_pixels(), "is_observed": True} if group.is_observed else {})


def _received(question: Question, sent: str | list[dict[str, Any]]) -> list[Group] | Skip:
    return (
        Skip(question, sent) if isinstance(sent, str) else [Group(own.pop("question", question), **own) for own in sent]
    )


def make_groups(
    ranks: Ranks,
    questions: Sequence[Question],
    settings: DataSettings,
    reply_tokens: float,
    make: Callable[[list[Question]], list[list[Group] | Skip]],
) -> Batch:
    """`make` gives each question's groups. They come back in the questions' order, whatever the number of ranks."""
    holders = holders_of(questions, settings, reply_tokens, ranks.size)
    own: list[list[Group] | Skip] = []

    def work() -> list[Any]:
        own.extend(make([q for q, holder in zip(questions, holders, strict=True) if holder == ranks.rank]))
        return [made.reason if isinstance(made, Skip) else list(map(_to_send, made)) for made in own]

    sent, kept = list(map(iter, ranks.together(work, may_stop=True))), iter(own)
    batch = Batch(questions=len(questions))
    for question, holder in zip(questions, holders, strict=True):
        found = next(kept) if holder == ranks.rank else _received(question, next(sent[holder]))
        if isinstance(found, Skip):
            batch.skips.append(found)
        else:
            batch.groups += [replace(group, holder=holder) for group in found]
    return batch
