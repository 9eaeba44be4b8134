"""Make each request fit the engine's limit. Only a prompt without media is ever cut, and only if asked."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from reelrl.config import Settings
from reelrl.engines.limits import Limit
from reelrl.errors import InputError, Unusable, count
from reelrl.media.shrinking import smaller_versions
from reelrl.types import Event, Medium, Question, Span

Encode = Callable[[Sequence[Medium]], Span]


@dataclass(frozen=True)
class Fitted:
    """A Fitted is a prompt or an observation at the largest size that leaves room for a reply."""

    span: Span | None  # None if even the smallest version is too long
    media: list[Medium]
    full_length: int
    events: list[Event]


class ContextGuard:
    """The ContextGuard shrinks media and lowers budgets, so that no request exceeds the engine's limit."""

    def __init__(self, limit: Limit, settings: Settings, closing_length: Callable[[Question], int]) -> None:
        """`closing_length` counts the tokens with which the chat template ends a prompt and opens the reply."""
        self.limit, self._settings, self._closing_length = limit, settings.rollout, closing_length
        self._max_prompt = settings.data.max_prompt_tokens

    def budget(self, length: int, wanted: int) -> int:
        """Return how many of the `wanted` new tokens fit after `length` tokens."""
        return min(wanted, self.limit.room(length))

    def reserve(self, wanted: int) -> int:
        """Return the fewest new tokens that are worth a request."""
        return max(1, min(wanted, max(self._settings.min_room, self._settings.min_new_tokens)))

    def fits_prompt(self, length: int, reserve: int) -> bool:
        """Return whether a prompt is within `data.max_prompt_tokens`, and leaves `reserve` tokens for the reply."""
        return length <= (self._max_prompt or length) and self.limit.room(length) >= reserve

    def fit_prompt(
        self, question: Question, encode: Encode, media: Sequence[Medium], reserve: int
    ) -> tuple[Span, Fitted]:
        """Encode a prompt that leaves `reserve` tokens for the reply, or refuse it as `rollout.overlong` says."""
        policy = self._settings.overlong
        if policy.startswith("truncate") and not media:
            fitted = self._truncate(question, encode(()), reserve)
        else:
            fitted = self._fit(encode, media, 0, reserve, may_shrink=policy not in ("skip", "stop"))
        if fitted.span is None:
            raise (InputError if policy == "stop" else Unusable)(self.too_long(question, fitted.full_length, reserve))
        return fitted.span, fitted

    def fit_observation(self, encode: Encode, media: Sequence[Medium], before: int, wanted: int) -> Fitted:
        """Encode an observation that follows `before` tokens, shrunk if need be. After 0, it is a prompt."""
        return self._fit(encode, media, before, self.reserve(wanted), may_shrink=True)

    def overflow(self, before: int, length: int, wanted: int) -> str:
        """Return the message for an agent's history that does not fit. Clients recognise it by its opening words."""
        if not before and self._max_prompt and length > self._max_prompt:
            return (
                f"This model's maximum context length is {self._max_prompt} tokens before the first reply "
                f"(data.max_prompt_tokens), and the messages have {length}; shorten them"
            )
        return (
            f"This model's maximum context length is {self.limit.context} tokens, and the messages have at least "
            f"{before + length}, which leaves no room for {self.reserve(wanted)} of the reply; shorten them"
        )

    def too_long(self, question: Question, length: int, room: int) -> str:
        """Return the message for a prompt that does not fit."""
        smaller = {"image": "data.image.max_pixels or ", "video": "data.video.max_frames or ", "text": ""}
        if self._max_prompt and length > self._max_prompt:
            return (
                f"{question.origin}: its {length} prompt tokens exceed data.max_prompt_tokens={self._max_prompt}; "
                f"lower {smaller[question.modality]}the text's length, or raise that limit"
            )
        return (
            f"{question.origin}: its {length} prompt tokens and {room} of the reply exceed the context of "
            f"{self.limit.context}; lower {smaller[question.modality]}the text's length, or raise rollout.context"
        )

    def _truncate(self, question: Question, prompt: Span, reserve: int) -> Fitted:
        """Cut a text prompt's ids on the side that `rollout.overlong` names. Those that open the reply always stay."""
        full, side = len(prompt.tokens), self._settings.overlong.removeprefix("truncate_")
        if self.fits_prompt(full, reserve):
            return Fitted(prompt, [], full, [])
        kept = bisect_left(range(1, full), True, key=lambda length: not self.fits_prompt(length, reserve))
        if kept <= (closing := self._closing_length(question)):
            return Fitted(None, [], full, [])
        tail = max(closing, {"left": kept, "middle": kept - kept // 2, "right": 0}[side])
        tokens = prompt.tokens[: kept - tail] + prompt.tokens[full - tail :]
        return Fitted(
            Span(None, tokens), [], full, [Event("truncated", f"from {full} to {kept} tokens, at the {side}")]
        )

    def _fit(self, encode: Encode, media: Sequence[Medium], before: int, reserve: int, may_shrink: bool) -> Fitted:
        """Try the media at ever smaller sizes, and return the first encoding that leaves `reserve` tokens."""
        full = 0
        for version in smaller_versions(media) if may_shrink else [list(media)]:
            encoded = encode(version)
            full = full or len(encoded.tokens)
            end = before + len(encoded.tokens)
            if self.limit.room(end) >= reserve if before else self.fits_prompt(end, reserve):
                sizes = ", ".join(
                    f"{count(len(m.frames), 'frame')} of at most {m.max_pixels:,} pixels" for m in version
                )
                reason = f"from {full} to {len(encoded.tokens)} tokens ({sizes}), for a context of {self.limit.context}"
                reason += f" and a prompt of {self._max_prompt}" if self._max_prompt and not before else ""
                return Fitted(encoded, version, full, [Event("shrunk", reason)] if len(encoded.tokens) < full else [])
        reason = f"{full} tokens after {before} leave no room for {reserve} in a context of {self.limit.context}"
        return Fitted(None, [], full, [Event("left_out", reason)])
