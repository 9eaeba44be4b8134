"""Test `fetch`, `publish` and `pin` with the real huggingface_hub client against a mock Hub on loopback."""

import json
import random
import shutil
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import pytest
from httpx2 import ConnectError, HTTPError
from huggingface_hub import close_session, constants

from reelrl.config import load_settings
from reelrl.data.dataset import Dataset
from reelrl.release.fixes import new_fix
from reelrl.release.hub import Repository, with_retries
from reelrl.release.pins import PINS
from reelrl.release.unpack import unpack
from releases import TRAINER, checked, faults, flip, packed, reelrl, reelrl_in_process, run, snapshot, write_tree
from samples import noise_video

pytestmark = pytest.mark.repository
BIG = random.Random(0).randbytes(25 << 20)  # over two of the client's chunks, so that a dropped download goes on
MODEL = {"config.json": b"{}", "model.safetensors": BIG[:20_000], "onnx/model.json": b"{}", "model.bin": b"pickle"}
NAME = "team/shapes"


@pytest.fixture
def hub(hub, tmp_path, monkeypatch):
    """Point this process's client at the mock too: it read the environment when it was imported."""
    values = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
        "HF_TOKEN_PATH": str(tmp_path / "hf/token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in values.items():
        monkeypatch.setattr(constants, name, value)
    close_session()  # an open one has the earlier proxy settings
    yield hub
    close_session()


@pytest.fixture
def waits(monkeypatch):
    """Record the delays between retries instead of sleeping."""
    monkeypatch.setattr("time.sleep", (delays := []).append)
    return delays


@pytest.fixture
def release(tmp_path):
    files = {"data/a.mp4": BIG, "data/b c#.mp4": b"b", "checkpoints/sft/config.json": b"{}"}
    source = write_tree(tmp_path / "source", TRAINER | files | {"release.yaml": "checkpoints: [checkpoints/sft]"})
    return packed(source, tmp_path / "release")


def contents(root):
    return {name: file[0] for name, file in snapshot(root, [".fetch"]).items() if file}


def fetch(out, *options, code=0):
    return reelrl_in_process("release", "fetch", *options, "--out", out, code=code)


@pytest.mark.slow
def test_fetch_survives_a_bad_network_and_fetches_again_only_what_is_bad(hub, release, tmp_path, waits):
    commit, out = hub.commit("dataset", NAME, contents(release) | {"unlisted.txt": b""}), tmp_path / "out"
    hub.faults = {"/tree/": [None, 429], f"/api/datasets/{NAME}$": [429], "GET .*a.mp4": ["drop"]}
    hub.faults |= {"GET .*core.tar": ["corrupt"], "GET .*SUMS": [429, "corrupt"], "HEAD .*rows": [429]}
    fetch(out, NAME)
    assert not any(hub.faults.values()) and contents(out) == contents(release) and faults(out) == {}
    assert json.loads((out / ".fetch/record.json").read_text())["commit"] == commit
    assert all(f"/{commit}" in line for line in hub.requests if "/resolve/" in line or "/tree/" in line)

    flip(out / "data/a.mp4", 99)
    (out / "commands/launch.sh").write_text("mine")
    (out / "core.tar").unlink()
    hub.requests.clear()
    hub.commit("dataset", NAME, {})
    fetch(out, NAME, "--revision", commit)
    assert hub.downloads() == ["RELEASE_FILES.json", "SHA256SUMS", "commands/launch.sh", "core.tar", "data/a.mp4"]
    assert contents(out) == contents(release)
    assert [path.read_text() for path in out.glob(".fetch/replaced/*/commands/launch.sh")] == ["mine"]


def test_a_transient_error_is_retried_and_a_refusal_is_not(hub, waits):
    commit = hub.commit("dataset", NAME, {})
    hub.faults = {"/api/": [503, 429]}
    assert Repository.resolve(NAME, "dataset", None).commit == commit and waits == [0, 0]  # as Retry-After asks
    for faults_in_order, attempts in (([403] * 5, 1), ([500] * 5, 4)):
        hub.faults, hub.requests = {"/api/": faults_in_order}, []
        with pytest.raises(HTTPError):
            Repository.resolve(NAME, "dataset", None)
        assert len(hub.requests) == attempts


def test_a_lost_connection_is_retried_with_growing_delays(waits):
    request = Mock(side_effect=[ConnectError("lost")] * 3 + ["answer"])
    assert with_retries(request) == "answer" and waits == [1, 5, 20]


@pytest.mark.slow
def test_a_file_that_stays_corrupt_never_takes_its_name(hub, release, tmp_path, waits):
    hub.commit("dataset", NAME, contents(release))
    hub.faults = {"GET .*apply_fixes": ["corrupt"] * 3}
    assert "apply_fixes.py of team/shapes arrived with the wrong digest 3 times" in fetch(
        tmp_path / "out", NAME, code=1
    )
    assert not {"tools/apply_fixes.py", "SHA256SUMS"} & contents(tmp_path / "out").keys()
    hub.requests.clear()
    fetch(tmp_path / "out", NAME)
    assert "core.tar" not in hub.downloads() and faults(tmp_path / "out") == {}


@pytest.mark.slow
def test_parts_can_be_left_out(hub, release, tmp_path):
    hub.commit("dataset", NAME, contents(release))
    fetch(tmp_path / "out", NAME, "--skip", "videos", "--skip", "checkpoints")
    unpack(tmp_path / "out", tmp_path / "work")
    for folder in ("out", "work"):
        report = checked(tmp_path / folder)
        assert report.ok and report.not_fetched == ["checkpoints/sft/config.json", "data/a.mp4", "data/b c#.mp4"]
    assert "fetch all of it first" in reelrl_in_process("release", "publish", tmp_path / "out", "team/copy", code=2)


def test_what_can_not_work_is_refused_before_the_download(hub, release, tmp_path):
    files = contents(release)
    assert "the Hub has no team/shapes" in fetch(tmp_path / "out", NAME, code=2)
    hub.commit("dataset", NAME, files | {"core.tar": BIG[:20_000]})
    assert "no such revision" in fetch(tmp_path / "out", NAME, "--revision", "v9", code=2)
    assert "lacks the core.tar that its SHA256SUMS lists" in fetch(tmp_path / "out", NAME, code=1)
    hub.commit("dataset", NAME, files | {"SHA256SUMS": b"0" * 64 + b"  ../out\n"})
    assert "leaves the folder" in fetch(tmp_path / "out", NAME, code=1)
    pins = json.loads(PINS.read_text())
    pins["files"][0]["size"] = 10**18
    write_tree(tmp_path / "huge", {"RELEASE_FILES.json": json.dumps(pins)})
    assert "free some space" in fetch(tmp_path / "huge", code=1)
    assert set(hub.downloads()) == {"RELEASE_FILES.json", "SHA256SUMS"}


def test_a_pinned_model_is_brought_in_from_a_mirror_if_its_digests_match(hub, tmp_path):
    commit = hub.commit("model", "lab/tiny", MODEL)
    source = write_tree(tmp_path / "source", TRAINER | {"release.yaml": "{pinned: pins.json, checkpoints: [sft]}"})
    reelrl_in_process("release", "pin", "lab/tiny", "--out", source / "pins.json")
    release = packed(source, tmp_path / "release")
    run("sha256sum", "--strict", "-c", "SHA256SUMS", cwd=release)
    hub.commit("dataset", NAME, contents(release))
    hub.commit("model", "lab/tiny", MODEL | {"config.json": b"[]"})
    fetch(tmp_path / "out", NAME)
    assert contents(tmp_path / "out/checkpoints/tiny") == {name: MODEL[name] for name in list(MODEL)[:2]}
    del hub.repos["model", "lab/tiny"][commit]
    assert "config.json of lab/tiny arrived with the wrong digest" in fetch(release, code=1)
    hub.repos["model", "lab/tiny"] = {"f" * 40: MODEL}
    assert "taking main" in fetch(release)
    assert checked(release).ok and not checked(release).not_fetched
    flip(release / "checkpoints/tiny/config.json")
    assert faults(release) == {"changed": ["checkpoints/tiny/config.json"]}


@pytest.mark.slow
def test_training_holds_a_mirrors_main_to_the_pinned_digests(hub, mixed_shard, tmp_path):
    name = json.loads(PINS.read_text())["files"][0]["upstream"]["repo"]
    hub.commit("model", name, MODEL)
    message = reelrl("train", f"model.path={name}", f"data.train={mixed_shard}", cwd=tmp_path, code=2)
    assert f"this is not the pinned {name}" in message and "model.revision=main" in message


@pytest.mark.slow
def test_publish_sends_the_manifests_last_and_a_fix_sends_no_archive(hub, release, tmp_path):
    def changes():
        history = list(hub.repos["dataset", NAME].values())
        return [{p for p in old.keys() | new.keys() if old.get(p) != new.get(p)} for old, new in pairwise(history)]

    hub.faults = {"/commit/": [429, "corrupt"]}
    assert "so no manifest was uploaded" in reelrl("release", "publish", release, NAME, code=1)
    assert hub.created["visibility"] == "private"
    reelrl("release", "publish", release, NAME)
    assert changes()[-1] == {"SHA256SUMS", "RELEASE_FILES.json"} and "SHA256SUMS" not in set().union(*changes()[:-1])
    assert "Sent 0 files" in reelrl("release", "publish", release, NAME)

    source, commits = tmp_path / "source", len(changes())
    new_fix("loss", source, write_tree(shutil.copytree(source, tmp_path / "new"), {"run.py": ""}), release / "fixes")
    reelrl("release", "publish", release, NAME)
    assert (
        all(path.startswith(("fixes/", "README.md")) for path in changes()[commits]) and len(changes()) == commits + 2
    )
    fetch(tmp_path / "out", NAME)
    assert contents(tmp_path / "out") == contents(release)

    assert "no fix is withdrawn" in reelrl("release", "publish", packed(source, tmp_path / "older"), NAME, code=2)
    (write_tree(source, {"run.py": ""}) / "data/rows.jsonl").unlink()
    reelrl("release", "publish", packed(source, tmp_path / "second"), NAME)
    assert list(hub.repos["dataset", NAME].values())[-1].keys() == {".gitattributes", *contents(tmp_path / "second")}
    flip(release / "core.tar")
    assert "does not verify" in reelrl("release", "publish", release, NAME, code=1)


def rows_of(*videos):
    return "".join(json.dumps({"prompt": "<video>?", "videos": [v], "answer": "a"}) + "\n" for v in videos).encode()


TEXT_ROW = b'{"prompt": "?", "answer": "a"}\n'


def import_rows(name, out, code=0):
    return reelrl_in_process("data", "import", name, "--out", out, code=code)


@pytest.mark.parametrize(("status", "words"), [(429, "429: refused"), (503, "503: refused"), (403, "403: refused")])
def test_a_failed_download_is_tried_again_or_explained(hub, tmp_path, waits, status, words):
    hub.commit("dataset", NAME, {"train.jsonl": TEXT_ROW})
    hub.faults = {"HEAD .*train": [status] * 100}
    assert words in import_rows(NAME, tmp_path / "a", code=1)
    hub.faults = {"HEAD .*train": [status] * (status != 403)}
    import_rows(NAME, tmp_path / "a")


def test_the_servers_reason_is_given(hub, release, tmp_path, waits):
    hub.faults = {"/commit/": [400]}
    output = reelrl_in_process("release", "publish", release, NAME, code=1)
    assert "400: refused" in output and "network" not in output
    hub.faults = {f"/api/datasets/{NAME}$": ["gated"] * 2}
    assert "is gated" in import_rows(NAME, tmp_path / "a", code=2) and "is gated" in fetch(tmp_path / "b", NAME, code=2)


def test_a_split_is_matched_by_its_whole_name(hub, tmp_path):
    names = ["test.jsonl", "testmini.jsonl", "latest_train.jsonl", "test_hard.jsonl"]
    hub.commit("dataset", NAME, dict.fromkeys(names, TEXT_ROW))
    import_rows(f"{NAME}@test", tmp_path / "a")
    assert hub.downloads() == ["test.jsonl"]


def test_a_public_repository_is_warned_of_before_any_upload(hub, release, monkeypatch):
    hub.commit("dataset", NAME, {})
    hub.is_public = True
    with monkeypatch.context() as terminal:
        terminal.setattr("sys.stdin", Mock(isatty=lambda: True))
        terminal.setattr("typer.confirm", lambda *_, **__: False)
        assert "is public" in reelrl_in_process("release", "publish", release, NAME, code=2)
    assert not any("/commit/" in line or "/lfs/" in line for line in hub.requests)
    assert "is public" in reelrl_in_process("release", "publish", release, NAME)
    assert "is public" not in reelrl_in_process("release", "publish", release, NAME, "--public")


def test_a_signed_repository_is_not_left_with_a_stale_signature(hub, release):
    hub.commit("dataset", NAME, {"SHA256SUMS": b"0" * 64 + b"  a\n", "SHA256SUMS.sig": b"signed"})
    assert "release sign" in reelrl_in_process("release", "publish", release, NAME, code=2)


def test_media_in_archives_are_imported_and_a_hub_name_is_training_data(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    files = {"train.jsonl": rows_of("a/1.mp4", "b/1.mp4", "clips/deep/2", "loose.mp4")}
    videos = [noise_video(tmp_path / f"{n}.mp4", n + 2).read_bytes() for n in range(4)]
    for name, kind, member, video in zip(
        ("a", "b", "clips/all"), ("zip", "zip", "gztar"), ("1.mp4", "1.mp4", "deep/2.mp4"), videos, strict=False
    ):
        archive = Path(shutil.make_archive(tmp_path / "out" / name, kind, write_tree(tmp_path / name, {member: video})))
        files[str(archive.relative_to(tmp_path / "out"))] = archive.read_bytes()
    hub.commit("dataset", NAME, files | {"loose.mp4": videos[3]})
    import_rows(NAME, tmp_path / "imported")
    for name in (tmp_path / "imported", NAME, NAME):
        hub.requests.clear()
        dataset = Dataset(load_settings([f"data.train={name}"]).data, "train")
        assert [question.media[0].source.read_bytes() for question in dataset] == videos
    assert not hub.downloads() and next(iter(dataset)).origin.startswith(f"{NAME}/train.jsonl")
