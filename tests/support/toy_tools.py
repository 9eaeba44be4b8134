"""Users' tools, good and bad."""

import os
import time

from PIL import Image


def rotate(angle: int, images, label: str = ""):
    """Turn the first image."""
    return [f"{label}{angle}", images[0].rotate(angle, expand=True)]


async def echo(text: str, loud: bool = False, extra_info=None):
    return {"text": text, "loud": loud, "extra": extra_info}


def flicker():
    return {"frames": [Image.new("L", (32, 32), shade) for shade in (200, 0)], "timestamps": [2, 1]}


def misbehave(how: str):
    if how == "hang":
        time.sleep(1000)
    if how == "die":
        os._exit(3)
    if how == "timeless":
        return {"frames": [Image.new("L", (4, 4))], "timestamps": [float("nan")]}
    return Image.new("RGB", (0, 4)) if how == "empty" else {}[how]


def untyped(picture: Image.Image):
    return picture
