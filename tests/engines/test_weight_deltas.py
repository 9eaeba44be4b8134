"""Deltas are lossless, a bad one is never applied, and a trainer keeps its servers current with them."""

import random
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest
import safetensors.torch
import torch

import real_servers
from cluster import on_ranks, train_rank
from mock_servers import MockSglang
from reelrl.config import load_settings
from reelrl.config.schema import ServerSettings
from reelrl.distributed.ranks import Ranks
from reelrl.engines.servers.delta import encoding
from reelrl.engines.servers.delta.encoding import BadMessage, Header, TensorBlock, frame, read_frames
from reelrl.engines.servers.delta.receiver import start_receiver
from reelrl.engines.servers.delta.snapshot import Snapshot
from reelrl.engines.servers.delta.store import WeightStore
from reelrl.engines.servers.pool import ServerPool
from reelrl.engines.servers.weight_sync import WeightSync
from reelrl.errors import InputError, ReelError
from reelrl.trainer.runner import ModelRunner
from runs import train
from samples import row, write_rows
from served_runs import arguments, assert_agrees


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


def some_weights():
    draw = torch.Generator().manual_seed(0)
    first = {"a": torch.randn(40, 9, generator=draw).bfloat16(), "scalar": torch.tensor(1.0), "empty": torch.ones(0)}
    return [first, {"b": torch.randn(30, generator=draw), "frozen": torch.arange(5)}]


def step(buckets):
    buckets[0]["a"][::7, 2] *= 1.01
    buckets[1]["b"][3] += 1
    return buckets


def files(store):
    return [path.read_bytes() for path in sorted(Path(store.status().folder).glob("*.safetensors"))]


def exported(buckets):
    return [safetensors.torch.save(bucket, {"format": "pt"}) for bucket in buckets]


@pytest.fixture
def synced(stack, tmp_path):
    """Return a store at version 0, and a snapshot that is one delta ahead."""
    store, snapshot = WeightStore(stack, tmp_path), Snapshot("0", "{}", some_weights())
    store.apply(snapshot.whole())
    snapshot.advance("1", step(some_weights()))
    return store, snapshot


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.uint8])
def test_any_change_of_bits_arrives_exactly(dtype, stack, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "BLOCK_BYTES", 1024)
    draw = torch.Generator().manual_seed(1)
    bits = torch.randint(256, (5000,), generator=draw, dtype=torch.uint8)  # NaNs and both zeros too
    trained, frozen = {"w": bits.view(dtype)}, {"frozen": torch.ones(3)}
    store, snapshot = WeightStore(stack, tmp_path), Snapshot("0", "{}", [trained, frozen])
    store.apply(snapshot.whole())
    for version, share in enumerate([0.001, 0, 0.1, 1], 1):
        noise = torch.randint(256, bits.shape, generator=draw, dtype=torch.uint8)
        bits ^= noise * (torch.rand(bits.shape, generator=draw) < share)
        snapshot.advance(str(version), [trained])
        message = b"".join(snapshot.delta)
        store.apply(message[start : start + 333] for start in range(0, len(message), 333))
        assert files(store) == exported([trained, frozen])


def test_a_delta_costs_under_two_bytes_for_each_change():
    draw = torch.Generator().manual_seed(2)
    weight = torch.randn(1 << 20, generator=draw).bfloat16()
    snapshot, moves = Snapshot("0", "{}", [{"w": weight}]), torch.rand(weight.shape, generator=draw)
    weight.view(torch.int16).add_((moves < 0.005).short() - (moves > 0.995).short())
    snapshot.advance("1", [{"w": weight}])
    assert sum(map(len, snapshot.delta)) < 1.5 * 0.01 * len(weight)


def test_a_damaged_or_truncated_delta_changes_nothing(synced):
    store, snapshot = synced
    message, draw, parts = b"".join(snapshot.delta), random.Random(0), snapshot.delta
    bad = [message[:end] for end in range(0, len(message), 7)] + [message + parts[-1]]
    bad += [b"".join(parts[:number] + parts[number + 1 :]) for number in range(len(parts))]
    for at in range(0, len(message), 3):
        bad.append(message[:at] + bytes([message[at] ^ 1 << draw.randrange(8)]) + message[at + 1 :])
    for damaged in bad:
        with pytest.raises(BadMessage):
            store.apply([damaged])
        assert store.status().version == "0" and files(store) == exported(some_weights())
    store.apply([message])
    assert files(store) == exported(step(some_weights()))


@pytest.mark.parametrize(
    "change", [{"digest": bytes(32)}, {"payload": b"junk"}, {"changes": 20}, {"changes": 0}, {"width": 3}, {"size": 8}]
)
def test_a_wrong_block_with_a_right_checksum_changes_nothing(synced, change):
    store, snapshot = synced
    last = TensorBlock.decode(*read_frames(snapshot.delta[-1:]))
    assert last.changes == 1  # so the blocks before it could have been applied already
    with pytest.raises(BadMessage):
        store.apply([*snapshot.delta[:-1], frame(replace(last, **change))])
    assert store.status().version == "0" and files(store) == exported(some_weights())


def test_a_delta_out_of_order_changes_nothing(synced):
    store, snapshot = synced
    first = snapshot.delta
    snapshot.advance("2", later := step(step(some_weights())))
    with pytest.raises(BadMessage, match="applies to 1, and the receiver holds 0"):
        store.apply(snapshot.delta)
    with pytest.raises(BadMessage, match="digest"):  # even if it names the receiver's version
        store.apply([frame(Header(version="2", base="0", file_sizes=snapshot.file_sizes)), *snapshot.delta[1:]])
    assert files(store) == exported(some_weights())
    store.apply(first)
    with pytest.raises(BadMessage, match="applies to 0, and the receiver holds 1"):
        store.apply(first)
    store.apply(snapshot.delta)
    assert files(store) == exported(later)


def test_a_failure_while_patching_leaves_nothing_to_load(synced, tmp_path, monkeypatch):
    store, snapshot = synced
    seen, write = [], WeightStore._write

    def failing(self, placed):
        write(self, placed)
        seen.append((store.status().folder, list(tmp_path.glob("*/complete*"))))
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(WeightStore, "_write", failing)
    with pytest.raises(ReelError, match=r"can't be written.*No space"):
        store.apply(snapshot.delta)
    assert seen[0] == (None, []) and not list(tmp_path.rglob("*.safetensors"))
    store.apply(snapshot.whole())
    assert files(store) == exported(step(some_weights()))


def test_the_receiver_wants_its_key_and_outlasts_a_broken_upload(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_API_KEY", "a-test-secret")
    url = start_receiver(stack, tmp_path / "own", "127.0.0.1", 0, ServerSettings())
    client = stack.enter_context(httpx2.Client(base_url=url, trust_env=False))
    snapshot = Snapshot("../../0", "{}", some_weights())
    assert [client.request(method, "/weights").status_code for method in ("GET", "PUT")] == [401, 401]
    client.headers["Authorization"] = "Bearer a-test-secret"
    held = client.put("/weights", content=snapshot.whole()).json()
    assert Path(held["folder"]).resolve().is_relative_to(tmp_path / "own") and len(list(tmp_path.iterdir())) == 1
    snapshot.advance("1", step(some_weights()))

    def broken():
        yield from snapshot.delta[:-1]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.put("/weights", content=broken())
    assert client.put("/weights", content=iter(snapshot.delta[:-1])).json() == {"error": "it ends early"}
    assert client.get("/weights").json()["folder"] == held["folder"]
    assert client.put("/weights", content=iter(snapshot.delta)).json()["version"] == "1"


def test_a_receiver_beyond_loopback_needs_a_key(stack, tmp_path, monkeypatch):
    monkeypatch.delenv("ROLLOUT_API_KEY", raising=False)
    monkeypatch.setattr(socket, "gethostbyname", lambda host: "192.0.2.1")
    with pytest.raises(InputError, match="needs a key"):
        start_receiver(stack, tmp_path, "127.0.0.1", 0, ServerSettings())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["rollout.url=a:1", "server.receiver=a:2"], "set server.transport=delta too"),
        (["server.transport=delta", "server.receiver=a:2"], "need server.receiver"),
        (["server.transport=delta", "rollout.url=a:1", "server.receiver=a:2,b:2"], "one for each"),
    ],
)
def test_receivers_must_fit_the_servers(given, message):
    with pytest.raises(InputError, match=message):
        load_settings(["rollout.engine=vllm", *given])


@pytest.mark.slow
def test_a_killed_receiver_starts_empty_and_needs_no_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from reelrl.cli import main; main()"
    for ending in (signal.SIGKILL, signal.SIGTERM):
        with subprocess.Popen([sys.executable, "-c", program, "receive", tmp_path], stdout=subprocess.PIPE) as process:
            try:
                url = process.stdout.readline().decode().strip().rpartition("server.receiver=")[2] + "/weights"
                assert url.startswith("http://127.0.0.1:") and not list(tmp_path.rglob("*.safetensors"))
                assert httpx2.get(url, trust_env=False).json()["version"] is None
                httpx2.put(url, content=Snapshot("0", "{}", some_weights()).whole(), trust_env=False).raise_for_status()
            finally:
                process.send_signal(ending)
    assert not list(tmp_path.iterdir())


class Synced:
    """A trainer's model and two mock servers, with nothing between them but WeightSync."""

    def __init__(self, stack, folder, make_policy, *more):
        self.servers = [stack.enter_context(MockSglang(folder)) for _ in range(2)]
        urls = ",".join(server.url for server in self.servers)
        given = ["rollout.engine=sglang", f"rollout.url={urls}", r"model.trainable=layers\.1\.", *more]
        self.policy, settings = make_policy(folder, *given)
        self.pool = ServerPool(stack, folder, self.policy.family, set(), Ranks(), settings)
        self.sync, self.runner = WeightSync(self.pool, Ranks(), settings), ModelRunner(self.policy, settings)
        for weight in self.policy.model.parameters():  # so that a restarted server's frozen weights are wrong too
            weight.data += 0.25

    def train(self):
        for weight in self.policy.trainable_weights().values():
            weight.data.view(-1)[0] += 1
        self.runner.updates += 1

    def send(self, count=2):
        """Take a step, update this many servers, and return the bytes that it took."""
        self.train()
        before = self.sync.bytes_sent
        with self.sync.staged(self.runner.weights()):
            self.sync.send(self.pool.owned[:count])
        self.sent = {name: weight.clone() for name, weight in self.policy.model.state_dict().items()}
        for server in self.servers[:count]:
            self.assert_current(server)
        return self.sync.bytes_sent - before

    def assert_current(self, server):
        assert server.version == self.sync.label
        torch.testing.assert_close(server.model.state_dict(), self.sent, rtol=0, atol=0)


@pytest.mark.parametrize("transport", ["folder", "delta"])
def test_a_server_is_restored_while_training_goes_on(transport, stack, model_folder, make_policy, tmp_path):
    given = f"server.transport={transport}", f"server.weights_dir={tmp_path}"
    run = Synced(stack, model_folder("llama"), make_policy, *given)
    assert run.send() > run.send()
    run.send(1)
    run.train()
    run.servers[0].restart()
    for mock, server in zip(run.servers, run.pool.owned, strict=True):  # one has restarted, and one is behind
        assert run.pool.loop.run(run.sync.restore(server))
        run.assert_current(mock)
    stack.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["restarted", "behind", "damaged", "removed"])
def test_a_receiver_that_takes_no_delta_gets_whole_weights(fault, stack, model_folder, make_policy, tmp_path, caplog):
    receiving = stack.enter_context(ExitStack())
    url = start_receiver(receiving, tmp_path, "127.0.0.1", 0, ServerSettings())
    run = Synced(stack, model_folder("llama"), make_policy, "server.transport=delta", f"server.receiver={url}")
    whole, delta = run.send(), run.send()
    (file,) = tmp_path.rglob("*.safetensors")
    assert 10 * delta < whole < 1.1 * file.stat().st_size and "whole" not in caplog.text  # once for both
    match fault:
        case "restarted":
            receiving.close()
            start_receiver(receiving, tmp_path, "127.0.0.1", int(url.rpartition(":")[2]), ServerSettings())
        case "behind":
            run.send(0)
        case "damaged":
            file.write_bytes(file.read_bytes()[:-4] + b"oops")
        case "removed":
            file.unlink()
    assert run.send() > 0.9 * whole and "sending whole weights" in caplog.text
    assert run.send() < whole / 10


def test_a_wrong_receiver_is_named_at_the_start(stack, model_folder, make_policy):
    other = stack.enter_context(MockSglang(model_folder("llama")))
    with pytest.raises(InputError, match=r"in server\.receiver, give the address"):
        Synced(stack, model_folder("llama"), make_policy, "server.transport=delta", f"server.receiver={other.url}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "trained", ["model.lora.rank=2", pytest.param("model.lora.rank=0", marks=pytest.mark.exhaustive)]
)
def test_two_shards_keep_a_server_current(trained, stack, model_folder, tmp_path):
    server = stack.enter_context(MockSglang(model_folder("llama")))
    receiver = start_receiver(stack, tmp_path / "node", "127.0.0.1", 0, ServerSettings())
    shard = write_rows(tmp_path / "text.parquet", [row(f"Question {i}?") for i in range(12)])
    given = [f"data.train={shard}", "rollout.engine=sglang", f"rollout.url={server.url}", "rollout.max_turns=1"]
    given += ["rollout.samples=3", "rollout.max_new_tokens=4", "parallel.replicas=1", "train.lr=1e-2", trained]
    given += ["server.transport=delta", f"server.receiver={receiver}"]
    history, _ = on_ranks(2, train_rank, arguments(model_folder("llama"), tmp_path, *given))
    assert_agrees(history, kinds=("text",))
    assert all(line["comm/weight_bytes"] for line in history) and server.version.endswith("-2")


@pytest.mark.engines
@pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=pytest.mark.exhaustive)])
def test_a_real_server_loads_deltas(engine, tmp_path, monkeypatch, caplog):
    """`reelrl serve` starts the receiver. A second run does without it, as on a shared disk."""
    monkeypatch.setenv("ROLLOUT_API_KEY", "a-test-secret")
    model = real_servers.build("qwen3_vl+tools", tmp_path / "model")
    with real_servers.serving(engine, model, tmp_path / "node", "server.transport=delta") as (_, printed):
        *server, receiver = sorted(" ".join(printed).split(), key=lambda one: one.startswith("server.receiver="))
        for name, more in {"remote": [receiver], "local": ["model.lora.rank=4"]}.items():
            history = train(arguments(model, tmp_path / name, *server, *more))
            assert_agrees(history)
            whole, *deltas = (line["comm/weight_bytes"] for line in history)
            assert 0 < min(deltas) <= max(deltas) < whole and "sending whole weights" not in caplog.text
        assert list((tmp_path / "node").rglob("*.safetensors"))
