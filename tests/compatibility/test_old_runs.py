"""Runs that commit f2df7a5 wrote still resume, and its releases and fixes still verify and apply."""

import shutil
from pathlib import Path

import pytest
from recorded_cases import OLD_RUNS, RESUMED_STEPS, ranks_of, results
from replay import assert_same_results, read_record, replay, replay_on_rank

from cluster import on_ranks
from marks import slow
from reelrl.release import apply_fixes
from reelrl.release.unpack import unpack
from releases import faults, snapshot
from runs import lines, saved, status

QUICK = ("dense", "anchor_frozen_tower")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in OLD_RUNS])
def test_an_old_run_resumes_with_the_recorded_metrics_and_trajectories(name, tmp_path):
    (settings, step), (replies, expected) = OLD_RUNS[name], read_record(f"runs/{name}.json")
    folder = shutil.copytree(Path("runs", name), tmp_path / name)
    history = lines(folder / "metrics.jsonl")
    arguments = [*settings, f"run.dir={folder}", f"train.steps={step + RESUMED_STEPS}"]
    if ranks_of(name) == 1:
        replay(arguments, replies)
    else:
        on_ranks(ranks_of(name), replay_on_rank, arguments, replies)
    assert status(folder) == "finished" and lines(folder / "metrics.jsonl")[: len(history)] == history
    assert_same_results(results(folder, step + 1, saved), expected, tolerance=1e-4)


def test_an_old_release_verifies_and_unpacks_and_its_fix_applies_and_reverts(tmp_path):
    assert faults(Path("release")) == {}
    unpack(Path("release"), tmp_path)
    unfixed, fixed = snapshot(tmp_path / "trainer"), snapshot(Path("fixed/trainer"))
    options = ["--root", str(tmp_path), "--fixes", str(tmp_path / "fixes")]
    assert unfixed != fixed
    assert apply_fixes.main(options) == 0 and snapshot(tmp_path / "trainer") == fixed
    assert apply_fixes.main([*options, "--revert"]) == 0 and snapshot(tmp_path / "trainer") == unfixed
