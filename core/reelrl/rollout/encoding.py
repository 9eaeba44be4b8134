"""Encode questions and observations into spans that fit the context."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from reelrl.config import Settings
from reelrl.data.turns import assistant_turns
from reelrl.engines.limits import RULES, Limit
from reelrl.envs.base import Observation
from reelrl.envs.tools import Tool, Toolbox
from reelrl.errors import InputError, Unusable
from reelrl.media.recovery import Recovery
from reelrl.models.families import Family
from reelrl.models.taught_turn import TaughtTurn
from reelrl.rollout.agent_encoding import AgentEncoder
from reelrl.rollout.guard import ContextGuard, Fitted
from reelrl.rollout.loading import MediaLoader
from reelrl.types import Event, Group, Medium, Message, Question, Skip, Span, recovery_events


@dataclass(frozen=True)
class EncodedPrompt:
    """An EncodedPrompt is a question that is ready for its first turn."""

    question: Question
    span: Span
    images: tuple[Medium, ...]  # for the tools; none in a run without them
    events: tuple[Event, ...]
    seen: tuple[Medium, ...] = ()  # all its media as the model gets them, if the Encoder keeps those
    from_agent: bool = False  # if so, it lacks the run's tools, and `reencode_prompt` can't make it again


class Encoder:
    """The Encoder applies the chat template, the model's processor and the context guard."""

    def __init__(self, family: Family, tools: Sequence[Tool], settings: Settings) -> None:
        self.family, self.loader = family, MediaLoader(settings.data, Recovery.of_run(settings))
        self.toolbox = Toolbox(tools, family.template.source(with_tools=True), settings)
        limit = Limit(settings.rollout.context or family.context, RULES[settings.rollout.engine])
        self.guard = ContextGuard(limit, settings, family.closing_length)
        self.agent = AgentEncoder(family, self.guard, self.loader, settings)
        self._sft_reply = settings.sft.reply
        self.keeps_media = False  # for a reward that looks at them

    def encode_prompts(self, questions: Sequence[Question], reply_tokens: int) -> list[EncodedPrompt | Skip]:
        """Decode each question's media, and encode its prompt."""
        futures = [self.submit_prompt(question, reply_tokens) for question in questions]
        return [future.result() for future in futures]

    def submit_prompt(self, question: Question, reply_tokens: int) -> Future[EncodedPrompt | Skip]:
        """Start to decode and encode a prompt on a worker thread, unless `prefetch_prompts` has done so."""
        return self.loader.submit(question, self.encode_prompt, reply_tokens)

    def prefetch_prompts(self, questions: Sequence[Question], reply_tokens: int) -> None:
        """Start to decode and encode the prompts that will be submitted next, as far as `data.prefetch_mb` allows."""
        self.loader.prefetch(questions, _size_of, self.encode_prompt, reply_tokens)

    def encode_prompt(self, question: Question, media: list[Medium] | Skip, reply_tokens: int) -> EncodedPrompt | Skip:
        """Encode a prompt for a reply of up to `reply_tokens`, and shrink its media if it does not fit."""
        if isinstance(media, Skip):
            return media
        try:
            encode = partial(self.encode_unguarded, question)
            span, fitted = self.guard.fit_prompt(question, encode, media, self.guard.reserve(reply_tokens))
        except Unusable as error:
            return Skip(question, str(error))
        images = tuple(medium for medium in fitted.media if medium.kind == "image" and self.toolbox.tools)
        seen = tuple(map(self.family.as_seen, fitted.media)) if self.keeps_media else ()
        return EncodedPrompt(question, span, images, (*recovery_events(media), *fitted.events), seen)

    def encode_unguarded(self, question: Question, media: Sequence[Medium]) -> Span:
        """Encode a prompt at its full size, with the tools that the question is offered."""
        return self.family.encode(self.toolbox.offer(question), media)

    def taught_turns(self, question: Question, media: Sequence[Medium]) -> list[tuple[TaughtTurn, Message]]:
        """Return each turn that SFT teaches as the chat template writes it, and as the row has it."""
        turns = assistant_turns(self.toolbox.offer(question), self._sft_reply)
        return [(self.family.taught_turn(asked, media[: len(asked.media)], reply), reply) for asked, reply in turns]

    def preview_sft(self, question: Question, media: Sequence[Medium]) -> tuple[list[TaughtTurn], list[str]]:
        """Return the turns that SFT would teach from a row with replies of its own, or else a note on why it can't."""
        if not any(turn.role == "assistant" and turn.loss for turn in question.turns):
            return [], []
        try:
            return [turn for turn, _ in self.taught_turns(question, media)], []
        except InputError as error:  # the row may be meant for RL
            return [], [f"a turn that SFT can't teach{str(error).removeprefix(question.origin)}"]

    def encode_observation(
        self, question: Question, observation: Observation, reply: Span, reply_tokens: int
    ) -> Fitted:
        """Encode an observation as a child of `reply`, with room for another reply of up to `reply_tokens`."""
        parts: list[str | int] = []
        for part in observation.parts:
            if isinstance(part, Medium):
                parts.append(sum(isinstance(earlier, int) for earlier in parts))
            elif parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part:
                parts.append(part)
        escape = self.family.escape_special_tokens
        message = Message("user", tuple(escape(part) if isinstance(part, str) else part for part in parts))
        encode = partial(self.family.encode_observation, question, message, reply=reply)
        with self.loader.encoding:
            return self.guard.fit_observation(encode, observation.media, reply.end, reply_tokens)

    def reencode_prompt(self, group: Group) -> Span:
        """Return the prompt, with its pixels, of a group that another rank has sampled."""
        (prompt,) = self.encode_prompts([group.question], 1)
        if isinstance(prompt, Skip) or prompt.events or prompt.span != group.prompt:
            raise InputError(f"{group.question.origin} reads differently on two ranks; give all nodes the same files")
        return prompt.span


def _size_of(prompt: EncodedPrompt | Skip) -> int:
    if isinstance(prompt, Skip) or not prompt.span.media:
        return 0
    kept = [frame for medium in (*prompt.images, *prompt.seen) for frame in (*medium.frames, medium.original) if frame]
    return prompt.span.media.nbytes + sum(4 * frame.width * frame.height for frame in kept)  # Pillow pads RGB to 4
