"""The checkpoint mirror, against SeaweedFS's S3 server on loopback."""

import io
import json
import shutil
import subprocess
import time
import uuid

import pytest

from programs import free_ports, program
from reelrl.checks.preflight import preflight
from reelrl.config import load_settings
from reelrl.distributed.layout import Launch
from reelrl.errors import ReelError
from reelrl.evidence.audit import Audit
from reelrl.evidence.recorded import RecordedRun
from reelrl.runs import bucket
from reelrl.runs.bucket import Bucket
from reelrl.runs.folder import RunFolder
from reelrl.runs.uploads import backfill
from runs import outcome, status, train
from secret_settings import MARK, assert_clean, planted, unmasked

pytestmark = pytest.mark.slow


class Seaweed:
    def __init__(self, folder):
        self._folder, self._ports = folder, free_ports(8)
        self.endpoint = f"http://127.0.0.1:{self._ports[0]}"
        identity = {"name": "a", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        command = [program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self._folder}"]
        command += [f"-{name}={port}" for name, port in zip(names, self._ports, strict=True)]
        command += [f"-s3.config={self._folder}/s3.json", "-master.volumeSizeLimitMB=64", "-volume.max=64"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-s3.ip.bind=127.0.0.1"]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        probe, deadline = Bucket(load_settings(self.settings())), time.monotonic() + 120
        while True:
            try:
                if not probe._client.list_buckets()["Buckets"]:
                    probe._client.create_bucket(Bucket="runs")
                return probe.probe()
            except Exception:
                assert time.monotonic() < deadline and self._process.poll() is None, f"see {self._folder}/log"
                time.sleep(0.5)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def settings(self):
        return [f"mirror.url=s3://runs/{uuid.uuid4().hex}", f"mirror.endpoint={self.endpoint}"]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        names = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "EC2_METADATA_DISABLED": "true"}
        for name, value in (names | {"DEFAULT_REGION": "us-east-1"}).items():
            patch.setenv(f"AWS_{name}", value)
        server = Seaweed(tmp_path_factory.mktemp("s3"))
        try:
            server.start()
            yield server
        finally:
            server.kill()


def test_a_run_that_lost_its_folder_resumes_exactly_from_the_mirror(s3, run_arguments, mixed_shard, tmp_path, caplog):
    more = [f"data.val={mixed_shard}", "train.save_freq=1", "train.test_freq=1"]
    train(run_arguments("unbroken", *more, "train.steps=3"))
    given = run_arguments("run", *more, *s3.settings())
    train(given)
    shutil.rmtree(tmp_path / "run")
    train([*given, "train.steps=3"])
    assert "fetching global_step_2" in caplog.text and outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert not any("secret" in path.read_text() for path in (tmp_path / "run").glob("*.*"))

    stored = Bucket(load_settings(given))
    stored.put("checkpoints/global_step_3/weights.safetensors", io.BytesIO(b"something else"))
    shutil.rmtree(tmp_path / "run")
    train([*given, "train.steps=3"])
    assert "trying an earlier checkpoint" in caplog.text and outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_the_mirror_of_an_unmasked_run_holds_no_secret_and_resumes(s3, run_arguments, tmp_path):
    given, mirror = run_arguments("run", *planted(["reward.judge", "server.", "env."])), s3.settings()
    with unmasked():
        train([*given, "train.steps=1"])
    assert MARK in (tmp_path / "run/checkpoints/global_step_1/state.json").read_text()
    train([*given, *mirror])
    stored = Bucket(load_settings([*given, *mirror]))
    for name in stored.names():
        stored.get(name, tmp_path / "copy" / name)
    assert len(list(tmp_path.glob("copy/checkpoints/*/state.json"))) == 2
    assert_clean(tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    assert len(train([*given, *mirror, "train.steps=3"])) == 3


@pytest.mark.exhaustive
def test_a_server_killed_in_an_upload_costs_nothing(s3, run_arguments, tmp_path, monkeypatch, caplog):
    given, put = run_arguments("run", "train.steps=3", "train.save_freq=1", *s3.settings()), Bucket.put

    def killing(self, name, *rest):
        if name.endswith("optimizer.safetensors") and s3._process.poll() is None:  # its weights are there already
            self._client.meta.events.register("before-send.s3.PutObject", lambda **_: s3.kill())
        put(self, name, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "put", killing)
        assert len(train(given)) == 3
    assert status(tmp_path / "run") == "finished" and "the mirror is behind the run" in caplog.text
    assert (tmp_path / "run/checkpoints/global_step_3/state.json").exists()
    assert json.loads((tmp_path / "run/mirror.json").read_text())["steps"] == []
    s3.start()
    stored = Bucket(settings := load_settings(given))
    assert not [name for name in stored.names() if name.endswith("state.json")]
    backfill(RunFolder(tmp_path / "run"), settings)
    assert "checkpoints/global_step_3/state.json" in stored.names()


def test_a_bad_setting_stops_the_run_before_its_first_step(s3, run_arguments, tmp_path, monkeypatch):
    def found(*settings):
        return next(
            c for c in preflight(load_settings(run_arguments("run", *settings)), Launch()) if c.name == "mirror"
        )

    assert found(*s3.settings()).ok
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "SignatureDoesNotMatch" in found(*s3.settings()).message
    with pytest.raises(ReelError, match=r"check mirror\.url"):
        train(run_arguments("run", *s3.settings()))
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.exhaustive
def test_uploads_keep_to_r2s_rules_and_are_read_back(s3, monkeypatch):
    monkeypatch.setattr(bucket, "PART_BYTES", 5 << 20)
    stored, parts = Bucket(load_settings(s3.settings())), []
    stored._client.meta.events.register("before-send.s3.UploadPart", lambda request, **_: parts.append(request.headers))
    stored.put("large", io.BytesIO(bytes(12 << 20)))
    assert sorted(int(headers["Content-Length"]) >> 20 for headers in parts) == [2, 5, 5]
    assert not [name for headers in parts for name in headers if "checksum" in name.lower()]
    with pytest.raises(ReelError, match="read back with another digest"):
        stored.put("wrong", io.BytesIO(b"a"), "0" * 64)
    assert stored.names() == ["large"]


def test_an_audit_starts_from_the_mirrored_checkpoint_before_its_steps(s3, run_arguments, tmp_path):
    given = ["train.steps=3", "train.save_freq=1", "train.keep_checkpoints=0", *s3.settings()]
    train(run_arguments("run", *given))
    shutil.rmtree(tmp_path / "run/checkpoints")
    audit = Audit(RecordedRun(tmp_path / "run"), range(2, 3))
    assert "steps 2 to 2 will run, from s3://" in audit.describe()
    audit.prepare(tmp_path / "replay")
    assert [path.name for path in tmp_path.glob("replay/checkpoints/*")] == ["global_step_1"]
    assert train(run_arguments("replay", *given, "mirror.url=", *audit.overrides()))[-1]["step"] == 2
    assert audit.compare(RecordedRun(tmp_path / "replay")).result == "identical"
