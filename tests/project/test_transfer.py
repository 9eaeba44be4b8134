"""This project's own release, from the author's `make release` to the recipient's training."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from reelrl.config.reference import reference
from reelrl.release import apply_fixes
from reelrl.release.contents import CHECKPOINT_NOTES
from reelrl.release.listing import DOCUMENTS, MANIFESTS
from releases import checked, commands_in, faults, git, packed, reelrl, reelrl_in_process, run, snapshot, write_tree

pytestmark = pytest.mark.repository
ROOT = Path(__file__).parents[2]


def test_generated_files_are_current(tmp_path):
    """If this fails, run `make payload`."""
    assert (ROOT / "commands/base.yaml").read_text() == (ROOT / "core/reelrl/config/base.yaml").read_text()
    assert (ROOT / "tools/apply_fixes.py").read_text() == Path(apply_fixes.__file__).read_text()
    assert (ROOT / "checkpoints/pinned.json").read_text() == (ROOT / "core/reelrl/release/pinned.json").read_text()
    converter = "convert_video_metadata.py"
    assert (ROOT / "tools" / converter).read_text() == (ROOT / "core/reelrl/cli" / converter).read_text()
    assert (ROOT / "docs/settings.md").read_text() == reference()
    run("sha256sum", "--strict", "-c", "SHA256SUMS", cwd=ROOT)
    assert faults(ROOT) == {}
    for name in ("commands", "data", "fixes", "tools", "core"):
        shutil.copytree(ROOT / name, tmp_path / name)
    write_tree(tmp_path, {name: (ROOT / name).read_bytes() for name in CHECKPOINT_NOTES})
    shutil.copy(ROOT / "release.yaml", tmp_path)
    reelrl_in_process("release", "refresh", tmp_path)
    for name in (*MANIFESTS, *DOCUMENTS[1:]):
        assert (tmp_path / name).read_text() == (ROOT / name).read_text()


@pytest.mark.slow
@pytest.mark.real_model
def test_the_pinned_model_is_fetched_from_the_hub(scratch):
    git(scratch, "clone", ROOT, "source")
    release = packed(scratch / "source", scratch / "release")
    assert len(checked(release).not_fetched) > 5
    reelrl("release", "fetch", "--out", release, env=os.environ | {"HF_HOME": str(scratch / "empty-cache")})
    assert checked(release).ok and not checked(release).not_fetched


@pytest.mark.exhaustive
@pytest.mark.real_model
def test_a_recipient_follows_the_transfer_as_written(scratch):
    source, release = scratch / "source", scratch / "source/dist/release"
    git(scratch, "clone", ROOT, source)
    tools = f"BIN={Path(sys.executable).parent}"
    run("make", "--old-file=.venv/.dev", tools, "release", cwd=source)
    assert snapshot(release, ["checkpoints"]) == snapshot(packed(source, scratch / "again"), ["checkpoints"])
    shutil.rmtree(scratch / "again")

    # Days later, a fix. This one makes the training step short, which also shows that it took effect.
    git(scratch, "clone", ROOT, "before")
    command = source / "core/reelrl/cli/train.py"
    line = "    settings = load_settings(arguments or [])\n"
    short = '    if "model.path=checkpoints/sft" in (arguments or []):\n'
    short += '        arguments += ["train.steps=1", "data.val="]\n'
    command.write_text(command.read_text().replace(line, short + line, 1))
    reelrl("fixes", "new", "short", "--before", scratch / "before", "--after", source, "--fixes", release / "fixes")

    received = shutil.move(release, scratch / "received")
    shutil.rmtree(source)
    stranger = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV", "MAKEFLAGS")
    }
    stranger |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "empty-cache")}
    # The longest folders have just run from the same source, and need nothing that the others don't.
    longest = "checks compress engines envs jobs launch_scripts media models rollout trainer"
    stranger["PYTEST_ADDOPTS"] = " ".join(f"--deselect=tests/{folder}/" for folder in longest.split())
    output = run("bash", "-ec", commands_in(received / "TRANSFER.md"), cwd=received, env=stranger)
    assert "short: applied" in output and " passed" in output and "Finished at step 1" in output
    assert "240 videos, 240 probed now; 0 missing, 0 damaged, 0 unused" in output
    record = json.loads((received / "runs/reelrl/default/run.json").read_text())
    assert (record["status"], record["fixes"][-1], record["settings"]["model"]["path"]) == (
        "finished",
        "short",
        "checkpoints/sft",
    )
    assert faults(received) == {}
