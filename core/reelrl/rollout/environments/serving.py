"""The `app.py` of such a folder imports `packaged` from here."""

from reelrl.envs.openenv.serving import packaged

__all__ = ["packaged"]
