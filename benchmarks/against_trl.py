"""Time GRPO steps in reelrl and in TRL's GRPOTrainer, on SmolVLM2-256M: float32 on CPU, bfloat16 on CUDA.

Both get the same prompt tokens, trainable weights and reply lengths, and new media at each step. Each runs alone in
a process of its own. All steps count, the first too; the median is reported, with the range.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from measure import run_python, run_reelrl
from workloads import MODEL, WORKLOADS, Workload

COLUMNS = ("workload", "prompt tokens", "reelrl", "TRL", "speed-up", "target", "reelrl's peak", "TRL's peak")


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.3g} s ({min(seconds):.3g}–{max(seconds):.3g})"


def compare(folder: Path, load: Workload, steps: int, model: str, device: str) -> Iterator[list[str]]:
    load.write(folder, steps, model=model, device=device)
    epochs = 2 if load.second_epoch_target else 1
    settings = [f"model.path={model}", f"model.device={device}", f"train.steps={epochs * steps}"]
    metrics, our_peak = run_reelrl(folder / "reelrl", *load.settings(folder), *settings)
    their_peak = run_python(str(Path(__file__).with_name("trl_step.py")), str(folder))
    trl = json.loads((folder / "trl.json").read_text())
    with (folder / "reelrl/trajectories/train_000001.jsonl").open() as file:
        our_ids = json.loads(next(file))["prompt_ids"]
    same_weights = f"{trl['trainable']:,} trainable" in (folder / "reelrl/train.log").read_text()
    lengths = {step["response_length"] for step in metrics} | set(trl["lengths"])
    if our_ids not in trl["prompt_ids"] or not same_weights or lengths != {load.new_tokens}:
        sys.exit("the two trainers did not get the same prompt, trainable weights and reply length")
    # TRL keeps nothing from one epoch to the next, so its first stands for both.
    rows = [(load.name, load.target), ("the same, in a second epoch", load.second_epoch_target)]
    for epoch, (name, target) in enumerate(rows[:epochs]):
        ours = [step["time/step_s"] for step in metrics[epoch * steps :][:steps]]
        times = [spread(ours), spread(trl["seconds"]), f"{median(trl['seconds']) / median(ours):.1f}×", f"{target:g}×"]
        yield [name, str(len(our_ids)), *times, f"{our_peak:.1f} GB", f"{their_peak:.1f} GB"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--timed-steps", type=int, default=3)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default=MODEL, help="A SmolVLM model.")
    options = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|")
    for key in options.only:
        with tempfile.TemporaryDirectory() as folder:
            for cells in compare(Path(folder), WORKLOADS[key], options.timed_steps, options.model, options.device):
                print(f"| {' | '.join(cells)} |", flush=True)
