"""`reelrl preflight` judges a cluster that it is told of from config.json alone, and its remedies work."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from full_size import write_config
from reelrl.cli import app
from reelrl.errors import ReelError
from reelrl.models import policy
from runs import train

CLUSTER = Path(__file__).parents[2] / "commands/cluster.yaml"
pytestmark = pytest.mark.slow


def memory_check(*arguments):
    result = CliRunner().invoke(app, ["preflight", "--json", "--only=memory", *map(str, arguments)])
    check = json.loads(result.stdout)["checks"][-1]
    assert check["name"] == "memory" and check["ok"] == (result.exit_code == 0)
    return check


def remedies(check):
    return [found.split() for found in re.findall(r"with ((?:[a-z_]+\.[a-z_]+=\S+ )+)\(", check["message"])]


@pytest.fixture
def nine_billion(tmp_path):
    """Return the arguments for Qwen3.5-9B with a window of 108,000 tokens, on one node of 8 GPUs."""
    window = ["--prompt-tokens=40000", "rollout.max_new_tokens=68000"]
    return [CLUSTER, f"model.path={write_config('qwen3_5', tmp_path)}", "--ranks=8", "--gpu-memory=80", *window]


@pytest.mark.repository
def test_a_window_that_does_not_fit_is_refused_with_a_change_that_does(nine_billion):
    given = [*nine_billion, "--gpu-memory=64", "model.offload_activations=false"]
    refused = memory_check(*given)
    assert refused["message"].startswith("it does not fit") and refused["details"]["gpu_bytes"] > 64e9
    assert remedies(refused) == [["parallel.sequence=2"], ["model.offload_activations=true"]]
    fitting = memory_check(*given, *remedies(refused)[0])
    assert fitting["ok"] and fitting["details"]["gpu_bytes"] < 0.9 * 64e9


@pytest.mark.repository
@pytest.mark.exhaustive
def test_too_little_host_memory_is_refused_with_a_change_that_needs_less(nine_billion):
    refused = memory_check(*nine_billion, "--host-memory=256")
    assert refused["details"]["host_bytes"] > 256e9 and refused["details"]["gpu_bytes"] < 70e9
    assert memory_check(*nine_billion, "--host-memory=256", *remedies(refused)[0])["ok"]


def test_where_nothing_fits_that_is_said(model_folder):
    check = memory_check(f"model.path={model_folder('llama')}", "--host-memory=0.5", "--prompt-tokens=10")
    assert "makes it fit; use more nodes" in check["message"] and not check["ok"]


def test_a_prompt_beyond_the_context_is_refused_and_a_shortened_reply_is_noted(model_folder):
    given = [f"model.path={model_folder('llama')}", "--gpu-memory=80", "rollout.max_new_tokens=500"]
    assert "no room for a reply in the context of 4,096" in memory_check(*given, "--prompt-tokens=5000")["message"]
    assert "limits the replies to 96" in memory_check(*given, "--prompt-tokens=4000")["message"]


@pytest.mark.repository
@pytest.mark.exhaustive
def test_several_changes_are_combined_where_no_single_one_is_enough(nine_billion):
    (changes, *_) = remedies(memory_check(*nine_billion, "--gpu-memory=45"))
    assert len(changes) > 1 and any(change.startswith("rollout.batch_rows") for change in changes)


def test_heads_that_cannot_be_split_stop_a_run_before_the_model_loads(run_arguments, monkeypatch):
    monkeypatch.setattr(policy, "load_model", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(ReelError, match=r"parallel\.sequence"):
        train(run_arguments("run", "parallel.sequence=3"))
