"""Turn a group into a JSON record with the tensors of its media, and back, without losing anything that trains."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from reelrl.rollout.equality import are_equal
from reelrl.types import (
    Completion,
    EncodedMedia,
    Episode,
    Event,
    Group,
    MediaOptions,
    MediaRef,
    Message,
    Question,
    Reward,
    Span,
    StopReason,
    ToolCall,
)

POSITIONS = "positions"  # the name of a span's M-RoPE positions, beside the processor's own tensors
_MESSAGES = TypeAdapter(tuple[Message, ...])


def index_of(question: Question, drawn: Sequence[Question]) -> int:
    """Return the place among the drawn questions of this one, or of the row that an environment made it from."""
    return max(range(len(drawn)), key=lambda n: (are_equal(drawn[n], question), drawn[n].id == question.id))


def group_record(group: Group, drawn: Sequence[Question]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the group's record and tensors. The record refers to its question by its place among those drawn."""
    episodes = (*group.episodes, *filter(None, [group.greedy]))
    ends = [group.prompt, *(completion.span for episode in episodes for completion in episode.completions)]
    spans = {span: None for end in ends for span in end.path}  # each once, and after its parent
    numbers = {span: number for number, span in enumerate(spans)}
    tensors = {
        f"{number}/{name}": tensor
        for span, number in numbers.items()
        if span.media
        for name, tensor in {**span.media.inputs, POSITIONS: span.media.positions}.items()
        if tensor is not None
    }
    row = index_of(group.question, drawn)
    record = {
        "row": row,
        "question": _question_record(group.question, drawn[row]) if group.from_env else None,
        "spans": [_span_record(span, numbers) for span in spans],
        "prompt": numbers[group.prompt],
        "episodes": [_episode_record(episode, numbers) for episode in group.episodes],
        "greedy": group.greedy and _episode_record(group.greedy, numbers),
        "events": list(map(asdict, group.events)),
    }
    return record, tensors


def group_from_record(record: dict[str, Any], tensors: Mapping[str, Tensor], drawn: Sequence[Question]) -> Group:
    """Rebuild a group. Without its tensors, it is what the ranks that did not sample it hold."""
    spans: list[Span] = []
    for number, span in enumerate(record["spans"]):
        own = {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{number}/")}
        parent = None if span["parent"] is None else spans[span["parent"]]
        spans.append(Span(parent, tuple(span["tokens"]), span["media"] and _media(span["media"], own)))
    row = drawn[record["row"]]
    return Group(
        question=_question(record["question"], row) if record["question"] else row,
        prompt=spans[record["prompt"]],
        episodes=tuple(_episode(episode, spans) for episode in record["episodes"]),
        events=tuple(Event(**event) for event in record["events"]),
        from_env=bool(record["question"]),
        greedy=record["greedy"] and _episode(record["greedy"], spans),
    )


def _span_record(span: Span, numbers: Mapping[Span, int]) -> dict[str, Any]:
    media = span.media and {
        "digest": span.media.digest.hex(),
        "descriptions": span.media.descriptions,
        "position_count": span.media.position_count,
    }
    return {"parent": span.parent and numbers[span.parent], "tokens": span.tokens, "media": media}


def _media(record: dict[str, Any], tensors: dict[str, Tensor]) -> EncodedMedia:
    digest, positions = bytes.fromhex(record["digest"]), tensors.pop(POSITIONS, None)
    return EncodedMedia(digest, tuple(record["descriptions"]), record["position_count"], positions, tensors)


def _episode_record(episode: Episode, numbers: Mapping[Span, int]) -> dict[str, Any]:
    completions = [vars(completion) | {"span": numbers[completion.span]} for completion in episode.completions]
    return asdict(replace(episode, completions=())) | {"completions": completions}


def _episode(record: dict[str, Any], spans: Sequence[Span]) -> Episode:
    completions = tuple(
        Completion(spans[c["span"]], tuple(c["logprobs"]), StopReason(c["stop_reason"]), c["entropy"], c["version"])
        for c in record["completions"]
    )
    return Episode(
        completions,
        Reward(**record["reward"] | {"not_applicable": tuple(record["reward"]["not_applicable"])}),
        StopReason(record["stop_reason"]),
        record["text"],
        tuple(ToolCall(**call) for call in record["calls"]),
        tuple(Event(**event) for event in record["events"]),
    )


def _question_record(question: Question, row: Question) -> dict[str, Any]:
    """Describe a question that an environment has changed. Only the values that differ from the row's are kept."""
    changed = {k: v for k, v in question.extra.items() if k not in row.extra or not are_equal(v, row.extra[k])}
    return {
        "labels": {"id": question.id, "source": question.source, "origin": question.origin},
        "messages": list(map(asdict, question.messages)),
        "media": [[medium.kind, asdict(medium.options)] for medium in question.media],
        "answer": {} if are_equal(question.answer, row.answer) else {"answer": question.answer},
        "extra_keys": list(question.extra),
        "extra": changed,
    }


def _question(record: dict[str, Any], row: Question) -> Question:
    values = row.extra | record["extra"]
    return replace(
        row,
        **record["labels"],
        **record["answer"],
        messages=_MESSAGES.validate_python(record["messages"]),
        media=tuple(MediaRef(kind, b"", MediaOptions(**options)) for kind, options in record["media"]),
        extra={key: values[key] for key in record["extra_keys"]},
    )
