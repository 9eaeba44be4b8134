"""Check the rules that hold across the whole package."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "core/reelrl"


@pytest.fixture(scope="module")
def modules():
    found = {str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}
    assert "errors.py" in found
    return found


@pytest.mark.slow
def test_no_two_public_classes_share_a_name(modules):
    places = defaultdict(list)
    for path, module in modules.items():
        for node in ast.walk(module):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(f"{path}:{node.lineno}")
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_no_source_calls_the_builtin_id(modules):
    """Python reuses an id once its object is freed, so a cache keyed on one can return another object's entry."""
    calls = [
        f"{path}:{node.lineno}"
        for path, module in modules.items()
        for node in ast.walk(module)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "id"
        if path != "user_code/fingerprint.py"  # which keeps each object alive beside its id
    ]
    assert calls == []
