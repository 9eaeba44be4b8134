"""The records under `trajectories/`: one JSON line for each group."""

import json
from dataclasses import asdict
from typing import Any

from reelrl.types import Group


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
        "episodes": [asdict(episode) | {"mask": list(map(int, episode.mask))} for episode in group.episodes],
    }
    return json.dumps(record, ensure_ascii=False, default=str, separators=(",", ":")) + "\n"
