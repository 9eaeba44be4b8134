"""`reelrl.train`, `sft` and `evaluate`, in this process and under torchrun."""

import gc
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch

import reelrl
from environments import free_port
from reelrl.api.layers import resolve_layers
from releases import reelrl_in_process, run
from runs import lines, outcome, status

ROOT = Path(__file__).parents[2]


def settings_of(*layers, reward=None, **keywords):
    return resolve_layers(layers, reward=reward, **keywords)[0]


def process_state():
    children = Path(f"/proc/{os.getpid()}/task").glob("*/children")
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": [(log.level, list(log.handlers)) for log in map(logging.getLogger, ("", "reelrl"))],
        "torch": (torch.get_deterministic_debug_mode(), torch.get_rng_state().tolist()),
        "process": (dict(os.environ), list(sys.path), sys.stdout, sys.stderr, Path.cwd()),
        "children": {pid for path in children for pid in path.read_text().split()},
    }


def test_importing_the_package_imports_nothing_heavy_and_its_names_import_no_torch():
    script = """
import sys, reelrl
assert not {"numpy", "pydantic", "reelrl.config"} & set(sys.modules)
assert all(getattr(reelrl, name) for name in reelrl.__all__) and not hasattr(reelrl, "trian")
assert "torch" not in sys.modules
"""
    run(sys.executable, "-c", script)


def test_layers_apply_in_order_and_functions_get_names_that_do_not_depend_on_the_process(tmp_path):
    (base := tmp_path / "base.yaml").write_text("train: {steps: 5, lr: 0.5}\nreward: {routes: {'*': choice}}")
    found = settings_of({"train.seed": 3, "train.steps": 1}, base, "train.lr=0.1", {"run": {"dir": tmp_path}})
    assert (found.train.seed, found.train.steps, found.train.lr, found.run.folder) == (3, 5, 0.1, tmp_path)
    found = settings_of(
        base, "reward.function=a.py:f", reward=[lambda: 0, lambda: 1, partial(max, 1)], advantage="rloo"
    )
    names = [entry.function for entry in found.reward.all_functions]
    assert names == [f"<python reward>:{name}" for name in ("reward", "reward_2", "max")]
    assert (found.reward.routes, found.objective.advantage) == ({}, "rloo")
    assert [entry.weight for entry in settings_of(reward=[max, (min, 0.5)]).reward.functions] == [1, 0.5]
    assert settings_of(base, "reward.routes.own=function", reward=max).reward.routes.keys() == {"*", "own"}


def test_bad_arguments_raise_the_command_lines_kind_of_message():
    lock = threading.Lock()
    for arguments, keywords, problem in [
        (
            [{"train": {"stpes": 1}}],
            {},
            "unknown setting train.stpes in the call's arguments; did you mean train.steps",
        ),
        ([["a.yaml"]], {}, "a list is no layer"),
        ([{"train.lr": max}], {}, "train.lr can't be a function"),
        ([], {"reward": lambda solution_str: lock}, rf"{Path(__file__).name}:\d+ can't be sent to a worker"),
        ([], {"advantage": "gpro"}, "not built in"),
    ]:
        with pytest.raises(reelrl.InputError, match=problem):
            reelrl.train(*arguments, **keywords)


def test_a_built_in_rule_can_be_called():
    assert [reelrl.rule_score(f"<answer>{reply}</answer>", "B") for reply in ("B", "C")] == [1, 0]
    assert reelrl.rule_score("2 to 6", [2, 10], rule="temporal_iou") == 0.5
    with pytest.raises(ValueError, match="ground truth"):
        reelrl.rule_score("B", None)


@pytest.mark.slow
def test_closures_train_resume_exactly_and_leave_the_process_as_it_was(run_arguments, tmp_path, mixed_shard):
    seen = []

    def functions(scale=1.0, bonus=0.0):
        def advantage(group, scale):
            seen.append(group.question.id)
            return [scale * value for value in reelrl.advantages.dr_grpo(group)]

        return {
            "reward": lambda solution_str: len(set(solution_str)) + bonus,
            "advantage": partial(advantage, scale=scale),
            "loss": lambda logprobs, inputs: reelrl.losses.gspo(logprobs, inputs),
            "env": lambda question, session: reelrl.dataset_env(question, session),
        }

    run_arguments("run")  # this builds the model, which seeds torch
    torch.use_deterministic_algorithms(False)
    before = process_state()
    for folder, steps in (("unbroken", 2), ("run", 1), ("run", 2)):
        result = reelrl.train(*run_arguments(folder, f"train.steps={steps}", "model.lora.rank=2"), **functions())
    after = process_state()
    assert after.pop("children") <= before.pop("children") and after == before
    assert result.dir == tmp_path / "run" and result.metrics == lines(result.dir / "metrics.jsonl")
    assert outcome(result.dir) == outcome(tmp_path / "unbroken") and len(seen) == 16 and result.metrics[1]["grad_norm"]
    assert not [path for path in result.dir.rglob("*.*") if path.is_file() and b"cloudpickle" in path.read_bytes()]

    with pytest.raises(reelrl.InputError, match=r"the content of objective\.advantage; undo that, or set another"):
        reelrl.train(result, "train.steps=3", **functions(scale=2.0))
    reelrl.train(result, "train.steps=3", **functions(bonus=0.5))
    assert "the code of <python reward>:reward has changed since step 2" in (result.dir / "train.log").read_text()

    told = reelrl_in_process("train", result.dir, code=2)
    assert f"call reelrl.train('{result.dir}', advantage=..., loss=..., env=..., reward=...)" in told
    (tmp_path / "own.py").write_text("def f(solution_str): return len(set(solution_str))")
    told = reelrl_in_process("eval", result.dir, f"data.val={mixed_shard}", code=2)
    assert "give env.function=FILE.py:NAME reward.function=FILE.py:NAME" in told and "advantage" not in told
    from_file = [f"data.val={mixed_shard}", f"reward.function={tmp_path}/own.py:f", "env.function="]
    scored = reelrl.evaluate(result, from_file[0], **{key: functions()[key] for key in ("reward", "env")})
    printed = reelrl_in_process("eval", result.dir, *from_file, "--json")
    assert json.loads(re.search(r"{.*}", printed)[0]) == scored.metrics | {"trajectories": str(scored.trajectories)}


@pytest.mark.slow
def test_ctrl_c_saves_the_run_and_frees_the_model(run_arguments, tmp_path, monkeypatch):
    from reelrl.models.policy import Policy

    policies, build = [], Policy.__init__
    monkeypatch.setattr(Policy, "__init__", lambda self, *a: policies.append(weakref.ref(self)) or build(self, *a))

    async def env(question, session):
        if session.step == 2 and not (tmp_path / "pressed").exists():
            (tmp_path / "pressed").touch()
            os.kill(os.getpid(), signal.SIGINT)
        await session.start(question)

    with pytest.raises(KeyboardInterrupt, match="stopped after step 1") as kept:
        reelrl.train(*run_arguments("run"), env=env)
    gc.collect()
    assert kept.tb and status(tmp_path / "run") == "interrupted" and [policy() for policy in policies] == [None]
    assert [line["step"] for line in reelrl.train(*run_arguments("run"), env=env).metrics] == [1, 2]


@pytest.mark.slow
def test_sft_and_a_tool_from_python(run_arguments):
    def crop_video(start_time: float, end_time: float) -> str:
        return f"{offset + end_time - start_time:.0f} seconds"

    offset, tools = 100, {"tools": {"use": [crop_video], "describe": False}, "rollout.max_turns": 2}
    assert reelrl.sft(*run_arguments("sft", "train.steps=1")).metrics[0]["loss"] > 0
    result = reelrl.train(*run_arguments("tool", "train.steps=1", model="qwen3_vl+tools"), tools)
    assert re.search(r"10\d seconds", (result.dir / "trajectories/train_000001.jsonl").read_text())


SCRIPT = """
import json, os, sys
import torch.distributed as dist
import reelrl

RANK = os.environ["RANK"]

def advantage(group):
    assert RANK
    return reelrl.advantages.rloo(group)

def train(*more, **functions):
    return reelrl.train(*sys.argv[1:], *more, reward=lambda solution_str: len(set(solution_str)), **functions)

train("train.steps=1", advantage=advantage)
try:
    train(advantage="grpo")
except reelrl.InputError as error:
    refusal = str(error)
run = train(advantage=advantage)
(run.dir / f"rank{RANK}.json").write_text(json.dumps([refusal, dist.is_initialized(), run.metrics]))
"""


@pytest.mark.slow
def test_a_script_under_torchrun_runs_several_jobs(run_arguments, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", tmp_path / "script.py", *run_arguments("run")]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    for rank in (0, 1):
        refusal, is_initialized, metrics = json.loads((tmp_path / f"run/rank{rank}.json").read_text())
        assert "different experiment" in refusal and not is_initialized
        assert metrics == lines(tmp_path / "run/metrics.jsonl") and metrics[1]["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.repository
def test_the_docs_examples_run_as_they_are_written(model_folder, tmp_path, monkeypatch):
    (tmp_path / "commands").mkdir()
    (tmp_path / "data").symlink_to(ROOT / "data")
    base = (ROOT / "commands/base.yaml").read_text().replace("samples: 16", "samples: 2")
    base = re.sub(r"path: .*", f"path: {model_folder('qwen3_vl')}\n  device: cpu", base, count=1)
    (tmp_path / "commands/base.yaml").write_text(base.replace("steps: 20", "steps: 1").replace("freq: 20", "freq: 0"))
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    page = (ROOT / "docs/methods.md").read_text().partition("## The Python API")[2]
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert names["run"].metrics[-1]["reward/errors"] == 0 and names["scored"].metrics["step"] == 2
    page = (ROOT / "docs/environments.md").read_text().partition("## Your own environment")[2]
    Path("retry.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    (line,) = reelrl.train(*re.search(r"^reelrl train (.*)", page, re.M)[1].split()).metrics
    assert line["tools/turns"] > 2 and line["reward/errors"] == 0


@pytest.mark.slow
def test_a_finished_run_says_that_an_edited_reward_trained_nothing(run_arguments, tmp_path, caplog):
    arguments, results = run_arguments("run", "train.steps=1"), []
    for value, is_old in ((1, False), (1, False), (2, True)):
        (tmp_path / "own.py").write_text(f"def f(solution_str): return {value}")
        results.append(reelrl.train(*arguments, reward=f"{tmp_path}/own.py:f").metrics)
        assert ("nothing was trained" in caplog.text) == is_old
    assert results[0] == results[2] and "set another run.experiment" in caplog.text
