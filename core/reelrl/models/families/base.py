"""Encode questions for any transformers image-text model, through its own processor."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForImageTextToText

from reelrl.errors import InputError, brief
from reelrl.media.geometry import Size, shrink, within
from reelrl.models.chat import MARKER, TEMPLATE_ERRORS, ChatTemplate
from reelrl.models.families.pixels import Normalisation
from reelrl.models.features import Features
from reelrl.models.taught_turn import TaughtTurn, taught_turn
from reelrl.types import EncodedMedia, MediaKind, Medium, Message, Question, Span

_REWARD_TAG = re.compile(r"think|answer|_of_box", re.I)
# The unit in which a model was trained to write boxes and points, by `model_type`, under the names of `tools.unit`.
_BOX_UNITS = {"qwen2_5_vl": "view_pixels"} | dict.fromkeys(
    ("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "internvl", "glm4v", "glm4v_moe"), "thousandths"
)


class Family:
    """A Family holds what differs between models. A subclass adds what the shared-prefix path needs."""

    auto_class = AutoModelForImageTextToText
    shares_prefix = False
    sees_media = True
    pixel_keys: Mapping[str, MediaKind] = {}  # the inputs that are kept as uint8, and that `features` replaces
    template_kwargs: Mapping[str, Any] = {}  # the variables that its chat template gets

    def __init__(self, config: Any, processor: Any) -> None:
        """Without a processor, a family can run its model on `blank_prompt`, and can't encode or decode."""
        self.config = config
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.processor, self.template_kwargs)

    @property
    def placeholder_ids(self) -> list[int]:
        """Return the tokens that stand for a part of a medium, and so must never be sampled."""
        ids = (getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return sorted({token for token in ids if token is not None})

    @cached_property
    def blocked_ids(self) -> list[int]:
        """Return the ids that are never sampled: the placeholders, and then those that the tokenizer lacks.

        Many models pad their embedding beyond the tokenizer. Such an id has no text, so no reward would ever see it.
        """
        if self.tokenizer is None:
            return self.placeholder_ids
        known = {*self.tokenizer.get_vocab().values(), *self.placeholder_ids}
        return self.placeholder_ids + [i for i in range(self.config.get_text_config().vocab_size) if i not in known]

    @property
    def context(self) -> int | None:
        """Return the most tokens that the model takes in one sequence."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def encode(self, question: Question, media: Sequence[Medium], cut: int = 0) -> Span:
        """Return the question's prompt, which is the root of its token tree, without its last `cut` characters."""
        if media and not self.sees_media:
            raise InputError(f"{question.origin} has media, and the model reads only text; use an image-text model")
        with _refusals(question):
            text = self._render(question, media)
            inputs = self._process(text[: len(text) - cut], media)
        return self.make_span(None, _tensors(inputs), media)

    def encode_observation(
        self, question: Question, observed: Message | Sequence[Message], media: Sequence[Medium], reply: Span
    ) -> Span:
        """Return what the chat template writes from the end of `reply` to the start of the next one.

        The reply itself is never rendered: that would encode it again, and some templates rewrite earlier turns.
        """
        if media and not self.sees_media:
            raise InputError(f"{question.origin}: a tool returned media, and the model reads only text; return text")
        observed = (observed,) if isinstance(observed, Message) else observed
        messages = Message("user", ("?",)), Message("assistant", (MARKER,)), *observed
        with _refusals(question):
            _, found, text = self._render(replace(question, messages=messages, tools=()), media).partition(MARKER)
            if not found:
                raise ValueError("its chat template leaves out earlier replies")
            if (ending := self.tokenizer.decode(list(reply.tokens[-1:]))) and self._special_tokens.fullmatch(ending):
                text = text.removeprefix(ending)
            return self.make_span(reply, _tensors(self._process(text, media, opens=False)), media)

    def make_span(
        self,
        parent: Span | None,
        inputs: Mapping[str, Tensor],
        media: Sequence[Medium] = (),
        features: Features | None = None,
    ) -> Span:
        """Wrap the processor's output, a batch of one, in a span."""
        tokens = tuple(inputs["input_ids"][0].tolist())
        others = {key: tensor for key, tensor in inputs.items() if key != "input_ids"}
        if not others and not features:
            return Span(parent, tokens)
        digest = _digest({key: tensor for key, tensor in others.items() if not key.endswith("_ids")}, features)
        return self._span_with_media(parent, inputs, digest, media, features)

    def _span_with_media(
        self,
        parent: Span | None,
        inputs: Mapping[str, Tensor],
        digest: bytes,
        media: Sequence[Medium] = (),
        features: Features | None = None,
    ) -> Span:
        tokens, positions = tuple(inputs["input_ids"][0].tolist()), self.media_positions(inputs)
        encoded = EncodedMedia(
            digest=digest,
            descriptions=tuple(map(self.describe, media)),
            position_count=len(tokens) if positions is None else int(positions.max()) + 1,
            positions=positions,
            inputs={key: tensor for key, tensor in inputs.items() if key != "input_ids"},
            features=features,
        )
        return Span(parent, tokens, encoded)

    def blank_prompt(self, tokens: int, pixels_per_frame: int) -> Span:
        """Return a prompt of exactly `tokens` tokens, made from the configuration alone, for measuring memory.

        As many whole frames as fit show a black video, whose pixels take no memory, and the rest is text. All of it is
        text where no frame fits, or where the family does not run the tower itself.
        """
        inputs = self._blank_inputs(tokens, pixels_per_frame)
        if not inputs:
            return Span(None, (self._blank_token,) * tokens)
        digest = hashlib.sha256(f"blank {tokens} {pixels_per_frame}".encode()).digest()
        return self._span_with_media(None, inputs, digest)

    def _blank_inputs(self, tokens: int, pixels_per_frame: int) -> dict[str, Tensor]:
        """Return what the processor would give for `blank_prompt`, or nothing if that is all text."""
        return {}

    def _blank_ids(self, video: list[int], tokens: int) -> Tensor:
        return torch.tensor([video + [self._blank_token] * (tokens - len(video))])

    @property
    def _blank_token(self) -> int:
        return min({*range(len(self.placeholder_ids) + 1)} - {*self.placeholder_ids})

    def decode_text(self, ids: Sequence[int]) -> str:
        """Decode ids without the special tokens, apart from the tags that mark thinking and answers."""
        return self.tokenizer.decode([token for token in ids if token not in self._hidden_ids])

    @cached_property
    def _hidden_ids(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder
        special = {*self.tokenizer.all_special_ids, *(token for token in added if added[token].special)}
        return frozenset(token for token in special if not _REWARD_TAG.search(self.tokenizer.decode([token])))

    def escape_special_tokens(self, text: str) -> str:
        """Break up whatever would be read as a special token in an environment's text, which may quote the model."""
        text = text.encode(errors="replace").decode()
        return self._special_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        tokens = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        tokens |= set(filter(None, self.tokenizer.convert_ids_to_tokens(self.placeholder_ids)))
        return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")

    def view_size(self, medium: Medium) -> Size:
        """Return the size at which the model gets an image."""
        return within(medium.frames[0].size, medium.max_pixels)

    @property
    def box_unit(self) -> str | None:
        """Return the unit in which the model writes coordinates, or None if it has no convention."""
        return _BOX_UNITS.get(self.config.model_type)

    def describe(self, medium: Medium) -> dict[str, Any]:
        """Describe a medium, with the size at which the model gets it and the unit in which it writes coordinates."""
        return medium.describe() | {"view_size": list(self.view_size(medium)), "box_unit": self.box_unit}

    def as_seen(self, medium: Medium) -> Medium:
        """Return the medium with its frames at the size at which the model gets them, and without its original."""
        frames = tuple(self._resized(medium, frame) for frame in range(len(medium.frames)))
        return replace(medium, frames=frames, original=None, original_size=tuple(medium.describe()["original_size"]))

    def _resized(self, medium: Medium, frame: int) -> Image:
        return shrink(medium.frames[frame], medium.max_pixels)

    def taught_turn(self, context: Question, media: Sequence[Medium], reply: Message) -> TaughtTurn:
        """Return the text that the chat template writes for this reply, and the prompt that it follows."""
        if context.thinking is None:  # what the settings say holds for a reply with reasoning too
            context = replace(context, thinking=self.template_kwargs.get("enable_thinking"))
        with _refusals(context):
            return taught_turn(partial(self._render, media=media), context, reply)

    def closing_length(self, question: Question) -> int:
        """Return how many tokens the chat template writes after the last message's text, to open the reply."""
        text = self._render(replace(question, messages=(Message("user", (MARKER,)),), tools=()), ())
        return len(self.tokenizer.encode(text.rpartition(MARKER)[2], add_special_tokens=False))

    def encode_reply(self, text: str, stop_ids: list[int]) -> list[int]:
        """Return the ids of a taught text, up to its end token. Where the template writes none, one is added."""
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        if ends := [i for i, token in enumerate(ids) if token in stop_ids]:
            return ids[: ends[-1] + 1]
        return [*ids, self.tokenizer.eos_token_id if self.tokenizer.eos_token_id in stop_ids else stop_ids[0]]

    def stop_ids(self, configured: Sequence[int]) -> list[int]:
        """Return the tokens that end a reply: the configured ones, the tokenizer's, and the chat template's."""
        if self.tokenizer is None:
            return sorted(configured)
        ids = {*configured, self.tokenizer.eos_token_id} - {None}
        ending = self.tokenizer.encode(self.template.turn_ending.strip(), add_special_tokens=False)
        if ids.isdisjoint(ending):  # as in a base model that was given a chat template
            special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
            ids.update(list(takewhile(special.__contains__, ending))[-1:])
        return sorted(ids)

    def _render(self, question: Question, media: Sequence[Medium]) -> str:
        texts = [text for message in question.messages for text in message.texts]
        for token in filter(None, self.tokenizer.convert_ids_to_tokens(self.placeholder_ids)):
            if any(token in text for text in (*texts, str(question.tools))):
                raise InputError(f"{question.origin}: its text has {token} with no medium behind it; add one or reword")
        return self.template.render(question, partial(self._content, media=media))

    def normalisation(self, kind: MediaKind) -> Normalisation:
        """Return how the processor turns the bytes of this kind of medium into floats."""
        return Normalisation.of(getattr(self.processor, f"{kind}_processor")) if self.processor else Normalisation()

    def normalise(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a span's inputs as the model's own forward pass takes them, with the pixels as floats."""
        return {
            key: self.normalisation(self.pixel_keys[key]).apply(tensor) if key in self.pixel_keys else tensor
            for key, tensor in inputs.items()
        }

    def features(self, model: Any, inputs: Mapping[str, Tensor], device: torch.device) -> Features:
        """Run the vision tower on a span's inputs, which go from the CPU to the device a few frames at a time."""
        raise NotImplementedError

    @property
    def feature_levels(self) -> int:
        """Return how many vectors the tower gives for each placeholder."""
        return 1

    def visual_rows(self, placed: Sequence[tuple[Span, Features]]) -> Tensor:
        """Return the tower's vectors [placeholders, levels, H] for spans, in the order of their placeholders."""
        rows = []
        for span, features in placed:
            by_kind = torch.cat([self._levels(output) for output in features.values()])
            if len(features) > 1:  # images and videos may come in any order
                tokens = torch.tensor(span.tokens)
                places = [(tokens == getattr(self.config, f"{kind}_token_id")).nonzero()[:, 0] for kind in features]
                by_kind = by_kind.index_select(0, torch.cat(places).argsort().to(by_kind.device, non_blocking=True))
            rows.append(by_kind)
        return torch.cat(rows)

    def _levels(self, output: Any) -> Tensor:
        levels = [output.pooler_output, *output.get("deepstack_features", ())]
        return torch.stack([torch.cat([part.flatten(0, -2) for part in level]) for level in levels], dim=1)

    def embed_media(self, embeddings: Tensor, places: Tensor, rows: Tensor) -> dict[str, Any]:
        """Return the language model's inputs, with `visual_rows` at these places of `embeddings` [1, T, H]."""
        return {"inputs_embeds": embeddings.index_copy(1, places, rows[None, :, 0])}

    def media_positions(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """Return the position ids [axes, tokens] of a span with media, or None if they simply count its tokens."""
        return None

    def position_ids(self, positions: Tensor) -> Tensor:
        """Shape positions [axes, B, T] as the language model takes them."""
        return positions[0]

    def prepare_decoder(self, decoder: Any) -> None:
        """Adapt a language model that has just been loaded to the inputs that `embed_media` gives it."""

    def _content(self, parts: Sequence[str | int], media: Sequence[Medium]) -> list[dict[str, str]]:
        content = []
        for part in parts:
            content += [_text(part)] if isinstance(part, str) else self._medium_content(media[part])
        return content or [_text("")]

    def _medium_content(self, medium: Medium) -> list[dict[str, str]]:
        """Show a video as images, each after its time, since few chat templates know video."""
        if medium.kind == "image":
            return [{"type": "image"}]
        content = []
        for frame in range(len(medium.frames)):
            content += [_text(medium.caption(frame)), {"type": "image"}]
        return [*content, _text("\n\n")]

    def _process(self, text: str, media: Sequence[Medium], opens: bool = True) -> dict[str, Any]:
        """Run the processor. `opens` is false for a text that continues earlier ids."""
        images = [shrink(frame, medium.max_pixels) for medium in media for frame in medium.frames]
        if not images:
            return self._tokenize(text, opens)
        special = opens and self._adds_special_tokens(text)
        return dict(self.processor(text=[text], images=[images], add_special_tokens=special, return_tensors="pt"))

    def _tokenize(self, text: str, opens: bool) -> dict[str, Any]:
        encoded = self.tokenizer([text], add_special_tokens=opens and self._adds_special_tokens(text), verbose=False)
        return {"input_ids": encoded["input_ids"]}

    def _adds_special_tokens(self, text: str) -> bool:
        """Decide as `apply_chat_template` does: a processor adds them unless the template did, a tokenizer never."""
        return self.sees_media and not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))


@contextmanager
def _refusals(question: Question) -> Iterator[None]:
    try:
        yield
    except TEMPLATE_ERRORS as error:
        raise InputError(
            f"{question.origin}: the model's processor refuses it ({brief(error)}); correct or remove the row"
        ) from error


def _tensors(inputs: dict[str, Any]) -> dict[str, Tensor]:
    return {key: torch.as_tensor(value) for key, value in inputs.items() if key != "attention_mask"}


def _digest(inputs: dict[str, Tensor], features: Features | None) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in [*sorted(inputs.items()), *(("features", leaf) for leaf in tree_leaves(features or {}))]:
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
