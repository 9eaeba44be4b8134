"""Build the report's example cards: a question, with its reply before training and after it in each arm."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from reelrl.evidence.episodes import RecordedEpisode, RecordedGroup, read_groups
from reelrl.evidence.pictures import Picture, ThumbnailSizes, make_pictures
from reelrl.evidence.recorded import Arm, RecordedRun
from reelrl.evidence.run_data import RunData

Key = tuple[str, str]  # a question's source and id
MAX_CHARACTERS = 3000
THUMBNAILS = ThumbnailSizes(image=260, frame=130, frames=8)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CardReply:
    """A CardReply is one model's reply as a card shows it."""

    label: str
    arm: int | None  # None before training
    episode: RecordedEpisode
    pictures: list[Picture]


@dataclass(frozen=True)
class Card:
    """A Card shows one question, its media, and the replies to it."""

    question: str
    answer: str
    origin: str
    modality: str
    change: str  # in the control: better, worse or same
    pictures: list[Picture]
    replies: list[CardReply]


@dataclass(frozen=True)
class CardList:
    """A CardList holds the chosen cards, the number of questions that they were chosen from, and a note to show."""

    cards: list[Card]
    total: int
    note: str


def cards(arms: Sequence[Arm], count: int) -> CardList:
    """Build up to `count` cards from the validations, or from the last training step if there are none."""
    control = arms[0].runs[0]
    is_held_out = any(control.validations.values())
    columns: list[tuple[str, int | None, Path]] = [
        (f"{a.name}, step {step}", i, path)
        for i, a in enumerate(arms)
        for step, path in _trajectory_files(a.runs[0], is_held_out)[-1:]
    ]
    if len(own := _trajectory_files(control, is_held_out)) > 1 and is_held_out:
        columns.insert(0, (f"before, step {own[0][0]}", None, own[0][1]))
    read = [
        {(group.source, group.id): _first_episode_only(group) for group in read_groups(path) if group.episodes}
        for _, _, path in columns
    ]
    if not read:
        return CardList([], 0, "These runs have no trajectories.")
    after = next((groups for (_, arm, _), groups in zip(columns, read, strict=True) if arm == 0), read[0])
    changes = {key: _change(group, after.get(key)) for key, group in read[0].items()}
    data, made, note = RunData(control, "val" if is_held_out else "train"), [], ""
    for key in _choose_questions(read, changes, count):
        group = read[0][key]
        found = [
            (label, arm, own[key].episodes[0]) for (label, arm, _), own in zip(columns, read, strict=True) if key in own
        ]
        pictures = make_pictures(data, group, [episode for _, _, episode in found], THUMBNAILS)
        replies = [CardReply(*reply, shown) for reply, shown in zip(found, pictures.episodes, strict=True)]
        question, answer, origin = (_shorten(str(text)) for text in (group.question, group.answer, group.origin))
        made.append(Card(question, answer, origin, group.modality, changes[key], pictures.prompt, replies))
        note = pictures.note or note
    if note:
        log.warning(note)
    return CardList(made, len(read[0]), note or "With no validation, these are from the last step." * (not is_held_out))


def _trajectory_files(run: RecordedRun, is_held_out: bool) -> list[tuple[int, Path]]:
    if is_held_out:
        return [(step, path) for step, path in run.validations.items() if path]
    path = run.folder.trajectory_path("train", run.last_step)
    return [(run.last_step, path)] if path.exists() else []


def _first_episode_only(group: RecordedGroup) -> RecordedGroup:
    """Keep only the first episode, and shorten it, since a large validation would fill the memory."""
    first = group.episodes[0]
    return group.model_copy(update={"episodes": (first.model_copy(update={"text": _shorten(first.text)}),)})


def _change(before: RecordedGroup, after: RecordedGroup | None) -> str:
    old, new = before.accuracy or 0, (after or before).accuracy or 0
    return "better" if new > old else "worse" if new < old else "same"


def _choose_questions(read: list[dict[Key, RecordedGroup]], changes: dict[Key, str], count: int) -> list[Key]:
    """Pick in turn from each modality and each pattern of right and wrong, so that rare failures are shown too."""
    kinds = defaultdict(list)
    for key, group in read[0].items():
        pattern = tuple(round(groups[key].accuracy or 0) if key in groups else 0 for groups in read)
        kinds[group.modality, changes[key], pattern].append(key)
    ordered = sorted(kinds.values(), key=len, reverse=True)
    return [key for turn in zip_longest(*ordered) for key in turn if key][:count]


def _shorten(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return (
        text
        if len(text) <= MAX_CHARACTERS
        else f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    )
