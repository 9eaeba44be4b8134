"""Compute by dry runs what 9B models need on one node of 8 GPUs, with commands/cluster.yaml. No GPU is used."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/support"))

from full_size import WINDOWS, write_config  # noqa: E402

MODELS = {"qwen3_5": "Qwen3.5-9B", "qwen3_vl": "Qwen3-VL-8B"}
REFERENCE = "objective.kl_coef=0.1"


def needs(model: Path, window: tuple[int, int], *settings: str) -> dict[str, Any]:
    """Return the figures of preflight's memory check. The GPU is described as large, so that it seeks no remedy."""
    command = [sys.executable, "-m", "reelrl", "preflight", "--json", "--only=memory", "--ranks=8", "--gpu-memory=999"]
    command += [f"--prompt-tokens={window[0]}", str(ROOT / "commands/cluster.yaml"), f"model.path={model}"]
    command += [f"rollout.max_new_tokens={window[1]}", *settings]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["checks"][-1]["details"]


def main(tokens: list[int], settings: list[str]) -> None:
    print("| model | window | rollout | update | peak | with a reference model | host, with it |\n" + "|---" * 7 + "|")
    for name, title in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = write_config(name, Path(folder))
            for window in tokens:
                alone, both = (needs(model, WINDOWS[window], *settings, *more) for more in ([], [REFERENCE]))
                phases = alone["device_bytes_by_phase"]
                sizes = phases["rollout"], phases["update"], alone["gpu_bytes"], both["gpu_bytes"]
                cells = [title, f"{window:,}", *(f"{size / 1e9:.1f}" for size in sizes)]
                print(f"| {' | '.join(cells)} | {both['host_bytes'] / 1e9:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", choices=WINDOWS, default=list(WINDOWS))
    parser.add_argument("settings", nargs="*", metavar="key=value")
    main(**vars(parser.parse_args()))
