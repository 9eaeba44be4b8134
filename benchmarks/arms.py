"""What the launch commands learn, on SmolVLM2-256M with two CPU ranks. Finished runs in --out are not run again.

five       the five commands on seed 1 of the sample, with 500 held-out questions, and their verdict
parity     commands 1 and 2 on seeds 1 to 3, with 500 held-out questions
lag        command 2, which is the demo, on the same three seeds with rollout.lag at 0 and at 1
quantize   command 2 on the same three seeds, without and with the 4-bit activation codec
decay      command 2 at three values of error_decay, on seed 0's rows in three orders, each on one core
ablation   the parts of command 3 and the other codecs, on seed 0 with 200 held-out questions, each on one core
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

ROOT = Path(__file__).parents[1]
ARMS = sorted(path.stem for path in ROOT.glob("commands/[1-5]_*.sh"))
SEEDS, HELD_OUT = (1, 2, 3), 500
PROJECTOR, TEXT = "compress.activations.method=powersgd", "compress.activations.tokens=text"
ANCHOR, MERGER = "compress.anchor.enabled=true", "compress.merger.method=signed_ema"
MASK = ("compress.activations.method=mask", "compress.activations.exact_k=true", "compress.activations.drop=0.75")
QUANTIZE, ANCHOR_RANK = "compress.activations.method=quantize", "compress.anchor.rank=16"
ABLATION = {  # what each run adds to command 2
    "nothing": (),
    "projector": (PROJECTOR,),
    "anchor-merger": (ANCHOR, MERGER),
    "projector-visual": (PROJECTOR, "compress.activations.tokens=visual"),
    "projector-text": (PROJECTOR, TEXT),
    "projector-text-anchor": (PROJECTOR, TEXT, ANCHOR, ANCHOR_RANK),
    "projector-text-anchor-merger": (PROJECTOR, TEXT, ANCHOR, MERGER, ANCHOR_RANK),
    "mask": MASK,
    "quantize": (QUANTIZE,),
}
KINDS = ("val/accuracy", "val/accuracy/image", "val/accuracy/video")
Lines = list[dict[str, Any]]


def train(folder: Path, arm: str, *settings: str, ranks: int = 2) -> Lines:
    """Return the run's metrics. To validate only at the end, it trains without validation and is resumed with it."""
    validate_first = folder.name == f"{ARMS[0]}-seed1"  # the verdict needs the control's start, which all runs share
    command = ["bash", str(ROOT / f"commands/{arm}.sh"), f"run.dir={folder}", *settings]
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "SAVE_FREQ": "20"}
    environment |= {"NGPUS_PER_NODE": str(ranks), "OMP_NUM_THREADS": "1"}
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


def larger_sample(out: Path, seed: int, held_out: int = HELD_OUT) -> list[str]:
    """Return the settings that train on the sample of this seed, and hold out this many questions."""
    data = out / f"data-{seed}-{held_out}"
    if not (data / "manifest.json").exists():
        reelrl("data", "sample", f"--out={data}", f"--seed={seed}", f"--val={held_out // 2}")
    return [f"data.train={data}", f"data.val={data}", f"train.seed={seed}"]


def five(out: Path) -> None:
    header("command", "accuracy", "images", "videos", "gradient saving", "activation saving, modelled")
    for arm in ARMS:
        lines = train(out / f"{arm}-seed1", arm, *larger_sample(out, 1))
        row(arm, *(f"{lines[-1][kind]:.3f}" for kind in KINDS), saving(lines), modelled(lines))
    reelrl("verdict", *(str(out / f"{arm}-seed1") for arm in ARMS), f"--out={out}", check=False)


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


def quantize(out: Path) -> None:
    over_seeds(out, {ARMS[1]: (ARMS[1],), f"{ARMS[1]}-quantize": (ARMS[1], QUANTIZE)})


def decay(out: Path) -> None:
    """Choose the decay of PowerSGD's error on seeds that no other study reports."""
    data, seeds = larger_sample(out, 0, 200), (0, 4, 5)

    def accuracy(value: float, seed: int) -> float:
        settings = [*data, f"compress.gradients.error_decay={value}", f"train.seed={seed}"]
        return train(out / f"decay-{value}-{seed}", ARMS[1], *settings, ranks=1)[-1][KINDS[0]]

    header("error_decay", *(f"seed {seed}" for seed in seeds), "mean")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {value: pool.map(partial(accuracy, value), seeds) for value in (1, 0.5, 0)}
        for value, results in runs.items():
            found = list(results)
            row(str(value), *(f"{each:.3f}" for each in (*found, fmean(found))))


def ablation(out: Path) -> None:
    """Run one rank on each core. PowerSGD is linear, so one replica computes what several would, up to rounding."""
    data = [*larger_sample(out, 0, 200), "compress.gradients.error_decay=1"]  # as in the published method
    header("added to command 2", "accuracy", "images", "videos", "error on text", "on visual tokens", "modelled saving")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = pool.map(
            lambda name: train(out / f"ablation-{name}", ARMS[1], *ABLATION[name], *data, ranks=1), ABLATION
        )
        for name, lines in zip(ABLATION, runs, strict=True):
            errors = [total(lines, f"activations/error/{kind}") / len(lines) for kind in ("text", "visual")]
            row(name, *(f"{lines[-1][kind]:.3f}" for kind in KINDS), *errors, modelled(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    studies = {study.__name__: study for study in (five, parity, lag, quantize, decay, ablation)}
    parser.add_argument("study", choices=studies)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/arms")
    options = parser.parse_args()
    studies[options.study](options.out.absolute())
