"""`reelrl data ...`"""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Make data.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def sample(
    out: Annotated[Path, typer.Option(help="Folder for the shards, videos and manifest.", file_okay=False)],
    seed: Annotated[int, typer.Option(help="Decides every question.")] = 0,
    val: Annotated[int, typer.Option(min=1, help="Validation questions for each modality.")] = 48,
) -> None:
    """Draw the sample of image and video questions.

    Example: reelrl data sample --out my-data --seed 1
    """
    from reelrl.data.manifest import MANIFEST
    from reelrl.data.sample import draw_sample

    shards = draw_sample(out, seed, val).shards
    counts = {split: sum(shard.rows for shard in shards if shard.split == split) for split in ("train", "val")}
    print(f"{out / MANIFEST}: {counts['train']} training and {counts['val']} validation questions")
