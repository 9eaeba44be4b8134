"""`reelrl demo` takes a recipient's path on the sample: it prepares the data, trains on two ranks, and reports."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from reelrl.cli.display import note
from reelrl.cli.options import Arguments, prepare_libraries
from reelrl.cli.train import train
from reelrl.errors import InputError

BASE_SETTINGS = Path(__file__).parents[1] / "config" / "base.yaml"
# Those of commands/2_powersgd.sh, with one checkpoint and one validation after the first.
DEMO_SETTINGS = (
    *("compress.gradients.method=powersgd", "compress.gradients.factor_dtype=bfloat16"),
    *("compress.gradients.error_decay=0.5", "train.save_freq=20", "train.test_freq=20"),
)
RANKS = 2


def demo(
    arguments: Arguments = None,
    out: Annotated[Path, typer.Option(help="Folder for the run and its data.", file_okay=False)] = Path("runs/demo"),
    release: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, help="A checkout to verify and fix first, and to take the sample from."
        ),
    ] = None,
) -> None:
    """Train SmolVLM2-256M on the sample with compressed gradient sync, and write a report.

    Example: reelrl demo --out my-demo
    """
    from reelrl.config import load_settings
    from reelrl.data.manifest import MANIFEST
    from reelrl.data.sample import draw_sample
    from reelrl.output_lock import writing_in

    manifest = (release or out) / "data" / MANIFEST
    places = [f"data.train={manifest}", f"data.val={manifest}", f"run.dir={out}"]
    arguments = [str(BASE_SETTINGS), *DEMO_SETTINGS, *places, *(arguments or [])]
    settings = load_settings(arguments)
    prepare_libraries()
    if "RANK" in os.environ and manifest.exists():  # the user's own torchrun has started the ranks
        return train(arguments)
    if "RANK" in os.environ:
        raise InputError("`reelrl demo` starts its own ranks; run it without torchrun")
    if release:
        _run("-m", "reelrl", "release", "verify", str(release))
        _run("-m", "reelrl.release.apply_fixes", "--root", str(release), "--fixes", str(release / "fixes"))
    elif not manifest.exists():
        with writing_in(manifest.parent):
            note(f"generating the sample in {manifest.parent}")
            draw_sample(manifest.parent)
    _run("-m", "reelrl", "data", "video-metadata", str(manifest.parent))
    _train(arguments, settings.model.device)
    _run("-m", "reelrl", "report", str(settings.run.folder), "--out", str(settings.run.folder / "report.html"))


def _train(arguments: list[str], device: str) -> None:
    """Train on two ranks, or on one if this machine has a single GPU."""
    import torch

    from reelrl.distributed.layout import torchrun_on_this_node

    has_one_gpu = device != "cpu" and torch.cuda.device_count() == 1
    _run(*([] if has_one_gpu else torchrun_on_this_node(RANKS)), "-m", "reelrl", "train", *arguments)


def _run(*arguments: str) -> None:
    """Run Python with these arguments. If that fails, it has said why, and the demo ends with its exit code."""
    with subprocess.Popen([sys.executable, *arguments]) as process:
        # The terminal sends Ctrl-C to the program too, which then saves a checkpoint.
        handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: process.terminate()}
        earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        code = process.wait()
    for number, handler in earlier.items():
        signal.signal(number, handler)
    if code:
        raise typer.Exit(code if code > 0 else 128 - code)
