"""The project's own fixes, on the release that needs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from releases import reelrl, run, snapshot
from runs import lines, status
from samples import cut_video, noise, noise_video, row, write_rows

pytestmark = pytest.mark.repository
ROOT = Path(__file__).parents[2]
SERIES = json.loads((ROOT / "fixes/series.json").read_text())


def test_this_source_includes_every_fix():
    output = run(sys.executable, "tools/apply_fixes.py", "--check", cwd=ROOT)
    assert len(SERIES["fixes"]) >= 2 and all(f"{name}: included" in output for name in SERIES["fixes"])


@pytest.fixture
def base():
    command = ["git", "-C", ROOT, "cat-file", "-e", SERIES["base"]]
    if not shutil.which("git") or subprocess.run(command, capture_output=True).returncode:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"the fixes' base, {SERIES['base']}, is not here; it needs a git clone with its whole history")
    return SERIES["base"]


@pytest.mark.slow
def test_the_base_release_needs_the_fixes_and_they_cure_it(base, run_arguments, tmp_path):
    release, work = tmp_path / "release", tmp_path / "work"
    reelrl("release", "pack", ROOT, "--ref", base, "--out", release)
    run("sha256sum", "--strict", "-c", "SHA256SUMS", cwd=release)
    reelrl("release", "verify", release)
    reelrl("release", "unpack", release, "--out", work)
    from_release = {"cwd": work, "env": os.environ | {"PYTHONPATH": f"{work / 'core'}:{work / 'tests'}"}}
    assert str(work) in run(sys.executable, "-c", "import reelrl; print(reelrl.__file__)", **from_release)

    images = write_rows(tmp_path / "images.parquet", [row(f"<image>{i}", [noise(128, 128, i)]) for i in range(4)])
    tools = ["rollout.max_turns=4", "tools.describe=false", "tools.unit=thousandths", "rollout.context=150"]
    cut = cut_video(tmp_path / "cut.mp4", [noise(64, 64, i) for i in range(30)], [i / 10 for i in range(30)])
    clips = [noise_video(tmp_path / "good.mp4", 4), cut]
    videos = write_rows(tmp_path / "videos.parquet", [row("<video>", videos=[clip]) for clip in clips])
    runs = {
        "before turn 2 and 6 of the reply exceed": run_arguments(
            "long", f"data.train={images}", *tools, model="qwen3_vl+tools"
        ),
        "cut.mp4 is cut short": run_arguments("damaged", f"data.train={videos}"),
    }
    for error, arguments in runs.items():
        output = reelrl("train", *arguments, code=2, **from_release)
        assert error in output and "Traceback" not in output

    touched = work / "core/reelrl/media/video.py"  # by the second fix only, so the first must not be written either
    original = touched.read_text()
    touched.write_text(original + "# mine\n")
    edited = snapshot(work)
    assert "nothing was written" in run(sys.executable, work / "tools/apply_fixes.py", code=1)
    assert snapshot(work) == edited
    touched.write_text(original)

    output = run(sys.executable, work / "tools/apply_fixes.py")
    assert all(f"{name}: applied" in output for name in SERIES["fixes"])
    for arguments in runs.values():
        reelrl("train", *arguments, **from_release)
    for name, metric in (("long", "guard/stopped"), ("damaged", "rows/recovered")):
        assert status(tmp_path / name) == "finished" and lines(tmp_path / name / "metrics.jsonl")[-1][metric] > 0
        assert json.loads((tmp_path / name / "run.json").read_text())["fixes"] == SERIES["fixes"]
