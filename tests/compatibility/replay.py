"""Replay recorded replies through a whole job, and compare its results with those of commit f2df7a5."""

import json
import math
from pathlib import Path
from unittest.mock import patch

import pytest

from reelrl.engines.embedded import EmbeddedEngine
from reelrl.types import Completion, Span, StopReason
from runs import train

MESSAGE_FIELDS = ("reason", "error")  # their wording may change


def scripted_engine(replies):
    """Return a context in which the embedded engine answers each seed with its recorded reply.

    This is the only part of these tests that depends on the engine's internal interface.
    """

    async def generate(engine, context, params, seed):
        reply = replies[str(seed)]
        span, logprobs = Span(context, tuple(reply["ids"])), tuple(reply["logprobs"])
        return Completion(span, logprobs, StopReason(reply["stop_reason"]), reply["entropy"])

    return patch.object(EmbeddedEngine, "generate", generate)


def read_record(path):
    record = json.loads(Path(path).read_text())
    return record["replies"], record["results"]


def replay(arguments, replies, job="train"):
    with scripted_engine(replies):
        train(arguments, job)


def replay_on_rank(rendezvous, arguments, replies):
    replay([*arguments, rendezvous], replies)


def assert_same_results(found, expected, tolerance):
    """Compare two values of `recorded_cases.results`, with a relative tolerance."""
    _assert_same_json(found["trajectories"], expected["trajectories"], tolerance, "trajectories")
    for line, old_line in zip(found["metrics"], expected["metrics"], strict=True):
        assert line.keys() >= old_line.keys()  # a later version may record more
        for key in (key for key in old_line if not key.startswith("time/")):
            # This is the largest difference between a token's log-prob in the trainer and its recorded one.
            absolute = tolerance if key.startswith("logprob_gap/") else tolerance / 100
            assert line[key] == pytest.approx(old_line[key], rel=tolerance, abs=absolute), (line["step"], key)
    for kind, old_tensors in expected["tensors"].items():
        assert found["tensors"][kind].keys() == old_tensors.keys()
        total_norm = math.hypot(*(norm for norm, *_ in old_tensors.values()))
        for name, old in old_tensors.items():
            # A gradient that is zero in theory, such as a key bias's, consists of rounding errors.
            allowed = tolerance * max(old[0], total_norm / 1000)
            if ".A_log" in name:  # the gradient of Qwen3.5's decay rates is just over 1e-4 off on Zen 5 cores
                allowed *= 3
            assert found["tensors"][kind][name] == pytest.approx(old, abs=allowed), (kind, name)


def _assert_same_json(found, expected, tolerance, where):
    """Require every recorded field at every depth, with the same value up to rounding. New fields are allowed."""
    if isinstance(expected, dict):
        assert found.keys() >= expected.keys(), where
        for key, value in expected.items():
            if key in MESSAGE_FIELDS:
                assert type(found[key]) is type(value), f"{where}/{key}"
            else:
                _assert_same_json(found[key], value, tolerance, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            _assert_same_json(*pair, tolerance, f"{where}/{index}")
    elif isinstance(expected, float):
        assert math.isclose(found, expected, rel_tol=tolerance, abs_tol=tolerance / 100), (where, found, expected)
    else:
        assert found == expected and type(found) is type(expected), (where, found, expected)
