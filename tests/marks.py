"""Marks for single cases of a parametrized test."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
