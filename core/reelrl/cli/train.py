"""The commands `train`, `sft`, `export` and `eval` train, export and evaluate a model."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from reelrl.cli.options import Arguments, AsJson, prepare_libraries

DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the resolved settings as JSON, and stop.")]


def train(
    arguments: Arguments = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Train with RL. The same command again resumes.

    Example: reelrl train commands/base.yaml train.steps=40 run.experiment=longer
    """
    _run("train", arguments, dry_run, as_json)


def sft(arguments: Arguments = None, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Train on the rows' assistant turns, or else on their ground truths. The same command again resumes.

    Example: reelrl sft commands/base.yaml commands/sft.yaml
    """
    _run("sft", arguments, dry_run, as_json)


def _run(job: Literal["train", "sft"], arguments: list[str] | None, dry_run: bool, as_json: bool) -> None:
    from reelrl.cli.display import is_main_process, progress
    from reelrl.cli.tables import print_run
    from reelrl.config import load_settings, masked_settings

    settings = load_settings(arguments or [])
    if dry_run:
        print(json.dumps(masked_settings(settings), indent=2, ensure_ascii=False))
        return
    prepare_libraries()
    from reelrl.jobs import launch

    with progress() as show:
        history = launch.train(settings, show, job)
    if not is_main_process():
        return
    if as_json:
        print(json.dumps({"run": str(settings.run.folder), **history[-1]}))
    else:
        print_run(history, settings.run.folder)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint's folder, or a run's for its newest.")],
    out: Annotated[Path, typer.Option(help="Folder for the model.")],
    model: Annotated[str | None, typer.Option(help="The model that the run started from, if it has moved.")] = None,
    adapter: Annotated[str | None, typer.Option(help="The adapter that the run started from, if it has moved.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, typer.Option(help="By default the starting model's dtype.")
    ] = None,
    shard_mb: Annotated[int, typer.Option(min=1, help="Largest size of a weights file.")] = 2000,
) -> None:
    """Write a plain transformers folder, load it again, and check it against the trained model.

    Example: reelrl export runs/reelrl/sft --out checkpoints/sft
    """
    prepare_libraries()
    from reelrl.jobs.export import export
    from reelrl.output_lock import replacing

    with replacing(out):
        record = export(checkpoint, out, model, dtype, shard_mb * 10**6, adapter)
    print(
        f"Exported step {record['step']} to {out} in {record['dtype']}. Loaded again, its log-probs are within "
        f"{record['logprob_gap']:.1g} of the trained model's."
    )


def evaluate(arguments: Arguments = None, as_json: AsJson = False) -> None:
    """Score a run's newest checkpoint, or a model, on data.val.

    Example: reelrl eval runs/reelrl/demo eval.samples=4 eval.temperature=0.6
    """
    from reelrl.cli.display import is_main_process, progress
    from reelrl.cli.tables import print_accuracy
    from reelrl.config import load_settings

    settings = load_settings(arguments or [])
    prepare_libraries()
    from reelrl.jobs import launch

    with progress() as show:
        metrics, path = launch.evaluate(settings, show)
    if not is_main_process():
        return
    if as_json:
        print(json.dumps({**metrics, "trajectories": str(path)}))
    else:
        print_accuracy([metrics])
        print(f"Each question's replies are in {path}")
