"""The five launch commands."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from arms import ARMS
from cluster import on_ranks, train_rank
from reelrl.cli.demo import BASE_SETTINGS, DEMO_SETTINGS
from reelrl.config import experiment_changes, load_settings
from reelrl.distributed.layout import torchrun_on_this_node
from releases import run
from runs import lines, status, train

pytestmark = pytest.mark.repository
ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
# With several nodes, torchrun's store listens on every interface, so it gets a network that has only loopback.
ALONE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
needs_a_namespace = pytest.mark.skipif(
    not (shutil.which("unshare") and subprocess.run([*ALONE, "true"], capture_output=True).returncode == 0),
    reason="needs unshare, ip and the right to make a network namespace",
)


def resolved(arm, *arguments, **variables):
    command = ("bash", ROOT / f"commands/{arm}.sh", *arguments, "--dry-run")
    found, end = json.JSONDecoder().raw_decode(output := run(*command, cwd="/", env=ENVIRONMENT | variables))
    return found | ({"warning": output[end:]} if output[end:].strip() else {})


def test_the_scripts_take_the_variables_of_an_agent_run():
    variables = {"HARBOR_AGENT_IMPORT_PATH": "a:Agent", "HARBOR_ENVIRONMENT_IMPORT_PATH": "b:Pods", "NUM_WORKERS": "3"}
    found = resolved("1_dense", K8S_KUBECONFIG="/config", K8S_NAMESPACE="trials", **variables)
    names = ("agent", "sandbox", "kubeconfig", "namespace")
    assert [found["harbor"][name] for name in names] == ["a:Agent", "b:Pods", "/config", "trials"]
    assert found["env"]["workers"] == 3


@pytest.mark.parametrize("arm", ARMS)
def test_an_arm_differs_from_the_base_only_by_its_own_settings(arm):
    found = resolved(arm)
    gradients = ["compress.gradients.factor_dtype=bfloat16", "compress.gradients.error_decay=0.5"]
    own = [*ARMS[arm], *gradients * (arm != "1_dense")]
    own += ["compress.activations.tokens=text", "compress.anchor.rank=16"] * ("signed_ema" in arm)
    assert experiment_changes(found, load_settings([str(ROOT / "commands/base.yaml"), *own])) == []
    assert (found["train"]["save_freq"], found["train"]["test_freq"]) == (10, 10)
    assert found["data"]["train"] == found["data"]["val"] == [str(ROOT / "data/manifest.json")]
    assert found["run"]["dir"] == str(ROOT / "runs/reelrl" / arm)


def test_the_published_settings_are_the_defaults_and_win_over_the_tuned_ones():
    found = resolved("3_signed_ema_b50", str(ROOT / "commands/published.yaml"))
    assert found["compress"] == load_settings(ARMS["3_signed_ema_b50"]).compress.model_dump(mode="json")


def test_the_demo_is_the_second_command():
    assert experiment_changes(resolved("2_powersgd"), load_settings([str(BASE_SETTINGS), *DEMO_SETTINGS])) == []
    assert "reelrl demo --release ." in (ROOT / "Makefile").read_text()


@pytest.mark.slow
def test_variables_win_over_files_and_arguments_over_variables(tmp_path):
    (tmp_path / "my settings.yaml").write_text("train: {save_freq: 1, test_freq: 2, steps: 3}")
    variables = {"MODEL_PATH": "a model", "TRAIN_INDEX": "rows.jsonl", "SAVE_FREQ": "5", "TEST_FREQ": "6"}
    found = resolved("2_powersgd", tmp_path / "my settings.yaml", "train.test_freq=7", **variables)
    assert [found["train"][key] for key in ("steps", "save_freq", "test_freq")] == [3, 5, 7]
    assert "replaces train.save_freq, train.test_freq of" in found["warning"]
    assert (found["model"]["path"], found["data"]["val"], found["data"]["weights"]) == ("a model", [], {})
    on_gpus = resolved("3_signed_ema_b50", **variables, CUDA_VISIBLE_DEVICES="0,1")
    assert (on_gpus["train"]["prompts_per_step"], on_gpus["compress"]["anchor"]["cadence"]) == (128, 5)


def test_variables_switch_to_servers_and_split_the_gpus():
    variables = {"ROLLOUT_ENGINE": "vllm", "GEN_TP": "2", "SERVED_MODEL_NAME": "m", "SERVING_GPUS": "2"}
    found = resolved("1_dense", NGPUS_PER_NODE="8", **variables)
    assert (found["rollout"]["engine"], found["rollout"]["tensor_parallel"]) == ("vllm", 2)
    assert (found["server"]["name"], found["server"]["gpus"]) == ("m", [6, 7])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_command_runs_its_preflight_with_its_ranks(model_folder):
    command = ("bash", ROOT / "commands/1_dense.sh", "--preflight", "--json", f"model.path={model_folder('smolvlm')}")
    result = subprocess.run(command, env=ENVIRONMENT | {"GEN_TP": "3"}, capture_output=True, text=True)
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert "on 2 ranks" in checks["batch"]["message"] and not checks["tensor_parallel"]["ok"] and result.returncode == 1


def test_an_argument_moves_what_depends_on_it():
    found = resolved("1_dense", "run.experiment=other", "data.train=mine.parquet")
    assert found["run"]["dir"].endswith("/other") and found["data"]["val"] == [] and "TRAIN_INDEX" in found["warning"]


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"NNODES": "two"}, "NNODES is 'two'"),
        ({"NNODES": "2"}, "MASTER_ADDR is not set"),
        ({"NGPUS_PER_NODE": "0"}, "NGPUS_PER_NODE is '0'"),
        ({"NODE_RANK": "08"}, "from 0 to 0"),
        ({"MASTER_PORT": "abc"}, "MASTER_PORT is"),
        ({"SAVE_FREQ": "-1"}, "save_freq"),
    ],
)
def test_a_bad_variable_gets_one_line(variables, problem):
    output = run("bash", ROOT / "commands/1_dense.sh", env=ENVIRONMENT | variables, code=2)
    assert problem in output and output.count("\n") == 1


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"NNODES": 't"w\\o'}, "NNODES is 't\"w\\o'"),
        pytest.param({"SAVE_FREQ": "-1"}, "save_freq", marks=pytest.mark.slow),
    ],
)
def test_a_bad_variable_is_one_object_with_json(variables, problem):
    command = ("bash", ROOT / "commands/1_dense.sh", "--json")
    result = subprocess.run(command, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert result.returncode == 2 and problem in json.loads(result.stdout)["error"]


@pytest.mark.slow
@needs_a_namespace
def test_bad_input_under_torchrun_gives_its_exit_code_and_no_traceback():
    output = run(*ALONE, "bash", ROOT / "commands/1_dense.sh", env=ENVIRONMENT | {"TRAIN_INDEX": "/none"}, code=2)
    assert "error: data.train: /none does not exist" in output


@pytest.mark.slow
@needs_a_namespace
@pytest.mark.parametrize("nodes", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_a_command_trains_under_torchrun(model_folder, tmp_path, nodes):
    command = (
        f"bash {ROOT}/commands/4_signed_ema_b50_lookahead.sh run.dir=run data.val= train.steps=2 rollout.samples=4"
    )
    command += " train.prompts_per_step=2 compress.activations.rank=8 compress.anchor.cadence=1 'reward.routes={}'"
    command += f" reward.function={ROOT}/tests/support/toy_rewards.py:letters reward.workers=1"
    variables = {"MODEL_PATH": str(model_folder("smolvlm")), "GLOO_SOCKET_IFNAME": "lo"}
    if nodes == 2:
        variables |= {"NNODES": "2", "NGPUS_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1"}
        command = f"NODE_RANK=1 {command} & {command} && wait $!"
    output = run(*ALONE, "bash", "-c", command, cwd=tmp_path, env=ENVIRONMENT | variables, timeout=300)
    assert output.count("Finished at step 2") == output.count("2 replicas × 1 shard") == 1
    assert status(tmp_path / "run") == "finished" and lines(tmp_path / "run/metrics.jsonl")[-1]["anchor/fires"] == 2


@pytest.mark.slow
@needs_a_namespace
def test_one_nodes_ranks_listen_only_on_loopback(tmp_path):
    script = "import subprocess, torch.distributed as dist\ndist.init_process_group('gloo')\n"
    script += "dist.get_rank() or subprocess.run(['ss', '-Hltn'], check=True)\ndist.barrier()\n"
    (tmp_path / "listeners.py").write_text(script)
    output = run(*ALONE, sys.executable, *torchrun_on_this_node(2), tmp_path / "listeners.py")
    hosts = [line.split()[3].rpartition(":")[0] for line in output.splitlines() if line.startswith("LISTEN")]
    assert set(hosts) == {"127.0.0.1"}


@pytest.mark.slow
def test_ranks_print_a_shared_error_once_and_a_resume_on_fewer_says_so(run_arguments, tmp_path):
    arguments = run_arguments("run", "train.steps=1")
    on_ranks(2, train_rank, arguments)
    ranks = [sys.executable, *torchrun_on_this_node(2), "-m", "reelrl", "train"]
    refusal = run(*ranks, *arguments, "train.lr=0.5", code=2, cwd=ROOT / "tests/support")
    assert refusal.count("holds a different experiment") == 1 and "under torchrun, for its 2 ranks" in refusal
    train([*arguments, "train.steps=2"])
    assert "the run had 2 ranks, and goes on with 1" in (tmp_path / "run/train.log").read_text()
