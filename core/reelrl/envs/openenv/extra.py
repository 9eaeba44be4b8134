"""Prepare the import of `openenv`, which is an optional dependency."""

import os

from reelrl.errors import require_extra


def require_openenv() -> None:
    """Raise InputError if the `openenv` extra is missing, and switch off its usage reporting."""
    require_extra("openenv", "an environment", "openenv")
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")  # it imports Gradio, which would report its use
