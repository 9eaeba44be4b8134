"""Recording fixes, and the patcher that a recipient runs."""

import json
import random
import shutil
import signal
import subprocess
import sys
from itertools import count

import pytest

from marks import slow
from reelrl.errors import InputError
from reelrl.files import read_json
from reelrl.release import apply_fixes
from reelrl.release.fixes import new_fix
from releases import PATCHER, edit_json, flip, git, run, snapshot, write_tree

RECORD = [".fixes.json"]
LEVELS = [
    {"a.py": "a = 0\n", "old/b.py": "b = 0\n", "mine.py": "m = 0\n"},
    {"a.py": "a = 1\n", "old/b.py": "b = 0\n", "mine.py": "m = 0\n", "tests/test_a.py": "assert a\n"},
    {"a.py": "a = 2\n", "new/deep/c.sh": "#!/bin/sh\n", "mine.py": "m = 0\n", "tests/test_a.py": "assert a\n"},
]


@pytest.fixture
def patch(tmp_path, capsys):
    """Runs the patcher on tmp_path/tree with tmp_path/fixes, and returns what it printed."""

    def patch(*options, code=0):
        arguments = ["--root", str(tmp_path / "tree"), "--fixes", str(tmp_path / "fixes"), *options]
        assert apply_fixes.main(arguments) == code
        return "".join(capsys.readouterr())

    return patch


@pytest.fixture
def levels(tmp_path):
    """The fixes `one` and `two`, a tree at level 0, and a snapshot of each level."""
    trees = [write_tree(tmp_path / f"level{i}", files) for i, files in enumerate(LEVELS)]
    for name, before, after in zip(("one", "two"), trees, trees[1:], strict=False):
        new_fix(name, before, after, tmp_path / "fixes", description=f"Mends {name}.")
    write_tree(tmp_path / "tree", LEVELS[0])
    return [snapshot(tree) for tree in trees]


def random_tree(rng):
    contents = [b"", b"a\nb\n", b"a\r\nb\r\n", b"a\nb", b"a\n\x0cc\n", b"#!x\n", rng.randbytes(50), "形\n".encode()]
    names = ["f", "g h", "d/f", "d/e/f", "形.txt", ".hidden", *rng.choice([["x"], ["x/y", "x/z/w"]])]
    return {name: rng.choice(contents) for name in rng.sample(names, rng.randint(2, len(names)))}


@pytest.mark.parametrize("seed", range(30))
def test_a_fix_applies_and_reverts_exactly(tmp_path, patch, seed):
    rng = random.Random(seed)
    trees = [write_tree(tmp_path / f"level{i}", random_tree(rng) | {"n": str(i)}) for i in range(4)]
    for tree in trees:
        rng.choice(sorted(path for path in tree.rglob("*") if path.is_file())).chmod(0o755)
    for i in range(3):
        new_fix(f"fix{i}", trees[i], trees[i + 1], tmp_path / "fixes")
    tree = shutil.copytree(trees[rng.randrange(4)], tmp_path / "tree")
    for _ in range(2):
        patch()
        assert snapshot(tree) == snapshot(trees[3])
    for level in (2, 1, 0, 0):
        patch("--revert")
        assert snapshot(tree) == snapshot(trees[level])


@pytest.mark.parametrize("seed", range(8))
def test_git_reads_the_diff(tmp_path, seed):
    rng = random.Random(seed)
    texts = [
        {k: v for k, v in random_tree(rng).items() if len(v) < 50 and k[0] != "x"} | {"n": str(i)} for i in range(2)
    ]
    before, after = (write_tree(tmp_path / str(i), files) for i, files in enumerate(texts))
    new_fix("one", before, after, tmp_path / "fixes")
    git(before, "init")
    git(before, "apply", tmp_path / "fixes/one/fix.diff")
    assert snapshot(before, [".git"]) == snapshot(after, RECORD)


@pytest.mark.parametrize("level", range(3))
def test_a_level_is_known_without_a_record(tmp_path, levels, patch, level):
    shutil.rmtree(tmp_path / "tree")
    before = snapshot(tree := write_tree(tmp_path / "tree", LEVELS[level]))
    assert patch("--check").count("would apply") == 2 - level
    assert snapshot(tree) == before
    patch()
    assert snapshot(tree) == levels[2]


def test_a_fix_holds_its_story(tmp_path):
    before, after = (write_tree(tmp_path / str(i), LEVELS[i] | {"notes.txt": str(i)}) for i in range(2))
    log = write_tree(tmp_path, {"crash.log": "boom"}) / "crash.log"
    new_fix("one", before, after, tmp_path / "fixes", description="Why.", evidence=[log], only=["*.py"])
    fix = json.loads((tmp_path / "fixes/one/fix.json").read_text())
    assert (fix["format"], fix["description"], fix["tests"]) == (1, "Why.", ["tests/test_a.py"])
    assert [file["path"] for file in fix["files"]] == ["a.py", "tests/test_a.py"]
    assert (tmp_path / "fixes/one" / fix["evidence"][0]).read_text() == "boom"
    for name, old, problem in (
        ("one", before, "already exists"),
        ("../x", before, "can't name"),
        ("b", after, "same source"),
    ):
        with pytest.raises(InputError, match=problem):
            new_fix(name, old, after, tmp_path / "fixes")


def test_unknown_changes_are_refused_with_the_way_on(tmp_path, levels, patch):
    tree = write_tree(tmp_path / "tree", {"old/b.py": "b = 'mine'\n", "mine.py": "m = 1\n"})
    before = snapshot(tree)
    for options in ([], ["--check"]):
        message = patch(*options, code=1)
        assert "old/b.py has changes that two does not know" in message and "--merged two" in message
        assert "mine.py" not in message and snapshot(tree) == before
    assert "two: included, merged by hand" in patch("--merged", "two")
    assert [(tree / name).read_text() for name in ("a.py", "old/b.py", "mine.py")] == [
        "a = 2\n",
        "b = 'mine'\n",
        "m = 1\n",
    ]
    assert "merged by hand" in patch()
    assert "old/b.py" in patch("--revert", code=1)


def test_a_refusal_points_to_the_whole_reference_version(tmp_path, levels, patch):
    write_tree(tmp_path / "tree", {"a.py": "a = 'mine'\n"})
    assert str(tmp_path / "fixes/two/files/a.py.after") in patch(code=1)
    assert (tmp_path / "fixes/two/files/a.py.after").read_text() == "a = 2\n"


def test_newer_source_reports_its_fixes_as_included(tmp_path, levels, patch):
    tree = write_tree(shutil.copytree(tmp_path / "level2", tmp_path / "tree", dirs_exist_ok=True), {"a.py": "a = 9\n"})
    shutil.rmtree(tree / "old")
    (tree / "tests/test_a.py").unlink()
    before = snapshot(tree)
    assert patch().count("included") == 2 and snapshot(tree) == before


def test_the_record_is_not_trusted_over_old_files(tmp_path, levels, patch):
    patch()
    tree = write_tree(tmp_path / "tree", LEVELS[0])  # as `tar -xf` does
    assert patch().count("applied") == 2
    assert snapshot(tree) == levels[2]


def test_an_optional_fix_waits_to_be_asked_for(tmp_path, levels, patch):
    after = write_tree(tmp_path / "level3", LEVELS[2] | {"mine.py": "m = 'eval'\n"})
    new_fix("eval-only", tmp_path / "level2", after, tmp_path / "fixes", optional=True)
    assert "eval-only: optional" in patch() and snapshot(tmp_path / "tree") == levels[2]
    assert "there is no fix evl" in patch("--with", "evl", code=2)
    patch("--with", "eval-only")
    assert "eval-only: included" in patch() and snapshot(tmp_path / "tree") == snapshot(after)


@pytest.mark.parametrize(
    ("damage", "code", "problem"),
    [
        (lambda fixes: flip(fixes / "two/files/a.py.after"), 1, "a.py.after is missing or damaged"),
        (lambda fixes: (fixes / "two/fix.json").write_text("{"), 2, "fix.json can't be read"),
        (lambda fixes: edit_json(fixes / "series.json", lambda s: s.update(format=2)), 2, "has format 2"),
        (lambda fixes: edit_json(fixes / "series.json", lambda s: s.update(fixes=["../one"])), 2, "plain name"),
        (lambda fixes: edit_json(fixes / "one/fix.json", lambda f: f["files"][1].update(path="../x")), 2, "leaves"),
        (lambda fixes: (fixes.parent / "tree/new").symlink_to(fixes), 1, "behind a link"),
    ],
)
def test_a_bad_fix_writes_nothing(tmp_path, levels, patch, damage, code, problem):
    damage(tmp_path / "fixes")
    before = snapshot(tmp_path)
    assert problem in patch(code=code) and snapshot(tmp_path) == before


def test_a_write_that_fails_is_rolled_back(tmp_path, levels, patch):
    before = snapshot(tree := write_tree(tmp_path / "tree", {"new/deep/c.sh/mine": "in the way"}))
    assert "nothing was changed" in patch(code=1)
    assert snapshot(tree) == before


def test_a_linked_file_is_replaced_and_not_written_through(tmp_path, levels, patch):
    (tmp_path / "tree/a.py").rename(tmp_path / "blob")
    (tmp_path / "tree/a.py").symlink_to(tmp_path / "blob")
    patch()
    assert snapshot(tmp_path / "tree") == levels[2] and (tmp_path / "blob").read_text() == "a = 0\n"


# Runs the patcher with no site-packages, and kills it just before its Nth change to the file system.
KILLER = """
import os, runpy, signal, sys
left, sys.argv = [int(sys.argv[1])], sys.argv[2:]
def audit(event, details):
    if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod") or event == "open" and details[2] & 3:
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(audit)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("options", "start", "end"), [([], 0, 2), slow(["--revert"], 2, 1)])
def test_a_kill_at_each_write_loses_nothing(tmp_path, levels, patch, options, start, end):
    tree, places = tmp_path / "tree", ["--root", tmp_path / "tree", "--fixes", tmp_path / "fixes", *options]

    def killed(number):
        command = [sys.executable, "-ISB", "-c", KILLER, str(number), PATCHER, *places]
        return subprocess.run(command, env={"PATH": ""}, capture_output=True).returncode

    for number in count(1):
        shutil.rmtree(tree)
        shutil.copytree(tmp_path / f"level{start}", tree)
        if (code := killed(number)) == 0:
            break
        assert code == -signal.SIGKILL
        if (tree / ".fixes-pending/journal").exists():
            assert killed(1 + number % 4) == -signal.SIGKILL  # and again, while it recovers
        apply_fixes.recover(tree)
        assert snapshot(tree) in (levels[start], levels[end])
        if snapshot(tree) == levels[start]:
            patch(*options)
        assert snapshot(tree) == levels[end]
    assert number > 15 and snapshot(tree) == levels[end]


def test_inside_another_git_checkout_and_from_any_folder(tmp_path, levels):
    git(tmp_path, "init")
    shutil.copytree(tmp_path / "fixes", tmp_path / "tree/fixes")
    write_tree(tmp_path / "tree", {"tools/apply_fixes.py": PATCHER.read_bytes()})
    assert "two: applied. Mends two." in run(sys.executable, "-IS", tmp_path / "tree/tools/apply_fixes.py", cwd="/")
    assert snapshot(tmp_path / "tree", ["fixes", "tools"]) == levels[2]


def test_the_series_keeps_its_base_commit(tmp_path):
    trees = [write_tree(tmp_path / str(level), {"a.py": f"{level}\n"}) for level in range(3)]
    with pytest.raises(InputError, match="full hash"):
        new_fix("one", trees[0], trees[1], tmp_path / "series", base="main")
    new_fix("one", trees[0], trees[1], tmp_path / "series", base="ab" * 20)
    new_fix("two", trees[1], trees[2], tmp_path / "series")
    assert read_json(tmp_path / "series/series.json") == {"base": "ab" * 20, "fixes": ["one", "two"]}
