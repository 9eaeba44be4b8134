"""The zoom tool crops a box from an image's full-resolution original."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

from reelrl.config import Settings
from reelrl.envs.tools.tool import Tool, ToolContext, ToolError, ToolOutput, finite_number, optional_index
from reelrl.media.geometry import MAX_ASPECT
from reelrl.media.load import image_medium
from reelrl.types import Medium

NAME = "image_zoom_in_tool"
MIN_SIDE = 4  # pixels of the original
# As a share of the image's side. A box that reaches further out is in another unit, and clamping would hide that.
MAX_OVERHANG = 0.5
UNITS = {
    "fraction": "from 0 to 1",
    "thousandths": "from 0 to 1000",
    "pixels": "in pixels of the full-size image",
    "view_pixels": "in pixels",
}


def box_unit(settings: Settings) -> str:
    """Return the unit of a box's edges: `tools.unit`, or else the call format's default."""
    return settings.tools.unit or ("fraction" if settings.tools.format == "grounding" else "thousandths")


def zoom_tool(settings: Settings) -> Tool:
    """Build the zoom tool."""
    box = f"The box as [left, top, right, bottom], {UNITS[box_unit(settings)]}."
    properties = {
        "bbox_2d": {"type": "array", "items": {"type": "number"}, "description": box},
        "img_idx": {"type": "integer", "description": "Which image of the conversation, from 0."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["bbox_2d"]}
    return Tool(NAME, "Look closely at a part of an image.", parameters, partial(_zoom, settings), "image")


def _zoom(settings: Settings, context: ToolContext, arguments: dict[str, Any]) -> ToolOutput:
    medium, unit = _source_image(context, arguments), box_unit(settings)
    box = arguments.get("bbox_2d", arguments.get("bbox"))  # DeepEyes' schema uses both names
    if not isinstance(box, list) or len(box) != 4:
        raise ToolError("bbox_2d must be four numbers: [left, top, right, bottom]")
    left, top, right, bottom = (finite_number(edge, "each edge of bbox_2d") for edge in box)
    if right <= left or bottom <= top:
        raise ToolError("bbox_2d must have its left before its right, and its top before its bottom")
    original = medium.original or medium.frames[0]
    scales = {"fraction": (1, 1), "thousandths": (1000, 1000), "pixels": original.size}
    scale, coverage = scales.get(unit) or context.view_size(medium), (1, 1) if unit == "pixels" else medium.coverage
    x0, x1 = _pixel_range(left, right, scale[0], coverage[0], original.width, unit)
    y0, y1 = _pixel_range(top, bottom, scale[1], coverage[1], original.height, unit)
    shorter, longer = sorted((x1 - x0, y1 - y0))
    if shorter < MIN_SIDE or longer > MAX_ASPECT * shorter:
        raise ToolError(f"bbox_2d is too small or too thin, at {x1 - x0}x{y1 - y0} pixels; its edges are {UNITS[unit]}")
    image = settings.data.image
    crop = original.crop((x0, y0, x1, y1))
    shares = tuple(round(edge / side, 5) for edge, side in zip((x0, y0, x1, y1), original.size * 2, strict=True))
    source = next(i for i, seen in enumerate(context.images) if seen is medium)
    zoomed = image_medium(crop, settings.tools.min_pixels or image.min_pixels, image.max_pixels)
    return [replace(zoomed, taken_from=source, box=shares)]


def _source_image(context: ToolContext, arguments: dict[str, Any]) -> Medium:
    """Return the image that the call names, by `source` or by `img_idx`."""
    source = arguments.get("source")
    if source is None:
        return context.images[optional_index(arguments, "img_idx", len(context.images))]
    if source == "original_image":
        return context.prompt_images[0]
    named, returned = re.fullmatch(r"observation_([1-9]\d{0,5})", str(source)), context.returned_images
    if named and int(named[1]) <= len(returned):
        return returned[int(named[1]) - 1]
    known = ["original_image", *(f"observation_{n + 1}" for n in range(len(returned)))]
    raise ToolError(f"source must be {' or '.join(known)}")


def _pixel_range(low: float, high: float, scale: float, coverage: float, side: int, unit: str) -> tuple[int, int]:
    """Convert one axis of the box to the original's pixels. The model measures on a view that may be padded."""
    if low >= scale or high <= 0 or low < -MAX_OVERHANG * scale or high > (1 + MAX_OVERHANG) * scale:
        raise ToolError(f"bbox_2d lies outside the image; its edges are {UNITS[unit]}")
    start, end = (round(((edge / scale - 0.5) / coverage + 0.5) * side, 6) for edge in (low, high))
    return min(side, max(0, math.floor(start))), min(side, max(0, math.ceil(end)))
