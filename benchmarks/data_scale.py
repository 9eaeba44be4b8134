"""Time to the first batch, memory over an epoch, and the time of `data video-metadata`, at two sizes.

The smaller has a real release's shape: 367 image shards, 27 video shards, 5,384 questions and 1,445 MP4s. The larger
has ten times as many of each. The rows name the videos by their author's paths, and the files are in the page cache.
"""

import argparse
import io
import json
import os
import tempfile
import time
from pathlib import Path

from measure import run_python

IMAGE_SHARDS, VIDEO_SHARDS, IMAGE_ROWS, VIDEO_ROWS, VIDEOS = 367, 27, 3670, 1714, 1445
# What `reelrl train` does with the data before its first step, and then one pass over all the rows.
FIRST_BATCH = """
import json, resource, sys, time
from pathlib import Path
from reelrl.config import load_settings
from reelrl.media import load_media
from reelrl.checks.startup import checked_inputs

folder, started = Path(sys.argv[1]), float(sys.argv[2])
settings = load_settings([f"data.train={folder}", f"model.path={folder / 'model'}"])
with checked_inputs(settings, "train") as inputs:
    stream = inputs.data.order(settings)
    media = [load_media(question, settings.data) for question in stream.take(8)]
    found = {"seconds": time.time() - started, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}
    for _ in range(len(inputs.data.sets["train"]) // 8):
        stream.take(8)
(folder / "result").write_text(json.dumps(found))
"""


def build(root: Path, scale: int) -> None:
    import av
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    from PIL import Image

    from reelrl.data.manifest import FileEntry, Manifest, ShardEntry

    for folder in ("images", "videos", "model"):
        (root / folder).mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):  # looked for, and not loaded
        (root / "model" / name).touch()
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8))
    picture.resize((1024, 768), Image.Resampling.BICUBIC).save(jpeg := io.BytesIO(), "JPEG", quality=50)
    with av.open(clip := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", 10, {"crf": "35"})
        stream.width, stream.height = 320, 240
        for i in range(40):
            container.mux(stream.encode(av.VideoFrame.from_image(picture.rotate(i).resize((320, 240)))))
        container.mux(stream.encode())
    videos, shards = [f"videos/{i}.mp4" for i in range(VIDEOS * scale)], []
    for video in videos:
        (root / video).write_bytes(clip.getvalue())
    for kind, count, rows in (("image", IMAGE_SHARDS, IMAGE_ROWS), ("video", VIDEO_SHARDS, VIDEO_ROWS)):
        for i, numbers in enumerate(np.array_split(range(rows * scale), count * scale)):
            if kind == "image":
                media = [[{"bytes": jpeg.getvalue() + os.urandom(8)}] for _ in numbers]
            else:
                media = [[{"video": f"/mnt/author/{videos[n % len(videos)]}"}] for n in numbers]
            columns = {
                "prompt": [[{"role": "user", "content": f"<{kind}>Question {n}?"}] for n in numbers],
                f"{kind}s": media,
                "reward_model": [{"ground_truth": "A"}] * len(numbers),
            }
            pq.write_table(pa.table(columns), root / (path := f"{kind}s/{i}.parquet"), compression="none")
            shards.append(ShardEntry.describe(root, path, split="train", source=kind, rows=len(numbers)))
    Manifest(shards=shards, videos=[FileEntry.describe(root, video) for video in videos]).write(root / "manifest.json")


def measure(root: Path, scale: int) -> str:
    run_python(__file__, "--build", str(root), "--scales", str(scale))
    size = sum(path.stat().st_size for path in root.rglob("*")) / 1e9
    epoch_peak = run_python("-c", FIRST_BATCH, str(root), str(time.time()))
    first = json.loads((root / "result").read_text())
    started = time.perf_counter()
    peak = run_python("-m", "reelrl", "data", "video-metadata", str(root))
    seconds = time.perf_counter() - started
    return (
        f"| {(IMAGE_ROWS + VIDEO_ROWS) * scale:,} | {VIDEOS * scale:,} | {size:.1f} GB | {first['seconds']:.1f} s | "
        f"{1000 * first['peak']:.0f} MB | {1000 * epoch_peak:.0f} MB | {seconds:.0f} s | "
        f"{1000 * seconds / VIDEOS / scale:.1f} ms | {1000 * peak:.0f} MB |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--build", type=Path, help="Only build the first scale's data, in this folder.")
    options = parser.parse_args()
    if options.build:
        build(options.build, options.scales[0])
    else:
        names = "questions|videos|size|first batch|peak then|peak after an epoch|conversion|for a video|its peak"
        print(f"| {names.replace('|', ' | ')} |\n" + "|---" * 9 + "|")
        for scale in options.scales:
            with tempfile.TemporaryDirectory() as folder:
                print(measure(Path(folder), scale), flush=True)
