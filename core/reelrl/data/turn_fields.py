"""Read what a chat message holds beside its content: a loss flag, reasoning, and tool calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reelrl.data.values import clean_text, parse_structured
from reelrl.errors import InputError
from reelrl.types import FunctionCall, Message

AS_JSON = "as_json"  # in a shard's structs: the key of values that don't fit its schema
# The spellings of ms-swift, OpenAI, slime, Axolotl and others, each with the value that keeps a turn out of the loss.
_LOSS_FLAGS = dict.fromkeys(("loss", "loss_scale", "loss_weight", "weight", "loss_mask", "step_loss_mask"), False)
_LOSS_FLAGS |= dict.fromkeys(("train", "training", "trainable", "learn", "compute_loss"), False)
_LOSS_FLAGS |= dict.fromkeys(("masked", "no_loss", "skip_loss"), True)
# `mask` means "learn this" in some trainers, and "leave this out" in others. The rest mark parts of a turn.
_UNCLEAR_FLAGS = ("mask", "train_detail", "training_detail")
_BOOLEANS = dict.fromkeys(("true", "1", "1.0"), True) | dict.fromkeys(("false", "0", "0.0"), False)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_THINK_BLOCK = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)", re.S)


def split_thinking(text: str) -> tuple[str | None, str]:
    """Return the reasoning in the think block that opens a text, or None without one, and the text after it."""
    return (block[1].strip(), block[2]) if (block := _THINK_BLOCK.fullmatch(text)) else (None, text)


def read_turn_fields(role: str, fields: Mapping[str, Any]) -> Message:
    """Return a message without parts, from all of a turn's keys but its role and content."""
    stored = parse_structured(fields.get(AS_JSON))
    given = {**fields, AS_JSON: None, **stored} if isinstance(stored, dict) else fields
    left = {str(key): value for key, value in given.items() if value not in (None, "", [], {})}
    message = Message(role, ())
    if role == "assistant":
        message = Message(role, (), _take_reasoning(left), _take_calls(left), _take_loss(left))
    elif misplaced := left.keys() & set(_CALL_KEYS):
        raise InputError(f"a {role} message has {min(misplaced)}; move the calls to an assistant message")
    else:  # these turns are never learnt, so a flag that says so is understood
        left = {
            key: value for key, value in left.items() if key not in _LOSS_FLAGS or _is_learnt(key, value) is not False
        }
    if role == "tool":
        message = replace(message, name=str(left.pop("name", "")), call_id=str(left.pop("tool_call_id", "")))
    return replace(message, unread=json.dumps(left, default=str)) if left else message


def check_part(part: Mapping[str, Any]) -> None:
    """Refuse a loss flag on a part of a message's content."""
    for key in sorted(part.keys() & {*_LOSS_FLAGS, *_UNCLEAR_FLAGS}):
        if key in _UNCLEAR_FLAGS or not _is_learnt(key, part[key]):
            raise InputError(f"a part of a message has {key}, and a turn is learnt whole; give the message loss: false")


def _is_learnt(flag: str, value: Any) -> bool | None:
    """Return what a loss flag says, or None if its value is neither on nor off."""
    state = _BOOLEANS.get(str(value).strip().lower())
    return None if state is None else state != _LOSS_FLAGS[flag]


def _take_loss(fields: dict[str, Any]) -> bool:
    loss = True
    for key in [key for key in fields if key in _LOSS_FLAGS or key in _UNCLEAR_FLAGS]:
        value = fields.pop(key)
        if key in _UNCLEAR_FLAGS or (is_learnt := _is_learnt(key, value)) is None:
            raise InputError(
                f"a message has {key} = {value!r:.40}, and a turn is either learnt whole or left out; "
                "give it loss: true or loss: false instead"
            )
        loss &= is_learnt
    return loss


def _take_reasoning(fields: dict[str, Any]) -> str:
    texts = set()
    for key in (key for key in _REASONING_KEYS if key in fields):
        if not isinstance(text := fields.pop(key), str):
            raise InputError(f"a message has {key} = {text!r:.40}; give its reasoning as text")
        texts.add(clean_text(text).strip().removeprefix("<think>").removesuffix("</think>").strip())
    if len(texts - {""}) > 1:
        raise InputError(f"a message has different texts in two of {', '.join(_REASONING_KEYS)}; keep one")
    return max(texts, default="")


def _take_calls(fields: dict[str, Any]) -> tuple[FunctionCall, ...]:
    return tuple(call for key in _CALL_KEYS if key in fields for call in read_calls(fields.pop(key)))


def read_calls(value: Any) -> tuple[FunctionCall, ...]:
    """Parse one tool call or several, as structs or as JSON text, which may stand between <tool_call> tags."""
    if isinstance(value, str):
        tagged = re.fullmatch(r"\s*<tool_call>(.*)</tool_call>\s*", value, re.S)
        texts = re.split(r"</tool_call>\s*<tool_call>", tagged[1]) if tagged else [value]
        return tuple(_read_call(call) for text in texts for call in _as_list(_from_json(text)))
    return tuple(map(_read_call, _as_list(value)))


def _read_call(call: Any) -> FunctionCall:
    function = _from_json(call.get("function", call)) if isinstance(call := _from_json(call), dict) else None
    if not isinstance(function, dict) or not function.get("name") or not isinstance(function["name"], str):
        raise InputError(f'a tool call is {call!r:.60}; give it as {{"name": ..., "arguments": {{...}}}}')
    name = function["name"]
    keys = [key for key in function if key not in ("name", "id", "type", "index")]
    if keys not in ([], ["arguments"], ["parameters"], ["args"]):
        raise InputError(f"the call of {name} has {', '.join(keys)}; give it only a name and arguments")
    if not isinstance(arguments := _from_json(function[keys[0]] or {}) if keys else {}, dict):
        raise InputError(f"the call of {name} has the arguments {arguments!r:.60}; give a mapping, or its JSON")
    return FunctionCall(clean_text(name), as_json_text(arguments), str(call.get("id", "")))


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Return a `tools` cell as schemas in OpenAI's format, or nothing if it holds something else, such as names."""
    tools = [_from_json(tool) for tool in _as_list(_from_json(value))]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        return ()
    return tuple({"type": "function", "function": json.loads(as_json_text(function))} for function in functions)


def as_json_text(value: Any) -> str:
    """Return a value as JSON, in the form that chat templates write."""
    return clean_text(json.dumps(value, ensure_ascii=False, default=str))


def _from_json(value: Any) -> Any:
    """Parse text that holds JSON, and keep its nulls, which here are values. Return anything else unchanged."""
    parsed = parse_structured(value.strip()) if isinstance(value, str) else value  # also limits the nesting
    try:
        return json.loads(value) if isinstance(value, str) and not isinstance(parsed, str) else parsed
    except ValueError:  # it is in Python's syntax
        return parsed


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
