"""What a model may call between its turns. Nothing here imports torch."""

from reelrl.envs.tools.tool import Scene, Tool
from reelrl.envs.tools.toolbox import Toolbox, ToolWorld, open_tools

__all__ = ["Scene", "Tool", "ToolWorld", "Toolbox", "open_tools"]
