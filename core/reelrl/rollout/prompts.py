"""Turn questions, and the results of tools, into ids and pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from reelrl.config import Settings
from reelrl.errors import InputError
from reelrl.media import load_media
from reelrl.policy.families import Family
from reelrl.rollout.tools import Tool, Toolbox
from reelrl.threads import in_threads
from reelrl.types import Medium, Prompt, Question

DECODE_THREADS = 8


@dataclass(frozen=True)
class Opening:
    """A question, ready for its first turn."""

    question: Question
    prompt: Prompt
    images: list[Medium]  # for the tools; none in a run without them


class Prompter:
    def __init__(self, family: Family, tools: Sequence[Tool], settings: Settings) -> None:
        self.family, self.settings = family, settings
        self.toolbox = Toolbox(tools, str(family.processor.chat_template), settings)
        self.context = settings.rollout.context or family.context

    def open(self, questions: Sequence[Question], room: int) -> list[Opening]:
        """Each question's prompt, with `room` for a reply."""
        loaded = in_threads(lambda question: load_media(question, self.settings.data), questions, DECODE_THREADS)
        openings = []
        for question, media in zip(questions, loaded, strict=True):
            prompt = self.encode(question, media)
            self.check_room(question, len(prompt), room)
            images = [medium for medium in media if medium.kind == "image" and self.toolbox.tools]
            openings.append(Opening(question, prompt, images))
        return openings

    def encode(self, question: Question, media: Sequence[Medium]) -> Prompt:
        return self.family.encode(self.toolbox.offer(question), media)

    def check_room(self, question: Question, length: int, room: int, turn: int = 0) -> None:
        """A prompt is refused and never cut: a cut could split a medium."""
        if self.context and length + room > self.context:
            smaller = {"image": "data.image.max_pixels or ", "video": "data.video.max_frames or ", "text": ""}
            what = f"{length} tokens before turn {turn + 1}" if turn else f"{length} prompt tokens"
            raise InputError(
                f"{question.origin}: its {what} and {room} of the reply exceed the context of {self.context}; "
                f"lower {smaller[question.modality]}rollout.max_new_tokens, or raise rollout.context"
            )
