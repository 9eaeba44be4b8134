"""The commands of docs/tutorial.md run as they are written, from a user's rows to a fixed, signed release."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from releases import commands_in, run
from samples import noise, noise_video

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
SHORT = "train.steps=1 train.prompts_per_step=2 rollout.samples=2 rollout.max_new_tokens=2"
# Runs are cut short. `watch` serves until it is stopped, so only its arguments are checked.
SHIMS = f"""
reelrl() {{
    case $1 in
        try | sft | train) set -- "$@" {SHORT} ;;
        watch) test -f "$2/run.json"; set -- "$@" --help ;;
    esac
    "$PYTHON" -m reelrl "$@"
}}
"""


def write_own_rows(folder):
    """Write four variants of each row that the tutorial shows, with their media."""
    shown = [json.loads(line) for line in re.search(r"```json\n(.*?)```", TUTORIAL.read_text(), re.S)[1].splitlines()]
    rows = [row | {"id": f"{row['id']}-{i}", "question": row["question"] + "?" * i} for i in range(4) for row in shown]
    image, video = folder / shown[0]["image"], folder / shown[1]["video"]
    for path in (image, video):
        path.parent.mkdir(parents=True)
    noise(64, 64, 0).save(image)
    noise_video(video, 4)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.slow
@pytest.mark.repository
def test_the_commands_run(model_folder, tmp_path):
    write_own_rows(tmp_path / "raw")
    script = re.sub(r"HuggingFaceTB/\S+", str(model_folder("qwen3_vl")), commands_in(TUTORIAL))
    given = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    for role in ("AUTHOR", "COMMITTER"):
        given |= {f"GIT_{role}_NAME": "Author", f"GIT_{role}_EMAIL": "author@example.org"}
    output = run("bash", "-ec", SHIMS + script, cwd=tmp_path, env=os.environ | given)
    assert output.count("Finished at step 1") == 3 and "has signed" in output
    assert list((tmp_path / "seen").glob("*.png")) and "idea" in (tmp_path / "project/report.html").read_text()
    work = tmp_path / "work"
    assert "0.002" in (work / "reward.py").read_text()
    for path in ("data/manifest.json", "checkpoints/sft/config.json", "evidence/verdict.json"):
        assert (work / path).is_file()
