"""Time sampling 32 frames of a 720p H.264 file beside decord, on a 20-second file and a 10-minute one.

Both readers open the file, give the same frames at the same size, and may use every core. decord is handed the
frame numbers. The long file is the short one's packets, repeated.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import av
import numpy as np
from PIL import Image

from reelrl.config.schema import DataSettings
from reelrl.media import load_media
from reelrl.types import MediaOptions, MediaRef, Medium, Question

WIDTH, HEIGHT, FPS, SHORT_S, FRAMES = 1280, 720, 30, 20, 32


def texture(width: int, height: int, seed: int) -> np.ndarray:
    """Noise at several scales, like the detail in a landscape."""
    rng = np.random.default_rng(seed)
    layers = [rng.integers(0, 256, (height // cell, width // cell, 3), np.uint8) for cell in (64, 16, 4)]
    smooth = [Image.fromarray(layer).resize((width, height), Image.Resampling.BICUBIC) for layer in layers]
    return np.average(smooth, axis=0, weights=(4, 2, 1)).astype(np.uint8)


def encode(path: Path) -> None:
    """A pan with objects that cross it, under x264's defaults: a keyframe every 250 frames, up to 3 B-frames."""
    count = SHORT_S * FPS
    ground = texture(WIDTH + 3 * count, HEIGHT + count, 0)
    objects = [texture(192, 192, seed) for seed in range(1, 7)]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"colorspace": "bt709"}, width=WIDTH, height=HEIGHT)
        stream.thread_type = "FRAME"  # x264's default; PyAV's would cut each frame into slices
        for i in range(count):
            pixels = ground[i : i + HEIGHT, 3 * i : 3 * i + WIDTH].copy()
            for n, patch in enumerate(objects):
                x, y = (0.5 + 0.5 * np.sin([i / (40 + 9 * n) + n, i / (70 - 7 * n)])) * (WIDTH - 192, HEIGHT - 192)
                pixels[int(y) : int(y) + 192, int(x) : int(x) + 192] = patch
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def repeat(short: Path, path: Path, times: int) -> None:
    with av.open(str(path), "w") as output:
        for turn in range(times):
            with av.open(str(short)) as container:
                source = container.streams.video[0]
                stream = output.streams.video[0] if turn else output.add_stream_from_template(source)
                shift = round(turn * SHORT_S / source.time_base)
                for packet in container.demux(source):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)


def with_reelrl(path: Path) -> Medium:
    video = MediaRef("video", path, MediaOptions(nframes=FRAMES))
    return load_media(Question("benchmark", "benchmark", (), (video,), None), DataSettings())[0]


def with_decord(path: Path, indices: list[int], size: tuple[int, int]) -> np.ndarray:
    import decord

    return decord.VideoReader(str(path), width=size[0], height=size[1]).get_batch(indices).asnumpy()


def seconds(read: Callable[[], object]) -> float:
    start = time.perf_counter()
    read()
    return time.perf_counter() - start


def compare(path: Path, repeats: int) -> dict[str, float]:
    medium = with_reelrl(path)
    indices, size = [round(time * FPS) for time in medium.timestamps], medium.frames[0].size
    ours, theirs = partial(with_reelrl, path), partial(with_decord, path, indices, size)
    # The two scalers differ by about 3 levels in 255, and neighbouring frames by about 9.
    difference = np.abs(np.array(medium.frames, np.int16) - theirs()).mean(axis=(1, 2, 3)).max()
    if len(indices) != FRAMES or difference > 5:
        raise SystemExit(f"the readers gave different frames for {path.name}: {difference:.1f} levels apart")
    reelrl_s, decord_s = map(median, zip(*[(seconds(ours), seconds(theirs)) for _ in range(repeats)], strict=True))
    figures = {"reelrl_s": reelrl_s, "decord_s": decord_s, "speedup": decord_s / reelrl_s, "levels_apart": difference}
    return {name: round(float(value), 2) for name, value in (figures | {"MB": path.stat().st_size / 1e6}).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keep the two videos here, and use them again")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        short, long = folder / "20-seconds.mp4", folder / "10-minutes.mp4"
        if not long.exists():
            encode(short)
            repeat(short, long, 600 // SHORT_S)
        print(json.dumps({path.stem: compare(path, arguments.repeats) for path in (short, long)}, indent=1))


if __name__ == "__main__":
    main()
