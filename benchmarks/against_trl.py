"""Time GRPO steps in reelrl and in TRL's GRPOTrainer, on SmolVLM2-256M: float32 on CPU, bfloat16 on CUDA.

Both get the same prompt tokens, trainable weights and limits on the replies, and new media at each step. Each runs
alone in a process of its own. All steps count, the first too, and the median is reported.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

from measure import run_python, run_reelrl
from workloads import MODEL, WORKLOADS, Workload

COLUMNS = ["workload", "prompt tokens", "reply tokens", "reelrl", "TRL", "speed-up", "peak memory"]


def run_trl(folder: Path, *options: str) -> tuple[dict[str, Any], float]:
    peak = run_python(str(Path(__file__).with_name("trl_step.py")), str(folder), *options)
    return json.loads((folder / "trl.json").read_text()), peak


def compare(folder: Path, load: Workload, options: argparse.Namespace) -> list[str]:
    load.write(folder, options.timed_steps, model=options.model, device=options.device)
    settings = [f"model.path={options.model}", f"model.device={options.device}", f"train.steps={options.timed_steps}"]
    metrics, our_peak = run_reelrl(folder / "reelrl", *load.settings(folder), *settings)
    trl, their_peak = run_trl(folder)
    with (folder / "reelrl/trajectories/train_000001.jsonl").open() as file:
        our_ids = json.loads(next(file))["prompt_ids"]
    same_weights = f"{trl['trainable']:,} trainable" in (folder / "reelrl/train.log").read_text()
    lengths = fmean(step["response_length"] for step in metrics), fmean(trl["lengths"])
    if our_ids not in trl["prompt_ids"] or not same_weights or not (load.natural or lengths[0] == lengths[1]):
        sys.exit("the two trainers did not get the same prompt, trainable weights and reply length")
    ours, theirs = median(step["time/step_s"] for step in metrics), median(trl["seconds"])
    cells = [load.name, str(len(our_ids)), " and ".join(dict.fromkeys(f"{length:.0f}" for length in lengths))]
    cells += [f"{ours:.3g} s", f"{theirs:.3g} s", f"{theirs / ours:.1f}×", f"{our_peak:.1f} and {their_peak:.1f} GB"]
    if options.same_library:
        theirs = median(run_trl(folder, "--onednn")[0]["seconds"])
        cells += [f"{theirs:.3g} s", f"{theirs / ours:.1f}×"]
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--timed-steps", type=int, default=3)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default=MODEL, help="A SmolVLM model.")
    parser.add_argument("--same-library", action="store_true", help="Also run TRL with reelrl's oneDNN products.")
    options = parser.parse_args()
    columns = COLUMNS + ["TRL with oneDNN", "speed-up"] * options.same_library
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for key in options.only:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(compare(Path(folder), WORKLOADS[key], options))} |", flush=True)
