"""The `reelrl data` commands check, show, import and convert data."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from reelrl.cli.options import Arguments, AsJson, prepare_libraries, print_json
from reelrl.output_lock import writing_in

if TYPE_CHECKING:
    from reelrl.checks.inspection import Inspection

app = typer.Typer(help="Check, look at, import and convert data.", no_args_is_help=True, rich_markup_mode=None)
Data = Annotated[
    str, typer.Argument(metavar="PATH", help="A Parquet, JSON or CSV file, a folder, a glob or a manifest.")
]
OneSplit = Annotated[Literal["train", "val"] | None, typer.Option(help="Only this split of a manifest or folder.")]
Model = Annotated[str | None, typer.Option(help="Also count tokens for this model: model.path.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Threads; by default one for each core, up to 16.")]


def _inspection(
    path: str, arguments: list[str] | None, model: str | None, split: Literal["train", "val"] | None
) -> "Inspection":
    from reelrl.checks.inspection import Inspection
    from reelrl.config import load_settings

    if (settings := load_settings([*(arguments or []), *[f"model.path={model}"] * bool(model)])).model.path:
        prepare_libraries()
    return Inspection(path, settings, split)


@app.command()
def check(
    path: Data,
    arguments: Arguments = None,
    model: Model = None,
    split: OneSplit = None,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Read every row and decode every image and video, and list each bad row.

    Example: reelrl data check train.jsonl model.path=Qwen/Qwen3-VL-2B-Instruct rollout.context=8192
    """
    from reelrl.cli.data_reports import print_findings
    from reelrl.cli.display import progress

    with progress() as show:
        found = _inspection(path, arguments, model, split).check(workers, show)
    print_json(vars(found)) if as_json else print_findings(found)
    raise typer.Exit(1 if found.problems else 0)


@app.command()
def show(
    path: Data,
    arguments: Arguments = None,
    row: Annotated[int, typer.Option(min=0, help="Row index from 0, across all files in order.")] = 0,
    pair: Annotated[int, typer.Option(min=0, help="Question index, for a row with several questions.")] = 0,
    save: Annotated[
        Path | None, typer.Option(help="Folder for the images and frames, as PNG.", file_okay=False)
    ] = None,
    model: Model = None,
    split: OneSplit = None,
    as_json: AsJson = False,
) -> None:
    """Show what the model will get for one row.

    Example: reelrl data show data --row 300 --save frames data.video.max_frames=4
    """
    from reelrl.cli.data_reports import print_question
    from reelrl.cli.display import progress

    with writing_in(save) if save else nullcontext(), progress():
        shown = _inspection(path, arguments, model, split).show(row, pair, save)
    print_json(shown) if as_json else print_question(shown)


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(help="A file, a folder, a glob, or a Hub data set as NAME[@SPLIT].")],
    out: Annotated[Path, typer.Option(help="Folder for the shards, videos and manifest.", file_okay=False)],
    arguments: Arguments = None,
    val: Annotated[str | None, typer.Option(help="The validation rows, if SOURCE does not hold them.")] = None,
    include: Annotated[str, typer.Option(help="For a Hub dataset, import only the files that match this glob.")] = "*",
    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit of a Hub dataset.")] = None,
    shard_mb: Annotated[float, typer.Option(min=0.1, help="Largest size of a shard.")] = 256,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out and list the rows that can't be read.")
    ] = False,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Write shards in verl's columns, their videos and a manifest. The same command again resumes.

    Example: reelrl data import train.json --val test.json --out my-data data.media_root=videos
    """
    from reelrl.cli.data_reports import print_import
    from reelrl.cli.display import progress
    from reelrl.cli.options import quiet_libraries
    from reelrl.config import load_settings
    from reelrl.data.import_sources import open_sources
    from reelrl.data.importing import Import

    settings = load_settings(arguments or []).data
    quiet_libraries()
    with writing_in(out), progress() as show:
        datasets = open_sources(source, val, settings, out, include, revision, show)
        report = Import(datasets, settings, out, round(shard_mb * 1e6), skip_bad).run(workers, show)
    print_json(report) if as_json else print_import(report, out)


@app.command("video-metadata")
def video_metadata(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A release's folder, or its data's.")],
    arguments: Arguments = None,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Find and probe each video, and write metadata and shards for this machine into data/local.

    Example: reelrl data video-metadata .
    """
    from reelrl.cli.data_reports import print_conversion
    from reelrl.cli.display import progress
    from reelrl.config import load_settings
    from reelrl.data.conversion import Conversion

    with progress() as show:
        report = Conversion(folder, load_settings(arguments or []).data).run(workers, show)
    print_json({"ok": report.ok} | vars(report)) if as_json else print_conversion(report)
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def sample(
    out: Annotated[Path, typer.Option(help="Folder for the shards, videos and manifest.", file_okay=False)],
    seed: Annotated[int, typer.Option(help="Random seed for the questions.")] = 0,
    val: Annotated[int, typer.Option(min=1, help="Validation questions for each modality.")] = 48,
) -> None:
    """Generate the sample of image and video questions, and in probe/ those that need the zoom tool.

    Example: reelrl data sample --out my-data --seed 1
    """
    from reelrl.data.manifest import MANIFEST
    from reelrl.data.probe import draw_probe
    from reelrl.data.sample import draw_sample

    with writing_in(out):
        shards = draw_sample(out, seed, val).shards
        draw_probe(out, seed, val)
    counts = {split: sum(shard.rows for shard in shards if shard.split == split) for split in ("train", "val")}
    print(f"{out / MANIFEST}: {counts['train']} training and {counts['val']} validation questions")
