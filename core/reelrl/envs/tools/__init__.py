"""Tools are functions that a model may call between its turns. Nothing here imports torch."""

from reelrl.envs.tools.tool import Tool, ToolContext
from reelrl.envs.tools.toolbox import Toolbox, open_tools

__all__ = ["Tool", "ToolContext", "Toolbox", "open_tools"]
