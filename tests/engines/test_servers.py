"""The trainer's side of the servers, against a mock and against recorded replies. test_real_servers.py has the rest."""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import real_servers
from cluster import on_ranks, train_rank
from mock_servers import MockSglang
from recorded_vllm import GENERATE, SERVER_INFO, Replay
from reelrl.config import load_settings
from reelrl.engines.limits import RULES, Limit
from reelrl.engines.servers import http, processes, sglang
from reelrl.engines.servers.sglang import Sglang
from reelrl.errors import Diverged, InputError, Interrupted, ReelError
from reelrl.trainer.runner import ModelRunner
from runs import distance, lines, status, train, weights
from samples import row, write_rows
from served_runs import arguments, assert_agrees, assert_whole_run, processes_with

SUPPORT = Path(__file__).parents[1] / "support"
TEXT = ("text",)


@pytest.fixture
def server(model_folder):
    with MockSglang(model_folder("llama")) as running:
        yield running


@pytest.fixture
def given(model_folder, tmp_path):
    """Return a function from servers and settings to the arguments of a run on text."""
    shard = write_rows(tmp_path / "text.parquet", [row(f"Question {i}?") for i in range(12)])

    def make(servers, *more):
        own = [f"data.train={shard}", "rollout.engine=sglang", f"rollout.url={','.join(s.url for s in servers)}"]
        short = ["rollout.max_turns=1", "rollout.samples=3", "rollout.max_new_tokens=4", "server.retries=0"]
        return arguments(model_folder("llama"), tmp_path, *own, *short, *more)

    return make


def after(count, route, action):
    """Return a `meddle` hook that acts on the `count`th request to this route."""
    seen = iter(range(1, 10**6))
    return lambda asked, body: action() if asked == route and next(seen) == count else None


@pytest.mark.slow
def test_vllms_recorded_replies_match_the_trainer(make_policy, tmp_path):
    model = real_servers.build("qwen3_vl+tools", tmp_path / "model")
    with Replay() as server:
        history = train(arguments(model, tmp_path, "rollout.engine=vllm", f"rollout.url={server.url}"))
    assert_whole_run(history, tmp_path, make_policy(model)[0])
    updates = [
        route.partition("?")[0]
        for route, _ in server.requests
        if "pause" in route or route in ("/collective_rpc", "/resume")
    ]
    assert updates == ["/collective_rpc"] * 2 + ["/pause", "/collective_rpc", "/resume"] * 3
    assert any(
        len(body.get("features", {}).get("mm_hashes", {}).get("image", ())) > 2 for body in server.bodies(GENERATE)
    )


@pytest.mark.slow
def test_groups_are_spread_over_servers_and_stay_on_one(given, model_folder):
    with MockSglang(model_folder("llama")) as first, MockSglang(model_folder("llama"), context=400) as second:
        history = train(given([first, second], "train.prompts_per_step=4"))
    assert_agrees(history, kinds=TEXT)
    prompts = [Counter(tuple(body["input_ids"]) for body in s.bodies("/generate")) for s in (first, second)]
    assert [sorted(counted.values()) for counted in prompts] == [[3] * 6] * 2
    assert history[0]["comm/weight_bytes"] > 2 * 4 * first.model.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.replicas=2", "parallel.replicas=1"])
def test_two_ranks_keep_a_server_current_and_outlast_its_restart(given, server, layout):
    server.meddle = after(11, "/generate", server.restart)
    history, _ = on_ranks(2, train_rank, given([server], layout, "model.lora.rank=2", "train.lr=1e-2"))
    assert_agrees(history, kinds=TEXT)
    assert [line["engine/restarts"] for line in history] == [0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["busy", "hang up", "slow"])
def test_a_failed_request_is_sent_again(given, server, fault):
    action = {"busy": lambda: (503, {}), "hang up": lambda: False, "slow": lambda: time.sleep(6)}[fault]
    server.meddle = after(2, "/generate", action)
    (line,) = train(given([server], "train.steps=1", "server.retries=1", "server.timeout_s=3"))
    assert (len(server.bodies("/generate")), line["engine/restarts"]) == (10, 0)


@pytest.mark.slow
def test_a_restart_changes_nothing_in_the_result(given, server, tmp_path):
    trained = r"model.trainable=layers\.1\."
    train(given([server], trained, f"run.dir={tmp_path / 'unbroken'}"))
    server.meddle = after(14, "/generate", server.restart)
    history = train(given([server], trained))
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "unbroken")) == 0
    whole, again, part = (line["comm/weight_bytes"] for line in history)
    assert again >= part + whole  # a restarted server gets the frozen weights too


@pytest.mark.slow
def test_a_server_that_stays_down_costs_no_step(given, server, tmp_path):
    server.meddle = lambda route, body: False if len(server.bodies("/generate")) > 12 else None
    with pytest.raises(ReelError, match=rf"{server.url} has been down for 1 s; start it"):
        train(given([server], "server.wait_s=1"))
    assert status(tmp_path / "run") == "failed" and (tmp_path / "run/checkpoints/global_step_1").is_dir()
    server.meddle = lambda route, body: None
    assert_agrees(history := train(given([server])), kinds=TEXT)
    assert len(history) == 3 and not list((tmp_path / "run").glob("servers/*"))


def altered(server, change):
    def meddle(route, body):
        if route == "/generate":
            status, reply = server.answer(route, body)
            change(reply["meta_info"])
            return status, reply

    server.meddle = meddle


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"prompt_tokens": 147}, ReelError, "made 147 tokens of a prompt that has"),
        ({"weight_version": "old"}, ReelError, "answered from the weights old.*server.restarts=2 is used up"),
        ({"finish_reason": {"type": "abort"}}, ReelError, "gave up a request"),
        ({"output_token_logprobs": []}, ReelError, "other numbers of samples, ids or log-probs"),
        ({"finish_reason": None}, ReelError, "does not answer as SGLang does"),
        ({"output_token_logprobs": [[None, 0, None]]}, Diverged, "not finite"),
    ],
)
def test_a_reply_that_is_not_the_trainers_stops_the_run(given, server, change, error, message):
    altered(server, lambda meta: meta.update(change))
    with pytest.raises(error, match=message):
        train(given([server], "rollout.max_new_tokens=1"))


@pytest.mark.slow
def test_weights_that_are_stale_under_a_new_version_are_diagnosed(given, server):
    def pretend(route, body):
        if route == "/update_weights_from_disk" and body:
            server.version = body["weight_version"]
            return 200, {}

    server.meddle = pretend
    with pytest.raises(ReelError, match=r"log-probs after text are .* off on average.*stale weights"):
        train(given([server], "train.lr=1e-2"))


@pytest.mark.slow
def test_importance_weights_follow_the_gap_up_to_their_cap(given, server, tmp_path):
    """The server claims half of each probability, so that each token weighs 2, or the cap."""

    def halve(meta):
        for entry in meta["output_token_logprobs"]:
            entry[0] -= 0.693147

    altered(server, halve)
    norms = [
        train(
            given(
                [server],
                "train.steps=1",
                "server.max_gap=1",
                f"objective.importance_cap={cap}",
                f"run.dir={tmp_path}/{cap}",
            )
        )[0]["grad_norm"]
        for cap in ("null", 1.5, 3)
    ]
    assert norms == pytest.approx([norms[0] * factor for factor in (1, 1.5, 2)], rel=1e-4) and norms[0] > 0


@pytest.mark.slow
def test_greedy_baselines_are_checked_at_their_own_temperature(given, server):
    line = train(given([server], "train.steps=1", "objective.advantage=remax", "rollout.temperature=0.7"))[-1]
    assert line["logprob_gap/text"] < 1e-3 and line["grad_norm"] > 0
    assert {body["sampling_params"]["temperature"] for body in server.bodies("/generate")} == {0, 0.7}


@pytest.mark.slow
def test_the_guard_takes_the_servers_limit(given, model_folder, tmp_path):
    with MockSglang(model_folder("llama"), context=40) as server:
        train(given([server], "train.steps=1", "rollout.max_new_tokens=30", "rollout.min_room=1"))
    assert {len(b["input_ids"]) + b["sampling_params"]["max_new_tokens"] for b in server.bodies("/generate")} == {40}
    assert lines(tmp_path / "run/metrics.jsonl")[0]["engine/restarts"] == 0


@pytest.mark.parametrize("context", [None, 90, 93, 98, 99, 100, 200])
def test_the_users_context_and_the_servers_both_hold(context):
    theirs, ours = Limit(100, RULES["sglang"]), Limit(context, RULES["embedded"])
    assert all(theirs.within(context).room(n) == min(theirs.room(n), ours.room(n)) for n in range(1, 220))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("smolvlm", ["rollout.engine=sglang"], "SGLang serves only Qwen's vision models"),
        ("qwen3_vl", ["rollout.engine=sglang", "rollout.min_new_tokens=2"], "under rollout.min_new_tokens"),
        ("llava", ["rollout.engine=vllm"], "vLLM gets media only for Qwen and SmolVLM"),
        ("qwen3_vl", ["rollout.engine=vllm", "server.transport=broadcast"], "only from a GPU"),
        ("qwen3_vl", ["rollout.engine=vllm", "server.python=/absent"], "server.python: /absent is neither"),
        ("qwen3_vl", ["rollout.url=127.0.0.1:1"], "set rollout.engine too"),
        ("qwen3_vl", ["rollout.engine=vllm", "rollout.url=http://me:secret@127.0.0.1"], "not a server's address"),
    ],
)
def test_what_an_engine_cannot_take_is_refused(run_arguments, model, settings, message):
    with pytest.raises(InputError, match=message):
        train(run_arguments("run", *settings, model=model))


def test_addresses_are_taken_as_people_write_them():
    found = load_settings(["rollout.engine=vllm", "rollout.url=a:1, http://b:2/,https://c/team/v1,[::1]:3"])
    assert found.rollout.url == ["http://a:1", "http://b:2", "https://c/team", "http://[::1]:3"]


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why(given, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT / "servers/mock"))
    with pytest.raises(
        ReelError, match=r"SGLang ended as it started \(ModuleNotFoundError.*mock_servers.*\); see .*log"
    ):
        train(given([]))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_no_server_outlives_a_trainer_that_is_killed(given, tmp_path):
    marker = uuid.uuid4().hex
    path = os.pathsep.join(map(str, [SUPPORT / "servers/mock", SUPPORT, SUPPORT.parents[1] / "core"]))
    command = [sys.executable, "-m", "reelrl", "train", *given([], "train.steps=200")]
    environment = os.environ | {"PYTHONPATH": path, "TEST_MARKER": marker}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as trainer:
        assert any("B of weights" in line for line in trainer.stderr)
        assert len(processes_with(marker)) >= 3  # with the server and its supervisor
        trainer.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while processes_with(marker) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not processes_with(marker)


def test_each_server_gets_its_own_gpus_and_none_of_torchruns_variables(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setattr(
        Sglang,
        "command",
        lambda *_: (["-c", "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ.get('RANK'))"], {}),
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2")
    monkeypatch.setenv("RANK", "3")
    settings = load_settings(["server.gpus=2,3,4,5", "rollout.tensor_parallel=2", f"run.dir={tmp_path}"])
    with ExitStack() as stack:
        started = processes.start_servers(
            stack, Sglang, settings, tmp_path, processes.Placement("127.0.0.1", 2, False), "a"
        )
        while not all(process.has_exited for process in started):
            time.sleep(0.05)
    assert [process.log.read_text() for process in started] == ["5,4 None\n", "3,2 None\n"]


@pytest.mark.slow
def test_a_colocated_trainer_is_offloaded_while_the_server_samples(given, server, monkeypatch, tmp_path):
    """The CPU stands in for the GPU, so an offloaded weight is one whose storage is empty."""
    held, events, init = [], [], ModelRunner.__init__

    def watch_weights(self, policy, *others):
        for weight in () if held else policy.model.parameters():
            weight.data = weight.data.clone()  # out of the mapped file, as a move to a GPU takes it
            held.append(weight)
        init(self, policy, *others)

    def note(route, body):
        if route.endswith("memory_occupation") or route == "/generate":
            events.append((route[1:8], any(weight.untyped_storage().nbytes() for weight in held)))
        return (200, {}) if route.endswith("memory_occupation") else None

    monkeypatch.setattr(ModelRunner, "__init__", watch_weights)  # in both runs, as alignment can change the rounding
    train(given([server], f"run.dir={tmp_path / 'split'}"))
    held.clear()
    monkeypatch.setattr(processes.Placement, "beside", classmethod(lambda cls, *_: cls("127.0.0.1", 1, True)))
    server.meddle = note
    train(given([server]))
    turn = [("resume_", False), *[("generat", False)] * 9, ("release", False)]
    assert events[-34:] == [("release", False), *turn * 3]
    assert held and distance(weights(tmp_path / "run"), weights(tmp_path / "split")) == 0


@pytest.mark.slow
@pytest.mark.parametrize("refusals", [2, 99])
def test_a_stop_during_sampling_is_no_failure_while_sglang_has_requests(given, server, monkeypatch, tmp_path, refusals):
    answers = []

    def meddle(route, body):
        if route == "/generate" and not answers:
            answers.extend([(400, {"error": "requests are still running"})] * refusals + [(200, {})])
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)
        if route == "/release_memory_occupation" and answers:
            return answers.pop(0)
        return (200, {}) if route.endswith("memory_occupation") else None

    monkeypatch.setattr(processes.Placement, "beside", classmethod(lambda cls, *_: cls("127.0.0.1", 1, True)))
    monkeypatch.setattr(ModelRunner, "offloaded", lambda _: nullcontext())
    monkeypatch.setattr(http, "FIRST_PAUSE_S", 0.001)
    server.meddle = meddle
    with pytest.raises(Interrupted):
        train(given([server]))
    routes = [route for route, _ in server.requests if route != "/generate"]
    tries = min(refusals + 1, sglang.RELEASE_TRIES)
    assert routes[-1 - tries :] == ["/abort_request", *["/release_memory_occupation"] * tries]
    assert status(tmp_path / "run") == "interrupted"


def test_a_refused_setting_does_not_hide_a_dead_server(given, server):
    server.meddle = lambda *_: False
    with pytest.raises(InputError, match=r"rollout.min_new_tokens.*Also, .*can't be reached"):
        train(given([server], "rollout.min_new_tokens=1"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["layerwise", "auto"])
def test_vllm_gets_all_weights_each_time_unless_it_reloads_by_layer(tmp_path, mode):
    """The recording is of a run that trains the tower too, so this one ends at its second update."""
    model, counts = real_servers.build("qwen3_vl+tools", tmp_path / "model"), []

    def count_weights(route, body):
        if body.get("method") == "reload_weights":
            counts.append(sum(len(load_file(f)) for f in Path(body["kwargs"]["weights_path"]).glob("*.safetensors")))
        return (400, {"error": "enough"}) if len(counts) == 2 else None

    with Replay() as server, pytest.raises(ReelError, match="enough"):
        server.replies[SERVER_INFO]["vllm_env"], server.meddle = {"VLLM_RELOAD_MODE": mode}, count_weights
        train(
            arguments(model, tmp_path, "rollout.engine=vllm", f"rollout.url={server.url}", "model.freeze_vision=true")
        )
    assert (counts[1] < counts[0]) == (mode == "layerwise")
