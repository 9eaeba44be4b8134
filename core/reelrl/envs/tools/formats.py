"""The ways in which models write tool calls. What a model wrote is only ever parsed as JSON."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reelrl.envs.tools import zoom
from reelrl.envs.tools.tool import BadCall, Tool
from reelrl.files import MAX_NESTING

Written = str  # what stands inside a call's tags
Parsed = tuple[str, dict[str, Any]]  # a tool's name, and its arguments
_RESPONSE = "<tool_response>\n{result}\n</tool_response>"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Format:
    tag: str
    parse: Callable[[Written, Sequence[Tool]], Parsed]
    describe: Callable[[Sequence[Tool]], str]
    observation: str = _RESPONSE
    stops_at_tag: bool = False

    def find(self, reply: str) -> list[Written]:
        """Calls in the thinking don't count, and an `<answer>` ends the episode. A call left open runs to the end."""
        said = reply.rpartition("</think>")[2]
        return (
            []
            if "<answer>" in said
            else [part.partition(f"</{self.tag}>")[0] for part in said.split(f"<{self.tag}>")[1:]]
        )


def _json(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadCall("the call is not valid JSON between its two tags") from error
    level = [value]
    for _ in range(MAX_NESTING):
        lists = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for items in lists for inner in items]):
            return value
    raise BadCall("the call is nested too deeply")


def _tool_call(text: Written, tools: Sequence[Tool]) -> Parsed:
    """Either spelling: a row may teach another than the model's template does."""
    return _xml(text, tools) if text.lstrip().startswith("<") else _hermes(text)


def _hermes(text: Written) -> Parsed:
    call = _json(text)
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments := _json(arguments) if isinstance(arguments, str) else arguments, dict):
            return call["name"], arguments
    raise BadCall('the call must be {"name": ..., "arguments": {...}}')


def _xml(text: Written, tools: Sequence[Tool]) -> Parsed:
    if not (call := re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", text, re.S)):
        raise BadCall("the call must be <function=NAME>, its parameters, and </function>")
    name, arguments = call[1].strip(), {}
    schemas: dict[str, Any] = next((t.parameters["properties"] for t in tools if name in (t.name, *t.aliases)), {})
    for part in call[2].split("<parameter=")[1:]:
        if not (found := re.fullmatch(r"([^>\n]+)>\n?(.*?)\n?</parameter>\s*", part, re.S)):
            raise BadCall("each parameter must be <parameter=NAME>, its value, and </parameter>")
        arguments[found[1].strip()] = _typed(found[2], schemas.get(found[1].strip(), {}))
    return name, arguments


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """The template writes lists as JSON and scalars as Python does, so only the schema tells "1" from 1."""
    types = {option.get("type") for option in schema.get("anyOf", [schema])}
    if "string" in types:
        return None if "null" in types and text == "None" else text
    try:
        return _PYTHON_WORDS[text.strip()] if text.strip() in _PYTHON_WORDS else _json(text)
    except BadCall:
        return text


def _grounding(text: Written, tools: Sequence[Tool]) -> Parsed:
    if not isinstance(arguments := _json(text), dict):
        raise BadCall('the call must be {"bbox_2d": [...], "source": ...}')
    return zoom.NAME, arguments


def _listing(example: str) -> Callable[[Sequence[Tool]], str]:
    def describe(tools: Sequence[Tool]) -> str:
        schemas = "\n".join(json.dumps(tool.schema, ensure_ascii=False) for tool in tools)
        return (
            f"These tools can help you answer:\n<tools>\n{schemas}\n</tools>\n"
            f"To use one, end your reply with:\n<tool_call>\n{example}\n</tool_call>"
        )

    return describe


def _describe_grounding(tools: Sequence[Tool]) -> str:
    box = tools[0].parameters["properties"]["bbox_2d"]["description"]
    return (
        'To look closely at a part of an image, write <grounding>{"bbox_2d": BOX, "source": "original_image"}'
        f"</grounding>. {box} To look into an image that this returned, give observation_1, and so on, as the source."
    )


FORMATS = {
    "hermes": Format("tool_call", _tool_call, _listing('{"name": "NAME", "arguments": {"PARAMETER": VALUE}}')),
    "xml": Format(
        "tool_call", _tool_call, _listing("<function=NAME>\n<parameter=PARAMETER>\nVALUE\n</parameter>\n</function>")
    ),
    "grounding": Format("grounding", _grounding, _describe_grounding, "Observation {number}:\n{result}", True),
}


def format_of(template: str) -> str | None:
    """The format that a chat template teaches, when it is given tools."""
    if "<tool_call>" not in template or "<tools>" not in template:
        return None
    return "xml" if "<function=" in template else "hermes"
