"""Apply EasyR1's format prompt, a Jinja template that rewrites the last user message."""

import re
from dataclasses import replace
from pathlib import Path

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from reelrl.errors import InputError, brief
from reelrl.files import joint_digest, text_encoding
from reelrl.types import Message, Question

_MEDIA_PLACEHOLDER = re.compile("\ue000(\\d+)\ue001")  # a media index between two private-use characters


class FormatPrompt:
    """A FormatPrompt renders a question's last user message through a sandboxed template, keeping its media."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            text = path.read_text(encoding=text_encoding(path.read_bytes())).strip()
            self._template = ImmutableSandboxedEnvironment(undefined=StrictUndefined).from_string(text)
        except (OSError, UnicodeDecodeError, TemplateError) as error:
            raise InputError(f"data.format_prompt: {path} can't be used ({brief(error)}); give a Jinja file") from error
        self.digest = joint_digest([text])

    def __call__(self, question: Question) -> Question:
        messages = list(question.messages)
        index = max(i for i, message in enumerate(messages) if message.role == "user")
        old = messages[index].parts
        content = "".join(part if isinstance(part, str) else f"\ue000{part}\ue001" for part in old)
        try:
            segments = _MEDIA_PLACEHOLDER.split(self._template.render(content=content, extra_info=question.extra))
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{self._path} fails on it ({brief(error)}); correct the template or the row") from error
        if list(map(int, segments[1::2])) != [part for part in old if isinstance(part, int)]:
            raise InputError(f"{self._path} drops or repeats its media; use {{{{ content }}}} once")
        messages[index] = Message(
            "user", tuple(int(text) if i % 2 else text for i, text in enumerate(segments) if text)
        )
        return replace(question, messages=tuple(messages))
