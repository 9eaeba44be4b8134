"""Write the records under `trajectories/`: one JSON line for each group, and for each row that was skipped."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from reelrl.types import Episode, Group, Question, Skip, Span


def trajectory(group: Group, advantages: Sequence[float] = (), **fields: Any) -> str:
    """Return a group's line. `advantages` has one for each episode, where the group was trained on."""
    pairs = zip(group.episodes, advantages or [0.0] * len(group.episodes), strict=True)
    episodes = [_episode(episode, advantage, group.prompt) for episode, advantage in pairs]
    fields |= {"notes": list(map(asdict, group.events)), "prompt_ids": group.prompt.tokens, "episodes": episodes}
    return _line(group.question, fields)


def skipped_trajectory(skip: Skip) -> str:
    """Return the line of a row that was skipped."""
    return _line(
        skip.question, {"notes": [{"action": "skipped", "reason": skip.reason}], "prompt_ids": [], "episodes": []}
    )


def _line(question: Question, fields: dict[str, Any]) -> str:
    record = {
        "id": question.id,
        "source": question.source,
        "modality": question.modality,
        "origin": question.origin,
        "question": question.text,
        "answer": question.answer,
        **fields,
    }
    return json.dumps(record, ensure_ascii=False, default=str, separators=(",", ":")) + "\n"


def _episode(episode: Episode, advantage: float, group_prompt: Span) -> dict[str, Any]:
    """Flatten all that follows the prompt into `ids`, with `mask` 1 where the model sampled the token."""
    prompt, *spans = episode.spans or [group_prompt]
    sampled = {completion.span: completion.logprobs for completion in episode.completions}
    return {
        "ids": [token for span in spans for token in span.tokens],
        "mask": [int(span in sampled) for span in spans for _ in span.tokens],
        "logprobs": [value for span in spans for value in sampled.get(span, (0.0,) * len(span.tokens))],
        "entropy": episode.entropy,
        "stop_reason": episode.stop_reason,
        "text": episode.text,
        "reward": asdict(episode.reward),
        "advantage": advantage,
        "calls": list(map(asdict, episode.calls)),
        "observations": [
            {"start": s.start - prompt.end, "end": s.end - prompt.end, "media": s.media.descriptions if s.media else ()}
            for s in episode.observations
        ],
        "notes": list(map(asdict, episode.events)),
    } | ({} if prompt == group_prompt else {"prompt_ids": prompt.tokens})
