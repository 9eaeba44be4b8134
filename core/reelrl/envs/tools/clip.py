"""The clip tool returns frames, with their timestamps, from a time range of the question's own video."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from reelrl.config import Settings
from reelrl.envs.tools.tool import (
    Tool,
    ToolContext,
    ToolError,
    ToolOutput,
    UnreadableMedia,
    finite_number,
    optional_index,
)
from reelrl.errors import InputError
from reelrl.media.load import load_clip, time_offset
from reelrl.media.recovery import Recovery
from reelrl.media.timeline import OutsideVideo


def clip_tool(settings: Settings) -> Tool:
    """Build the clip tool."""
    properties = {
        "start_time": {"type": "number", "description": "In seconds."},
        "end_time": {"type": "number", "description": "In seconds."},
        "video_idx": {"type": "integer", "description": "Which video of the question, from 0."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["start_time", "end_time"]}
    description = "Look again at a part of a video."
    return Tool("crop_video", description, parameters, partial(_clip, settings), "video", ("get_video_clip_frame",))


def _clip(settings: Settings, context: ToolContext, arguments: dict[str, Any]) -> ToolOutput:
    videos = [ref for ref in context.question.media if ref.kind == "video"]
    video = videos[source := optional_index(arguments, "video_idx", len(videos))]
    start, end = (finite_number(arguments.get(name), name) for name in ("start_time", "end_time"))
    if start < 0 or end <= start:
        raise ToolError("start_time must be 0 or more, and end_time after it")
    offset = time_offset(video, settings.data.video)
    if not isinstance(video.source, tuple):  # a clip stays within the row's video_start and video_end
        first, last = (video.options.video_start or 0) - offset, (video.options.video_end or math.inf) - offset
        if end <= first or start >= last:
            raise ToolError(f"the video starts at {first:g} s" if end <= first else f"the video ends at {last:g} s")
        start, end = max(start, first), min(end, last)
    try:
        clip = load_clip(video, start, end, settings.tools.clip_frames, settings.data, Recovery.of_run(settings))
    except OutsideVideo as error:
        raise ToolError(f"the video ends at {error.duration - offset:g} s") from error
    except InputError as error:
        if settings.data.bad_media != "stop":
            raise UnreadableMedia("that part of the video can't be read") from error
        raise InputError(f"{context.question.origin}: {error}") from error
    return [replace(clip, taken_from=source)]
