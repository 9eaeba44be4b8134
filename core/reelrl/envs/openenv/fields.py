"""Map an environment's JSON observations to the model's input, and the model's replies to JSON actions."""

import base64
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from reelrl.config.schema import EnvSettings
from reelrl.envs.tools.tool import ToolError
from reelrl.errors import InputError, brief, suggest
from reelrl.rewards.answers import final_answers

IMAGE_MARKER = "<image>"
MAX_JSON_ATTEMPTS = 50  # opening braces in one reply at which parsing is tried
_BASE_FIELDS = ("metadata", "done", "reward")  # OpenEnv's own, which the model neither reads nor writes by default


@dataclass(frozen=True)
class FieldMapping:
    """A FieldMapping says which fields of an observation the model reads, and which field of an action it writes."""

    text: list[str]  # empty for all fields but the images
    images: list[str]
    action: str | None  # None if the reply has to hold the whole action as JSON
    action_schema: dict[str, Any]  # the JSON schema of each field

    @classmethod
    def from_schema(cls, schema: dict[str, Any], settings: EnvSettings) -> Self:
        """Check the fields that the settings name against the server's `/schema`, and choose defaults for the rest."""
        observation = _properties(schema, "observation") | _properties(schema, "reset_observation")
        action = _properties(schema, "action")
        named = {"text": settings.text, "images": settings.images, "action": filter(None, [settings.action])}
        for key, names in named.items():
            kind, known = ("action", action) if key == "action" else ("observation", observation)
            for name in (name for name in names if known and name.partition(".")[0] not in (*known, "metadata")):
                raise InputError(f"env.{key} names {name}, which the server's {kind} lacks; {suggest(name, known)}")
        images = settings.images or [name for name in observation if name == "images"]
        text = settings.text or [name for name in observation if name == "text"]
        return cls(text, images, settings.action or (next(iter(action)) if len(action) == 1 else None), action)

    def parse_observation(self, observation: dict[str, Any]) -> list[str | bytes]:
        """Return text and encoded images. The images stand at the text's markers, or first if the counts differ."""
        images = [image for name in self.images for image in _read_images(observation, name)]
        hidden = {*_BASE_FIELDS, *self.images, *(f"{name}_shape" for name in self.images)}
        values = {name: _lookup(observation, name) for name in self.text or [n for n in observation if n not in hidden]}
        lines = [
            (f"{name}: " if len(values) > 1 else "") + (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False))
            for name, v in values.items()
            if v is not None
        ]
        first, *others = (text := "\n".join(lines)).split(IMAGE_MARKER)
        if len(others) != len(images):
            return [*images, text]
        return [first, *(part for pair in zip(images, others, strict=True) for part in pair)]

    def make_action(self, reply: str) -> dict[str, Any]:
        """Return the action that a reply stands for, or raise ToolError if it holds none."""
        if not self.action:
            return _last_json_object(reply, list(self.action_schema))
        schema = self.action_schema.get(self.action, {"type": "string"})
        if any(option.get("type") == "string" and "enum" not in option for option in schema.get("anyOf", [schema])):
            return {self.action: reply}
        answer = final_answers(reply)[-1]
        try:
            return {self.action: _DECODER.decode(answer)}
        except (ValueError, RecursionError):
            return {self.action: answer}


def _reject_constant(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_reject_constant)


def _properties(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return the schemas of the fields that the environment adds to OpenEnv's own."""
    return {
        name: part for name, part in (schema.get(kind) or {}).get("properties", {}).items() if name not in _BASE_FIELDS
    }


def _lookup(observation: dict[str, Any], name: str) -> Any:
    """Return the value at a dotted path, or None."""
    value: Any = observation
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _last_json_object(reply: str, names: list[str]) -> dict[str, Any]:
    """Return the last JSON object that follows the thinking. `names` are the action's fields, for the error."""
    visible, found, end = reply.rpartition("</think>")[2], None, 0
    for _ in range(MAX_JSON_ATTEMPTS):
        if (start := visible.find("{", end)) < 0:
            break
        try:
            found, end = _DECODER.raw_decode(visible, start)
        except (ValueError, RecursionError):
            end = start + 1
    if found is None:
        raise ToolError(f"give the action as a JSON object with the fields {', '.join(names)}")
    return found


def _read_images(observation: dict[str, Any], name: str) -> Iterator[bytes]:
    """Yield a field's images as encoded files.

    The field holds base64 files, or pixels from 0 to 255, which are nested or else flat beside a field `NAME_shape`.
    """
    if not (value := _lookup(observation, name)):
        return
    try:
        if isinstance(value, str) or isinstance(value[0], str):
            for text in [value] if isinstance(value, str) else value:
                yield base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", text), validate=True)
            return
        pixels = np.array(value).reshape(_lookup(observation, f"{name}_shape") or np.shape(value))
        if pixels.dtype.kind != "i" or pixels.ndim < 2 or pixels.min() < 0 or pixels.max() > 255:
            raise ValueError("it is not a grid of whole numbers from 0 to 255")
        for frame in pixels if pixels.ndim == 4 else [pixels]:
            image = Image.fromarray((frame[..., 0] if frame.shape[2:] == (1,) else frame).astype(np.uint8))
            image.save(file := io.BytesIO(), "PNG", compress_level=1)
            yield file.getvalue()
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"the observation's {name} holds no image ({brief(error)}); "
            "in env.images, name a field of base64 files, or of rows of pixels"
        ) from error
