"""Packing and unpacking, on a small trainer that is not reelrl."""

import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import yaml

from reelrl.data.manifest import FileEntry, Manifest, ShardEntry
from reelrl.errors import InputError, ReelError
from reelrl.release.fixes import new_fix
from reelrl.release.listing import Listing, describe, write_manifests
from reelrl.release.pins import PINS
from reelrl.release.unpack import unpack
from releases import (
    TRAINER,
    commands_in,
    edit_json,
    faults,
    flip,
    git,
    packed,
    reelrl_in_process,
    run,
    snapshot,
    write_tree,
)
from samples import encoded, noise, row, write_rows

pytestmark = pytest.mark.repository
FIXED = {"trainer/loss.py": "def loss():\n    return 2\n"}


@pytest.fixture
def source(tmp_path):
    return write_tree(tmp_path / "source", TRAINER)


@pytest.fixture
def release(source, tmp_path):
    return packed(source, tmp_path / "release")


def members(path):
    with tarfile.open(path) as archive:
        return archive.getnames()


def add_fix(source, fixes, tmp_path):
    new_fix("loss", source, write_tree(shutil.copytree(source, tmp_path / "mended"), FIXED), fixes)


def add_data(source):
    data = write_tree(source / "data", {f"v/{name}.mp4": name for name in ("train", "both", "val", "unused")})
    write_tree(data, {"i/val.png": encoded(noise(4, 4))})
    shards = []
    for split in ("train", "val"):
        rows = [row("<video>", videos=[{"video": f"v/{name}.mp4"}]) for name in (split, "both")]
        write_rows(data / f"{split}.parquet", rows + [row("<image>", ["i/val.png"])] * (split == "val"))
        shards.append(
            ShardEntry.describe(data, f"{split}.parquet", split=split, source="test", rows=2 + (split == "val"))
        )
    videos = [FileEntry.describe(data, f"v/{name}.mp4") for name in ("train", "both", "val")]
    Manifest(shards=shards, videos=videos).write(data / "manifest.json")


def test_another_trainer_is_packed_patched_and_launched_as_its_transfer_says(source, tmp_path):
    spec = {"name": "other", "steps": [{"title": "Launch", "run": "commands/launch.sh"}]}
    write_tree(source, {"release.yaml": yaml.safe_dump(spec)})
    release = tmp_path / "release"
    reelrl_in_process("release", "pack", source, "--out", release)
    before = snapshot(release)
    mended = write_tree(shutil.copytree(source, tmp_path / "mended"), FIXED)
    reelrl_in_process("fixes", "new", "loss", "--before", source, "--after", mended, "--fixes", release / "fixes")
    changed = {name for name, content in before.items() if snapshot(release)[name] != content}
    assert changed == {"SHA256SUMS", "RELEASE_FILES.json", "README.md", "fixes/series.json"}
    assert "run `tar -xf core.tar`" in run(sys.executable, release / "tools/apply_fixes.py", code=1)
    assert run("bash", "-ec", commands_in(release / "TRANSFER.md"), cwd=release).endswith("loss 2\n")
    run("sha256sum", "--strict", "-c", "SHA256SUMS", cwd=release)
    assert "loss: included" in reelrl_in_process("fixes", "status", cwd=release)
    assert faults(write_tree(release, {"notes.txt": "mine"})) == {}
    write_tree(release, {"trainer/loss.py": TRAINER["trainer/loss.py"]})
    (release / "run.py").unlink()
    assert faults(release) == {"changed": ["trainer/loss.py"], "missing": ["run.py"]}


@pytest.mark.slow
def test_packing_twice_gives_identical_bytes(source, tmp_path):
    add_data(source)
    write_tree(source, {"release.yaml": "environments: {trainer: {}}", "long/" * 30 + "形.py": ""})
    first = snapshot(packed(source, tmp_path / "first"))
    moved = shutil.copytree(source, tmp_path / "elsewhere")
    for path in filter(Path.is_file, moved.rglob("*")):
        os.utime(path, (1, 1))
        path.chmod(path.stat().st_mode & 0o700)
    assert snapshot(packed(moved, moved / "out")) == first
    assert snapshot(packed(moved, moved / "out")) == first  # over the earlier one, which is not packed in


def test_only_what_the_manifest_selects_is_packed(source, tmp_path):
    add_data(source)
    release = packed(source, tmp_path / "release")
    assert sorted(path.name for path in release.glob("data/v/*")) == ["both.mp4", "train.mp4"]
    assert members(release / "validation_media.tar") == ["data/i/val.png", "data/v/val.mp4"]
    assert not (release / "data/rows.jsonl").exists() and faults(release) == {}
    assert (
        "| val | `test` | 1 | 3 |" in (layout := (release / "DATA_LAYOUT.md").read_text()) and "the 3 videos" in layout
    )
    assert yaml.safe_load((release / "README.md").read_text().split("---")[1])["pretty_name"] == "release"
    unpack(release, tmp_path / "work")
    flip(tmp_path / "work/data/v/val.mp4")
    assert faults(tmp_path / "work") == {"changed": ["data/v/val.mp4"]}


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: flip(data / "v/train.mp4"), "data/v/train.mp4: data/manifest.json gives it another digest"),
        (lambda data: (data / "v/val.mp4").unlink(), "val.mp4 is not a file"),
        (lambda data: edit_json(data / "manifest.json", lambda m: m["videos"].pop()), "row 0 names v/val.mp4"),
    ],
)
def test_bad_data_is_not_packed(source, tmp_path, damage, problem):
    add_data(source)
    damage(source / "data")
    with pytest.raises(ReelError, match=problem):
        packed(source, tmp_path / "release")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("trainer/.env", "A=1"),
        ("commands/a.sh", "export HF_TOKEN=hf_" + "aB3" * 12),
        ("commands/a.sh", "KEY=1\nWANDB_API_KEY=${WANDB_API_KEY:-" + "0a1b" * 10 + "}"),
        ("README.md", "Log in with ghp_" + "aB3" * 12),
        ("trainer/s3.py", "key = 'AKIA" + "A1" * 8 + "'"),
        ("deploy.pem", "-----BEGIN RSA " + "PRIVATE KEY-----"),
        ("pip.conf", "index-url = https://me:" + "a1" * 6 + "@example.invalid/simple"),
    ],
)
def test_secrets_are_refused_and_not_repeated(source, tmp_path, name, content):
    with pytest.raises(InputError, match=name) as caught:
        packed(write_tree(source, {name: content}), tmp_path / "release")
    assert content[-12:] not in str(caught.value) and not (tmp_path / "release").exists()
    packed(write_tree(source, {"release.yaml": f"allow_secrets: [{name}]"}), tmp_path / "release")


def test_absolute_paths_in_commands_are_warned_of(source, tmp_path, caplog):
    script = (
        '#!/usr/bin/env bash\nA=${A:-/mnt/me/model}\nB="$HOME/a/b" 2>/dev/null\nrun data=/scratch/me/x http://h/a/b\n'
    )
    harmless = "HF_TOKEN=${HF_TOKEN}\nLINK=https://example.invalid/?share_token=" + "a1" * 20
    packed(write_tree(source, {"commands/a.sh": script, ".env.example": harmless}), tmp_path / "release")
    assert [message.partition(",")[0] for message in caplog.messages] == [
        "commands/a.sh line 2 has the absolute path /mnt/me/model",
        "commands/a.sh line 4 has the absolute path /scratch/me/x",
    ]


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ("checkpionts: []", "did you mean checkpoints"),
        ("checkpoints: [checkpoints/sft]", "export it there first"),
        ("checkpoints: [../x]", "not a plain path"),
        ("environments: {a: {python: absent}}", "can't be run"),
        ("format: 2", "has format 2"),
    ],
)
def test_a_bad_spec_is_named(source, tmp_path, spec, problem):
    with pytest.raises(InputError, match=problem):
        packed(write_tree(source, {"release.yaml": spec}), tmp_path / "release")


def test_packing_never_replaces_someones_work(source, release):
    write_tree(release, {"runs/mine": ""})
    for out in (release, source):
        with pytest.raises(InputError, match="choose a new folder"):
            packed(source, out)


def test_packing_again_loses_no_fix_and_packs_no_earlier_release(source, tmp_path):
    git(source, "init"), git(source, "add", "."), git(source, "commit", "-m", "Base")
    first = snapshot(packed(source, source / "dist/a"))
    assert snapshot(packed(source, source / "dist/b")) == first
    add_fix(source, source / "dist/a/fixes", tmp_path)
    with pytest.raises(InputError, match="would remove the fix"):
        packed(source, source / "dist/a")


@pytest.mark.slow
def test_a_recipient_can_pass_the_run_on(source, tmp_path):
    add_data(write_tree(source, {"release.yaml": "environments: {trainer: {}}"}))
    release = packed(source, tmp_path / "release")
    with pytest.raises(InputError, match="unpacked"):
        packed(release, tmp_path / "again")
    unpack(release, tmp_path / "work")
    assert snapshot(packed(tmp_path / "work", tmp_path / "again")) == snapshot(release)
    with pytest.raises(InputError, match=r"clashes.*core\.tar"):
        packed(write_tree(source, {"core.tar": ""}), tmp_path / "other")


def test_the_checkpoints_folder_ships_its_notes_and_only_the_named_export(source, tmp_path):
    notes = {"checkpoints/README.md": "About.\n", "checkpoints/pinned.json": PINS.read_text()}
    exports = {"checkpoints/sft/config.json": "{}", "checkpoints/other/config.json": "{}", "checkpoints/old.pt": ""}
    write_tree(source, notes | exports | {"release.yaml": "checkpoints: [checkpoints/sft]"})
    reelrl_in_process("release", "refresh", source)
    listed = {entry.path for entry in Listing.read(source / "RELEASE_FILES.json").files}
    assert listed & (notes | exports).keys() == notes.keys() and faults(source) == {}

    release, work = packed(source, tmp_path / "release"), tmp_path / "work"
    unpack(release, work)
    shipped = {f"checkpoints/{name}" for name, file in snapshot(work / "checkpoints").items() if file}
    assert shipped == {*notes, "checkpoints/sft/config.json"}
    assert snapshot(packed(work, tmp_path / "again")) == snapshot(release)
    write_tree(work, {"checkpoints/README.md": "Edited.\n", "checkpoints/mine/config.json": "{}"})
    assert faults(work) == {"changed": ["checkpoints/README.md"]} and faults(release) == {}


def test_a_damaged_fix_is_not_listed_as_right(source, release, tmp_path):
    add_fix(source, release / "fixes", tmp_path)
    flip(release / (path := "fixes/loss/files/trainer/loss.py.after"))
    assert "copy that fix again" in reelrl_in_process("release", "refresh", release, code=2)
    listing = Listing.read(release / "RELEASE_FILES.json")
    listing.files = [entry for entry in listing.files if entry.path != path] + describe(release, [path])
    write_manifests(release, listing)
    assert faults(release) == {"malformed": [f"{path}: it is not the version that its fix.json gives"]}


def test_a_file_that_a_fix_added_may_move_before_the_next_release(source, tmp_path):
    new_fix("guard", shutil.copytree(source, tmp_path / "old"), write_tree(source, {"guard.py": ""}), source / "fixes")
    (source / "guard.py").rename(source / "trainer/guard.py")
    release = packed(source, tmp_path / "release")
    later = write_tree(shutil.copytree(source, tmp_path / "later"), {"added.py": ""})
    new_fix("later", source, later, release / "fixes")
    unpack(release, work := tmp_path / "work")
    assert faults(work) == {}
    run(sys.executable, work / "tools/apply_fixes.py")
    assert faults(work) == {}
    (work / "added.py").unlink()
    assert faults(work) == {"missing": ["added.py"]}


def test_a_merge_by_hand_verifies(source, release, tmp_path):
    add_fix(source, release / "fixes", tmp_path)
    unpack(release, release)
    write_tree(release, {"trainer/loss.py": "merged"})
    run(sys.executable, release / "tools/apply_fixes.py", "--merged", "loss")
    assert faults(release) == {}


@pytest.mark.slow
def test_a_ref_is_packed_with_todays_fixes(source, tmp_path):
    write_tree(source, {".gitignore": "ignored*\n", "ignored.txt": ""})
    git(source, "init"), git(source, "add", "."), git(source, "commit", "-m", "Base")
    base = shutil.copytree(source, tmp_path / "base")
    new_fix("loss", base, write_tree(source, FIXED), source / "fixes")
    write_tree(source, {"later.py": ""})
    for ref, state in ((None, "included"), ("HEAD", "applied")):
        release = packed(source, tmp_path / state, ref=ref)
        assert ("later.py" in members(release / "core.tar")) == (ref is None)
        assert "ignored.txt" not in members(release / "core.tar")
        assert f"loss: {state}" in run("bash", "-ec", commands_in(release / "TRANSFER.md"), cwd=release)
        assert faults(release) == {}
    assert Listing.read(release / "RELEASE_FILES.json").source_commit == git(source, "rev-parse", "HEAD")
    with pytest.raises(InputError, match="--ref absent is no commit"):
        packed(source, tmp_path / "other", ref="absent")


def test_fixes_that_would_not_apply_are_not_packed(source, tmp_path):
    add_fix(source, source / "fixes", tmp_path)
    with pytest.raises(InputError, match=r"could not apply the fixes: trainer/loss\.py"):
        packed(write_tree(source, {"trainer/loss.py": "other"}), tmp_path / "release")


def test_an_environment_has_exact_versions_and_no_local_package(source, tmp_path):
    release = packed(write_tree(source, {"release.yaml": "environments: {trainer: {}}"}), tmp_path / "release")
    unpack(release, release)
    lines = (release / "environments/trainer/requirements.txt").read_text().splitlines()
    assert f"torch=={version('torch')}" in lines and not any(line.startswith("reelrl==") for line in lines)
    assert json.loads((release / "environments/trainer/environment.json").read_text())["cuda"] == torch.version.cuda


@pytest.mark.slow
def test_an_environment_is_restored_offline_from_its_wheels(source, tmp_path):
    wheel = tmp_path / "toy-1.2-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("toy.py", "VERSION = 1.2\n")
        archive.writestr("toy-1.2.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy\nVersion: 1.2\n")
        archive.writestr("toy-1.2.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("toy-1.2.dist-info/RECORD", "")
    run(sys.executable, "-m", "venv", source / "engine")
    run(source / "engine/bin/pip", "install", "--no-index", wheel)
    run(source / "engine/bin/pip", "uninstall", "--yes", "setuptools")
    write_tree(source, {"release.yaml": "environments: {engine: {python: engine/bin/python}}"})
    release = packed(source, tmp_path / "release", wheels=True)
    wheel.unlink()
    run("bash", "-ec", commands_in(release / "TRANSFER.md"), cwd=release, env=os.environ | {"PYTHON": sys.executable})
    assert run(release / ".venv/bin/python", "-c", "import toy; print(toy.VERSION)") == "1.2\n"
    facts = json.loads((release / "environments/engine/environment.json").read_text())
    assert (facts["packages"], facts["cuda"], facts["nccl"]) == ({"toy": "1.2"}, None, None)


@pytest.mark.slow
def test_unpacking_adds_what_is_lacking_and_overwrites_nothing(source, tmp_path):
    add_fix(source, source / "fixes", tmp_path)
    release, work = packed(source, tmp_path / "release"), tmp_path / "work"
    untouched = snapshot(release)
    unpack(release, work)
    run(sys.executable, work / "tools/apply_fixes.py")
    assert run(work / "commands/launch.sh") == "loss 2\n" and faults(work) == {}
    (work / "run.py").unlink()
    assert unpack(release, work).written == 1 and run(work / "commands/launch.sh") == "loss 2\n"
    (work / "run.py").unlink()
    (work / "commands/launch.sh").write_text("mine")
    before = snapshot(work)
    with pytest.raises(ReelError, match=r"nothing was written: .*commands/launch\.sh"):
        unpack(release, work)
    assert snapshot(work) == before and snapshot(release) == untouched
    assert unpack(release, release).written == 3 and faults(release) == {}


def test_a_later_fix_reaches_a_tree_that_is_already_unpacked(source, release, tmp_path):
    unpack(release, work := tmp_path / "work")
    add_fix(source, release / "fixes", tmp_path)
    unpack(release, work)
    run(sys.executable, work / "tools/apply_fixes.py")
    assert run(work / "commands/launch.sh") == "loss 2\n" and faults(work) == {}


def test_unpacking_verifies_first_and_stays_inside(release, tmp_path):
    (write_tree(tmp_path / "work", {}) / "trainer").symlink_to(write_tree(tmp_path / "outside", {}))
    with pytest.raises(ReelError, match="behind a link"):
        unpack(release, tmp_path / "work")
    flip(release / "core.tar", 600)
    with pytest.raises(ReelError, match=r"changed: core\.tar"):
        unpack(release, tmp_path / "new")
    assert not (tmp_path / "new").exists() and not snapshot(tmp_path / "outside")


@pytest.mark.parametrize(
    ("held", "declared", "problem"),
    [
        ([("../out", b"x")], ["a"], "without the manifest listing it"),
        ([("/out", b"x")], ["a"], "without the manifest listing it"),
        ([("../out", b"x")], ["../out"], "not a plain path"),
        ([("a", b"x"), ("a", b"x")], ["a"], "twice"),
        ([("a", b"x")], ["a", "a"], "listed twice"),
        ([("a", b"x"), ("a/b", b"x")], ["a", "a/b"], "as a file and as a folder"),
        ([("a", tarfile.SYMTYPE)], ["a"], "link or a special file"),
        ([("a", tarfile.LNKTYPE)], ["a"], "link or a special file"),
        ([("a", tarfile.FIFOTYPE)], ["a"], "link or a special file"),
        ([("a", b"x" * 9999)], ["a"], "9,999 bytes, and the manifest declares 1"),
        ([("a", b"y")], ["a"], "differs from its digest"),
        ([("a", b"x")], ["a", "b"], "it lacks b"),
    ],
)
def test_a_bad_archive_is_refused_though_its_digest_is_right(tmp_path, held, declared, problem):
    release = write_tree(tmp_path / "release", {})
    with tarfile.open(release / "core.tar", "w") as archive:
        for name, content in held:
            info = tarfile.TarInfo(name)
            if content.isdigit():  # one of tarfile's types
                info.type, info.linkname = content, "../out"
            else:
                info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    (entry,) = describe(release, ["core.tar"])
    write_manifests(release, Listing(files=[entry]))
    listed = [{"path": path, "size": 1, "sha256": hashlib.sha256(b"x").hexdigest()} for path in declared]
    edit_json(release / "RELEASE_FILES.json", lambda listing: listing["files"][0].update(members=listed))
    (release / "SHA256SUMS").write_text(run("sha256sum", "RELEASE_FILES.json", "core.tar", cwd=release))
    with pytest.raises(ReelError, match=problem):
        unpack(release, tmp_path / "work")
    assert [path for path in tmp_path.rglob("*") if not path.is_dir() and release not in path.parents] == []
