"""`release verify`, with the real `sha256sum` as the oracle for the format."""

import hashlib
import json
import os
import random
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from reelrl.errors import InputError
from reelrl.release.sums import format_sums, parse_sums
from releases import TRAINER, checked, edit_json, faults, flip, packed, reelrl_in_process, run, write_tree
from samples import row, write_rows

pytestmark = pytest.mark.repository
NAMES = [
    "plain",
    "sub/with space ",
    " lead",
    "*star",
    "back\\slash",
    "new\nline",
    "cr\rhere",
    "(a) = b",
    "形状",
    "#hash",
]


def sha256sum(root, *options, names=None):
    names = names or sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
    return subprocess.run(["sha256sum", *options, "--", *names], cwd=root, capture_output=True, check=True).stdout


def summed(root):
    (root / "SHA256SUMS").unlink(missing_ok=True)
    (root / "SHA256SUMS").write_bytes(sha256sum(root))
    return root


@pytest.fixture
def awkward(tmp_path):
    return write_tree(tmp_path, {name: name for name in NAMES})


DIGESTS = {name: hashlib.sha256(name.encode()).hexdigest() for name in NAMES}


@pytest.mark.parametrize("options", [[], ["--binary"], ["--tag"], ["--zero"], ["--tag", "--zero"]])
def test_we_read_each_form_that_sha256sum_writes(awkward, options):
    for names in (NAMES, [f"./{name}" for name in NAMES]):
        sums = parse_sums(sha256sum(awkward, *options, names=names))
        assert (sums.digests, sums.malformed) == (DIGESTS, [])


def test_sha256sum_reads_what_we_write(awkward):
    content = format_sums(DIGESTS)
    assert content == sha256sum(awkward)
    (awkward / "SHA256SUMS").write_bytes(content)
    run("sha256sum", "--strict", "-c", "SHA256SUMS", cwd=awkward)


HEX = DIGESTS["plain"]


@pytest.mark.parametrize(
    "content",
    [
        f"{HEX} plain".encode(),
        f"{HEX}\tplain\n".encode(),
        f"# made by hand\r\n\r\n{HEX.upper()}  plain\r\n".encode("utf-8-sig"),
        f"{HEX}  plain\r\n".encode("utf-16"),
        f"SHA256(plain)= {HEX}\n".encode(),
        f"SHA2-256(plain)= {HEX}\n".encode(),
    ],
)
def test_other_spellings(content):
    sums = parse_sums(content)
    assert (sums.digests, sums.malformed) == ({"plain": HEX}, [])


@pytest.mark.parametrize(
    "line",
    [f"{HEX[1:]}  a", f"{HEX}  ../a", f"{HEX}  /a", f"{HEX}  a/../../b", f"{HEX}  ./plain", f"\\{HEX}  a\\t", " # no"],
)
def test_a_bad_line_is_malformed_and_the_rest_is_checked(tmp_path, line):
    write_tree(tmp_path, {"plain": "other", "SHA256SUMS": f"{HEX}  plain\n{line}\n"})
    found = faults(tmp_path)
    assert found.keys() == {"changed", "malformed"} and found["malformed"][0].startswith("SHA256SUMS line 2: ")


def test_nothing_to_check_is_no_pass(tmp_path):
    with pytest.raises(InputError, match="has no SHA256SUMS"):
        checked(tmp_path)
    assert faults(write_tree(tmp_path, {"SHA256SUMS": "\n"})) == {"malformed": ["SHA256SUMS lists no files"]}


@pytest.mark.parametrize("seed", range(20))
def test_any_flipped_byte_lost_file_or_stray_file_is_found(tmp_path, seed):
    rng = random.Random(seed)
    files = {
        f"data/{rng.choice(['', 'a/', 'a/b c/'])}{i}.bin": rng.randbytes(rng.choice([1, 99, 600_000])) for i in range(6)
    }
    root = write_tree(tmp_path / "source", TRAINER | files)
    root = packed(root, tmp_path / "release") if seed % 2 else summed(root)
    assert faults(root) == {}
    listed = sorted(parse_sums((root / "SHA256SUMS").read_bytes()).digests.keys() - {"RELEASE_FILES.json"})
    changed, lost = rng.sample([name for name in listed if (root / name).stat().st_size], 2)
    stray, before = rng.choice(["", "data/", "data/new/", "commands/"]) + "stray.txt", (root / changed).stat()
    flip(root / changed, rng.randrange(before.st_size))
    os.utime(root / changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    (root / lost).unlink()
    write_tree(root, {stray: ""})
    assert faults(root) == {"changed": [changed], "missing": [lost], "extra": [stray]}


@pytest.fixture
def release(tmp_path):
    return packed(write_tree(tmp_path / "source", TRAINER), tmp_path / "release")


def test_any_flipped_byte_in_a_manifest_is_found(release):
    rng = random.Random(0)
    for name in ("SHA256SUMS", "RELEASE_FILES.json"):
        for position in rng.sample(range((release / name).stat().st_size), 40):
            flip(release / name, position)
            assert not checked(release).ok, position
            flip(release / name, position)


def test_what_is_no_extra(release):
    names = ["SHA256SUMS.asc", "model.sig", ".gitattributes", ".cache/huggingface/x", "data/local/a", "runs/a/b"]
    assert faults(write_tree(release, dict.fromkeys([*names, "tools/__pycache__/a.pyc"], ""))) == {}


def test_quick_sees_sizes_only_and_says_so(release):
    flip(release / "core.tar")
    assert "sizes only" in reelrl_in_process("release", "verify", release, "--quick")
    (release / "data/rows.jsonl").write_text("longer")
    assert faults(release, quick=True) == {"changed": ["data/rows.jsonl"]}
    report = json.loads(reelrl_in_process("release", "verify", release, "--json", code=1))
    assert (report["ok"], report["changed"], report["missing"]) == (False, ["core.tar", "data/rows.jsonl"], [])


def test_known_causes_are_named(release):
    digest = hashlib.sha256((release / "core.tar").read_bytes()).hexdigest()
    (release / "core.tar").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize 10240\n")
    (release / "data/rows.jsonl").write_bytes(b"{}\r\n")
    (release / "TRANSFER.md").unlink()
    os.mkfifo(release / "TRANSFER.md")
    reasons = checked(release).reasons
    assert "LFS pointer to the right file" in reasons["core.tar"] and "CRLF" in reasons["data/rows.jsonl"]
    assert reasons["TRANSFER.md"] == "is not a regular file"


def test_the_hub_caches_links_are_read_through(release, tmp_path):
    for number, path in enumerate([path for path in release.rglob("*") if path.is_file()]):
        shutil.move(path, tmp_path / f"store{number}")
        (tmp_path / f"blob{number}").symlink_to(f"store{number}")
        path.symlink_to(tmp_path / f"blob{number}")
    assert faults(release) == {}
    (release / "core.tar").resolve().unlink()
    assert "link to nothing" in checked(release).reasons["core.tar"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda listing: listing["files"][0].update(sha256="0" * 64), "give different digests"),
        (lambda listing: listing["files"].pop(0), "SHA256SUMS lists it, and RELEASE_FILES.json does not"),
        (lambda listing: listing["files"].append(listing["files"][0]), "listed twice"),
        (lambda listing: listing["files"][0].update(path="../x"), "not a plain path"),
        (lambda listing: listing["files"][0].update(path="/x"), "not a plain path"),
        (lambda listing: listing.update(format=2), "has format 2"),
    ],
)
def test_the_manifests_must_agree(release, change, problem):
    edit_json(release / "RELEASE_FILES.json", change)
    found = faults(summed(release))
    assert found.keys() == {"malformed"} and problem in found["malformed"][0]


ONE, TWO, INDEX = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"


def remap(**weights):
    return lambda folder: edit_json(folder / INDEX, lambda index: index.update(weight_map=weights))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (remap(a=ONE, b=ONE, c=TWO, d=TWO), "lacks 1 of the tensors"),
        (remap(a=ONE, c=TWO), "does not put 1 of its tensors in it, such as b"),
        (remap(a=ONE, b=ONE), "their names count 2"),
        (remap(a=ONE, b=ONE, c=f"../{TWO}"), "not in the release"),
        (lambda folder: (folder / TWO).unlink(), "not in the release"),
        (lambda folder: shutil.copy(folder / TWO, folder / "model.safetensors"), "lies beside it"),
        (lambda folder: os.truncate(folder / TWO, (folder / TWO).stat().st_size - 1), "do not end where"),
        (lambda folder: (folder / TWO).write_bytes((folder / TWO).read_bytes().replace(b"[3]", b"[4]")), "do not fit"),
        (lambda folder: (folder / TWO).write_bytes(b"\xff" * 50), "header is longer"),
        (lambda folder: (folder / INDEX).write_text("[]"), "no readable weight_map"),
    ],
)
def test_an_index_must_agree_with_its_shards(tmp_path, damage, problem):
    folder = write_tree(tmp_path / "model", {INDEX: json.dumps({"weight_map": {"a": ONE, "b": ONE, "c": TWO}})})
    save_file({"a": np.zeros((2, 2), np.float16), "b": np.array(True)}, folder / ONE)
    save_file({"c": np.zeros(3, np.float32)}, folder / TWO)
    assert faults(summed(tmp_path)) == {}
    damage(folder)
    assert problem in "\n".join(faults(summed(tmp_path))["malformed"])


def test_each_video_that_a_shard_names_must_exist(tmp_path):
    videos = ["clips/here.mp4", "/authors/disk/also.mp4", "clips/gone.mp4"]
    write_rows(tmp_path / "data/rows.parquet", [row("<video>", videos=[{"video": video}]) for video in videos])
    write_tree(tmp_path, {"data/clips/here.mp4": "1", "videos/also.mp4": "2"})
    report = checked(summed(tmp_path))
    assert report.lines() == [
        "missing: data/clips/gone.mp4 is named by data/rows.parquet row 2, and is not in the release"
    ]
