"""What the launch commands learn, on SmolVLM2-256M with two CPU ranks. Finished runs in --out are not run again.

five       the five commands, with 500 held-out questions, and their verdict
parity     commands 1 and 2 on three other seeds of the sample, with 500 held-out questions
lag        command 2, which is the demo, on the same three seeds with rollout.lag at 0 and at 1
projector  command 3 at several ranks and stage counts
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

ROOT = Path(__file__).parents[1]
ARMS = sorted(path.stem for path in ROOT.glob("commands/[1-5]_*.sh"))
SEEDS, HELD_OUT = (1, 2, 3), 500
PROJECTORS = ((8, 29), (2, 29), (8, 144), (4, 144))  # (stages, rank)
KINDS = ("val/accuracy", "val/accuracy/image", "val/accuracy/video")
Lines = list[dict[str, Any]]


def train(folder: Path, arm: str, *settings: str, validate_first: bool = False) -> Lines:
    """The run's metrics. To validate only at the end, it trains without validation and is then resumed with it."""
    command = ["bash", str(ROOT / f"commands/{arm}.sh"), f"run.dir={folder}", *settings]
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    if not (folder / "done").exists():
        for frequency in ("20",) if validate_first else ("0", "20"):
            subprocess.run(command, env=environment | {"TEST_FREQ": frequency}, check=True, stdout=sys.stderr)
        (folder / "done").touch()
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def total(lines: Lines, key: str) -> float:
    return sum(line.get(key, 0) for line in lines)


def saving(lines: Lines) -> str:
    return f"{total(lines, 'comm/bytes_dense') / total(lines, 'comm/bytes_sent'):.1f}×"


def modelled(lines: Lines) -> str:
    sent = total(lines, "activations/modelled_bytes")
    return f"{total(lines, 'activations/modelled_bytes_dense') / sent:.1f}×" if sent else ""


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")


def reelrl(*arguments: str, check: bool = True) -> None:
    subprocess.run([sys.executable, "-m", "reelrl", *arguments], check=check, stdout=sys.stderr)


def larger_sample(out: Path, seed: int) -> list[str]:
    """The settings that train on the sample of this seed, and hold out 500 questions."""
    data = out / f"data-{seed}"
    if not (data / "manifest.json").exists():
        reelrl("data", "sample", f"--out={data}", f"--seed={seed}", f"--val={HELD_OUT // 2}")
    return [f"data.train={data}", f"data.val={data}", f"train.seed={seed}"]


def five(out: Path) -> None:
    header("command", "accuracy", "images", "videos", "gradient saving", "activation saving, modelled")
    for arm in ARMS:
        # All start from the same model, so the control alone is validated before training.
        lines = train(out / arm, arm, *larger_sample(out, 0), validate_first=arm == ARMS[0])
        row(arm, *(f"{lines[-1][kind]:.3f}" for kind in KINDS), saving(lines), modelled(lines))
    reelrl("verdict", *(str(out / arm) for arm in ARMS), f"--out={out}", check=False)


def over_seeds(out: Path, variants: dict[str, tuple[str, ...]]) -> None:
    """Compare these runs, each given as a command and its settings, on three seeds."""
    header("seed", "run", "accuracy", "images", "videos", "gradient saving")
    found: dict[str, list[float]] = {name: [] for name in variants}
    for seed in SEEDS:
        for name, variant in variants.items():
            lines = train(out / f"{name}-seed{seed}", *variant, *larger_sample(out, seed))
            found[name].append(lines[-1][KINDS[0]])
            row(seed, name, *(f"{lines[-1][kind]:.3f}" for kind in KINDS), saving(lines))
    for name, accuracies in found.items():
        row("mean", name, f"{fmean(accuracies):.3f}", "", "", "")


def parity(out: Path) -> None:
    over_seeds(out, {arm: (arm,) for arm in ARMS[:2]})


def lag(out: Path) -> None:
    over_seeds(out, {ARMS[1]: (ARMS[1],), f"{ARMS[1]}-lag1": (ARMS[1], "rollout.lag=1")})


def projector(out: Path) -> None:
    header("stages", "rank", "accuracy at 20", "images", "videos", "error on text", "error on visual tokens")
    for stages, rank in PROJECTORS:
        settings = [f"compress.activations.pp_size={stages}", f"compress.activations.rank={rank}"]
        lines = train(out / f"projector-{stages}-{rank}", ARMS[2], *settings)
        errors = [
            fmean(line[key] for line in lines if key in line)
            for key in ("activations/error/text", "activations/error/visual")
        ]
        row(stages, rank, *(lines[-1][kind] for kind in KINDS), *errors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    studies = {study.__name__: study for study in (five, parity, lag, projector)}
    parser.add_argument("study", choices=studies)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/arms")
    options = parser.parse_args()
    studies[options.study](options.out.absolute())
