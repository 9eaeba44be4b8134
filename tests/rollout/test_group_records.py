"""A group that goes into a checkpoint comes back whole."""

import json
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from reelrl.rollout.equality import are_equal
from reelrl.rollout.group_records import group_from_record, group_record
from reelrl.types import Event, Message, Reward
from scripted import run_group
from tiny import CALLS


@pytest.fixture(scope="module")
def group(make_policy, questions):
    policy, settings = make_policy("qwen3_vl+tools", "rollout.max_turns=2", "tools.unit=thousandths")
    group = run_group(policy, settings, questions["both"], [CALLS[0], "Red"], 2)
    greedy = replace(group.episodes[0], reward=Reward(0.1, None, {"a": 1 / 3}, None, "x", "y", ("b",)))
    return replace(group, greedy=greedy, events=(Event("shrunk", "to fit"),))


def through_json(group, drawn):
    record, tensors = group_record(group, drawn)
    return group_from_record(json.loads(json.dumps(record)), tensors, drawn)


def test_episodes_and_pixels_come_back(group, questions):
    found = through_json(group, [questions["text"], group.question])
    assert found == group and len(group.episodes[0].observations) == 1
    with_media = [
        (a.media, b.media) for a, b in zip(*(g.episodes[0].spans for g in (found, group)), strict=True) if b.media
    ]
    assert len(with_media) == 2
    for new, old in with_media:
        assert all(are_equal(getattr(new, field.name), getattr(old, field.name)) for field in fields(old))
        assert torch.is_tensor(new.positions) and new.inputs


def test_a_question_that_an_environment_changed_comes_back(group):
    row = replace(group.question, extra={"mask": np.ones(3), "dropped": 1, "level": 1})
    asked = replace(
        row, messages=(Message("user", ("And this?", 0)),), answer=[4, 5], extra={"mask": np.ones(3), "level": 2}
    )
    found = through_json(replace(group, question=asked, from_env=True), [replace(row, id="other"), row])
    assert found.from_env and are_equal(found.question, asked.without_pixels())
