"""A user's function as a tool. It is loaded and called in worker processes, under a deadline."""

import asyncio
import inspect
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from PIL.Image import Image
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from reelrl.config import Settings
from reelrl.envs.tools.tool import BadCall, Output, Tool, ToolContext
from reelrl.errors import InputError
from reelrl.files import first_validation_error
from reelrl.media.colour import to_rgb
from reelrl.media.load import frames_medium, image_medium
from reelrl.types import Medium
from reelrl.workers import START_TIMEOUT_S, CallFailed, WorkerPool, describe, import_function

MAX_SECONDS = 1e9
# Parameters with these names are filled in here, and hidden from the model.
_GIVEN: dict[str, Callable[[ToolContext], Any]] = {
    "images": lambda context: [medium.original or medium.frames[0] for medium in context.images],
    "videos": lambda context: [ref.source for ref in context.question.media if ref.kind == "video"],
    "extra_info": lambda context: context.question.extra,
}


def custom_tool(spec: str, pool: WorkerPool, settings: Settings) -> Tool:
    try:
        description, parameters, given = pool.call(inspect_tool, (spec,), START_TIMEOUT_S)
    except CallFailed as error:
        raise InputError(
            f"tools.use has {spec}, which can't be used ({error}); "
            "give module:name or file.py:name of a function whose parameters have JSON types"
        ) from error

    def run(context: ToolContext, arguments: dict[str, Any]) -> Output:
        filled = {name: _GIVEN[name](context) for name in given}
        try:
            output = pool.call(_call, (spec, arguments, filled, settings), settings.tools.timeout_s)
        except CallFailed as error:
            raise BadCall(f"the tool failed: {error}") from error
        if isinstance(output, BadCall):
            raise output
        return output

    return Tool(spec.rpartition(":")[2], description, parameters, run)


@cache
def _load(spec: str) -> tuple[Callable[..., Any], type[BaseModel], list[str]]:
    function = import_function(spec)
    parameters = inspect.signature(function, eval_str=True).parameters
    fields: dict[str, Any] = {
        name: (Any if p.annotation is p.empty else p.annotation, ... if p.default is p.empty else p.default)
        for name, p in parameters.items()
        if name not in _GIVEN and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    for name in (name for name in fields if name.startswith(("_", "model_"))):
        raise ValueError(f"a parameter can't be named {name}")
    model = create_model("arguments", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)
    return function, model, [name for name in parameters if name in _GIVEN]


def inspect_tool(spec: str) -> tuple[str, dict[str, Any], list[str]]:
    """Its description, the schema of what the model gives, and the names of what it is given besides."""
    function, model, given = _load(spec)
    schema = model.model_json_schema()
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    return inspect.getdoc(function) or "", schema, given


def _call(spec: str, arguments: dict[str, Any], filled: dict[str, Any], settings: Settings) -> Output | BadCall:
    function, model, _ = _load(spec)
    try:
        checked = dict(model.model_validate(arguments))
    except ValidationError as error:
        key, message = first_validation_error(error)
        return BadCall(f"{key:.60}: {message}")
    try:
        result = function(**checked, **filled)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        is_parts = isinstance(result, list | tuple) and any(map(_is_medium, result))
        return [_part(part, settings) for part in (result if is_parts else [result])]
    except Exception as error:  # whatever the user's code raises is the call's result
        return BadCall(describe(error))


def _is_medium(value: Any) -> bool:
    return isinstance(value, Image) or (isinstance(value, dict) and value.keys() == {"frames", "timestamps"})


def _part(value: Any, settings: Settings) -> str | Medium:
    if not _is_medium(value):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    frames = [value] if isinstance(value, Image) else value["frames"]
    if not frames or not all(frame.width and frame.height for frame in frames):
        raise ValueError("it returned a medium without pixels")
    image, video = settings.data.image, settings.data.video
    if isinstance(value, Image):
        return image_medium(to_rgb(value), settings.tools.min_pixels or image.min_pixels, image.max_pixels)
    timed = list(zip(map(float, value["timestamps"]), map(to_rgb, frames), strict=True))
    if not all(0 <= time < MAX_SECONDS for time, _ in timed):
        raise ValueError("it returned timestamps that are not seconds from 0 on")
    return frames_medium(sorted(timed, key=lambda pair: pair[0]), video.min_pixels, video.max_pixels)
