"""Generate small media, rows and shards for tests."""

import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import wraps
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from reelrl.config import load_settings
from reelrl.config.schema import ColumnSettings
from reelrl.data.columns import Columns
from reelrl.data.locate import Locator
from reelrl.data.rows import RowReader
from reelrl.media import load_media
from reelrl.types import MediaOptions, MediaRef, Question

SMALL_MEDIA = ["data.image.max_pixels=16384", "data.video.max_pixels=4096", "data.video.max_frames=8"]


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def png(size, depth, colour_type, *chunks):
    """Build a PNG from (name, content) chunks, for variants that Pillow does not write."""
    chunks = [(b"IHDR", struct.pack(">IIBB3x", *size, depth, colour_type)), *chunks, (b"IEND", b"")]
    packed = (len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4) for name, data in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(packed)


def on_own_thread(encode):
    """Run an encoder on a throwaway thread, so that it can't change how the test process is scheduled.

    As root, SVT-AV1 switches the calling thread to SCHED_FIFO, which child processes inherit. A worker that spins is
    then never preempted, so it starves its own watchdog thread and everything else on that core.
    """

    @wraps(encode)
    def run(*args, **kwargs):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(encode, *args, **kwargs).result()

    return run


@on_own_thread
def write_video(path, frames, times, codec="libx264", rotation=0, container_options=None, **options):
    """Write a video that shows each frame from its time, in seconds."""
    with av.open(str(path), "w", container_options=container_options or {}) as container:
        stream = container.add_stream(codec, 30, options)
        stream.width, stream.height = frames[0].size
        stream.time_base = stream.codec_context.time_base = Fraction(1, 3000)
        if rotation:
            stream.set_display_rotation(rotation)
        for image, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = round(time * 3000), Fraction(1, 3000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def clock_frames(times, size=(64, 64)):
    """Return frames whose grey level encodes their time, which `time_shown` reads back."""
    return [Image.new("RGB", size, (20 + round(20 * time),) * 3) for time in times]


def time_shown(frame):
    return (np.asarray(frame).mean() - 20) / 20


def noise_video(path, count, size=(64, 64)):
    return write_video(path, [noise(*size, seed) for seed in range(count)], [i / 2 for i in range(count)])


def row(text, images=(), videos=(), answer="a", source="test", **extra):
    return {
        "prompt": [{"role": "user", "content": text}] if isinstance(text, str) else text,
        "images": [{"bytes": encoded(image)} if isinstance(image, Image.Image) else image for image in images],
        "videos": [{"video": str(video)} if isinstance(video, Path) else video for video in videos],
        "data_source": source,
        "reward_model": {"ground_truth": answer},
        "extra_info": extra or None,
    }


def question(*args, **kwargs):
    reader = RowReader(Columns(ColumnSettings()), Locator(Path()))
    return reader.questions(row(*args, **kwargs), "q", "test.parquet row 7")[0]


def load_medium(kind, source, *settings, **options):
    """Decode a path, bytes or a list of frames, under `key=value` settings and a row's options."""
    ref = MediaRef(kind, tuple(source) if isinstance(source, list) else source, MediaOptions(**options))
    asked = Question("q", "test", (), (ref,), None, origin="test.parquet row 7")
    return load_media(asked, load_settings(settings).data)[0]


def write_rows(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def mixed_rows(folder, count=12):
    """Return text, image and video rows in turn, of different lengths."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for i in range(count):
        text, kind = f"Question {i}" + "?" * i, ("text", "image", "video")[i % 3]
        images = [noise(64 + 32 * (i % 2), 64, i)] if kind == "image" else []
        videos = [{"video": noise_video(folder / f"{i}.mp4", 4 + 2 * (i % 2)).name}] if kind == "video" else []
        rows.append(row(text if kind == "text" else f"<{kind}>{text}", images, videos, source=kind, id=f"q{i}"))
    return rows


def cut_video(path, frames, times, share=0.7, **options):
    """Write an MP4 that is truncated like a broken download. Its index, at the start, still lists every frame."""
    write_video(path, frames, times, container_options={"movflags": "faststart"}, **options)
    content = path.read_bytes()
    start = content.index(b"mdat")
    path.write_bytes(content[: start + int((len(content) - start) * share)])
    return path
