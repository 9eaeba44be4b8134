"""Test the helpers that every package shares for reading text and importing a user's function."""

import sys

import pytest

from reelrl.files import text_encoding
from reelrl.user_code import import_function


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_text_is_decoded_without_its_byte_order_mark(encoding):
    content = "a: 形状".encode(encoding)
    assert content.decode(text_encoding(content)) == "a: 形状"


def test_a_legacy_encoding_is_never_guessed_and_never_overrides_a_byte_order_mark():
    assert text_encoding("café".encode("cp1252")) == "utf-8"
    assert text_encoding("café".encode("cp1252"), "cp1252") == "cp1252"
    assert text_encoding("café".encode("utf-8-sig"), "cp1252") == "utf-8-sig"


@pytest.mark.parametrize("location", ["own_reward", "own-reward", "own_reward.py"])
def test_a_function_is_imported_from_a_module_or_a_file(tmp_path, monkeypatch, location):
    (tmp_path / f"{location.removesuffix('.py')}.py").write_text("def score():\n    return 7\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert import_function(f"{location}:score")() == 7
    with pytest.raises(AttributeError, match="absent"):
        import_function(f"{location}:absent")
