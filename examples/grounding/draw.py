"""Draw pictures of one shape each, and write them with their boxes as `train.jsonl` and `val.jsonl`."""

import argparse
import json
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 100
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
SHAPES = ("rectangle", "ellipse")
# A shape lies towards one of the four corners, and each of its edges varies by 10 pixels.
EXTENTS = [*product(range(10, 20), range(40, 50)), *product(range(50, 60), range(80, 90))]
BOXES = [[left, top, right, bottom] for (left, right), (top, bottom) in product(EXTENTS, EXTENTS)]


def write_split(folder: Path, split: str, boxes: list[list[int]], rng: random.Random) -> None:
    """Draw a picture for each box. A row's ground truth is in its picture's own pixels."""
    rows = []
    for number, box in enumerate(boxes):
        colour, shape, name = rng.choice(COLOURS), rng.choice(SHAPES), f"images/{split}-{number}.png"
        picture = Image.new("RGB", (SIDE, SIDE), "white")
        getattr(ImageDraw.Draw(picture), shape)((box[0], box[1], box[2] - 1, box[3] - 1), fill=colour)
        picture.save(folder / name)
        rows.append({"data_source": "shapes", "image": name, "question": "Box the shape.", "answer": json.dumps(box)})
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=160, help="the number of training rows")
    parser.add_argument("--val", type=int, default=200, help="the number of held-out rows")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    (options.folder / "images").mkdir(parents=True, exist_ok=True)
    rng = random.Random(options.seed)
    boxes = rng.sample(BOXES, options.train + options.val)  # no held-out box is ever trained on
    write_split(options.folder, "train", boxes[: options.train], rng)
    write_split(options.folder, "val", boxes[options.train :], rng)


if __name__ == "__main__":
    main()
