"""With `rollout.lag`, servers sample from a fixed, older version while the trainer goes on."""

from collections import Counter
from signal import SIGTERM

import pytest

from cluster import on_ranks, train_rank
from mock_servers import MockSglang
from reelrl.errors import ReelError
from runs import signalled, train
from samples import row, write_rows
from served_runs import arguments

pytestmark = pytest.mark.slow


@pytest.fixture
def server(model_folder):
    with MockSglang(model_folder("llama")) as running:
        yield running


@pytest.fixture
def lagged(server, model_folder, tmp_path):
    shard = write_rows(tmp_path / "text.parquet", [row(f"Question {i}?") for i in range(12)])
    own = [f"data.train={shard}", "rollout.engine=sglang", f"rollout.url={server.url}", "rollout.lag=1"]
    short = ["rollout.max_turns=1", "rollout.samples=3", "rollout.max_new_tokens=4", "server.retries=0"]
    return arguments(model_folder("llama"), tmp_path, *own, *short, "train.steps=4")


def test_two_shards_sample_each_step_from_its_version_through_a_restart(server, lagged):
    asked = []

    def watch(route, body):
        if route == "/generate" and body["sampling_params"]["max_new_tokens"] == 4:  # the checks ask for more
            asked.append(server.version.rpartition("-")[2])
            if len(asked) == 22:  # in step 3, while the trainer takes step 2
                server.restart()

    server.meddle = watch
    history = on_ranks(2, train_rank, [*lagged, "parallel.replicas=1"])[0]
    counts = Counter(version for version in asked if version != "default")
    assert counts.pop("1") > 9 and counts == {"0": 18, "2": 9, "3": 9}  # steps 1 and 2, 4, and 5 for the checkpoint
    assert [line["engine/restarts"] for line in history] == [0, 0, 1, 0]
    assert history[0]["correction/ratio_std"] < 1e-4 < history[1]["correction/ratio_std"]


def test_stale_weights_under_a_new_version_are_found_before_they_sample_a_step(server, lagged):
    def pretend(route, body):
        if route == "/update_weights_from_disk" and body:
            server.version = body["weight_version"]
            return 200, {}

    server.meddle = pretend
    with pytest.raises(ReelError, match=r"off on average.*stale weights"):
        train([*lagged, "train.lr=1e-2"])
    assert sum(body["sampling_params"]["max_new_tokens"] == 4 for body in server.bodies("/generate")) == 18


def test_a_stopped_run_goes_on(lagged):
    assert signalled(lagged, SIGTERM, "adam", 2) == 128 + SIGTERM
    staleness = [line["rollout/staleness"] for line in train(lagged)]
    assert staleness in ([0, 1, 0, 1], [0, 1, 1, 1])  # step 3 is fresher if the stop cut its sampling short
