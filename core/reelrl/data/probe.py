"""Generate the visual probe: questions about a detail that is only visible after zooming, and SFT traces that zoom."""

import io
import json
from pathlib import Path
from typing import Any

from PIL import Image

from reelrl.data.manifest import MANIFEST, Manifest, ShardEntry, Split
from reelrl.data.sample import COLORS, SCHEMA, SHAPES, clear_sample_dir, draw_shape, sample_case, sample_row
from reelrl.data.writing import write_shard

QUESTIONS, TRACES = "probe", "probe-traces"  # subfolders of the sample, each with its own manifest
SIDE, PATCH = 2000, 200
TRAIN_ROWS = 96
CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}


def draw_probe(sample: Path, seed: int = 0, val: int = 48) -> None:
    """Write the probe's questions and its SFT traces as two data sets under `sample`."""
    sets: dict[str, dict[Split, int]] = {QUESTIONS: {"train": TRAIN_ROWS, "val": val}, TRACES: {"train": TRAIN_ROWS}}
    for name, sizes in sets.items():
        clear_sample_dir(out := sample / name)
        manifest = Manifest(shards=[])
        for split, count in sizes.items():
            path = f"images/{split}-00000.parquet"
            write_shard(out / path, [_row(name, seed, split, index) for index in range(count)], SCHEMA)
            manifest.shards.append(ShardEntry.describe(out, path, split=split, source=f"shapes/{name}", rows=count))
        manifest.write(out / MANIFEST)


def _row(name: str, seed: int, split: Split, index: int) -> dict[str, Any]:
    """Build a row whose image has a tiny shape in each corner. Each group of four rows asks about one corner."""
    case = sample_case(seed, name, split, index)
    asked = list(CORNERS)[index // len(COLORS) % len(CORNERS)]
    image = Image.new("P", (SIDE, SIDE), "white")
    for corner, color in zip([*(other for other in CORNERS if other != asked), asked], case.colors, strict=True):
        x, y = (side * (SIDE - PATCH) + case.rng.randint(50, PATCH - 50) for side in CORNERS[corner])
        draw_shape(image, case.rng.choice(SHAPES), color, x, y, case.rng.randint(7, 10))
    messages = [("user", f"<image>What color is the tiny shape in the {asked} corner? Answer with one word.")]
    images = [image]
    if name == TRACES:
        left, top = (side * (SIDE - PATCH) for side in CORNERS[asked])
        box = left, top, left + PATCH, top + PATCH
        call = json.dumps({"bbox_2d": [edge / SIDE for edge in box], "source": "original_image"})
        messages += [("assistant", f"<grounding>{call}</grounding>"), ("tool", "<image>")]
        images.append(image.crop(box))
    prompt = [{"role": role, "content": content} for role, content in messages]
    row = sample_row(case, prompt, images=list(map(_png, images)))
    row["extra_info"]["language"] = "en"
    return row


def _png(image: Image.Image) -> dict[str, Any]:
    image.save(encoded := io.BytesIO(), "PNG")
    return {"bytes": encoded.getvalue(), "path": None}
