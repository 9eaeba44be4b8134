"""Marks for single cases of a parametrized test."""

from importlib.util import find_spec

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the deepspeed extra")


def zero(stage, *others, mark=pytest.mark.exhaustive):
    return pytest.param(*others, f"parallel.backend=zero{stage}", marks=[needs_deepspeed, mark])
