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
    fields |= {"media": group.prompt.media.descriptions} if group.prompt.media else {}
    fields |= {"from_env": True} if group.from_env else {}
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
    """Describe an episode by the branch that has its last reply. Any others are in `other_branches`."""
    last = episode.completions[-1:]
    *others, main = sorted(episode.branches, key=lambda branch: branch.completions[-1:] == last) or [episode]
    tokens = _branch(main, group_prompt)
    return (
        {key: tokens.pop(key) for key in ("ids", "mask", "logprobs")}
        | {
            "entropy": episode.entropy,
            "stop_reason": episode.stop_reason,
            "text": episode.text,
            "reward": asdict(episode.reward),
            "advantage": advantage,
            "calls": list(map(asdict, episode.calls)),
            "observations": tokens.pop("observations"),
            "notes": list(map(asdict, episode.events)),
        }
        | tokens
        | ({"other_branches": [_branch(branch, group_prompt) for branch in others]} if others else {})
    )


def episode_record(episode: Episode) -> dict[str, Any]:
    """Return an episode's tokens on their own: each branch's prompt, ids, mask and log-probs."""
    branches = [_branch(branch, None) for branch in episode.branches]
    return {"branches": branches, "stop_reason": episode.stop_reason, "reward": asdict(episode.reward)}


def _branch(branch: Episode, group_prompt: Span | None) -> dict[str, Any]:
    """Flatten all that follows the prompt into `ids`, with `mask` 1 where the branch trains on the token."""
    prompt, spans = next(iter(branch.spans), group_prompt), branch.spans[1:]
    sampled, offset = {each.span: each.logprobs for each in branch.completions}, prompt.end if prompt else 0
    return {
        "ids": [token for span in spans for token in span.tokens],
        "mask": [int(span in sampled) for span in spans for _ in span.tokens],
        "logprobs": [value for span in spans for value in sampled.get(span, (0.0,) * len(span.tokens))],
        "observations": [
            {"start": s.start - offset, "end": s.end - offset, "media": s.media.descriptions if s.media else ()}
            for s in branch.observations
        ],
    } | ({"prompt_ids": prompt.tokens} if prompt and prompt != group_prompt else {})
