"""Load a run's tools, describe them to the model, and run its calls."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from reelrl.config import Settings
from reelrl.config.schema import ToolSettings
from reelrl.envs.base import Observation
from reelrl.envs.tools import zoom
from reelrl.envs.tools.clip import clip_tool
from reelrl.envs.tools.custom import custom_tool, inspect_tool
from reelrl.envs.tools.formats import FORMATS, CallText, template_format
from reelrl.envs.tools.python import python_tool
from reelrl.envs.tools.tool import Tool, ToolContext, ToolError, UnreadableMedia, quoted
from reelrl.errors import InputError, suggest
from reelrl.types import Event, Medium, Message, Question, ToolCall
from reelrl.workers import WorkerPool

_BUILT_IN = {"zoom": zoom.zoom_tool, "clip": clip_tool, "python": python_tool}
log = logging.getLogger(__name__)


@contextmanager
def open_tools(settings: Settings) -> Iterator[list[Tool]]:
    """Yield the tools in `tools.use`, or none where episodes have one turn."""
    names = settings.tools.use if settings.rollout.max_turns > 1 else []
    if not names and settings.tools.use and settings.tools != ToolSettings():
        log.warning("the tools are off, because rollout.max_turns is 1")
    for name in (name for name in names if ":" not in name and name not in _BUILT_IN):
        raise InputError(f"tools.use has {name}, which is not built in and not module:name; {suggest(name, _BUILT_IN)}")
    with closing(WorkerPool(settings.tools.workers, [(inspect_tool, (n,)) for n in names if ":" in n])) as pool:
        tools = [
            _BUILT_IN[name](settings) if name in _BUILT_IN else custom_tool(name, pool, settings) for name in names
        ]
        for name, count in Counter(name for tool in tools for name in (tool.name, *tool.aliases)).items():
            if count > 1:
                raise InputError(f"tools.use has two tools named {name}; rename or remove one")
        yield tools


@dataclass(frozen=True)
class ToolResults:
    """ToolResults hold the outcome of one turn's calls: what the model reads next, and what is recorded."""

    observation: Observation
    calls: list[ToolCall]
    events: list[Event]


class Toolbox:
    """The Toolbox describes a run's tools to the model, and runs the calls that it writes."""

    def __init__(self, tools: Sequence[Tool], chat_template: str, settings: Settings) -> None:
        self._settings, native = settings.tools, template_format(chat_template)
        name = native or "hermes" if self._settings.format == "auto" else self._settings.format
        self.tools = [tool for tool in tools if name != "grounding" or tool.name == zoom.NAME]
        self.format, self._is_native = FORMATS[name], name == native
        self._writes_calls = "tool_calls" in chat_template
        self._lists_tools = bool(re.search(r"\btools\b", chat_template))
        self.stop_text = f"</{self.format.tag}>" if self.tools and self.format.stops_at_tag else None

    def for_question(self, question: Question) -> list[Tool]:
        """Return the tools that apply to the question's media."""
        kinds = {None, *(ref.kind for ref in question.media)}
        return [tool for tool in self.tools if tool.required_media in kinds]

    def offer(self, question: Question) -> Question:
        """Return the question as the model gets it: told of its tools, and with earlier results as observations.

        The chat template writes the row's own tools and calls. Where it can't, or where the run's tools are called in
        another format, they become text in `tools.format`.
        """
        tools, has_calls = self.for_question(question), any(turn.calls for turn in question.turns)
        if not (tools or has_calls or question.tools):
            return question
        writes_calls, lists_tools = (self._is_native,) * 2 if tools else (self._writes_calls, self._lists_tools)
        if not self.format.write and ((has_calls and not writes_calls) or (question.tools and not lists_tools)):
            raise InputError(
                f"{question.origin} has tool_calls or tools, which tools.format={self._settings.format} can't write; "
                "write them in the messages' text, or choose another format"
            )
        if tools or not writes_calls:
            question = replace(question, messages=self._as_observations(question))
        if not writes_calls:
            reply = question.reply and self._calls_as_text(question.reply)
            question = replace(question, messages=tuple(map(self._calls_as_text, question.messages)), reply=reply)
        schemas, first = self._schemas_to_describe(question, tools), question.messages[0]
        if lists_tools or not schemas:
            return replace(question, tools=schemas)
        text, others = self.format.describe(schemas), question.messages[first.role == "system" :]
        system = Message("system", (*first.parts, f"\n\n{text}") if first.role == "system" else (text,))
        return replace(question, messages=(system, *others), tools=())

    def _schemas_to_describe(self, question: Question, tools: Sequence[Tool]) -> tuple[dict[str, Any], ...]:
        """Return the schemas of the run's tools and of the row's, but for those that its prompt describes itself."""
        prompt = "".join(message.text for message in question.messages if message.role in ("system", "user"))
        mentioned = [name for name, known in FORMATS.items() if f"<{known.tag}>" in prompt]
        if tools and mentioned and f"<{self.format.tag}>" not in prompt:
            raise InputError(
                f"{question.origin} tells the model to write <{FORMATS[mentioned[0]].tag}> calls, which would not be "
                f"run; set tools.format={mentioned[0]}"
            )
        if mentioned or not self._settings.describe:
            if not self._settings.unit and any(tool.name == zoom.NAME for tool in tools):
                raise InputError(
                    f"{question.origin}: reelrl does not describe the zoom tool here, so it can't know the unit of a "
                    f"box; set tools.unit to what the model is told: {', '.join(zoom.UNITS)}"
                )
            tools = []
        described = {tool.name for tool in tools}
        if mentioned or "<tools>" in prompt:
            described |= {name for schema in question.tools if (name := schema["function"]["name"]) in prompt}
        own = (schema for schema in question.tools if schema["function"]["name"] not in described)
        return (*(tool.schema for tool in tools), *own)

    def _calls_as_text(self, message: Message) -> Message:
        if not message.calls or not (write := self.format.write):
            return message
        text = "\n".join(f"<{self.format.tag}>\n{write(call)}\n</{self.format.tag}>" for call in message.calls)
        return replace(message, parts=(*message.parts, "\n" * bool(message.parts) + text), calls=())

    def run(self, context: ToolContext, calls: Sequence[CallText], turn: int) -> ToolResults:
        """Run one turn's calls. A call that fails gets its error in place of a result."""
        parts, records, events = list[str | Medium](), list[ToolCall](), list[Event]()
        tools = self.for_question(context.question)
        for count, call_text in enumerate(calls[: self._settings.max_calls + 1]):
            call = ToolCall(turn, None, None)
            try:
                if count == self._settings.max_calls:
                    raise ToolError(f"only the first {count} calls of a turn are run")
                name, arguments = self.format.parse(call_text, tools)
                call = ToolCall(turn, name.encode(errors="replace").decode(), json.dumps(arguments))
                if not (tool := next((tool for tool in tools if name in (tool.name, *tool.aliases)), None)):
                    raise ToolError(f"there is no tool {quoted(name)}; use {' or '.join(tool.name for tool in tools)}")
                output = tool.run(context, arguments)
            except ToolError as error:
                if isinstance(error, UnreadableMedia):
                    events.append(Event("unreadable", str(error.__cause__)))
                message = str(error).encode(errors="replace").decode()
                call, output = replace(call, error=message), [f"Error: {message}"]
            number = len(context.returned_images) + sum(isinstance(part, Medium) for part in parts) + 1
            before, after = self._result_wrapper(turn, number)
            parts += ["\n" * bool(count) + before, *output, after]
            records.append(call)
        return ToolResults(Observation(tuple(parts)), records, events)

    def _result_wrapper(self, turn: int, number: int) -> tuple[str, str]:
        """Return the text before and after a result, from the observation's template."""
        text = (self._settings.observation or self.format.observation).replace("{turn}", str(turn))
        before, _, after = text.replace("{number}", str(number)).partition("{result}")
        return before, after

    def _as_observations(self, question: Question) -> tuple[Message, ...]:
        """Rewrite `tool` messages as `run` would write them, so that SFT teaches what RL will show."""
        messages: list[Message] = []
        turn, number, last_role = -1, 1, ""
        for message in question.messages:
            if message.role == "tool":
                before, after = self._result_wrapper(turn, number)
                if before.strip() and str(next(iter(message.parts), "")).lstrip().startswith(before.strip()):
                    before = after = ""  # the row already has the template's text
                earlier = (*messages.pop().parts, "\n") if last_role == "tool" else ()
                messages.append(Message("user", tuple(p for p in (*earlier, before, *message.parts, after) if p != "")))
                number += sum(isinstance(p, int) and question.media[p].kind == "image" for p in message.parts)
            else:
                messages.append(message)
                turn += message.role == "assistant"
            last_role = message.role
        return tuple(messages)
