"""Which file, and which version of it, a user's function and its imports are loaded from."""

import importlib
import sys
from contextlib import closing
from decimal import Decimal

import numpy as np
import pytest

from reelrl.api.layers import resolve_layers
from reelrl.errors import InputError
from reelrl.user_code import as_number, function_digest, import_function, load_function
from reelrl.user_code.fingerprint import fingerprint
from reelrl.user_code.imports import pinned_sources
from reelrl.user_code.passed import providing
from reelrl.workers import WorkerPool
from releases import write_tree

USES_UTILS = "from utils import K\ndef f(): return K"
LATE = "def f():\n    import utils\n    return utils.K, {}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    for name in ("utils", "meth"):
        sys.modules.pop(name, None)


def call(spec):
    return import_function(spec)(), function_digest(spec)


def imported_earlier(tmp_path, name):
    sys.path.insert(0, str(tmp_path))
    return importlib.import_module(name)


@pytest.mark.parametrize("starts_in_current_folder", [False, True])  # as `reelrl` and `python -m reelrl` do
def test_a_module_beside_the_file_comes_before_one_in_the_current_folder(tmp_path, starts_in_current_folder):
    files = {"A/rw.py": "from pkg.sub.h import J\nfrom utils import K\ndef f(): return J, K", "A/utils.py": "K = 'A'"}
    write_tree(tmp_path, files | {"utils.py": "K = 'current'", "pkg/sub/h.py": "J = 7"})
    sys.path[:0] = [str(tmp_path)] * starts_in_current_folder
    with pinned_sources():
        assert import_function("A/rw.py:f")() == (7, "A")
    assert not {"utils", "pkg", "pkg.sub.h"} & sys.modules.keys()


def test_an_installed_package_and_a_folder_that_the_file_adds_keep_their_place(tmp_path):
    files = {"A/rw.py": "import sys, numpy\nsys.path.insert(0, 'lib')\n" + USES_UTILS, "lib/utils.py": "K = 'lib'"}
    write_tree(tmp_path, files | {"A/utils.py": "K = 'A'", "A/numpy.py": "raise ValueError"})
    with pinned_sources():
        assert import_function("A/rw.py:f")() == "lib"


def test_two_modules_of_one_name_are_refused(tmp_path):
    write_tree(tmp_path, {"A/rw.py": USES_UTILS, "A/utils.py": "K = 1", "B/rw.py": USES_UTILS, "B/utils.py": "K = 2"})
    with pinned_sources(), pytest.raises(InputError, match=r"B/utils\.py and .*A/utils\.py, both as utils; rename"):
        import_function("A/rw.py:f")
        load_function("objective.loss", "B/rw.py:f", ())


def test_a_job_keeps_the_source_that_it_first_read(tmp_path):
    write_tree(tmp_path, {"rw.py": LATE.format(1), "utils.py": "K = 1"})
    with pinned_sources():
        digest = function_digest("rw.py:f")
        write_tree(tmp_path, {"rw.py": LATE.format(2), "utils.py": "K = 2"})
        assert call("rw.py:f") == ((1, 1), digest)
    with pinned_sources():
        assert import_function("rw.py:f")() == (2, 2) and function_digest("rw.py:f") != digest


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["meth.py:f", "meth:f", "<python reward>:f"])
def test_a_replacement_worker_runs_what_the_first_one_did(tmp_path, spec):
    write_tree(tmp_path, {"meth.py": LATE.format(1), "utils.py": "K = 1"})
    functions = resolve_layers([], reward=imported_earlier(tmp_path, "meth").f)[1]
    with pinned_sources(), providing(functions.by_spec, functions.pickles), closing(WorkerPool(1, [])) as pool:
        with pool.worker() as worker:
            first = worker.call(call, (spec,), 60)
            worker.stop()
        write_tree(tmp_path, {"meth.py": LATE.format(22), "utils.py": "K = 22"})
        assert pool.call(call, (spec,), 60) == first and first[0] == (1, 1)


@pytest.mark.parametrize("spec", ["meth:f", "meth.py:f"])
def test_modules_that_the_caller_imported_are_loaded_afresh_and_then_put_back(tmp_path, spec):
    write_tree(tmp_path, {"meth.py": USES_UTILS, "utils.py": "K = 1"})
    old = imported_earlier(tmp_path, "meth")
    write_tree(tmp_path, {"utils.py": "K = 2"})
    with pinned_sources():
        assert import_function(spec)() == 2
    assert sys.modules["meth"] is old and sys.modules["utils"].K == 1


def test_the_hash_of_a_cells_function_tells_a_stale_module_from_its_edited_file(tmp_path):
    write_tree(tmp_path, {"utils.py": "K = 1"})
    function = eval("lambda: utils.K", {"utils": (utils := imported_earlier(tmp_path, "utils"))})
    write_tree(tmp_path, {"utils.py": "K = 22"})
    stale = fingerprint(function)
    importlib.reload(utils)
    assert fingerprint(function) != stale


def test_a_missing_file_says_where_a_relative_path_starts():
    with pytest.raises(InputError, match=r"meth/retry\.py does not exist; .* go where the run started"):
        load_function("env.function", "meth/retry.py:retry", ())


def test_what_counts_as_one_number():
    assert [as_number(value) for value in (True, 2, Decimal(3), np.float32(4), np.array(5))] == [1, 2, 3, 4, 5]
    assert not any(as_number(value) is not None for value in ("1", np.str_("1"), None, [1], np.ones(1), 1j))
