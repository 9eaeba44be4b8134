"""Find a model's chat template, and render conversations with it."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import ProcessorMixin

from reelrl.errors import InputError, brief
from reelrl.types import Message, Question

MARKER = "reelrl-marker"  # stands for a text, to see where the template writes it
TEMPLATE_ERRORS = (ValueError, TypeError, TemplateError)
Content = Callable[[Sequence[str | int]], list[dict[str, str]]]  # from a message's parts to the template's
log = logging.getLogger(__name__)


def find_templates(processor: Any, folder: Path) -> dict[str, str]:
    """Return the model's chat templates by name, from the processor's files or else from the tokenizer's.

    A tokenizer does not read chat_template.json or processor_config.json, nor a processor tokenizer_config.json.
    """
    found = (
        processor.chat_template
        or getattr(processor, "tokenizer", processor).chat_template
        or ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")
    )
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    templates = found if isinstance(found, dict) else {"default": found} if found else {}
    if len(templates) > 1 and "default" not in templates:
        raise ValueError(f"it has the chat templates {', '.join(sorted(templates))}, and none named default")
    return {"default": next(iter(templates.values()))} if len(templates) == 1 else templates


def text_parts(parts: Sequence[str | int]) -> list[dict[str, str]]:
    """Return a message without media as the list of parts that a chat template takes."""
    return [{"type": "text", "text": str(part)} for part in parts or ("",)]


def think_block(reasoning: str) -> str:
    """Return reasoning as the text that opens a reply, for a template that has no form of its own for it."""
    return f"<think>\n{reasoning}\n</think>\n\n"


class ChatTemplate:
    """A ChatTemplate renders messages as the model's own template does, and notices what that would leave out."""

    def __init__(self, processor: Any, kwargs: Mapping[str, Any]) -> None:
        """`kwargs` are variables that the template gets each time that it is applied."""
        self._processor, self._kwargs, found = processor, kwargs, processor.chat_template
        self._templates: dict[str, str] = found if isinstance(found, dict) else {"default": found}

    def check(self, key: str) -> None:
        """Raise InputError, naming the setting `key`, unless the template writes a question with its variables."""
        taken = {"messages", *inspect.signature(self._processor.apply_chat_template).parameters}
        for name in self._kwargs:
            if name in taken:
                raise InputError(f"data.chat_template_kwargs.{name} is not a variable that can be set; remove it")
            if not any(_mentions(text, name) for text in self._templates.values()):
                log.warning(f"data.chat_template_kwargs.{name} has no effect, because the chat template never reads it")
        try:
            text = self._render(Question("", "", (Message("user", (MARKER,)),), (), None))
        except TEMPLATE_ERRORS as error:
            raise InputError(f"with this {key}, the chat template fails ({brief(error)}); correct it") from error
        if MARKER not in text:
            raise InputError(f"with this {key}, the chat template leaves out the user's message; correct it")

    def source(self, with_tools: bool) -> str:
        """Return the Jinja text that renders a conversation, chosen as transformers' tokenizers choose it."""
        return self._templates["tool_use" if with_tools and "tool_use" in self._templates else "default"]

    def render(self, question: Question, content: Content = text_parts) -> str:
        """Render the question's messages, followed by the generation prompt unless the last is the assistant's."""
        self._check_nothing_is_dropped(question)
        return self._render(question, content)

    def _render(self, question: Question, content: Content = text_parts) -> str:
        conversation = []
        for message in question.messages:
            if message.reasoning and not self._writes_reasoning:
                message = replace(message, parts=(think_block(message.reasoning), *message.parts), reasoning="")
            has_media = not all(isinstance(part, str) for part in message.parts)
            if has_media and not self._takes_parts:
                raise ValueError("its chat template takes only text, and has no place for media")
            # A template tests the content to see whether any text precedes the calls.
            as_parts = self._takes_parts and (message.parts or not message.calls)
            written = content(message.parts) if as_parts else message.text
            conversation.append(message.as_dict(written, parse_arguments=self._takes_mappings))
        options = {} if question.thinking is None else {"enable_thinking": question.thinking}
        return self._apply(conversation, question.tools, **options)

    def _apply(self, conversation: list[dict[str, Any]], tools: Sequence[dict[str, Any]] = (), **options: Any) -> str:
        source = self.source(bool(tools))
        # A processor takes any keyword that its template does not use for an option of its own.
        variables = {name: value for name, value in {**self._kwargs, **options}.items() if _mentions(source, name)}
        return self._processor.apply_chat_template(
            conversation,
            chat_template=source,
            tools=list(tools) or None,
            add_generation_prompt=conversation[-1]["role"] != "assistant",
            tokenize=False,
            **variables,
        )

    def _check_nothing_is_dropped(self, question: Question) -> None:
        """Refuse a conversation with a role or a call that the template skips without an error, as many do."""
        expected, messages = {}, []
        for index, message in enumerate(question.messages):
            marker = f"{MARKER}-{index}-"
            if message.role not in ("user", "assistant") and (index or message.role != "system"):
                expected[marker] = f"a message with the role {message.role}"
                message = replace(message, parts=(marker,))
            else:
                message = replace(message, parts=("?",) * bool(message.parts))
            calls = tuple(replace(call, name=f"{marker}{number}-") for number, call in enumerate(message.calls))
            expected |= {call.name: "a tool call" for call in calls}
            messages.append(replace(message, calls=calls))
        text = self._render(replace(question, messages=tuple(messages))) if expected else ""
        for marker, what in expected.items():
            if marker not in text:
                raise ValueError(f"its chat template leaves out {what}")

    def _probe(self, reply: dict[str, Any], as_parts: bool) -> str:
        """Render a question and this reply, whose text is the marker. Return nothing if the template refuses them."""
        asked, said = (text_parts((text,)) if as_parts else text for text in ("?", MARKER))
        with suppress(*TEMPLATE_ERRORS):
            return self._apply([{"role": "user", "content": asked}, {"role": "assistant", "content": said} | reply])
        return ""

    @cached_property
    def _takes_parts(self) -> bool:
        """Return whether the template takes a list of parts. One that was written for text prints it, or fails."""
        as_parts, as_text = (self._probe({}, each) for each in (True, False))
        takes_parts, takes_text = MARKER in as_parts and "'type'" not in as_parts, MARKER in as_text
        if isinstance(self._processor, ProcessorMixin):
            return takes_parts or not takes_text
        return takes_parts and not takes_text

    @cached_property
    def _writes_reasoning(self) -> bool:
        """Return whether the template has a form for reasoning, if only before a call."""
        thought = f"{MARKER}-thought"
        replies = ({"reasoning_content": thought} | more for more in ({}, _probe_call({})))
        return any(thought in self._probe(reply, self._takes_parts) for reply in replies)

    @cached_property
    def _takes_mappings(self) -> bool:
        """Return whether the template takes a call's arguments as a mapping. A few take only their JSON."""
        as_parts = self._takes_parts
        return bool(self._probe(_probe_call({}), as_parts) or not self._probe(_probe_call("{}"), as_parts))

    @cached_property
    def turn_ending(self) -> str:
        """Return what the template writes after the text of a last assistant turn."""
        return self._probe({}, self._takes_parts).partition(MARKER)[2]


def _mentions(template: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", template))


def _probe_call(arguments: Any) -> dict[str, Any]:
    return {"tool_calls": [{"type": "function", "function": {"name": "probe", "arguments": arguments}}]}
