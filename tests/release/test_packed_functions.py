"""A release carries the user's functions, or says which of them it lacks."""

import json
import os
import shutil
import sys
import tarfile

import pytest

import reelrl
from reelrl.files import file_digest
from releases import TRAINER, git, packed, reelrl_in_process, write_tree
from samples import SMALL_MEDIA, mixed_rows, write_rows


def test_functions_that_git_ignores_are_packed_with_their_imports(tmp_path, caplog):
    files = {
        ".gitignore": "private/\n",
        "commands/own.yaml": "objective.advantage: private/a.py:f\nreward.functions: [{function: 'private.r:f'}]",
        "commands/own.sh": "go env.function=private/e.py:f 'tools.use=[zoom, private/t.py:f]' # tools.use=no.py:f",
        "commands/foreign.yaml": "trainer: {nnodes: 2}",
        "private/a.py": "import helper",
    }
    files |= {f"private/{name}.py": "" for name in ("helper", "r", "e", "t", "unused")}
    git(source := write_tree(tmp_path / "source", TRAINER | files), "init")
    refusal = reelrl_in_process("release", "pack", source, "--out", tmp_path / "out", code=2)
    assert "list private/helper.py in release.yaml under allow_imports" in refusal
    write_tree(source, {"release.yaml": "allow_imports: [private/helper.py]"})
    with tarfile.open(packed(source, tmp_path / "out") / "core.tar") as archive:
        found = {name for name in archive.getnames() if name.startswith("private/")}
    assert found == {f"private/{name}.py" for name in ("a", "helper", "r", "e", "t")}
    assert {message.partition(" is packed")[0] for message in caplog.messages} == found


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        ("absent.py:f", "absent.py is not in"),
        ("../outside.py:f", "outside.py; move that into"),
        ("{folder}/source/own.py:f", "give a relative path"),
        ("needs_notes.py:f", "needs notes.py; release.yaml excludes that"),
        ("<python advantage>:f", "came from Python and can't be packed"),
        ("own.py:f", "whose source has changed since that run"),
    ],
)
def test_pack_warns_of_a_function_that_a_recipient_would_lack(tmp_path, caplog, spec, warning):
    files = {"own.py": "", "needs_notes.py": "import notes", "notes.py": "", "release.yaml": "exclude: [notes.py]"}
    spec, outside = spec.format(folder=tmp_path), write_tree(tmp_path, {"outside.py": "x = 1"}) / "outside.py"
    files["evidence/runs/a/config.yaml"] = json.dumps({"objective": {"advantage": spec}})
    files["evidence/runs/a/run.json"] = json.dumps(
        {"format": 1, "digests": {"objective.advantage": file_digest(outside)}}
    )
    packed(write_tree(tmp_path / "source", TRAINER | files), tmp_path / "out")
    assert f"evidence/runs/a/config.yaml has objective.advantage = {spec}" in caplog.text and warning in caplog.text


@pytest.mark.slow
@pytest.mark.repository
def test_a_run_whose_functions_lay_outside_the_tree_is_reproduced(model_folder, tmp_path, monkeypatch):
    method = {
        "method.py": "import reelrl\nfrom variety import count\nadvantage = reelrl.advantages.rloo\n"
        "def reward(solution_str): return count(solution_str)",
        "variety.py": "def count(text): return len(set(text))",
    }
    elsewhere = write_tree(tmp_path / "elsewhere", method)
    author = write_tree(tmp_path / "author", {"release.yaml": "checkpoints: [checkpoints/sft]", "notes.txt": ""})
    shutil.copytree(model_folder("qwen3_vl"), author / "checkpoints/sft")
    write_rows(author / "data/rows.parquet", mixed_rows(author / "data", 3))
    monkeypatch.chdir(author)
    small = ["model.path=checkpoints/sft", "model.device=cpu", "data.train=data/rows.parquet", *SMALL_MEDIA]
    small += ["rollout.samples=4", "rollout.max_new_tokens=6", "train.prompts_per_step=3", "train.steps=1"]
    named = {"reward": f"{elsewhere}/method.py:reward", "advantage": "../elsewhere/method.py:advantage"}
    runs = [reelrl.train(*small, "run.experiment=files", **named)]
    runs += [reelrl.train(*small, "run.experiment=cells", reward=lambda solution_str: len(solution_str))]
    assert reelrl_in_process("bundle", *(run.dir for run in runs)).count("variety.py, so a release publishes it") == 1
    told = reelrl_in_process("release", "pack", author, "--out", release := tmp_path / "release")
    assert told.count("warning: evidence/") == 1 and "came from Python" in told
    monkeypatch.chdir(tmp_path)
    for folder in (author, elsewhere):
        shutil.rmtree(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(path for path in sys.path if "tests" not in path))
    reproduce = ["reproduce", release, "--out", tmp_path / "work", "--yes"]
    assert "give reward.function=FILE.py:NAME" in reelrl_in_process(*reproduce, code=2)
    assert "files: identical" in reelrl_in_process(*reproduce, "--run", "files")
