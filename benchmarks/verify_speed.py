"""Time `reelrl release verify` beside `sha256sum -c` and bare hashlib, with the files in the page cache.

The folder has a real release's shape: 8 archives, 367 image shards, 27 video shards that name 1,445 MP4s, and an
export in 11 files. It is then made again with ten times the files in the same bytes.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from measure import run_python

ONE_THREAD = """
import hashlib, os, sys
os.chdir(sys.argv[1])
for line in open("SHA256SUMS"):
    with open(line[66:-1], "rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == line[:64]
"""
ALL_CORES = """
import hashlib, os, sys
from concurrent.futures import ThreadPoolExecutor
os.chdir(sys.argv[1])
def check(line):
    with open(line[66:-1], "rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == line[:64]
list(ThreadPoolExecutor(len(os.sched_getaffinity(0))).map(check, open("SHA256SUMS")))
"""
SHARES = {"archives": 0.15, "image shards": 0.35, "videos": 0.2, "weights": 0.3}  # of the bytes


def build(root: Path, size: int, scale: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from reelrl.data.manifest import FileEntry, Manifest, ShardEntry
    from reelrl.release.listing import Listing, describe, write_manifests

    def content(kind: str, count: int) -> bytes:
        return os.urandom(int(size * SHARES[kind] / count))

    for folder in ("data/images", "data/videos", "checkpoints/sft"):
        (root / folder).mkdir(parents=True)
    for i in range(count := 8 * scale):
        (root / f"archive-{i}.tar").write_bytes(content("archives", count))
    weights = {}
    for i in range(count := 11 * scale):
        data, name = content("weights", count), f"model-{i + 1:05d}-of-{count:05d}.safetensors"
        header = json.dumps({f"w{i}": {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}).encode()
        (root / "checkpoints/sft" / name).write_bytes(len(header).to_bytes(8, "little") + header + data)
        weights[f"w{i}"] = name
    (root / "checkpoints/sft/model.safetensors.index.json").write_text(json.dumps({"weight_map": weights}))
    videos, shards = [f"videos/{i}.mp4" for i in range(1445 * scale)], []
    for video in videos:
        (root / "data" / video).write_bytes(content("videos", len(videos)))
    for kind, count in (("image", 367 * scale), ("video", 27 * scale)):
        for i in range(count):
            if kind == "image":
                media = [[{"bytes": content("image shards", 8 * count)}] for _ in range(8)]
            else:
                media = [[{"video": videos[(200 * i + row) % len(videos)]}] for row in range(200)]
            path = f"{kind}s/{i}.parquet"
            pq.write_table(pa.table({"prompt": ["?"] * len(media), f"{kind}s": media}), root / "data" / path)
            shards.append(ShardEntry.describe(root / "data", path, split="train", source=kind, rows=len(media)))
    Manifest(shards=shards, videos=[FileEntry.describe(root / "data", v) for v in videos]).write(
        root / "data/manifest.json"
    )
    paths = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
    write_manifests(root, Listing(payload=["data", "checkpoints"], files=describe(root, paths)))
    os.sync()


def timed(call: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def measure(root: Path) -> str:
    peak = run_python("-m", "reelrl", "release", "verify", str(root))
    ours = timed(lambda: run_python("-m", "reelrl", "release", "verify", str(root)), 3)
    thread = timed(lambda: run_python("-c", ONE_THREAD, str(root)), 3)
    threads = timed(lambda: run_python("-c", ALL_CORES, str(root)), 3)
    coreutils = timed(lambda: subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=root, check=True), 1)
    files = len((root / "SHA256SUMS").read_bytes().splitlines())
    others = " | ".join(f"{seconds:.1f} s ({seconds / ours:.2f}×)" for seconds in (coreutils, thread, threads))
    return f"| {files:,} | {ours:.1f} s | {peak * 1000:.0f} MB | {others} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=4)
    size = int(parser.parse_args().gb * 1e9)
    print(
        "| files | reelrl | its peak memory | `sha256sum -c` | one hashlib thread | on all cores |\n" + "|---" * 6 + "|"
    )
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own: a child's peak memory starts from its parent's.
            call = f"build(Path({folder!r}), {size}, {scale})"
            run_python(
                "-c", f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from verify_speed import *; {call}"
            )
            print(measure(Path(folder)), flush=True)
