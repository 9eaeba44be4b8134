"""The clip tool: timed frames from a span of the question's own video."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from reelrl.config import Settings
from reelrl.envs.tools.tool import BadCall, Output, Tool, ToolContext, Unreadable, index, number
from reelrl.errors import InputError
from reelrl.media.load import load_clip
from reelrl.media.recovery import Recovery
from reelrl.media.timeline import OutsideVideo


def clip_tool(settings: Settings) -> Tool:
    properties = {
        "start_time": {"type": "number", "description": "In seconds."},
        "end_time": {"type": "number", "description": "In seconds."},
        "video_idx": {"type": "integer", "description": "Which video of the question, from 0."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["start_time", "end_time"]}
    description = "Look again at a part of a video."
    return Tool("crop_video", description, parameters, partial(_clip, settings), "video", ("get_video_clip_frame",))


def _clip(settings: Settings, context: ToolContext, arguments: dict[str, Any]) -> Output:
    videos = [ref for ref in context.question.media if ref.kind == "video"]
    video = videos[source := index(arguments, "video_idx", len(videos))]
    start, end = (number(arguments.get(name), name) for name in ("start_time", "end_time"))
    if start < 0 or end <= start:
        raise BadCall("start_time must be 0 or more, and end_time after it")
    if not isinstance(video.source, tuple):  # what the row leaves out of its video stays out
        first, last = video.options.video_start or 0, video.options.video_end or math.inf
        if end <= first or start >= last:
            raise BadCall(f"the video starts at {first:g} s" if end <= first else f"the video ends at {last:g} s")
        start, end = max(start, first), min(end, last)
    try:
        found = load_clip(video, start, end, settings.tools.clip_frames, settings.data, Recovery.of_run(settings))
    except OutsideVideo as error:
        raise BadCall(f"the video ends at {error.duration:g} s") from error
    except InputError as error:
        if settings.data.bad_media != "stop":
            raise Unreadable("that part of the video can't be read") from error
        raise InputError(f"{context.question.origin}: {error}") from error
    return [replace(found, taken_from=source)]
