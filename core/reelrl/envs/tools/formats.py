"""Find and parse tool calls in the formats that models write. A model's text is parsed, and never evaluated."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reelrl.data.turn_fields import as_json_text
from reelrl.data.values import clean_text
from reelrl.envs.tools import zoom
from reelrl.envs.tools.tool import Tool, ToolError
from reelrl.files import MAX_NESTING
from reelrl.types import FunctionCall

CallText = str  # the text between a call's tags
ParsedCall = tuple[str, dict[str, Any]]  # a tool's name, and its arguments
Schemas = Sequence[dict[str, Any]]  # of tools, in OpenAI's format
_RESPONSE = "<tool_response>\n{result}\n</tool_response>"
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.S)
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class CallFormat:
    """A CallFormat is one way to describe tools to a model, and to write their calls and results."""

    tag: str  # a call stands between <tag> and </tag>
    parse: Callable[[CallText, Sequence[Tool]], ParsedCall]
    describe: Callable[[Schemas], str]  # gives the system prompt, where the chat template has none for tools
    observation: str = _RESPONSE  # the template of a result, unless `tools.observation` replaces it
    stops_at_tag: bool = False  # whether the closing tag ends the turn
    write: Callable[[FunctionCall], CallText] | None = None  # for a row's calls; None if it can't name a tool

    def find(self, reply: str) -> list[CallText]:
        """Return the calls that follow the thinking, or none if the reply has an `<answer>`.

        A call without its closing tag runs to the end of the reply.
        """
        visible = reply.rpartition("</think>")[2]
        if "<answer>" in visible:
            return []
        return [part.partition(f"</{self.tag}>")[0] for part in visible.split(f"<{self.tag}>")[1:]]


def _parse_json(text: str) -> Any:
    """Parse JSON, and refuse nesting so deep that writing it to a trajectory could fail."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ToolError("the call is not valid JSON between its two tags") from error
    level = [value]
    for _ in range(MAX_NESTING):
        lists = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [inner for items in lists for inner in items]):
            return value
    raise ToolError("the call is nested too deeply")


def _parse_tool_call(text: CallText, tools: Sequence[Tool]) -> ParsedCall:
    return _parse_either(text, {name: tool.parameters for tool in tools for name in (tool.name, *tool.aliases)})


def _parse_either(text: CallText, parameters: dict[str, Any]) -> ParsedCall:
    """Accept both JSON and XML, since a row's prompt may ask for another format than the chat template does."""
    return _parse_xml(text, parameters) if text.lstrip().startswith("<") else _parse_hermes(text)


def _parse_hermes(text: CallText) -> ParsedCall:
    call = _parse_json(text)
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments := _parse_json(arguments) if isinstance(arguments, str) else arguments, dict):
            return call["name"], arguments
    raise ToolError('the call must be {"name": ..., "arguments": {...}}')


def _parse_xml(text: CallText, parameters: dict[str, Any]) -> ParsedCall:
    """Parse a call in XML. `parameters` has each tool's JSON schema, by its name."""
    if not (call := re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", text, re.S)):
        raise ToolError("the call must be <function=NAME>, its parameters, and </function>")
    name, arguments = call[1].strip(), {}
    schemas = _field(parameters.get(name), "properties")
    for part in call[2].split("<parameter=")[1:]:
        if not (found := re.fullmatch(r"([^>\n]+)>\n?(.*?)\n?</parameter>\s*", part, re.S)):
            raise ToolError("each parameter must be <parameter=NAME>, its value, and </parameter>")
        arguments[found[1].strip()] = _parse_parameter(found[2], _field(schemas, found[1].strip()))
    return name, arguments


def _field(schema: Any, name: str) -> Any:
    """Return a field of a JSON schema, or None. An agent's schema may have any shape."""
    return schema.get(name) if isinstance(schema, dict) else None


def _types(schema: Any) -> list[Any]:
    """Return the types that a JSON schema allows."""
    if isinstance(options := _field(schema, "anyOf") or _field(schema, "oneOf"), list):
        return [kind for option in options for kind in _types(option)]
    return kinds if isinstance(kinds := _field(schema, "type"), list) else [kinds]


def _parse_parameter(text: str, schema: Any) -> Any:
    """Convert an XML parameter to its type.

    The template writes lists as JSON and scalars as Python does, so only the schema tells "1" from 1.
    """
    if "string" in (types := _types(schema)):
        return None if "null" in types and text == "None" else text
    try:
        return _PYTHON_LITERALS[text.strip()] if text.strip() in _PYTHON_LITERALS else _parse_json(text)
    except ToolError:
        return text


def _parse_grounding(text: CallText, tools: Sequence[Tool]) -> ParsedCall:
    if not isinstance(arguments := _parse_json(text), dict):
        raise ToolError('the call must be {"bbox_2d": [...], "source": ...}')
    return zoom.NAME, arguments


def _write_hermes(call: FunctionCall) -> CallText:
    return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "arguments": {call.arguments}}}'


def _write_xml(call: FunctionCall) -> CallText:
    lines = [f"<function={call.name}>"]
    for name, value in json.loads(call.arguments).items():
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
        lines += [f"<parameter={name}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>"])


def _describe_schemas(example: str) -> Callable[[Schemas], str]:
    """Return a function that lists the tools' schemas, followed by this example of a call."""

    def describe(tools: Schemas) -> str:
        schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        return (
            f"These tools can help you answer:\n<tools>\n{schemas}\n</tools>\n"
            f"To use one, end your reply with:\n<tool_call>\n{example}\n</tool_call>"
        )

    return describe


def _describe_grounding(tools: Schemas) -> str:
    box = tools[0]["function"]["parameters"]["properties"]["bbox_2d"]["description"]
    return (
        'To look closely at a part of an image, write <grounding>{"bbox_2d": BOX, "source": "original_image"}'
        f"</grounding>. {box} To look into an image that this returned, give observation_1, and so on, as the source."
    )


FORMATS = {
    "hermes": CallFormat(
        "tool_call",
        _parse_tool_call,
        _describe_schemas('{"name": "NAME", "arguments": {"PARAMETER": VALUE}}'),
        write=_write_hermes,
    ),
    "xml": CallFormat(
        "tool_call",
        _parse_tool_call,
        _describe_schemas("<function=NAME>\n<parameter=PARAMETER>\nVALUE\n</parameter>\n</function>"),
        write=_write_xml,
    ),
    "grounding": CallFormat(
        "grounding", _parse_grounding, _describe_grounding, "Observation {number}:\n{result}", True
    ),
}


def split_calls(text: str, tools: Schemas) -> tuple[str, list[FunctionCall]]:
    """Return a reply's words and its calls of an agent's tools. If a call can't be parsed, all of it is words."""
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    try:
        parsed = [_parse_either(call, parameters) for call in _TAGGED_CALL.findall(text)]
    except ToolError:
        return text, []
    if not parsed or not all(name for name, _ in parsed):
        return text, []
    calls = [FunctionCall(clean_text(name), as_json_text(arguments)) for name, arguments in parsed]
    return _TAGGED_CALL.sub("", text).strip(), calls


def template_format(template: str) -> str | None:
    """Return the format in which a chat template asks for tool calls, or None if it does not support tools."""
    if "<tool_call>" not in template or "<tools>" not in template:
        return None
    return "xml" if "<function=" in template else "hermes"
