"""A run's tools: load them, tell the model of them, and run its calls."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from reelrl.config import Settings
from reelrl.config.schema import ToolSettings
from reelrl.envs.tools import zoom
from reelrl.envs.tools.clip import clip_tool
from reelrl.envs.tools.custom import custom_tool, inspect_tool
from reelrl.envs.tools.formats import FORMATS, Written, format_of
from reelrl.envs.tools.tool import BadCall, Scene, Tool, Unreadable, quoted
from reelrl.envs.world import Result, Turn
from reelrl.errors import InputError, suggest
from reelrl.types import Call, Medium, Message, Note, Question, StopReason
from reelrl.workers import WorkerPool

_BUILT_IN = {"zoom": zoom.zoom_tool, "clip": clip_tool}
log = logging.getLogger(__name__)


@contextmanager
def open_tools(settings: Settings) -> Iterator[list[Tool]]:
    """None where episodes have one turn."""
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


class Toolbox:
    def __init__(self, tools: Sequence[Tool], chat_template: str, settings: Settings) -> None:
        self._settings, native = settings.tools, format_of(chat_template)
        name = native or "hermes" if self._settings.format == "auto" else self._settings.format
        self.tools = [tool for tool in tools if name != "grounding" or tool.name == zoom.NAME]
        self.format, self._is_native = FORMATS[name], name == native
        self.stop_text = f"</{self.format.tag}>" if self.tools and self.format.stops_at_tag else None

    def for_question(self, question: Question) -> list[Tool]:
        kinds = {None, *(ref.kind for ref in question.media)}
        return [tool for tool in self.tools if tool.needs in kinds]

    def offer(self, question: Question) -> Question:
        """The question as the model gets it: told of its tools, and with any earlier results as observations."""
        if not (tools := self.for_question(question)):
            return question
        question = replace(question, messages=self._as_observations(question))
        said = "".join(str(part) for m in question.messages if m.role in ("system", "user") for part in m.parts)
        taught = [name for name, known in FORMATS.items() if f"<{known.tag}>" in said]
        if taught and f"<{self.format.tag}>" not in said:
            raise InputError(
                f"{question.origin} tells the model to write <{FORMATS[taught[0]].tag}> calls, which would not be "
                f"run; set tools.format={taught[0]}"
            )
        if taught or not self._settings.describe:
            if not self._settings.unit and any(tool.name == zoom.NAME for tool in tools):
                raise InputError(
                    f"{question.origin}: reelrl does not describe the zoom tool here, so it can't know the unit of a "
                    f"box; set tools.unit to what the model is told: {', '.join(zoom.UNITS)}"
                )
            return question
        if self._is_native:
            return replace(question, tools=tuple(tool.schema for tool in tools))
        first, text = question.messages[0], self.format.describe(tools)
        if first.role == "system":
            return replace(
                question, messages=(Message("system", (*first.parts, f"\n\n{text}")), *question.messages[1:])
            )
        return replace(question, messages=(Message("system", (text,)), *question.messages))

    def run(self, scene: Scene, calls: Sequence[Written], turn: int) -> Result:
        result, tools = Result(goes_on=True), self.for_question(scene.question)
        for count, written in enumerate(calls[: self._settings.max_calls + 1]):
            call = Call(turn, None, None)
            try:
                if count == self._settings.max_calls:
                    raise BadCall(f"only the first {count} calls of a turn are run")
                name, arguments = self.format.parse(written, tools)
                call = Call(turn, name.encode(errors="replace").decode(), json.dumps(arguments))
                if not (tool := next((tool for tool in tools if name in (tool.name, *tool.aliases)), None)):
                    raise BadCall(f"there is no tool {quoted(name)}; use {' or '.join(tool.name for tool in tools)}")
                output = tool.run(scene, arguments)
            except BadCall as error:
                if isinstance(error, Unreadable):
                    result.notes.append(Note("unreadable", str(error.__cause__)))
                message = str(error).encode(errors="replace").decode()
                call, output = replace(call, error=message), [f"Error: {message}"]
            before, after = self._around(turn, len(scene.returned) + len(result.media) + 1)
            result.parts += ["\n" * bool(count) + before, *output, after]
            result.calls.append(call)
        return result

    def _around(self, turn: int, number: int) -> tuple[str, str]:
        text = (self._settings.observation or self.format.observation).replace("{turn}", str(turn))
        before, _, after = text.replace("{number}", str(number)).partition("{result}")
        return before, after

    def _as_observations(self, question: Question) -> tuple[Message, ...]:
        """`tool` messages as `run` would write them, so that SFT teaches what RL will show."""
        messages: list[Message] = []
        turn, number, last_role = -1, 1, ""
        for message in question.messages:
            if message.role == "tool":
                before, after = self._around(turn, number)
                if before.strip() and str(next(iter(message.parts), "")).lstrip().startswith(before.strip()):
                    before = after = ""  # the row has written them itself
                earlier = (*messages.pop().parts, "\n") if last_role == "tool" else ()
                messages.append(Message("user", tuple(p for p in (*earlier, before, *message.parts, after) if p != "")))
                number += sum(isinstance(p, int) and question.media[p].kind == "image" for p in message.parts)
            else:
                messages.append(message)
                turn += message.role == "assistant"
            last_role = message.role
        return tuple(messages)


@dataclass(frozen=True)
class ToolWorld:
    """An episode goes on for as long as the model calls tools."""

    toolbox: Toolbox
    scene: Scene

    def respond(self, turn: Turn) -> Result:
        if turn.is_cut or not (calls := self.toolbox.format.find(turn.written)):
            return Result()
        return Result(ending=StopReason.TURNS) if turn.is_last else self.toolbox.run(self.scene, calls, turn.number)

    def show(self, media: Sequence[Medium]) -> None:
        self.scene.show(media)
