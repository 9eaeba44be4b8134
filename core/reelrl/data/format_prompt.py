"""EasyR1's format prompt: a Jinja file that rewrites the last user message."""

import re
from dataclasses import replace
from pathlib import Path

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from reelrl.errors import InputError, brief
from reelrl.files import joint_digest, text_encoding
from reelrl.types import Message, Question

_PLACE = re.compile("\ue000(\\d+)\ue001")  # of a medium; these characters are for private use


class FormatPrompt:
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
            pieces = _PLACE.split(self._template.render(content=content, extra_info=question.extra))
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{self._path} fails on it ({brief(error)}); correct the template or the row") from error
        if list(map(int, pieces[1::2])) != [part for part in old if isinstance(part, int)]:
            raise InputError(f"{self._path} drops or repeats its media; use {{{{ content }}}} once")
        messages[index] = Message("user", tuple(int(text) if i % 2 else text for i, text in enumerate(pieces) if text))
        return replace(question, messages=tuple(messages))
