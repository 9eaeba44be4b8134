"""Rewards that write their arguments to `folder`, for a test to read with `recorded`."""

import pickle
import uuid
from pathlib import Path


def _record(folder, arguments):
    (Path(folder) / f"{uuid.uuid4()}.call").write_bytes(pickle.dumps(arguments))


def recorded(folder):
    return [pickle.loads(path.read_bytes()) for path in folder.glob("*.call")]


def episode(solution_str, extra_info, tool_calls, response_length, stop_reason, turns, media, folder):
    _record(folder, locals())
    return 1


def rank_in_group(solution_str, group, group_index):
    assert group[group_index].text == solution_str
    return sum(other.response_length < group[group_index].response_length for other in group)


def trl(prompts, completions, completion_ids, trainer_state, folder, images=None):
    _record(folder, locals())
    return [sum(ids) % 7 + place for place, ids in enumerate(completion_ids)]
