"""Build the report's example cards: a question, with its reply before training and after it in each arm."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from reelrl.evidence.recorded import Arm, RecordedRun, read_trajectories
from reelrl.evidence.report.pictures import Picture, Pictures

Line = dict[str, Any]
MAX_CHARACTERS = 3000
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CardReply:
    """A CardReply is one model's reply as a card shows it, with its score and tool calls."""

    label: str
    arm: int | None  # None before training
    text: str
    accuracy: float | None
    facts: list[str]
    calls: list[Line]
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
    columns = [
        (f"{a.name}, step {step}", i, path)
        for i, a in enumerate(arms)
        for step, path in _trajectory_files(a.runs[0], is_held_out)[-1:]
    ]
    if len(own := _trajectory_files(control, is_held_out)) > 1 and is_held_out:
        columns.insert(0, (f"before, step {own[0][0]}", -1, own[0][1]))
    read = [
        {_key(line): _without_tokens(line) for line in read_trajectories(path) if line.get("episodes")}
        for _, _, path in columns
    ]
    if not read:
        return CardList([], 0, "These runs have no trajectories.")
    after = next((lines for (_, arm, _), lines in zip(columns, read, strict=True) if arm == 0), read[0])
    changes = {key: _change(line, after.get(key)) for key, line in read[0].items()}
    chosen = _choose_questions(read, changes, count)
    pictures = Pictures(
        control, "val" if is_held_out else "train", {key for key in chosen if read[0][key].get("modality") != "text"}
    )

    def card(key: tuple[str, str]) -> Card:
        line = read[0][key]
        replies = [
            _reply(label, arm, lines[key], key, pictures)
            for (label, arm, _), lines in zip(columns, read, strict=True)
            if key in lines
        ]
        question, answer, origin = (_shorten(str(line.get(name, ""))) for name in ("question", "answer", "origin"))
        return Card(
            question, answer, origin, str(line.get("modality")), changes[key], pictures.for_question(key), replies
        )

    made = list(map(card, chosen))
    if pictures.problem:
        log.warning(pictures.problem)
    return CardList(
        made,
        len(read[0]),
        pictures.problem or ("" if is_held_out else "With no validation, these are from the last step."),
    )


def _trajectory_files(run: RecordedRun, is_held_out: bool) -> list[tuple[int, Path]]:
    if is_held_out:
        return [(step, path) for step, path in run.validations.items() if path]
    path = run.folder.trajectory_path("train", run.last_step)
    return [(run.last_step, path)] if path.exists() else []


def _key(line: Line) -> tuple[str, str]:
    return str(line.get("source")), str(line.get("id"))


def _without_tokens(line: Line) -> Line:
    """Keep only the first episode, and drop its token arrays, which would fill the memory in a large validation."""
    first = line["episodes"][0]
    episode = {key: value for key, value in first.items() if key not in ("ids", "mask", "logprobs")}
    return line | {"prompt_ids": [], "episodes": [episode | {"tokens": sum(first.get("mask", ()))}]}


def _change(before: Line, after: Line | None) -> str:
    old, new = before.get("accuracy") or 0, (after or before).get("accuracy") or 0
    return "better" if new > old else "worse" if new < old else "same"


def _choose_questions(
    read: list[dict[tuple[str, str], Line]], changes: dict[tuple[str, str], str], count: int
) -> list[tuple[str, str]]:
    """Pick in turn from each modality and each pattern of right and wrong, so that rare failures are shown too."""
    kinds = defaultdict(list)
    for key, line in read[0].items():
        pattern = tuple(round(lines.get(key, {}).get("accuracy") or 0) for lines in read)
        kinds[line.get("modality"), changes[key], pattern].append(key)
    ordered = sorted(kinds.values(), key=len, reverse=True)
    return [key for turn in zip_longest(*ordered) for key in turn if key][:count]


def _reply(label: str, arm: int, line: Line, key: tuple[str, str], pictures: Pictures) -> CardReply:
    (episode,), facts = line["episodes"], []
    reward = episode.get("reward") or {}
    if reward.get("value") is not None:
        facts.append(f"reward {reward['value']:.3g}")
    facts += [f"{name} {value:.3g}" for name, value in reward.get("parts", {}).items()]
    facts += [f"reward failed: {reward['error']}"] if reward.get("error") else []
    facts += [f"{episode['tokens']} tokens", f"stop: {episode.get('stop_reason')}"]
    facts += [f"{note['action']}: {note['reason']}" for note in episode.get("notes", ())]
    shown = pictures.for_tool_results(
        key, [medium for seen in episode.get("observations", ()) for medium in seen["media"]]
    )
    return CardReply(
        label,
        None if arm < 0 else arm,
        _shorten(episode.get("text", "")),
        reward.get("accuracy"),
        facts,
        episode.get("calls", []),
        shown,
    )


def _shorten(text: str) -> str:
    half = MAX_CHARACTERS // 2
    return (
        text
        if len(text) <= MAX_CHARACTERS
        else f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    )
