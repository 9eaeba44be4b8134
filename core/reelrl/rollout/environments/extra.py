"""What has to be done before `openenv` is imported."""

import os
from importlib.util import find_spec

from reelrl.errors import InputError


def require_openenv() -> None:
    if not find_spec("openenv"):
        raise InputError("environments need openenv; in reelrl's source folder, run: pip install '.[openenv]'")
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")  # it imports Gradio, which would report its use
