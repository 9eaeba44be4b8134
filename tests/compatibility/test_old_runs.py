"""Runs that commit f2df7a5 wrote still resume, and its releases and fixes still verify and apply."""

import re
import shutil
from pathlib import Path

import pytest
from recorded_cases import OLD_RUNS, RESUMED_STEPS, ranks_of, results
from replay import assert_same_results, read_record, replay, replay_on_rank
from starlette.testclient import TestClient

from cluster import on_ranks
from marks import slow
from reelrl.monitor.status import open_run, read_status
from reelrl.monitor.watch.app import make_app
from reelrl.release import apply_fixes
from reelrl.release.unpack import unpack
from releases import faults, snapshot
from runs import lines, saved, status
from sandboxes import eventually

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


def test_an_old_run_has_a_status_and_its_episodes_show_with_their_frames():
    found = read_status(open_run(Path("runs/dense")))
    assert (found.state, found.step, found.phase) == ("finished", 2, "rollout")
    client = TestClient(make_app([Path("runs/dense"), Path("runs/ppo")]), base_url="http://127.0.0.1")
    assert client.get("/").text.count(">finished<") == 2
    url = re.search(r'class="open" href="(.*?)"', client.get("/runs/dense/episodes?modality=video").text)[1]
    assert eventually(lambda: "0.00 s</figcaption>" in client.get(url).text)
