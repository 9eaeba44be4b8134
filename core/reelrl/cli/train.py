"""`reelrl demo`, `reelrl train` and `reelrl eval`."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from reelrl.errors import InputError

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG.yaml ...] [key=value ...]", help="Settings; later ones win.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
BASE_SETTINGS = Path(__file__).parents[1] / "config" / "base.yaml"
TRAIN_EXTRA = ("torch", "torchvision", "transformers", "peft", "num2words", "math_verify", "httpx")


def demo(
    arguments: Arguments = None,
    out: Annotated[Path, typer.Option(help="Folder for the run and its data.", file_okay=False)] = Path("runs/demo"),
) -> None:
    """Train SmolVLM2-256M on the sample, and compare before and after.

    Example: reelrl demo --out my-demo
    """
    from reelrl.cli.display import note
    from reelrl.config import load_settings
    from reelrl.data.manifest import MANIFEST
    from reelrl.data.sample import draw_sample

    manifest = out / "data" / MANIFEST
    arguments = [
        str(BASE_SETTINGS),
        f"data.train={manifest}",
        f"data.val={manifest}",
        f"run.dir={out}",
        *(arguments or []),
    ]
    load_settings(arguments)
    _prepare_libraries()
    if not manifest.exists():
        note(f"drawing the sample in {manifest.parent}")
        draw_sample(manifest.parent)
    train(arguments)


def train(
    arguments: Arguments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the resolved settings as JSON, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train with RL. The same command again resumes.

    Example: reelrl train commands/base.yaml train.steps=40 run.experiment=longer
    """
    from reelrl.cli.display import print_run, progress
    from reelrl.config import load_settings

    settings = load_settings(arguments or [])
    if dry_run:
        print(json.dumps(settings.model_dump(mode="json"), indent=2, ensure_ascii=False))
        return
    _prepare_libraries()
    from reelrl.train import jobs

    with progress() as show:
        history = jobs.train(settings, show)
    if as_json:
        print(json.dumps({"run": str(settings.run.folder), **history[-1]}))
    else:
        print_run(history, settings.run.folder)


def evaluate(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Score a run's newest checkpoint, or a model, on data.val.

    Example: reelrl eval runs/demo/config.yaml eval.samples=4 eval.temperature=0.6
    """
    from reelrl.cli.display import print_accuracy, progress
    from reelrl.config import load_settings

    settings = load_settings(arguments or [])
    _prepare_libraries()
    from reelrl.train import jobs

    with progress() as show:
        metrics, path = jobs.evaluate(settings, show)
    if as_json:
        print(json.dumps({**metrics, "trajectories": str(path)}))
    else:
        print_accuracy([metrics])
        print(f"Each question's replies are in {path}")


def _prepare_libraries() -> None:
    if missing := [name for name in TRAIN_EXTRA if find_spec(name) is None]:
        raise InputError(f"training needs {missing[0]}; in reelrl's source folder, run: pip install '.[train]'")
    # Their notices and bars would break into ours. Both can be turned back on from the environment.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or torch faults each large CPU tensor in 4 KiB at a time
