"""Text from data and names stays text, as a real Markdown parser reads it."""

import random

import pytest
from markdown_it import MarkdownIt

from made_up_runs import made_up
from reelrl.data.inventory import _layout
from reelrl.data.manifest import Manifest, ShardEntry
from reelrl.evidence.bundle import write_bundle
from reelrl.evidence.criteria import Criteria
from reelrl.evidence.recorded import read_arms
from reelrl.evidence.verdict import judge
from reelrl.evidence.verdict_text import markdown, overview
from reelrl.markdown import code, escape, table

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
NAME = "![a](b.png) [c](d) <img src=e> | `f` **g** _h_ &amp;"


def inline(text):
    """The kind and the content of each piece of each paragraph, heading and cell."""
    return [[(piece.type, piece.content) for piece in token.children] for token in PARSER.parse(text) if token.children]


def test_any_text_is_read_back_as_it_was():
    generator, pieces = random.Random(0), [*"\\`*_[]()<>|~#+-&!:.a1 ", "&lt;", "<b>", "1. ", "[a](b)", "[a]: b"]
    for _ in range(300):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 8))).strip() or "a"
        assert inline(f"- {escape(text)}.") == [[("text", f"{text}.")]]
        assert inline(table([[escape(text), code(text)]])) == [[("text", text)], [("code_inline", text)]]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("2_powersgd", "2_powersgd"),
        ("http://a.invalid www.a.invalid", r"http\://a.invalid www\.a.invalid"),
        ("a\n# b\x1b[2J", r"a # b\\x1b\[2J"),
    ],
)
def test_names_stay_readable_and_addresses_and_escapes_do_nothing(text, written):
    assert escape(text) == written


def test_a_runs_name_and_settings_are_no_markup_in_the_verdict(tmp_path):
    control = made_up(tmp_path / "control", {0: [0], 2: [1]})
    arm = made_up(tmp_path / f"{NAME}\n# i", {0: [0], 2: [1]}, f"reward.function={NAME}.py:f")
    found = judge(read_arms([control, arm]), Criteria())
    pieces = [piece for block in inline(markdown(found)) for piece in block]
    assert {kind for kind, _ in pieces} == {"text"} and ("text", "i") not in pieces
    assert ("text", f"{NAME} # i") in pieces and ("text", f"{NAME}.py:f") in pieces
    assert f"- {NAME} # i: " in overview(found)


def test_a_bundle_drops_its_root_from_escaped_paths_too(tmp_path):
    root = tmp_path / "_mine"
    runs = [made_up(root / "control", {0: [0], 2: [1]}), root / "absent"]
    write_bundle(read_arms(runs), Criteria(), root / "evidence")
    assert "it was not run: absent does not exist" in (root / "evidence/verdict.md").read_text()


def test_a_data_source_is_no_markup_in_a_releases_layout(tmp_path):
    (tmp_path / "0.parquet").touch()
    shard = ShardEntry.describe(tmp_path, "0.parquet", rows=1, split="train", source=NAME)
    assert [("code_inline", NAME)] in inline(_layout(Manifest(shards=[shard])))
