"""Wrap a user's function as a tool. The function is imported and called in worker processes, under a timeout."""

import inspect
import json
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import cloudpickle
from PIL.Image import Image
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from reelrl.config import Settings
from reelrl.envs.tools.tool import Tool, ToolContext, ToolError, ToolOutput
from reelrl.errors import InputError
from reelrl.files import first_validation_error
from reelrl.media.colour import to_rgb
from reelrl.media.load import frames_medium, image_medium
from reelrl.types import Medium
from reelrl.user_code import import_function
from reelrl.workers import START_TIMEOUT_S, CallFailed, WorkerPool, describe, run_async

MAX_TIMESTAMP_S = 1e9
STATE = "episode_state"
# Parameters with these names are filled in here, and hidden from the model.
_INJECTED: dict[str, Callable[[ToolContext], Any]] = {
    "images": lambda context: [medium.original or medium.frames[0] for medium in context.images],
    "videos": lambda context: [ref.source for ref in context.question.media if ref.kind == "video"],
    "extra_info": lambda context: context.question.extra,
    STATE: lambda context: context.state,
}


def custom_tool(spec: str, pool: WorkerPool, settings: Settings) -> Tool:
    """Build a tool from the function that `spec` names, as `module:name` or `file.py:name`."""
    try:
        description, parameters, injected = pool.call(inspect_tool, (spec,), START_TIMEOUT_S)
    except CallFailed as error:
        raise InputError(
            f"tools.use has {spec}, which can't be used ({error}); "
            "give module:name or file.py:name of a function whose parameters have JSON types"
        ) from error

    def run(context: ToolContext, arguments: dict[str, Any]) -> ToolOutput:
        injected_values = {name: _INJECTED[name](context) for name in injected}
        try:
            result = pool.call(_call, (spec, arguments, injected_values, settings), settings.tools.timeout_s)
        except CallFailed as error:
            raise ToolError(f"the tool failed: {error}") from error
        if isinstance(result, ToolError):
            raise result
        output, state = result
        context.state = state or context.state
        return output

    return Tool(spec.rpartition(":")[2], description, parameters, run)


@cache
def _load(spec: str) -> tuple[Callable[..., Any], type[BaseModel], list[str]]:
    """Return the function, a pydantic model of the arguments that the model writes, and its injected parameters."""
    function = import_function(spec)
    parameters = inspect.signature(function, eval_str=True).parameters
    fields: dict[str, Any] = {
        name: (Any if p.annotation is p.empty else p.annotation, ... if p.default is p.empty else p.default)
        for name, p in parameters.items()
        if name not in _INJECTED and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    for name in (name for name in fields if name.startswith(("_", "model_"))):
        raise ValueError(f"a parameter can't be named {name}")
    model = create_model("arguments", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)
    return function, model, [name for name in parameters if name in _INJECTED]


def inspect_tool(spec: str) -> tuple[str, dict[str, Any], list[str]]:
    """Return the function's description, the JSON schema of its arguments, and its injected parameters."""
    function, model, injected = _load(spec)
    schema = model.model_json_schema()
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    return inspect.getdoc(function) or "", schema, injected


def _call(
    spec: str, arguments: dict[str, Any], injected_values: dict[str, Any], settings: Settings
) -> tuple[ToolOutput, bytes | None] | ToolError:
    """Validate the arguments and call the function, in a worker. An error is returned, so that its text survives.

    The episode's state travels with the call and its output, so any worker can take the episode's next call.
    """
    function, model, _ = _load(spec)
    try:
        checked = dict(model.model_validate(arguments))
    except ValidationError as error:
        key, message = first_validation_error(error)
        return ToolError(f"{key:.60}: {message}")
    try:
        state = {STATE: pickle.loads(injected_values[STATE])} if STATE in injected_values else {}
        result = run_async(function(**checked, **injected_values | state))
        is_parts = isinstance(result, list | tuple) and any(map(_is_medium, result))
        output = [_to_part(part, settings) for part in (result if is_parts else [result])]
        return output, cloudpickle.dumps(state[STATE]) if state else None
    except Exception as error:  # whatever the user's code raises is the call's result
        return ToolError(describe(error))


def _is_medium(value: Any) -> bool:
    return isinstance(value, Image) or (isinstance(value, dict) and value.keys() == {"frames", "timestamps"})


def _to_part(value: Any, settings: Settings) -> str | Medium:
    """Convert one value that the function returned to text, an image or a video."""
    if not _is_medium(value):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    frames = [value] if isinstance(value, Image) else value["frames"]
    if not frames or not all(frame.width and frame.height for frame in frames):
        raise ValueError("it returned a medium without pixels")
    image, video = settings.data.image, settings.data.video
    if isinstance(value, Image):
        return image_medium(to_rgb(value), settings.tools.min_pixels or image.min_pixels, image.max_pixels)
    timed = list(zip(map(float, value["timestamps"]), map(to_rgb, frames), strict=True))
    if not all(0 <= time < MAX_TIMESTAMP_S for time, _ in timed):
        raise ValueError("it returned timestamps that are not seconds from 0 on")
    return frames_medium(sorted(timed, key=lambda pair: pair[0]), video.min_pixels, video.max_pixels)
