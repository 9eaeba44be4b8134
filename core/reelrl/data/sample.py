"""Generate the sample data set: coloured shapes, as images and as MP4s.

Every image and video shows all four colours, and each wording has each answer equally often. So neither the text nor
the colours present give the answer away: an image question needs position, and a video question needs time.
"""

import io
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import pyarrow as pa
from PIL import Image, ImageDraw

from reelrl.data.manifest import MANIFEST, FileEntry, Manifest, ShardEntry, Split
from reelrl.data.tables.parquet import open_parquet
from reelrl.data.writing import write_shard
from reelrl.errors import InputError
from reelrl.files import atomic
from reelrl.types import KINDS, derive_seed

COLORS = {"red": (220, 30, 30), "green": (30, 160, 60), "blue": (30, 70, 220), "yellow": (245, 210, 20)}
IN_CHINESE = ["红", "绿", "蓝", "黄"]
SHAPES = ("circle", "square", "triangle")
SIDE = 256
FPS = 8  # each colour shows for one second
TRAIN_ROWS = 192  # for images, and again for videos
SHARD_ROWS = 96
CHINESE_EVERY = 12  # one group of four rows in this many is in Chinese

_ONE_WORD = "Answer with one word."
# The demo model reads almost no Chinese, so those questions say in English what form the answer takes.
_PROMPTS = {
    ("image", "en"): f"<image>What color is the shape in the bottom right corner? {_ONE_WORD}",
    ("image", "zh"): f"<image>右下角的图形是什么颜色？ Which color? {_ONE_WORD}",
    ("video", "en"): f"<video>What color is the shape at the end of the video? {_ONE_WORD}",
    ("video", "zh"): f"<video>视频结束时，图形是什么颜色？ Which color? {_ONE_WORD}",
}
_TEXT = pa.string()
_EXTRA = [(name, _TEXT) for name in ("id", "split", "language")] + [("index", pa.int64())]
SCHEMA = pa.schema(
    {
        "prompt": pa.list_(pa.struct({"role": _TEXT, "content": _TEXT})),
        "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": _TEXT})),
        "videos": pa.list_(pa.struct({"video": _TEXT})),
        "data_source": _TEXT,
        "reward_model": pa.struct({"style": _TEXT, "ground_truth": _TEXT}),
        "extra_info": pa.struct([*_EXTRA, ("options", pa.list_(_TEXT)), ("option_aliases", pa.list_(_TEXT))]),
    }
)


@dataclass(frozen=True)
class SampleCase:
    """A SampleCase holds the random choices that define one sample question."""

    kind: str
    split: Split
    index: int
    language: str
    colors: list[str]  # in reading order, or in time; the answer is the last
    rng: random.Random

    @property
    def id(self) -> str:
        return f"{self.split}-{self.kind}-{self.index:05d}"


def draw_sample(out: Path, seed: int = 0, val: int = 48) -> Manifest:
    """Write the sample under `out`, with the manifest last. A row depends only on the seed, its split and its index."""
    clear_sample_dir(out)
    manifest = Manifest(shards=[])
    sizes: dict[Split, int] = {"train": TRAIN_ROWS, "val": val}
    for kind in KINDS:
        for split, count in sizes.items():
            for start in range(0, count, SHARD_ROWS):
                cases = (
                    sample_case(seed, kind, split, index) for index in range(start, min(count, start + SHARD_ROWS))
                )
                rows = [_row(case, out) for case in cases]
                path = f"{kind}s/{split}-{start // SHARD_ROWS:05d}.parquet"
                write_shard(out / path, rows, SCHEMA)
                fields = {"split": split, "source": f"shapes/{kind}", "rows": len(rows)}
                manifest.shards.append(ShardEntry.describe(out, path, **fields))
                manifest.videos += [FileEntry.describe(out, video["video"]) for row in rows for video in row["videos"]]
    manifest.write(out / MANIFEST)
    return manifest


def clear_sample_dir(out: Path) -> None:
    """Delete an earlier sample in `out`. Raise InputError if the folder holds any other data."""
    if (out / MANIFEST).exists():
        earlier = Manifest.read(out / MANIFEST)
        if any(not shard.source.startswith("shapes/") for shard in earlier.shards):
            raise InputError(f"{out} already holds another data set; choose a new folder")
        for entry in (*earlier.shards, *earlier.videos):
            (out / entry.path).unlink(missing_ok=True)
        (out / MANIFEST).unlink()
    for path in (path for kind in ("images", "videos") for path in out.glob(f"{kind}/*.parquet")):
        if not _is_sample_shard(path):
            raise InputError(f"{out} already holds other shards, such as {path}; choose a new folder")


def _is_sample_shard(path: Path) -> bool:
    """Return whether a shard belongs to the sample. An interrupted run leaves shards without a manifest."""
    with open_parquet(path) as file:
        sources = file.read(["data_source"]).to_pydict().get("data_source", [None])
    return all(str(source).startswith("shapes/") for source in sources)


def sample_case(seed: int, kind: str, split: Split, index: int) -> SampleCase:
    """Choose the colours and language of one question. Each group of four rows has every answer once."""
    group, offset = divmod(index, len(COLORS))
    answer = random.Random(derive_seed(seed, kind, split, "answers", group)).sample(list(COLORS), len(COLORS))[offset]
    rng = random.Random(derive_seed(seed, kind, split, index))
    others = rng.sample([color for color in COLORS if color != answer], len(COLORS) - 1)
    return SampleCase(kind, split, index, "zh" if group % CHINESE_EVERY == 1 else "en", [*others, answer], rng)


def _row(case: SampleCase, out: Path) -> dict[str, Any]:
    images, videos = [], []
    if case.kind == "image":
        _draw_image(case).save(encoded := io.BytesIO(), "PNG", optimize=True)
        images.append({"bytes": encoded.getvalue(), "path": None})
    else:
        videos.append({"video": f"videos/mp4/{case.id}.mp4"})
        _write_mp4(out / videos[0]["video"], _draw_frames(case))
    return sample_row(case, [{"role": "user", "content": _PROMPTS[case.kind, case.language]}], images, videos)


def sample_row(
    case: SampleCase, prompt: list[Any], images: Sequence[Any] = (), videos: Sequence[Any] = ()
) -> dict[str, Any]:
    """Build the row for a case, in verl's columns."""
    return {
        "prompt": prompt,
        "images": list(images),
        "videos": list(videos),
        "data_source": f"shapes/{case.kind}",
        "reward_model": {"style": "rule", "ground_truth": case.colors[-1]},
        "extra_info": {
            "id": case.id,
            "split": case.split,
            "language": case.language,
            "index": case.index,
            "options": list(COLORS),
            "option_aliases": IN_CHINESE,
        },
    }


def _draw_image(case: SampleCase) -> Image.Image:
    """Draw an image with a shape in each corner."""
    image, rng = Image.new("RGB", (SIDE, SIDE), "white"), case.rng
    for color, (x, y) in zip(case.colors, ((64, 64), (192, 64), (64, 192), (192, 192)), strict=True):
        draw_shape(
            image, rng.choice(SHAPES), color, x + rng.randint(-10, 10), y + rng.randint(-10, 10), rng.randint(36, 50)
        )
    return image


def _draw_frames(case: SampleCase) -> Iterator[Image.Image]:
    """Yield the frames of one moving shape that takes each colour in turn."""
    shape, radius = case.rng.choice(SHAPES), case.rng.randint(55, 80)
    x, y, end_x, end_y = (case.rng.randint(90, 166) for _ in range(4))
    count = FPS * len(case.colors)
    for i in range(count):
        frame = Image.new("RGB", (SIDE, SIDE), "white")
        draw_shape(
            frame, shape, case.colors[i // FPS], x + (end_x - x) * i // count, y + (end_y - y) * i // count, radius
        )
        yield frame


def draw_shape(image: Image.Image, shape: str, color: str, x: int, y: int, radius: int) -> None:
    """Draw a filled circle, square or triangle centred on (x, y)."""
    pen, box = ImageDraw.Draw(image), (x - radius, y - radius, x + radius, y + radius)
    if shape == "triangle":
        pen.polygon([(x, box[1]), (box[0], box[3]), (box[2], box[3])], COLORS[color])
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, COLORS[color])


def _write_mp4(path: Path, frames: Iterator[Image.Image]) -> None:
    with atomic(path) as scratch, av.open(str(scratch), "w", format="mp4") as container:
        # One thread, because x264's output depends on their number.
        stream = container.add_stream("libx264", FPS, {"crf": "30", "preset": "veryfast", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = SIDE, SIDE, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
