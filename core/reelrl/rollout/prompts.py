"""Turn questions, and the results of tools, into ids and pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from reelrl.config import Settings
from reelrl.engines.limits import RULES, Limit
from reelrl.envs.tools import Tool, Toolbox
from reelrl.errors import InputError, Unusable
from reelrl.media.recovery import Recovery
from reelrl.models.families import Family
from reelrl.rollout.guard import Guard
from reelrl.rollout.loading import Loader
from reelrl.types import Group, Medium, Note, Prompt, Question, Skip, recoveries


@dataclass(frozen=True)
class Opening:
    """A question, ready for its first turn."""

    question: Question
    prompt: Prompt
    images: list[Medium]  # for the tools; none in a run without them
    notes: list[Note]


class Prompter:
    def __init__(self, family: Family, tools: Sequence[Tool], settings: Settings) -> None:
        self.family, self.settings, self.loader = family, settings, Loader(settings.data, Recovery.of_run(settings))
        self.toolbox = Toolbox(tools, str(family.processor.chat_template), settings)
        limit = Limit(settings.rollout.context or family.context, RULES[settings.rollout.engine])
        self.guard = Guard(limit, settings.rollout)

    def open(self, questions: Sequence[Question], wanted: int) -> list[Opening | Skip]:
        """Each question's prompt, for a reply of up to `wanted` tokens."""
        loaded = self.loader.load(questions)
        return [
            media if isinstance(media, Skip) else self.fit(question, media, wanted)
            for question, media in zip(questions, loaded, strict=True)
        ]

    def fit(self, question: Question, media: list[Medium], wanted: int) -> Opening | Skip:
        try:
            prompt, fitted = self.guard.fit_prompt(
                question, partial(self.encode, question), media, self.guard.reserve(wanted)
            )
        except Unusable as error:
            return Skip(question, str(error))
        images = [medium for medium in fitted.media if medium.kind == "image" and self.toolbox.tools]
        return Opening(question, prompt, images, recoveries(media) + fitted.notes)

    def again(self, group: Group) -> Prompt:
        """The prompt of a group that another rank sampled."""
        (opening,) = self.open([group.question], 1)
        if isinstance(opening, Skip) or opening.notes or opening.prompt.ids != group.prompt.ids:
            raise InputError(f"{group.question.origin} reads differently on two ranks; give all nodes the same files")
        return opening.prompt

    def encode(self, question: Question, media: Sequence[Medium]) -> Prompt:
        return self.family.encode(self.toolbox.offer(question), media)
