"""What a model may call between its turns. Nothing here imports torch."""

from reelrl.envs.tools.tool import ToolContext, Tool
from reelrl.envs.tools.toolbox import Toolbox, open_tools

__all__ = ["ToolContext", "Tool", "Toolbox", "open_tools"]
