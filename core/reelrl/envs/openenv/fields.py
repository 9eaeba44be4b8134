"""Between an environment's JSON and the model: which fields it reads, and which field gets its reply."""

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
from reelrl.envs.tools.tool import BadCall
from reelrl.errors import InputError, brief, suggest
from reelrl.rewards.answers import final_answers

MARKER = "<image>"
MOST_OPENINGS = 50  # braces in a reply at which an action is looked for
_COMMON = ("metadata", "done", "reward")


@dataclass(frozen=True)
class Fields:
    text: list[str]
    images: list[str]
    action: str | None
    action_schema: dict[str, Any]  # by field

    @classmethod
    def choose(cls, schema: dict[str, Any], settings: EnvSettings) -> Self:
        """From the settings, and the server's `/schema`."""
        seen, acted = (_own(schema, kind) for kind in ("observation", "action"))
        seen |= _own(schema, "reset_observation")
        named = {"text": settings.text, "images": settings.images, "action": filter(None, [settings.action])}
        for key, names in named.items():
            kind, known = ("action", acted) if key == "action" else ("observation", seen)
            for name in (name for name in names if known and name.partition(".")[0] not in (*known, "metadata")):
                raise InputError(f"env.{key} names {name}, which the server's {kind} lacks; {suggest(name, known)}")
        images = settings.images or [name for name in seen if name == "images"]
        text = settings.text or [name for name in seen if name == "text"]
        return cls(text, images, settings.action or (next(iter(acted)) if len(acted) == 1 else None), acted)

    def read(self, observation: dict[str, Any]) -> list[str | bytes]:
        """Text and image files. They alternate as the text's markers say, or else the images come first."""
        images = [image for name in self.images for image in _images(observation, name)]
        hidden = {*_COMMON, *self.images, *(f"{name}_shape" for name in self.images)}
        values = {name: _at(observation, name) for name in self.text or [n for n in observation if n not in hidden]}
        lines = [
            (f"{name}: " if len(values) > 1 else "") + (v if isinstance(v, str) else json.dumps(v, ensure_ascii=False))
            for name, v in values.items()
            if v is not None
        ]
        first, *others = (text := "\n".join(lines)).split(MARKER)
        if len(others) != len(images):
            return [*images, text]
        return [first, *(part for pair in zip(images, others, strict=True) for part in pair)]

    def act(self, reply: str) -> dict[str, Any]:
        if not self.action:
            return _last_object(reply, list(self.action_schema))
        schema = self.action_schema.get(self.action, {"type": "string"})
        if any(option.get("type") == "string" and "enum" not in option for option in schema.get("anyOf", [schema])):
            return {self.action: reply}
        answer = final_answers(reply)[-1]
        try:
            return {self.action: _DECODER.decode(answer)}
        except (ValueError, RecursionError):
            return {self.action: answer}


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def _own(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    return {name: part for name, part in (schema.get(kind) or {}).get("properties", {}).items() if name not in _COMMON}


def _at(observation: dict[str, Any], name: str) -> Any:
    value: Any = observation
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _last_object(reply: str, names: list[str]) -> dict[str, Any]:
    said, found, end = reply.rpartition("</think>")[2], None, 0
    for _ in range(MOST_OPENINGS):
        if (start := said.find("{", end)) < 0:
            break
        try:
            found, end = _DECODER.raw_decode(said, start)
        except (ValueError, RecursionError):
            end = start + 1
    if found is None:
        raise BadCall(f"give the action as a JSON object with the fields {', '.join(names)}")
    return found


def _images(observation: dict[str, Any], name: str) -> Iterator[bytes]:
    """Base64 files, or pixels from 0 to 255: nested, or flat beside a field `NAME_shape`."""
    if not (value := _at(observation, name)):
        return
    try:
        if isinstance(value, str) or isinstance(value[0], str):
            for text in [value] if isinstance(value, str) else value:
                yield base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", text), validate=True)
            return
        pixels = np.array(value).reshape(_at(observation, f"{name}_shape") or np.shape(value))
        if pixels.dtype.kind != "i" or pixels.ndim < 2 or pixels.min() < 0 or pixels.max() > 255:
            raise ValueError("it is no grid of whole numbers from 0 to 255")
        for frame in pixels if pixels.ndim == 4 else [pixels]:
            image = Image.fromarray((frame[..., 0] if frame.shape[2:] == (1,) else frame).astype(np.uint8))
            image.save(file := io.BytesIO(), "PNG", compress_level=1)
            yield file.getvalue()
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"the observation's {name} holds no image ({brief(error)}); "
            "in env.images, name a field of base64 files, or of rows of pixels"
        ) from error
