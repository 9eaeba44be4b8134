"""Releases that reelrl did not pack are verified and unpacked, and none of their members gets out."""

import hashlib
import io
import json
import os
import sys
import tarfile

import pytest

import foreign_release
from reelrl.release.foreign import read_foreign
from releases import checked, faults, flip, reelrl, reelrl_in_process, run, snapshot, write_tree

HEX = "ab" * 32


@pytest.fixture
def release(tmp_path):
    return foreign_release.build(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        {"a/b.mp4": {"bytes": 3, "sha256": HEX}, "totals": {"bytes": 3}, "schema": 2, "tree_sha256": HEX},
        [{"name": "./a/b.mp4", "size_bytes": "3", "digest": f"sha256:{HEX.upper()}"}],
        {
            "format": 1,
            "files": [{"path": "a/b.mp4", "bytes": 3, "sha256": HEX}],
        },
        {
            "groups": [
                {"name": "videos", "bytes": 3, "items": [{"rfilename": "a/b.mp4", "lfs": {"size": 3, "oid": HEX}}]}
            ]
        },
        {"files": [["a/b.mp4", 3, HEX]], "image": {"name": "team/verl:0.5", "digest": f"sha256:{HEX}", "size": 1}},
        [{"oid": "0" * 40, "size": 3, "lfs": {"oid": HEX}, "path": "a\\b.mp4"}],
        {
            "path": "a",
            "bytes": 3,
            "files": [{"path": "b.mp4", "bytes": 3, "hash": {"algorithm": "sha256", "value": HEX}}],
        },
        {"files": {"a": {"b.mp4": {"size": 3, "sha256": HEX}}}, "x": {"path": "v/x.py", "archive": "c.tar", "size": 1}},
        {"sizes": {"a/b.mp4": 3}, "sha256": {"a/b.mp4": HEX}},
        {"files": {"a/b.mp4": {"Size": 3, "hashes": {"SHA-256": HEX, "md5": "0" * 32}}}},
    ],
)
def test_the_usual_shapes_are_read(content):
    listing = read_foreign(content, "a/b.mp4".__eq__)
    assert [(e.path, e.size, e.sha256) for e in listing.entries.values()] == [("a/b.mp4", 3, HEX)]
    assert not listing.malformed


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ({"../a.txt": HEX}, "not a plain path"),
        ([{"path": "/etc/a", "size": 1}], "not a plain path"),
        ([{"path": "a.txt", "size": 1}, {"path": "a.txt", "size": 2}], "listed twice"),
        ({"core.tar": HEX}, "give different digests"),
        ({"README.md": {"sha256": HEX[1:]}}, "not 64 hexadecimal digits"),
    ],
)
def test_a_bad_entry_is_malformed(release, content, problem):
    (release / "RELEASE_FILES.json").write_text(json.dumps(content))
    assert problem in faults(release)["malformed"][0]


def test_any_changed_byte_or_lost_file_is_found_and_unlisted_files_are_a_note(release):
    assert "no digest vouches for these files:\n  README.md\n" in reelrl_in_process("release", "verify", release)
    listed = {path for path, file in snapshot(release).items() if file} - {
        "README.md",
        "SHA256SUMS",
        "RELEASE_FILES.json",
    }
    assert checked(release).checked == len(listed) == 8
    for path in listed:
        flip(release / path, (release / path).stat().st_size // 2)
        assert faults(release) == {"changed": [path]}
        flip(release / path, (release / path).stat().st_size // 2)
    (release / "data/videos/0.mp4").unlink()
    assert faults(release) == {"missing": ["data/videos/0.mp4"]}


@pytest.mark.parametrize("listing", [None, "sizes", "our shape"])
def test_with_a_list_of_sizes_or_with_none(release, tmp_path, listing):
    sizes = {name: (release / name).stat().st_size for name in ("core.tar", "README.md")}
    digest = hashlib.sha256((release / "core.tar").read_bytes()).hexdigest()
    ours = {"format": 1, "files": [{"path": "core.tar", "size": sizes["core.tar"], "sha256": digest}]}
    (path := release / "RELEASE_FILES.json").write_text(json.dumps(sizes if listing == "sizes" else ours))
    if not listing:
        path.unlink()
    report = checked(release)
    assert report.ok and report.checked == 3 and "README.md" in report.unvouched
    reelrl_in_process("release", "unpack", release, "--out", tmp_path / "work")
    assert (tmp_path / "work/core/trainer/loss.py").exists() and (tmp_path / "work/data/videos/0.mp4").exists()


@pytest.mark.parametrize("in_place", [False, True])
def test_unpacking_keeps_links_modes_and_edits_and_runs_nothing(release, tmp_path, in_place):
    out = release if in_place else tmp_path / "work"
    output = reelrl_in_process("release", "unpack", release, "--out", out, cwd=tmp_path)
    assert os.access(out / "env/bin/tool", os.X_OK) and (out / "env/include").is_dir()
    assert (out / "env/lib64/libx.so").read_text() == "x" and (out / "env/lib/copy.so").samefile(
        out / "env/lib/libx.so"
    )
    assert "env/bin/python -> /usr/bin/python3" in output and not os.path.lexists(out / "env/bin/python")
    for step in ("python3 {}/fixes/apply_fixes.py", "data check {}/data/videos", "from-verl {}/commands/1_dense.sh"):
        assert step.format(out) in output
    assert "limit of 1.0 GB" in output and not list(tmp_path.rglob("ran")) and checked(out).ok
    (out / "core/trainer/loss.py").write_text("mine")
    before = snapshot(out)
    output = reelrl_in_process("release", "unpack", release, "--out", out)
    assert "another version:\n  core/trainer/loss.py\nWrote 0 files" in output and snapshot(out) == before


def with_members(folder, members):
    """Return a release of one archive, whose members are (name, content) or (name, type, link's target)."""
    with tarfile.open(write_tree(folder, {}) / "a.tar.gz", "w:gz") as archive:
        for name, content, *link in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = (content, link[0], 0) if link else (tarfile.REGTYPE, "", len(content))
            archive.addfile(info, None if link else io.BytesIO(content))
    (folder / "SHA256SUMS").write_text(run("sha256sum", "a.tar.gz", cwd=folder))
    return folder


SOFT, HARD = tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ([("../outside/x", b"x")], "'../outside/x' leaves"),
        ([("{outside}/x", b"x")], "outside/x' leaves"),
        ([("link", SOFT, "../../outside")], "'link' links to"),
        ([("link", SOFT, "../../outside"), ("link/x", b"x")], "'link' is a link"),
        ([("a", SOFT, "."), ("b", SOFT, "a/..")], "'b' links to"),
        ([("link", HARD, "../../outside/kept"), ("link", b"x")], "'link' links to"),
        ([("a", b"x"), ("a/b", b"x")], "a.tar.gz is refused"),
        ([("large", bytes(200_000))], "at large, the archives unpack to over the limit of 100.0 kB"),
    ],
)
def test_a_member_that_leaves_or_is_too_large_is_refused_by_name(tmp_path, members, named):
    outside = write_tree(tmp_path / "outside", {"kept": "kept"})
    members = [("first", b"1"), *((name.format(outside=outside), *rest) for name, *rest in members)]
    release = with_members(tmp_path / "release", members)
    before = snapshot(tmp_path)
    output = reelrl_in_process("release", "unpack", release, "--out", tmp_path / "work", "--max-gb", 1e-4, code=1)
    assert named in output and snapshot(tmp_path) == before


def test_an_archive_with_a_wrong_check_sum_is_refused(tmp_path):
    release = with_members(tmp_path / "release", [("a", os.urandom(50_000))])
    flip(release / "a.tar.gz", 20_000)
    (release / "SHA256SUMS").write_text(run("sha256sum", "a.tar.gz", cwd=release))
    assert "CRC check failed" in reelrl_in_process("release", "unpack", release, "--out", tmp_path / "work", code=1)


def test_nothing_is_written_through_a_skipped_link_or_one_of_the_users(tmp_path):
    outside = write_tree(tmp_path / "outside", {})
    release = with_members(tmp_path / "release", [("link", SOFT, str(outside)), ("link/x", b"x")])
    reelrl_in_process("release", "unpack", release, "--out", tmp_path / "work")
    assert (tmp_path / "work/link/x").exists()
    (write_tree(tmp_path / "other", {}) / "link").symlink_to(outside)
    assert "link that leaves" in reelrl_in_process("release", "unpack", release, "--out", tmp_path / "other", code=1)
    assert not list(outside.iterdir())


@pytest.mark.slow
def test_from_the_hub_to_two_training_steps(hub, model_folder, tmp_path):
    release = foreign_release.build(tmp_path, model_folder("qwen3_vl"))
    files = {path: file[0] for path, file in snapshot(release).items() if file}
    weights = files.pop(pinned := "checkpoints/sft/model.safetensors")
    pin = {"repo_id": "team/sft", "revision": hub.commit("model", "team/sft", {"w": weights}), "source_path": "w"}
    listing = json.loads(files["RELEASE_FILES.json"])
    listing["files"] = [entry | pin if entry["path"] == pinned else entry for entry in listing["files"]]
    hub.commit("dataset", "team/run", files | {"RELEASE_FILES.json": json.dumps(listing).encode()})
    reelrl("release", "fetch", "team/run", "--out", download := tmp_path / "download")
    assert (download / "README.md").exists() and (download / pinned).read_bytes() == weights
    reelrl("release", "unpack", download, "--out", work := tmp_path / "work")
    script = f"{sys.executable} -m reelrl from-verl commands/1_dense.sh > run.yaml"
    run("bash", "-c", script, cwd=work)
    small = ["run.dir=runs/a", "model.device=cpu", "reward.workers=1"]
    assert "verl" in reelrl("train", "run.yaml", *small, cwd=work, code=2)  # which has no scorer for these rows
    reelrl("train", "run.yaml", *small, "reward.routes.*=auto", cwd=work)
    steps = [json.loads(line) for line in (work / "runs/a/metrics.jsonl").read_text().splitlines()]
    lines = [line for path in work.glob("runs/a/trajectories/train*") for line in path.read_text().splitlines()]
    assert steps[-1]["step"] == 2 and {json.loads(line)["modality"] for line in lines} == {"image", "video"}
