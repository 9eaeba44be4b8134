"""Train against real SGLang and vLLM servers on loopback."""

import asyncio
import json
import os
import signal
import subprocess
import uuid
from contextlib import ExitStack
from functools import cache

import pytest
import torch

import real_servers
from cluster import on_ranks, train_rank
from mock_servers import Loopback
from real_servers import CONTEXT, serving
from recorded_vllm import RECORDING, Recorder, Replay
from reelrl.checks.preflight import preflight
from reelrl.config import load_settings
from reelrl.distributed.layout import Launch
from reelrl.distributed.ranks import Ranks
from reelrl.engines.base import SamplingParams
from reelrl.engines.limits import RULES, Limit
from reelrl.engines.servers import broadcast, http, media_cache
from reelrl.engines.servers.engine import ServerEngine
from reelrl.engines.servers.http import RequestRefused
from reelrl.engines.servers.pool import KINDS, ServerPool
from reelrl.engines.servers.server import GenerateRequest, ServerInfo
from reelrl.engines.servers.sglang import HANDSHAKE, Sglang
from reelrl.engines.servers.vllm import Vllm
from reelrl.errors import InputError, ReelError
from reelrl.jobs.smoke import smoke
from runs import status, train
from served_runs import arguments, assert_agrees, assert_whole_run, gaps, processes_with

pytestmark = pytest.mark.engines
ENGINES = ["sglang", pytest.param("vllm", marks=pytest.mark.exhaustive)]
MODEL = "qwen3_vl+tools"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda name: real_servers.build(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module", autouse=True)
def key():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLOUT_API_KEY", secret := uuid.uuid4().hex)
        yield secret


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def logs(engine, tmp_path_factory):
    return tmp_path_factory.mktemp(engine)


@pytest.fixture(scope="module")
def server(engine, models, logs):
    with serving(engine, models(MODEL), logs) as (_, settings):
        yield settings


def test_logprobs_match_before_and_after_the_tower_changes(server, models, make_policy, tmp_path):
    history = train(arguments(models(MODEL), tmp_path, *server))
    print(gaps(history))
    assert_whole_run(history, tmp_path, make_policy(models(MODEL))[0])


def test_media_go_once_and_again_after_a_miss(server, models, tmp_path, monkeypatch):
    sent, send = [], http.Client._send_once

    async def counting(self, method, route, body, seconds):
        if route == media_cache.ROUTE or route.endswith("/generate"):
            sent.append(int(body.headers["Content-Length"]))
        return await send(self, method, route, body, seconds)

    async def do_nothing(*_):
        pass

    def bytes_of_a_step(name, *more, skipping=None):
        sent.clear()
        with monkeypatch.context() as patch:
            if skipping:
                patch.setattr(media_cache.MediaUploader, skipping, do_nothing)
            assert_agrees(train(arguments(models(MODEL), tmp_path / name, *server, "train.steps=1", *more)))
        return sum(sent)

    monkeypatch.setattr(http.Client, "_send_once", counting)
    inline, cached = bytes_of_a_step("inline", skipping="detect"), bytes_of_a_step("cached")
    print(f"{inline:,} bytes of requests with the media inside, and {cached:,} with the cache")
    assert cached < inline * 0.75
    bytes_of_a_step("missed", "data.image.max_pixels=4096", skipping="_upload")  # a size that it has never seen


def test_a_recording_can_be_replayed(engine, server, models, tmp_path):
    """With RECORD=1, it replaces the one that the quick suite replays."""
    if engine != "vllm":
        pytest.skip("CI runs SGLang itself")
    with Recorder(server[1].partition("=")[2]) as recorder:
        recorder.meddle = lambda route, _: (
            (404, {}) if route == media_cache.ROUTE else None
        )  # so pixels show in the keys
        recorded = train(arguments(models(MODEL), tmp_path / "a", server[0], f"rollout.url={recorder.url}"))
    recorder.save(path := RECORDING if os.environ.get("RECORD") else tmp_path / "replies.json")
    with Replay(path) as replay:
        replayed = train(arguments(models(MODEL), tmp_path / "b", server[0], f"rollout.url={replay.url}"))
    assert gaps(replayed) == gaps(recorded)


def test_preflight_asks_the_server_and_proves_the_claims(server, models, tmp_path):
    settings = load_settings(arguments(models(MODEL), tmp_path, *server))
    checks = {check.name: check for check in (*preflight(settings, Launch()), *smoke(settings))}
    assert [name for name, check in checks.items() if not check.ok and name != "release"] == []
    assert f"context of {CONTEXT}" in checks["engine"].message and "video" in checks["smoke: log-probs"].message


@pytest.mark.parametrize("trained", ["model.lora.rank=4", r"model.trainable=layers\.1\.self_attn\.q_proj|merger"])
def test_only_what_was_trained_is_sent(server, models, tmp_path, trained):
    history = train(arguments(models(MODEL), tmp_path, *server, trained, "train.lr=1e-2"))
    assert_agrees(history)
    whole, *later = (line["comm/weight_bytes"] for line in history)
    assert 0 < later[0] == later[1] < whole


def test_two_shards_broadcast(engine, server, models, tmp_path):
    transport = "broadcast" if engine == "sglang" else "folder"  # vLLM's needs a GPU
    given = arguments(models(MODEL), tmp_path, *server, "parallel.replicas=1", f"server.transport={transport}")
    assert_agrees(on_ranks(2, train_rank, given)[0])


def test_the_guard_knows_each_length_at_the_edge(server, models, make_policy):
    """Whatever the guard allows is served whole, and one token more is refused or cut."""
    policy, settings = make_policy(models(MODEL), *server)
    with ExitStack() as stack:
        pool = ServerPool(stack, models(MODEL), policy.family, set(), Ranks(), settings)

        def never_ending(*asked, body=pool.servers[0].body):
            (found := body(*asked))["sampling_params"]["ignore_eos"] = True
            return found

        pool.servers[0].body = never_ending

        def served(length, new):
            request = GenerateRequest([5] * length, [], [1], SamplingParams(new, temperature=0), [])
            try:
                (reply,) = pool.loop.run(pool.servers[0].sample(request))
            except RequestRefused:
                return 0
            return len(reply.ids)

        assert pool.limit.context == CONTEXT
        for length in range(CONTEXT - 10, CONTEXT + 2):
            room = pool.limit.room(length)
            assert not room or served(length, room) == room, length
            assert served(length, room + 1) <= room, length


def test_stale_weights_stop_the_run(engine, server, models, tmp_path, monkeypatch):
    """After the first load, the server only says that it has the new ones."""
    load = KINDS[engine].load_from_folder

    async def pretend(self, folder, version):
        if version.endswith("-0"):
            return await load(self, folder, version)
        await self.client.post("/update_weight_version", {"new_version": version})

    monkeypatch.setattr(KINDS[engine], "load_from_folder", pretend)
    with pytest.raises(ReelError, match=r"disagrees with the trainer.*stale weights"):
        train(arguments(models(MODEL), tmp_path, *server))
    assert (tmp_path / "run/checkpoints/global_step_1").is_dir()


def test_raw_sglang_takes_images_and_refuses_video(engine, server, models, tmp_path, monkeypatch):
    if engine != "sglang":
        pytest.skip("vLLM needs no plugin")

    async def absent(self):
        return False

    monkeypatch.setattr(Sglang, "_detect_plugin", absent)
    with pytest.raises(InputError, match="would choose a video's frames itself"):
        train(arguments(models(MODEL), tmp_path / "video", *server))
    kinds = ("text", "image")
    assert_agrees(train(arguments(models(MODEL), tmp_path, *server, kinds=kinds)), kinds=kinds)


def test_another_model_is_refused(server, model_folder, tmp_path):
    with pytest.raises(InputError, match=r"serves a Qwen3VL.*model.path is a Qwen2_5"):
        train(arguments(model_folder("qwen2_5_vl"), tmp_path, *server))


def test_preflight_tries_sglangs_key(engine, server, models, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_API_KEY", "wrong")
    checks = preflight(load_settings(arguments(models(MODEL), tmp_path, *server)), Launch())
    assert ("is not its key" in next(c for c in checks if c.name == "engine").message) == (engine == "sglang")


def test_the_key_is_not_in_the_log(server, logs, key):
    assert [key in log.read_text() for log in logs.glob("servers/*.log")] == [False]


@pytest.mark.parametrize("kind", ENGINES)
def test_a_server_that_is_killed_is_started_again_and_none_is_left(kind, models, tmp_path, monkeypatch, caplog):
    marker, generate, killed = uuid.uuid4().hex, ServerEngine.generate, []
    for name, value in (real_servers.ENVIRONMENTS[kind] | {"TEST_MARKER": marker}).items():
        monkeypatch.setenv(name, value)

    async def killing(self, context, params, seed):
        if self._version == 1 and context.parent and not killed:  # between two turns of step 2
            (process,) = self.pool._processes.values()
            killed.extend(real_servers.children(process._supervisor.pid))
            os.killpg(killed[0], signal.SIGKILL)
        return await generate(self, context, params, seed)

    monkeypatch.setattr(ServerEngine, "generate", killing)
    history = train(arguments(models(MODEL), tmp_path, *real_servers.settings_for(kind)))
    assert [line["engine/restarts"] for line in history] == [0, 1, 0] and status(tmp_path / "run") == "finished"
    assert_agrees(history)
    assert "starting it again" in caplog.text and HANDSHAKE not in caplog.text  # that error was not the cause
    assert killed and not set(processes_with(marker)) - set(real_servers.children(os.getpid()))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "name", "kinds", "more"),
    [
        ("sglang", "qwen2_5_vl+tools", ("text", "image", "video"), []),
        ("sglang", "llama", ("text",), []),
        ("vllm", "qwen2_5_vl+tools", ("text", "image", "video"), []),
        ("vllm", "smolvlm+tools", ("text", "image", "video"), []),
        ("vllm", "llama", ("text",), ["rollout.top_p=0.9"]),  # which makes its log-probs raw
    ],
)
def test_other_models(kind, name, kinds, more, models, tmp_path, monkeypatch):
    for variable, value in real_servers.ENVIRONMENTS[kind].items():
        monkeypatch.setenv(variable, value)
    given = arguments(models(name), tmp_path, *real_servers.settings_for(kind), *more, kinds=kinds)
    history = train(given)
    print(gaps(history))
    assert_agrees(history, kinds=kinds)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_qwen3_5_with_video(kind, models, tmp_path, monkeypatch):
    """One part of each fused projection trains, so the second step's log-probs show a partial update."""
    more, variables, tolerance = real_servers.QWEN3_5[kind]
    for variable, value in (real_servers.ENVIRONMENTS[kind] | variables).items():
        monkeypatch.setenv(variable, value)

    def unseeded(*asked, body=Vllm.body):  # on a CPU, vLLM fails if it splits the prefill of a request with a seed
        del (found := body(*asked))["sampling_params"]["seed"]
        return found

    monkeypatch.setattr(Vllm, "body", unseeded)
    trained = [r"model.trainable=linear_attn\.(in_proj_z|in_proj_a|conv1d|A_log)", "train.lr=3e-2", "train.steps=2"]
    short = ["rollout.samples=3", "rollout.max_new_tokens=3"]
    given = arguments(models("qwen3_5+tools"), tmp_path, *real_servers.settings_for(kind), *more, *trained, *short)
    first, second = history = train(given)
    print(gaps(history))
    assert_agrees(history, tolerance)
    assert first["grad_norm"] > 0 and 0 < second["comm/weight_bytes"] < first["comm/weight_bytes"]


@pytest.mark.exhaustive
def test_vllm_reads_the_requests_of_a_broadcast(make_policy, monkeypatch):
    """The collective itself needs two GPUs."""
    policy, settings = make_policy("llama", "rollout.engine=vllm")
    monkeypatch.setattr(broadcast.nccl, "unique_id", lambda: bytes(128))
    for step in ("join", "send"):
        monkeypatch.setattr(broadcast.NcclBroadcast, step, lambda *_: None)
    with Loopback() as listener:
        listener.answer = lambda route, body: (200, {})
        client = Vllm(listener.url, policy.family, settings)
        client.info = ServerInfo("", Limit(None, RULES["vllm"]), "float32", workers=2)
        asyncio.run(client.load_from_broadcast([{"a": torch.ones(2), "b": torch.ones(3, 1)}], "1"))
    command = [
        real_servers.ROOT / ".venv/engines/vllm/bin/python",
        real_servers.ROOT / "tests/support/servers/vllm_requests.py",
    ]
    read = subprocess.run(command, input=json.dumps(listener.requests), text=True, stdout=subprocess.PIPE, check=True)
    assert read.stdout.splitlines()[-2:] == ["3", "a b"]
