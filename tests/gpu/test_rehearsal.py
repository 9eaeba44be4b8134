"""A part of `make test-gpu` and `make bench-gpu` runs on the CPU, so that both still work when a GPU is at hand."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.repository]


def make(target, *variables):
    command = ["make", "--no-print-directory", target, "GPU_KIT=none", "BUDGET=300", *variables]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": ""}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


def test_the_tests_at_real_shapes_pass_at_small_sizes():
    result = make("test-gpu", "DEVICE=cpu", "ARGS=-k 'real_shapes and qwen3_vl and not float32'")
    assert result.returncode == 0 and " 3 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.exhaustive
def test_the_benchmark_prints_a_full_row_for_each_variant():
    result = make("bench-gpu", "DEVICE=cpu", "ARGS=--only 'qwen3_vl video'")
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line[2:-2].split(" | ") for line in result.stdout.splitlines() if line.startswith("| qwen3_vl")]
    assert [row[0].split()[-1] for row in rows] == ["default", "unshared", "eager"] and all(map(all, rows))


def test_without_a_gpu_the_target_says_so_and_fails():
    result = make("test-gpu", "DEVICE=cuda")
    assert result.returncode and result.stderr.startswith("torch finds no GPU; add DEVICE=cpu")
