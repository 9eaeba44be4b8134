"""What a model may call between its turns. Nothing here imports torch."""

from reelrl.rollout.tools.tool import Scene, Tool
from reelrl.rollout.tools.toolbox import Result, Toolbox, open_tools

__all__ = ["Result", "Scene", "Tool", "Toolbox", "open_tools"]
