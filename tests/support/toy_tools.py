"""Users' tools, good and bad."""

import os
import random
import threading
import time
from pathlib import Path

from PIL import Image


def rotate(angle: int, images, label: str = ""):
    """Turn the first image."""
    return [f"{label}{angle}", images[0].rotate(angle, expand=True)]


async def echo(text: str, loud: bool = False, extra_info=None):
    return {"text": text, "loud": loud, "extra": extra_info}


class Notebook(list):
    pass


def note(state: str, episode_state):
    """Write a word down. The model fills in `state`, which is an ordinary parameter."""
    notes = episode_state.setdefault("notes", Notebook())
    notes.append(threading.Lock() if state == "lock" else state)
    assert state != "raise"
    return len(notes)


def recall(episode_state):
    return " ".join(episode_state["notes"])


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


def wait_at(gate):
    """Block the first caller, in any process, until the file `open` is in this folder. Returns whether it blocked."""
    try:
        Path(gate, "taken").touch(exist_ok=False)
    except FileExistsError:
        return False
    while not Path(gate, "open").exists():
        time.sleep(0.01)
    return True


def crop_video(start_time: float, end_time: float, extra_info):
    """The `+tools` models call this name. It waits at the row's gate, or else sleeps for an unseeded time."""
    if "gate" in extra_info:
        return "blocked" if wait_at(extra_info["gate"]) else "passed"
    time.sleep(random.SystemRandom().uniform(0, 0.1))
    return "." * round(10 * end_time)


def slow_reward(solution_str, extra_info):
    """Gives 1 to the call that waited at the row's gate. Without a gate, it sleeps for an unseeded time."""
    if "gate" in extra_info:
        return float(wait_at(extra_info["gate"]))
    time.sleep(random.SystemRandom().uniform(0, 0.05))
    return len(solution_str) % 7 / 7


def untyped(picture: Image.Image):
    return picture
