"""The real Weights & Biases client, offline, and TensorBoard's own reader."""

import json
import struct
from contextlib import nullcontext

import pytest

from reelrl.config import load_settings
from reelrl.errors import InputError
from reelrl.files import write_text
from reelrl.runs import trackers
from reelrl.runs.folder import RunFolder
from reelrl.runs.uploads import backfill
from runs import status, train


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def in_wandb(folder):
    """The losses by step, from the newest of the files that `wandb sync` would upload. They are LevelDB logs."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, record, found = max(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes(), 7, b"", {}
    while (place := place + (room if (room := -place % 32768) < 7 else 0)) < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record, place = record + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # whole, or the last part
            items = {
                item.key or item.nested_key[0]: json.loads(item.value_json)
                for item in Record.FromString(record).history.item
            }
            found, record = found | ({items["_step"]: items["loss"]} if "loss" in items else {}), b""
    return found


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    events = [event for path in folder.glob("tensorboard/events*") for event in EventFileLoader(str(path)).Load()]
    pairs = [(e.step, float(make_ndarray(v.tensor))) for e in events for v in e.summary.value if v.tag == "loss"]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def assert_both_have(history, folder):
    losses = {line["step"]: line["loss"] for line in history}
    assert in_wandb(folder) == losses and in_tensorboard(folder) == pytest.approx(losses)


@pytest.mark.slow
def test_trackers_that_join_a_run_get_its_earlier_steps(run_arguments, tmp_path):
    train(run_arguments("run"))
    assert_both_have(train(run_arguments("run", "train.steps=4", "run.trackers=wandb,tensorboard")), tmp_path / "run")


@pytest.mark.slow
def test_a_failing_tracker_stops_nothing_and_is_backfilled(run_arguments, tmp_path, monkeypatch, caplog):
    given = run_arguments("run", "run.trackers=wandb,tensorboard")
    with monkeypatch.context() as patch:
        for kind in trackers.TRACKERS.values():
            patch.setattr(kind, "_open", lambda _: 1 / 0)
        history = train(given)
    assert (
        status(tmp_path / "run") == "finished" and "TensorBoard is behind the run; run: reelrl backfill" in caplog.text
    )
    backfill(RunFolder(tmp_path / "run"), load_settings(given))
    assert_both_have(history, tmp_path / "run")


def test_a_key_is_asked_for_only_online(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    trackers.check_tracker("wandb")
    monkeypatch.setenv("WANDB_MODE", "online")
    with pytest.raises(InputError, match="set WANDB_API_KEY"):
        trackers.check_tracker("wandb")
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password abc\n")
    trackers.check_tracker("wandb")


@pytest.mark.parametrize(
    ("login", "configured", "is_found"),
    [
        ("https://api.forge.coreweave.com", None, True),
        ("https://api.wandb.ai", None, True),
        ("http://127.0.0.1:9", "http://127.0.0.1:9", True),
        ("http://127.0.0.1:9", None, False),
        ("https://api.wandb.ai", "http://127.0.0.1:9", False),
    ],
)
def test_a_login_counts_for_the_server_that_wandb_will_use(monkeypatch, tmp_path, login, configured, is_found):
    """Only files are written and read here: no server is contacted."""
    from wandb.sdk.lib.wbauth import write_netrc_auth

    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_MODE", "online")
    write_netrc_auth(host=login, api_key="a" * 40)
    if configured:  # as `wandb login --host` leaves it
        write_text(tmp_path / "home/settings", f"[default]\nbase_url = {configured}\n")
    with nullcontext() if is_found else pytest.raises(InputError, match="has no key"):
        trackers.check_tracker("wandb")


def test_a_bad_wandb_variable_is_named(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "ofline")
    with pytest.raises(InputError, match="check WANDB_MODE"):
        trackers.check_tracker("wandb")
