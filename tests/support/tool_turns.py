"""Run tool calls as the turns of one episode, without a model."""

import json

from reelrl.config import load_settings
from reelrl.envs.tools import Toolbox, ToolContext, open_tools
from reelrl.media import load_media


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def run_turns(replies, *arguments, asked):
    """The result of each reply, as turns of one episode. The model sees an image at a quarter of its size."""
    settings = load_settings(["rollout.max_turns=9", *arguments])
    images = [medium for medium in load_media(asked, settings.data) if medium.kind == "image"]
    context = ToolContext(asked, images, lambda medium: tuple(side // 4 for side in medium.frames[0].size))
    found = []
    with open_tools(settings) as tools:
        toolbox = Toolbox(tools, "", settings)
        for turn, reply in enumerate(replies):
            found.append(toolbox.run(context, toolbox.format.find(reply), turn))
            context.add_returned(found[-1].observation.media)
    return found
