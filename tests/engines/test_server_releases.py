"""Versions of an engine that are known to fail are refused, and unknown ones get a warning."""

import pytest

from mock_servers import MockSglang
from reelrl.checks.preflight import preflight
from reelrl.config import load_settings
from reelrl.distributed.layout import Launch
from reelrl.engines.servers.pool import run_problems
from reelrl.engines.servers.processes import Placement
from reelrl.engines.servers.vllm import Vllm
from reelrl.errors import InputError
from runs import train
from samples import row, write_rows


@pytest.mark.parametrize(
    ("version", "is_refused", "is_warned_of"),
    [
        ("0.9.2", True, True),
        ("0.29.0", True, True),
        ("0.31.0", False, True),
        ("0.32.0rc1", False, False),
        ("0.36.0+cu130", False, False),
        ("0.36.0.post1", False, False),
        ("0.36.1rc1.dev5+g1234abc", False, True),
        ("0.100.0", False, True),
        ("0.1.dev1+g1234abc", False, True),  # built from a clone without tags
        ("dev", False, True),
    ],
)
def test_versions_are_compared_as_releases(version, is_refused, is_warned_of):
    assert (bool(Vllm.releases.refusal(version)), bool(Vllm.releases.warning(version))) == (is_refused, is_warned_of)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("0.29.0", "has vLLM 0.29.0, which lacks"),
        ("0.35.0", "vLLM 0.35.0 is installed"),
        ("9.0", "vLLM 9.0 is not among the versions"),
    ],
)
def test_preflight_reads_the_installed_version(run_arguments, tmp_path, monkeypatch, version, words):
    (site := tmp_path / "site").mkdir()
    (site / "vllm.py").touch()
    (info := site / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.setenv("PYTHONPATH", str(site))
    checks = preflight(load_settings(run_arguments("run", "rollout.engine=vllm")), Launch())
    assert words in next(check.message for check in checks if check.name == "engine")


@pytest.mark.slow
def test_a_run_refuses_an_old_server_and_warns_of_a_new_one(run_arguments, model_folder, tmp_path, caplog):
    shard = write_rows(tmp_path / "text.parquet", [row(f"Question {i}?") for i in range(8)])
    with MockSglang(model_folder("llama")) as server:
        served = ["rollout.engine=sglang", f"rollout.url={server.url}", f"data.train={shard}", "train.steps=1"]
        server.release = "0.5.19"
        with pytest.raises(InputError, match=r"runs SGLang 0\.5\.19, which lacks.*install a version from 1\.0"):
            train(run_arguments("run", *served, model="llama"))
        server.release = "1.1.0"
        assert train(run_arguments("run", *served, model="llama"))
    assert "SGLang 1.1.0 is not among the versions" in caplog.text


@pytest.mark.parametrize("is_colocated", [True, False])
def test_a_lag_needs_servers_with_gpus_of_their_own(make_policy, is_colocated):
    policy, settings = make_policy("llama", "rollout.engine=vllm", "rollout.lag=1")
    problems = run_problems(policy.family, settings, set(), Placement("127.0.0.1", 1, is_colocated))
    assert ["set rollout.lag=0" in problem for problem in problems] == [True] * is_colocated
