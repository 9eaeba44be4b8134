"""This script runs one call of the python tool, inside the sandbox. It can't import reelrl.

Standard input has the request as JSON. All text goes to standard error. Standard output gets one byte when the model's
code is about to start, and then each shown image: its width and height, and its RGB bytes.
"""

import ast
import json
import linecache
import os
import random
import struct
import sys
import traceback
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

HEADER = struct.Struct("<II")
FILE_NAME = "<code>"
_TURNS = {90: Image.Transpose.ROTATE_90, 180: Image.Transpose.ROTATE_180, 270: Image.Transpose.ROTATE_270}


def read_frames(video: str, start: float = 0.0, end: float | None = None) -> Iterator[tuple[float, Image.Image]]:
    """Yield the time and the upright image of each frame from `start` to `end` seconds."""
    import av  # it is slow to import, and most calls read no video

    with av.open(video) as file:
        stream = file.streams.video[0]
        # A file that reelrl wrote has the times that the model was shown. Any other counts from its first frame.
        origin = 0.0 if file.metadata.get("title") == "reelrl" else next(file.decode(stream)).time
        file.seek(int((origin + max(0.0, start)) * av.time_base))
        for frame in file.decode(stream):
            time = round(frame.time - origin, 6)
            if end is not None and time > end:
                return
            if time >= start:
                image, turn = frame.to_image(), _TURNS.get(frame.rotation % 360)
                yield time, image if turn is None else image.transpose(turn)


class Screen:
    """The Screen sends the images that the code shows to the host."""

    def __init__(self, host: BinaryIO, max_images: int) -> None:
        self._host, self._max_images, self._count = host, max_images, 0

    def show(self, image: Any) -> None:
        """Show a Pillow image, an array of pixels or an image file. What is transparent becomes white."""
        if self._count == self._max_images:
            raise ValueError(f"one call can show at most {self._max_images} images")
        if not isinstance(image, Image.Image):
            image = Image.fromarray(image) if isinstance(image, np.ndarray) else Image.open(image)
        if not (image.width and image.height):
            raise ValueError(f"the image has no pixels: it is {image.width}x{image.height}")
        rgb = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
        self._host.write(HEADER.pack(*rgb.size) + rgb.tobytes())
        self._host.flush()
        self._count += 1


def run_cell(code: str, names: dict[str, Any], screen: Screen) -> None:
    """Run code as a notebook does: if it ends in an expression, print or show its value."""
    linecache.cache[FILE_NAME] = (len(code), None, code.splitlines(keepends=True), FILE_NAME)
    tree = ast.parse(code, FILE_NAME)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, FILE_NAME, "exec"), names)
    if isinstance(last, ast.Expr):
        if isinstance(value := eval(compile(ast.Expression(last.value), FILE_NAME, "eval"), names), Image.Image):
            screen.show(value)
        elif value is not None:
            print(repr(value))


def main() -> None:
    """Give the code its names and run it. An exception is printed with only the code's own lines."""
    request, host = json.load(sys.stdin), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    screen = Screen(host, request["max_images"])
    Image.MAX_IMAGE_PIXELS = None  # the sandbox limits memory
    Image.Image.show = lambda image, title=None: screen.show(image)  # type: ignore[assignment]
    random.seed(0)
    np.random.seed(0)
    names = {"__name__": "__main__", "np": np, "Image": Image, "show": screen.show, "read_frames": read_frames}
    names |= {"images": [Image.open(path) for path in request["images"]], "videos": request["videos"]}
    host.write(b"\n")
    host.flush()
    try:
        run_cell(request["code"], names, screen)
    except Exception as error:  # whatever the model's code raises is the call's result
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE_NAME]
        sys.exit("".join([*traceback.format_list(own[-3:]), *traceback.format_exception_only(error)]))


if __name__ == "__main__":
    main()
