"""Which kernels a run on a GPU gets, and what preflight says about those that it lacks."""

from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoConfig

from reelrl.checks.preflight.kernels import kernels as check_kernels
from reelrl.checks.preflight.planned_run import PlannedRun
from reelrl.checks.preflight.runner import Check
from reelrl.config import load_settings
from reelrl.distributed.layout import Launch
from reelrl.models import kernels

needs_triton = pytest.mark.skipif(bool(kernels.triton_problem()), reason=str(kernels.triton_problem()))


@pytest.fixture
def check(model_folder, monkeypatch):
    """Return a function that runs the check as on an H100, with or without fla-core."""

    def run(name, *arguments, has_fla=False):
        settings = load_settings([f"model.path={model_folder(name)}", *arguments])
        planned = PlannedRun(settings, Launch.from_environment(), ExitStack())
        planned.bare_family.config.get_text_config().head_dim = 256
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
        monkeypatch.setattr(kernels, "find_spec", lambda name: has_fla if name == "fla" else find_spec(name))
        found = Check.of("kernels", lambda: check_kernels(planned))
        return f"{found.status} {found.message}"

    return run


@needs_triton
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("qwen3_5", [], ["WARN", "Python loop", "fla-core is not installed", ".[train,gpu]"]),
        ("qwen3_5", ["train.shared_prefix=false"], ["WARN", "the square of the length"]),
        ("qwen3_5", ["model.device=cpu"], ["ok plain PyTorch, on the CPU"]),
        ("qwen3_5", ["model.dtype=float32"], ["ok plain PyTorch"]),
        ("qwen3_vl", [], ["ok FlexAttention"]),
        ("qwen3_vl", ["model.attention=eager"], ["ok plain PyTorch"]),
    ],
)
def test_the_check_names_the_kernels_or_the_cost_and_the_remedy(check, name, settings, expected):
    found = check(name, *settings)
    assert all(part in found for part in expected), found


@needs_triton
def test_an_old_triton_on_hopper(check, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    assert "needs Triton 3.7.1 on Hopper and later GPUs, not 3.6.0" in check("qwen3_5", has_fla=True)


@needs_triton
def test_without_a_compiler_a_run_is_warned_and_gets_plain_pytorch(check, monkeypatch, model_folder):
    monkeypatch.setenv("CC", "absent-compiler")
    found = check("qwen3_5", has_fla=True)
    assert all(part in found for part in ("WARN", "without FlexAttention", "without fla-core", "install gcc")), found
    config = AutoConfig.from_pretrained(model_folder("qwen3_5"))
    assert kernels.choose_kernels(torch.device("cuda"), torch.bfloat16, config, load_settings([])) == kernels.Kernels()
