"""Time one GRPO step in reelrl and in TRL's GRPOTrainer, on SmolVLM2-256M: float32 on CPU, bfloat16 on CUDA.

Both get the same prompt tokens, trainable weights and reply lengths, and new media at each step. Each runs alone in
a process of its own. The first step warms up; the median of the rest is reported.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from measure import run_python, run_reelrl

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SAMPLES, NEW_TOKENS = 8, 16
QUESTION = "Describe what you see."
WORKLOADS = {"one 512 px image": (1, 512), "eight 256 px frames": (8, 256)}  # (pictures, side)


def write_inputs(folder: Path, pictures: int, side: int, steps: int, model: str, device: str) -> None:
    """The same questions as a shard for reelrl and as JSON for TRL, which gets a video as timestamped images."""
    rng, rows, cases = np.random.default_rng(0), [], []
    for step in range(steps):
        paths = [str(folder / f"{step}-{i}.png") for i in range(pictures)]
        for path in paths:
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)).resize((side, side)).save(path)
        if pictures == 1:
            rows.append({"prompt": f"<image>{QUESTION}", "images": paths})
            content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        else:
            rows.append({"prompt": f"<video>{QUESTION}", "videos": [{"video": paths, "sample_fps": 1}]})
            labels = [{"type": "text", "text": "\n" * bool(i) + f"Frame from {i}s:"} for i in range(pictures)]
            content = [part for label in labels for part in (label, {"type": "image"})]
            content.append({"type": "text", "text": f"\n\n{QUESTION}"})
        cases.append({"prompt": [{"role": "user", "content": content}], "images": paths})
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    job = {"model": model, "device": device, "side": side, "samples": SAMPLES, "new_tokens": NEW_TOKENS, "cases": cases}
    (folder / "job.json").write_text(json.dumps(job))


def compare(folder: Path, pictures: int, side: int, steps: int, model: str, device: str) -> str:
    write_inputs(folder, pictures, side, steps, model, device)
    metrics, our_peak = run_reelrl(
        folder / "reelrl",
        f"model.path={model}",
        f"model.device={device}",
        f"data.train={folder / 'rows.parquet'}",
        f"data.image.max_pixels={side**2}",
        f"data.video.max_pixels={side**2}",
        f"rollout.samples={SAMPLES}",
        f"rollout.min_new_tokens={NEW_TOKENS}",
        f"rollout.max_new_tokens={NEW_TOKENS}",
        "train.prompts_per_step=1",
        f"train.steps={steps}",
    )
    their_peak = run_python(str(Path(__file__).with_name("trl_step.py")), str(folder))
    trl = json.loads((folder / "trl.json").read_text())
    our_ids = json.loads((folder / "reelrl/trajectories/train_000001.jsonl").read_text())["prompt_ids"]
    same_weights = f"{trl['trainable']:,} trainable" in (folder / "reelrl/train.log").read_text()
    lengths = {step["response_length"] for step in metrics} | set(trl["lengths"])
    if our_ids != trl["prompt_ids"] or not same_weights or lengths != {NEW_TOKENS}:
        sys.exit("the two trainers did not get the same prompt, trainable weights and reply length")
    ours, theirs = median(step["time/step_s"] for step in metrics[1:]), median(trl["seconds"][1:])
    speed = f"{ours:.3g} s | {theirs:.3g} s | {theirs / ours:.1f}×"
    return f"{len(our_ids)} | {speed} | {our_peak:.1f} GB | {their_peak:.1f} GB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timed-steps", type=int, default=1)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default=MODEL, help="A SmolVLM model.")
    options = parser.parse_args()
    print("| workload | prompt tokens | reelrl | TRL | speed-up | reelrl peak | TRL peak |\n" + "|---" * 7 + "|")
    for name, (pictures, side) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            cells = compare(Path(folder), pictures, side, 1 + options.timed_steps, options.model, options.device)
            print(f"| {name} | {cells} |", flush=True)
