"""Hashing the user's functions, and running them in workers."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from reelrl.files import file_digest
from reelrl.user_code import function_digest
from reelrl.user_code.fingerprint import fingerprint
from reelrl.user_code.sources import source_files
from reelrl.workers import WorkerPool
from releases import write_tree

CELL = """
import dataclasses, functools, re, threading
import numpy as np
from random import choice, random

@dataclasses.dataclass
class Options:
    floor: float = 0.25
    def clip(self, x): return max(x, self.floor)

WORDS, TABLE, PATTERN, LOCK = {"red", "green", "blue"}, np.arange(5), re.compile("a+"), threading.Lock()
OPTIONS, WEIGHTS = Options(0.5), {"acc": 0.9}

@functools.cache
def helper(x): return x + 1 if x else helper(1)

def make(scale):
    def inner(text, power, shift=7):
        choice([random()])
        with LOCK:
            hits = sum(word in WORDS and word not in {"x", "y", "z"} for word in PATTERN.split(text, start=1))
        return OPTIONS.clip(helper(hits) * scale * WEIGHTS["acc"]) ** power + shift + np.sum(TABLE)
    return inner

f = functools.partial(make(3), power=2)
"""


def defined_in_cell(source, name="cell.py"):
    cell = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), cell)
    return cell["f"]


@pytest.mark.parametrize(
    "change",
    [
        "x + 1/x + 2",
        "make(3)/make(4)",
        "power=2/power=3",
        "shift=7/shift=8",
        "0.9/0.8",
        '"red"/"pink"',
        "a+/b+",
        "arange(5)/arange(1, 6)",
        "Options(0.5)/Options(0.6)",
        "max(/min(",
        "np.sum/np.max",
        "start=/end=",
        '"z"/"w"',
    ],
)
def test_the_hash_of_a_cells_function_follows_all_that_it_uses(change):
    assert fingerprint(defined_in_cell(CELL.replace(*change.split("/")))) != fingerprint(defined_in_cell(CELL))


def test_that_hash_is_the_same_in_another_cell_and_another_process():
    expected = fingerprint(defined_in_cell(CELL))
    assert fingerprint(defined_in_cell("\n# a comment\nunused = 1\n" + CELL, "other.py")) == expected
    script = f"{CELL}\nfrom reelrl.user_code.fingerprint import fingerprint\nprint(fingerprint(f))"
    variables = os.environ | {"PYTHONHASHSEED": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).strip() == expected


def test_a_files_source_includes_the_users_modules_that_it_imports(tmp_path, monkeypatch):
    needed = {
        "method/own.py": "import json, numpy, reelrl, beside\ndef f():\n    from kit.boxes import iou",
        "method/beside.py": "import own, absent",
        "kit/__init__.py": "",
        "kit/boxes.py": "from . import area\nfrom .deep.units import PIXEL",
        "kit/area.py": "",
        "kit/deep/units.py": "from ..area import *",
    }
    monkeypatch.chdir(write_tree(tmp_path, needed | {"kit/unused.py": "", "alone.py": "import os"}))
    assert sorted(source_files("method/own.py:f")) == sorted(tmp_path / name for name in needed)
    assert source_files("kit.area:f") == [tmp_path / "kit/area.py", tmp_path / "kit/__init__.py"]
    assert source_files("numpy:sum") == [] and function_digest("alone.py:f") == file_digest(tmp_path / "alone.py")
    before = function_digest("method/own.py:f")
    (tmp_path / "kit/deep/units.py").write_text("PIXEL = 2")
    assert function_digest("method/own.py:f") != before


def terminate_children():
    """Signal this worker, then a program and a fork that it starts, and return how those two ended."""
    os.kill(os.getpid(), signal.SIGTERM)
    program, fork = (
        subprocess.Popen(["sleep", "5"]),
        multiprocessing.get_context("fork").Process(None, time.sleep, args=[5]),
    )
    fork.start()
    for child in (program, fork):
        child.terminate()
    fork.join()
    return program.wait(), fork.exitcode


def test_a_worker_outlives_sigterm_and_its_children_do_not():
    with closing(WorkerPool(1, [])) as pool:
        assert pool.call(terminate_children, (), 60) == (-signal.SIGTERM, -signal.SIGTERM)
