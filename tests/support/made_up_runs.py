"""Write synthetic run folders whose true accuracy is known, without training."""

import json

import numpy as np

from reelrl.config import load_settings
from reelrl.files import write_json, write_text
from reelrl.runs.folder import RunFolder


def made_up(folder, scores, *settings, steps=None, status="finished", each_step=lambda step: {}, questions=None):
    """Write a run. `scores` gives, by step, each question's accuracy, or only their mean over `questions`."""
    steps = max(scores) if steps is None else steps
    lines = {
        step: {"loss": 0.1, "grad_norm": 1.0, "reward/mean": 0.5, "response_length": 20} | each_step(step)
        for step in range(1, steps + 1)
    }
    for step, found in scores.items():
        lines.setdefault(step, {}).update(
            {"val/accuracy": float(np.mean(found)), "val/questions": questions or len(found)}
        )
        if not questions:
            rows = (f'{{"id": "q{i}", "source": "s", "accuracy": {float(value)}}}\n' for i, value in enumerate(found))
            write_text(RunFolder(folder).trajectory_path("val", step), "".join(rows))
    write_text(folder / "metrics.jsonl", "".join(json.dumps({"step": s} | lines[s]) + "\n" for s in sorted(lines)))
    resolved = load_settings([f"train.steps={max(steps, *scores)}", *settings]).model_dump(mode="json")
    record = {"status": status, "job": "train", "settings": resolved, "command": ["reelrl", "train", *settings]}
    write_json(folder / "run.json", record)
    return folder


def answers(random, difficulty, accuracy, luck=0.15):
    """Return 0 or 1 for each question. Models agree on which are hard, except for a random fraction `luck`."""
    return (
        np.where(random.random(len(difficulty)) < luck, random.random(len(difficulty)), difficulty) < accuracy
    ) * 1.0
