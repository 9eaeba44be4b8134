"""What has to be done before `openenv` is imported."""

import os

from reelrl.errors import require_extra


def require_openenv() -> None:
    require_extra("openenv", "an environment", "openenv")
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")  # it imports Gradio, which would report its use
