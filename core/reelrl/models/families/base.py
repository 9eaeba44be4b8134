"""Any transformers image-text model, through its own processor. Subclasses add the shared-prefix path."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoModelForImageTextToText

from reelrl.errors import InputError, brief
from reelrl.media.geometry import Size, shrink, within
from reelrl.types import Medium, Message, Prompt, Question, derive_seed

_REPLY = "reelrl-reply"


class Family:
    auto_class = AutoModelForImageTextToText
    shares_prefix = False
    sees_media = True
    pixel_keys: tuple[str, ...] = ()  # the inputs that `features` replaces

    def __init__(self, config: Any, processor: Any) -> None:
        self.config = config
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)

    @property
    def placeholder_ids(self) -> list[int]:
        """Tokens that stand for a piece of a medium, and so must never be sampled."""
        ids = (getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return sorted({token for token in ids if token is not None})

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def encode(self, question: Question, media: Sequence[Medium]) -> Prompt:
        if media and not self.sees_media:
            raise InputError(f"{question.origin} has media, and the model reads only text; use an image-text model")
        with _refusals(question):
            inputs = self._process(self._render(question, media), media)
        return Prompt(_tensors(inputs), key=derive_seed(question.id))

    def encode_observation(self, question: Question, message: Message, media: Sequence[Medium], last: int) -> Prompt:
        """What the template writes from the end of a reply, whose `last` id is given, to the start of the next.

        The reply itself is never rendered: that would encode it again, and some templates rewrite earlier turns.
        """
        if media and not self.sees_media:
            raise InputError(f"{question.origin}: a tool returned media, and the model reads only text; return text")
        messages = Message("user", ("?",)), Message("assistant", (_REPLY,)), message
        with _refusals(question):
            _, found, text = self._render(replace(question, messages=messages, tools=()), media).partition(_REPLY)
            if not found:
                raise ValueError("its chat template leaves out earlier replies")
            if (ending := self.tokenizer.decode([last])) and self._special_tokens.fullmatch(ending):
                text = text.removeprefix(ending)
            return Prompt(_tensors(self._process(text, media, opens=False)))

    def plain_text(self, text: str) -> str:
        """Text from a tool, which may quote the model, with nothing that would be read as a special token."""
        text = text.encode(errors="replace").decode()
        return self._special_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        tokens = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        tokens |= set(filter(None, self.tokenizer.convert_ids_to_tokens(self.placeholder_ids)))
        return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")

    def view_size(self, medium: Medium) -> Size:
        """The size at which the model gets an image."""
        return within(medium.frames[0].size, medium.max_pixels)

    def encode_reply(self, question: Question, media: Sequence[Medium], reply: str, stop_ids: list[int]) -> list[int]:
        """The ids that follow the question's prompt when the template writes this reply, up to its end token."""
        answered = replace(question, messages=(*question.messages, Message("assistant", (reply,))))
        with _refusals(question):
            prompt, whole = self._render(question, media), self._render(answered, media)
        # Some templates open the reply in their prompt (with `<think>`, say), and write a finished turn otherwise.
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else reply
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        if ends := [i for i, token in enumerate(ids) if token in stop_ids]:
            return ids[: ends[-1] + 1]
        return [*ids, self.tokenizer.eos_token_id if self.tokenizer.eos_token_id in stop_ids else stop_ids[0]]

    def _render(self, question: Question, media: Sequence[Medium]) -> str:
        texts = [part for message in question.messages for part in message.parts if isinstance(part, str)]
        for token in filter(None, self.tokenizer.convert_ids_to_tokens(self.placeholder_ids)):
            if any(token in text for text in texts):
                raise InputError(f"{question.origin}: its text has {token} with no medium behind it; add one or reword")
        conversation = [
            {"role": message.role, "content": self._content(message.parts, media)} for message in question.messages
        ]
        is_open = conversation[-1]["role"] != "assistant"
        options: dict[str, Any] = {} if question.thinking is None else {"enable_thinking": question.thinking}
        options |= {"tools": list(question.tools)} if question.tools else {}
        return self.processor.apply_chat_template(
            conversation, add_generation_prompt=is_open, tokenize=False, **options
        )

    def features(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """The tower's output for each kind of medium, as the model takes it in `mm_encoder_outputs`."""
        return {}

    def positions(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """The prompt's position ids, [..., 1, P]. A reply's go on from their maximum."""
        return torch.arange(inputs["input_ids"].shape[1], device=inputs["input_ids"].device)[None]

    def _content(self, parts: Sequence[str | int], media: Sequence[Medium]) -> Any:
        content = []
        for part in parts:
            content += [_text(part)] if isinstance(part, str) else self._medium_content(media[part])
        return content or [_text("")]

    def _medium_content(self, medium: Medium) -> list[dict[str, str]]:
        """Few chat templates know video, so it goes in as images, each after its time."""
        if medium.kind == "image":
            return [{"type": "image"}]
        content = []
        for frame in range(len(medium.frames)):
            content += [_text(medium.caption(frame)), {"type": "image"}]
        return [*content, _text("\n\n")]

    def _process(self, text: str, media: Sequence[Medium], opens: bool = True) -> dict[str, Any]:
        """`opens` is false for a text that goes on from earlier ids."""
        images = [shrink(frame, medium.max_pixels) for medium in media for frame in medium.frames]
        if not images:
            return self._tokenize(text, opens)
        special = opens and self._adds_special_tokens(text)
        return dict(self.processor(text=[text], images=[images], add_special_tokens=special, return_tensors="pt"))

    def _tokenize(self, text: str, opens: bool) -> dict[str, Any]:
        encoded = self.tokenizer([text], add_special_tokens=opens and self._adds_special_tokens(text), verbose=False)
        return {"input_ids": encoded["input_ids"]}

    def _adds_special_tokens(self, text: str) -> bool:
        """As `apply_chat_template` decides: a processor adds them unless the template did, a tokenizer never."""
        return self.sees_media and not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))


@contextmanager
def _refusals(question: Question) -> Iterator[None]:
    try:
        yield
    except (ValueError, TemplateError) as error:
        raise InputError(
            f"{question.origin}: the model's processor refuses it ({brief(error)}); correct or remove the row"
        ) from error


def _tensors(inputs: dict[str, Any]) -> dict[str, Tensor]:
    return {key: torch.as_tensor(value) for key, value in inputs.items() if key != "attention_mask"}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
