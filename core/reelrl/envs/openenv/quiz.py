"""Our questions, tools and rewards, for a model that is elsewhere. It is shown nothing of a ground truth."""

import base64
import io
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import lru_cache

from PIL.Image import Image

from reelrl.config import Settings
from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Split
from reelrl.envs.openenv.fields import MARKER
from reelrl.envs.tools import Toolbox, ToolContext, open_tools
from reelrl.errors import InputError, ReelError, suggest
from reelrl.media import load_media
from reelrl.media.geometry import Size, shrink, within
from reelrl.media.recovery import Recovery
from reelrl.rewards import Scorer
from reelrl.types import Medium, Question, Reward

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shown:
    text: str = ""
    images: list[str] = field(default_factory=list)  # PNG files in base64, one for each marker in the text
    reward: Reward | None = None  # at the end


class Quiz:
    def __init__(self, stack: ExitStack, settings: Settings) -> None:
        self.settings = settings
        splits: list[Split] = ["val"] if settings.data.val else []
        splits += ["train"] if settings.data.train or not splits else []
        self.sets: dict[str, Dataset] = {split: Dataset(settings.data, split) for split in sorted(splits)}
        self.scorer = stack.enter_context(closing(Scorer(settings.reward)))
        self.toolbox = Toolbox(stack.enter_context(open_tools(settings)), "", settings)
        for dataset in self.sets.values():
            dataset.check(self._check)
        # A group's sessions all ask for the same question.
        self._read, self._reading = lru_cache(settings.env.workers)(Dataset.__getitem__), threading.Lock()

    def _check(self, question: Question) -> None:
        self.scorer.check(question)
        self.toolbox.offer(question)

    def question(self, split: str | None, number: int) -> Question:
        if (split := split or next(iter(self.sets))) not in self.sets:
            raise InputError(f"there is no split {split!r:.60}; {suggest(str(split), self.sets)}")
        try:
            with self._reading:
                return self._read(self.sets[split], number % len(self.sets[split]))
        except ReelError as error:
            raise _private("the question can't be read", error) from None


class Attempt:
    """One episode."""

    def __init__(self, quiz: Quiz, question: Question) -> None:
        self._quiz, self._question, self._said = quiz, question, list[str]()
        self.turns = 0
        try:
            media = load_media(question, quiz.settings.data, Recovery(quiz.settings.data.bad_media == "recover"))
            messages = quiz.toolbox.offer(question).messages
        except ReelError as error:
            raise _private("the question can't be read", error) from None
        images = [medium for medium in media if medium.kind == "image" and quiz.toolbox.tools]
        self._context = ToolContext(question, images, _view_size)
        parts: list[str | Medium] = []
        for message in messages:
            parts += ["\n\n" * bool(parts) + f"{message.role}: " * (len(messages) > 1)]
            parts += [part if isinstance(part, str) else media[part] for part in message.parts]
        self.first = _shown(parts)

    def reply(self, text: str) -> Shown:
        toolbox, turn = self._quiz.toolbox, self.turns
        self.turns += 1
        self._said.append(text)
        may_call = toolbox.for_question(self._question) and self.turns != self._quiz.settings.rollout.max_turns
        if may_call and (calls := toolbox.format.find(text)):
            observation = toolbox.run(self._context, calls, turn).observation
            self._context.add_returned(observation.media)
            self._said += [part for part in observation.parts if isinstance(part, str)]
            return _shown(observation.parts)
        (reward,) = self._quiz.scorer.score([(self._question, text, "\n".join(self._said))])
        if reward.error:
            raise _private("the reward failed", f"{self._question.origin}: {reward.error}")
        return Shown(reward=reward)


def _private(what: str, cause: object) -> ReelError:
    """A cause may quote the ground truth, or a file that is named for it."""
    log.warning(f"{what}: {cause}")
    return ReelError(f"{what}; the server's log says why")


def _view_size(medium: Medium) -> Size:
    return within(medium.frames[0].size, medium.max_pixels)


def _shown(parts: Sequence[str | Medium]) -> Shown:
    flat = list(_flat(parts))
    text = "".join(part.replace(MARKER, "< image>") if isinstance(part, str) else MARKER for part in flat)
    return Shown(text, [_encoded(part) for part in flat if not isinstance(part, str)])


def _flat(parts: Iterable[str | Medium]) -> Iterator[str | Image]:
    """OpenEnv has no video, so one goes as its frames, each after its time."""
    for part in parts:
        if isinstance(part, str):
            yield part
            continue
        for index, frame in enumerate(part.frames):
            yield part.caption(index) if part.timestamps else ""
            yield shrink(frame, part.max_pixels)
        yield "\n\n" * bool(part.timestamps)


def _encoded(image: Image) -> str:
    bare = image.copy()
    bare.info = {}
    bare.save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
