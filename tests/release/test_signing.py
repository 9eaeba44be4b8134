"""Signatures, with OpenSSL as the oracle, and fixes that are announced, proved to apply and signed again."""

import json
import sys

import pytest

import foreign_release
from reelrl.release.listing import Listing, describe, write_manifests
from reelrl.release.tree import walk
from releases import PATCHER, TRAINER, checked, faults, flip, packed, reelrl_in_process, run, snapshot, write_tree


def make_key(folder, name, *options):
    options = options or ("-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256")
    run("openssl", "genpkey", *options, "-out", private := folder / f"{name}.pem")
    run("openssl", "pkey", "-in", private, "-passin", "pass:word", "-pubout", "-out", public := folder / f"{name}.pub")
    return private, public


@pytest.fixture
def keys(tmp_path):
    return make_key(tmp_path, "author")


@pytest.fixture
def release(tmp_path):
    return packed(write_tree(tmp_path / "v0", TRAINER), tmp_path / "release")


def sign(release, key, code=0):
    return reelrl_in_process("release", "sign", release, "--key", key, code=code)


def verify(release, key, code=0):
    return reelrl_in_process("release", "verify", release, "--key", key, code=code)


def test_openssl_and_we_accept_each_others_signatures(release, keys, tmp_path):
    sign(release, keys[0])
    assert "has signed" in verify(release, keys[1])
    run("openssl", "dgst", "-sha256", "-verify", keys[1], "-signature", "SHA256SUMS.sig", "SHA256SUMS", cwd=release)
    run("openssl", "dgst", "-sha256", "-sign", keys[0], "-out", "SHA256SUMS.sig", "SHA256SUMS", cwd=release)
    reelrl_in_process("release", "unpack", release, "--out", tmp_path / "work", "--key", keys[1])
    verify(tmp_path / "work", keys[1])
    assert "extra: conftest.py" in verify(write_tree(tmp_path / "work", {"conftest.py": ""}), keys[1], code=1)


def test_a_missing_signature_another_key_and_rewritten_sums_each_fail(release, keys, tmp_path):
    assert "SHA256SUMS.sig does not exist" in verify(release, keys[1], code=1)
    reelrl_in_process("release", "unpack", release, "--out", tmp_path / "work", "--key", keys[1], code=1)
    sign(release, keys[0])
    assert "does not match" in verify(release, make_key(tmp_path, "other")[1], code=1)
    forged = packed(write_tree(tmp_path / "v0", {"run.py": "forged"}), tmp_path / "forged")
    (forged / "SHA256SUMS.sig").write_bytes((release / "SHA256SUMS.sig").read_bytes())
    assert checked(forged).ok and "does not match" in verify(forged, keys[1], code=1)
    flip(release / "core.tar")
    assert "changed: core.tar" in verify(release, keys[1], code=1) and "does not verify" in sign(release, keys[0], 1)


def test_a_signature_covers_all_of_someone_elses_release(tmp_path, keys):
    release = foreign_release.build(tmp_path)
    run("openssl", "dgst", "-sha256", "-sign", keys[0], "-out", "SHA256SUMS.sig", "SHA256SUMS", cwd=release)
    assert "RELEASE_FILES.json is not covered" in verify(release, keys[1], code=1)
    assert "README.md" in sign(release, keys[0]) and "has signed" in verify(release, keys[1])
    (release / "commands/more.sh").write_text("")
    assert "commands/more.sh is not covered" in verify(release, keys[1], code=1)
    reelrl_in_process("release", "unpack", release, "--out", tmp_path / "work", "--key", keys[1])
    assert (tmp_path / "work/commands/1_dense.sh").exists() and not (tmp_path / "work/commands/more.sh").exists()
    (release / "commands/more.sh").unlink()
    (release / "RELEASE_FILES.json").unlink()
    verify(release, keys[1], code=1)


def test_wrong_keys_are_named(release, keys, tmp_path, monkeypatch):
    assert "is a public key" in sign(release, keys[1], 2) and "is a private key" in verify(release, keys[0], 2)
    other = make_key(tmp_path, "edwards", "-algorithm", "ED25519")
    assert "not an elliptic-curve key" in sign(release, other[0], 2)
    assert "check the path" in verify(release, tmp_path / "absent", 2)
    options = "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-384", "-aes256", "-pass", "pass:word"
    private, public = make_key(tmp_path, "locked", *options)
    assert "REELRL_KEY_PASSWORD" in sign(release, private, 2)
    monkeypatch.setenv("REELRL_KEY_PASSWORD", "word")
    sign(release, private)
    verify(release, public)


def add_fix(tmp_path, name, value, fixes, before="v0", code=0):
    files = {"trainer/loss.py": f"def loss():\n    return {value}\n"}
    files["tests/test_loss.py"] = "from trainer.loss import loss\n\n\ndef test_loss():\n    assert loss() == 2\n"
    after = write_tree(tmp_path / name, TRAINER | files)
    (log := tmp_path / "crash.log").write_text("it crashed")
    options = ["--before", tmp_path / before, "--after", after, "--fixes", fixes, "--evidence", log]
    return reelrl_in_process("fixes", "new", name, *options, "--description", "The loss was wrong.", code=code)


def test_a_later_fix_is_announced_signed_again_and_tested(release, keys, tmp_path):
    sign(release, keys[0])
    reelrl_in_process("release", "unpack", release, "--out", work := tmp_path / "work")
    assert "Required" not in (release / "README.md").read_text()
    assert "release sign" in add_fix(tmp_path, "v1", 2, release / "fixes")
    verify(release, keys[1], code=1)
    sign(release, keys[0])
    before = snapshot(release)
    reelrl_in_process("release", "refresh", release)
    assert snapshot(release) == before and "has signed" in verify(release, keys[1])
    first_heading = next(line for line in (release / "README.md").read_text().splitlines() if line.startswith("#"))
    assert first_heading.startswith("## Required") and (release / "README.md").read_text().startswith("---\n")
    notes = (release / "fixes/README.md").read_text()
    assert all(part in notes for part in ("The loss was wrong", "trainer/loss.py", "tests/test_loss.py", "crash.log"))
    reelrl_in_process("release", "unpack", release, "--out", work, "--key", keys[1])
    assert "Required" in (work / "README.md").read_text()
    assert "1 passed" in run(sys.executable, work / "tools/apply_fixes.py", "--test")
    verify(work, keys[1])
    add_fix(tmp_path, "v2", 3, release / "fixes", before="v1")
    assert "did not pass" in run(
        sys.executable, PATCHER, "--root", work, "--fixes", release / "fixes", "--test", code=1
    )
    run("tar", "-xf", "core.tar", cwd=release)  # which brings the first README back
    assert faults(release) == {}


def test_a_merge_by_hand_is_not_signed(release, keys, tmp_path):
    sign(release, keys[0])
    (release / "commands/launch.sh").write_text("")
    digest = run("sha256sum", release / "commands/launch.sh").split()[0]
    record = {"format": 1, "included": [{"id": "x", "merged": {"commands/launch.sh": digest}}]}
    (release / ".fixes.json").write_text(json.dumps(record))
    assert "changed: commands/launch.sh" in verify(release, keys[1], code=1)


def test_an_unsigned_record_of_skipped_files_hides_no_code(release, keys):
    sign(release, keys[0])

    def withhold(path):
        (release / path).unlink()
        write_tree(release, {".fetch/record.json": json.dumps({"format": 1, "left_out": ["TRANSFER.md", path]})})

    withhold("TRANSFER.md")
    assert "TRANSFER.md" in verify(release, keys[1])
    withhold("tools/apply_fixes.py")
    assert checked(release).ok and "missing: tools/apply_fixes.py" in verify(release, keys[1], code=1)


def test_a_series_that_does_not_apply_stops_its_author(release, tmp_path):
    add_fix(tmp_path, "v1", 2, release / "fixes")
    before = snapshot(release)
    assert "could not apply the fixes" in add_fix(tmp_path, "v2", 3, release / "fixes", code=2)
    assert snapshot(release) == before
    for name, value in (("v1", 2), ("v2", 3)):
        add_fix(tmp_path, name, value, tmp_path / "own/fixes")
    run("cp", "-r", tmp_path / "own/fixes", release)
    assert "trainer/loss.py has changes that v2" in reelrl_in_process("release", "refresh", release, code=2)
    listing = Listing.read(release / "RELEASE_FILES.json")  # as an earlier reelrl would have listed it
    listing.files = [e for e in listing.files if not e.path.startswith("fixes/")] + describe(
        release, walk(release, "fixes")
    )
    write_manifests(release, listing)
    assert "do not apply to core.tar" in faults(release)["malformed"][0]
    assert "do not apply" in reelrl_in_process("release", "publish", release, "team/a", code=1)


def test_the_hubs_gitattributes_does_not_make_the_source_missing(tmp_path):
    release = packed(write_tree(tmp_path / "source", TRAINER | {".gitattributes": "* -text\n"}), tmp_path / "release")
    assert faults(write_tree(release, {".gitattributes": "*.tar filter=lfs\n"})) == {}
    reelrl_in_process("release", "unpack", release, "--out", release)
    assert faults(release) == {}
    (release / "trainer/loss.py").unlink()
    assert faults(release) == {"missing": ["trainer/loss.py"]}
