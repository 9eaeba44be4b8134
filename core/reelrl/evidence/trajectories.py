"""The records under `trajectories/`: one JSON line for each group."""

import json
from dataclasses import asdict, replace
from typing import Any

from reelrl.types import Episode, Group


def trajectory(group: Group, **facts: Any) -> str:
    question = group.question
    record = {
        "id": question.id,
        "source": question.source,
        "modality": question.modality,
        "origin": question.origin,
        "question": question.text,
        "answer": question.answer,
        **facts,
        "prompt_ids": group.prompt.ids,
        "episodes": list(map(_episode, group.episodes)),
    }
    return json.dumps(record, ensure_ascii=False, default=str, separators=(",", ":")) + "\n"


def _episode(episode: Episode) -> dict[str, Any]:
    observations = [{"start": seen.start, "end": seen.end, "media": seen.media} for seen in episode.observations]
    return asdict(replace(episode, observations=[])) | {
        "mask": list(map(int, episode.mask)),
        "observations": observations,
    }
