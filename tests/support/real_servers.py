"""Real vLLM and SGLang servers on this CPU, from the environments that `make test-engines` installs."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import tiny

ROOT = Path(__file__).parents[2]
CONTEXT = 512
ARGUMENTS = {
    "sglang": "--device cpu --attention-backend torch_native --sampling-backend pytorch --max-total-tokens 4096 "
    "--disable-overlap-schedule --skip-server-warmup",
    "vllm": "--max-num-seqs 8 --enforce-eager",
}
ENVIRONMENTS = {
    "sglang": {
        "TORCHDYNAMO_DISABLE": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/support/servers/stand_in"), str(ROOT / "core")]),
    },
    "vllm": {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
}
# What Qwen3.5 needs on a CPU: settings, variables, and the tolerance for log-probs.
QWEN3_5 = {
    "sglang": (
        [f"server.args={ARGUMENTS['sglang']} --max-running-requests 8 --mamba-radix-cache-strategy no_buffer"],
        {"TRITON_INTERPRET": "1", "SGLANG_MAMBA_CONV_DTYPE": "float32"},
        1e-3,
    ),
    "vllm": (["model.dtype=bfloat16"], {}, 0.25),
}


def build(name, folder):
    """Save a tiny model with the sizes that the engines' CPU kernels need."""
    text, vision = {"hidden_size": 128, "intermediate_size": 64}, {"hidden_size": 64, "intermediate_size": 64}
    if name.startswith("qwen"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
        text["rope_parameters"] = rope | ({} if name.startswith("qwen2") else {"mrope_interleaved": True})
        vision["out_hidden_size"] = 128
    if name.startswith("qwen3"):
        text["head_dim"] = 32
    if name.startswith("qwen3_5"):  # it rotates a quarter of each head, and its linear heads have their real size
        text["rope_parameters"] |= {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
        text |= {"head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        text |= {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
        text["full_attention_interval"], vision["deepstack_visual_indexes"] = 2, []  # SGLang has other defaults
    return tiny.build(name, folder, None if name in tiny.TEXT_MODELS else vision, **text)


def settings_for(engine):
    """Return the settings with which the trainer, or `reelrl serve`, starts this engine."""
    python = ROOT / ".venv/engines" / engine
    return [
        f"rollout.engine={engine}",
        f"server.python={python}",
        f"server.args={ARGUMENTS[engine]}",
        f"rollout.context={CONTEXT}",
    ]


@contextmanager
def serving(engine, model, folder, *settings):
    """Yield the process of `reelrl serve`, and the settings that point a trainer at its server."""
    command = [sys.executable, "-m", "reelrl", "serve", f"model.path={model}", "model.device=cpu", f"run.dir={folder}"]
    command += [*settings_for(engine), *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENTS[engine]) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, f"no server started; see {folder}"
            yield process, [f"rollout.engine={engine}", url, "server.wait_s=5"]
        finally:
            process.terminate()


def children(pid):
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
