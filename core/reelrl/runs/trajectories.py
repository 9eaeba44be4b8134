"""The records under `trajectories/`: one JSON line for each group, and for each row that was skipped."""

import json
from dataclasses import asdict, replace
from typing import Any

from reelrl.types import Episode, Group, Question, Skip


def trajectory(group: Group, **facts: Any) -> str:
    facts |= {"notes": list(map(asdict, group.notes)), "prompt_ids": group.prompt.ids}
    return _line(group.question, facts | {"episodes": list(map(_episode, group.episodes))})


def skipped_trajectory(skip: Skip) -> str:
    return _line(
        skip.question, {"notes": [{"action": "skipped", "reason": skip.reason}], "prompt_ids": [], "episodes": []}
    )


def _line(question: Question, facts: dict[str, Any]) -> str:
    record = {
        "id": question.id,
        "source": question.source,
        "modality": question.modality,
        "origin": question.origin,
        "question": question.text,
        "answer": question.answer,
        **facts,
    }
    return json.dumps(record, ensure_ascii=False, default=str, separators=(",", ":")) + "\n"


def _episode(episode: Episode) -> dict[str, Any]:
    observations = [{"start": seen.start, "end": seen.end, "media": seen.media} for seen in episode.observations]
    facts = asdict(replace(episode, observations=[], prompt=None))
    del facts["prompt"]
    facts |= {"prompt_ids": episode.prompt.ids} if episode.prompt else {}
    return facts | {"mask": list(map(int, episode.mask)), "observations": observations}
