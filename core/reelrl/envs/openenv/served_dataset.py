"""Run episodes on a data set, with its tools and rewards, for a remote model. No ground truth is ever sent."""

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
from reelrl.envs.openenv.fields import IMAGE_MARKER
from reelrl.envs.tools import Toolbox, ToolContext, open_tools
from reelrl.errors import InputError, ReelError, suggest
from reelrl.media import load_media
from reelrl.media.geometry import Size, shrink, within
from reelrl.media.recovery import Recovery
from reelrl.rewards import Scorer
from reelrl.types import Medium, Question, Reward

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepOutput:
    """A StepOutput is what the client gets after a reset or a step."""

    text: str = ""
    images: list[str] = field(default_factory=list)  # PNG files in base64, one for each marker in the text
    reward: Reward | None = None  # only when the episode is over


class ServedDataset:
    """A ServedDataset holds the splits, the tools and the scorer that all of a server's sessions share."""

    def __init__(self, stack: ExitStack, settings: Settings) -> None:
        self.settings = settings
        splits: list[Split] = ["val"] if settings.data.val else []
        splits += ["train"] if settings.data.train or not splits else []
        self.splits: dict[str, Dataset] = {split: Dataset(settings.data, split) for split in sorted(splits)}
        self.scorer = stack.enter_context(closing(Scorer(settings.reward)))
        self.toolbox = Toolbox(stack.enter_context(open_tools(settings)), "", settings)
        for dataset in self.splits.values():
            dataset.check(self._check)
        # A group's sessions all ask for the same question.
        self._read, self._reading = lru_cache(settings.env.workers)(Dataset.__getitem__), threading.Lock()

    def _check(self, question: Question) -> None:
        self.scorer.check(question)
        self.toolbox.offer(question)

    def question(self, split: str | None, number: int) -> Question:
        """Return a split's question by its number, modulo the split's size. The default split is the first."""
        if (split := split or next(iter(self.splits))) not in self.splits:
            raise InputError(f"there is no split {split!r:.60}; {suggest(str(split), self.splits)}")
        try:
            with self._reading:
                return self._read(self.splits[split], number % len(self.splits[split]))
        except ReelError as error:
            raise _redacted_error("the question can't be read", error) from None


class ServedEpisode:
    """A ServedEpisode is one client's conversation about one question."""

    def __init__(self, dataset: ServedDataset, question: Question) -> None:
        self._dataset, self._question, self._transcript = dataset, question, list[str]()
        self._turns = 0
        try:
            media = load_media(question, dataset.settings.data, Recovery(dataset.settings.data.bad_media == "recover"))
            messages = dataset.toolbox.offer(question).messages
        except ReelError as error:
            raise _redacted_error("the question can't be read", error) from None
        images = [medium for medium in media if medium.kind == "image" and dataset.toolbox.tools]
        self._context = ToolContext(question, images, _view_size)
        parts: list[str | Medium] = []
        for message in messages:
            parts += ["\n\n" * bool(parts) + f"{message.role}: " * (len(messages) > 1)]
            parts += [part if isinstance(part, str) else media[part] for part in message.parts]
        self.first_observation = _to_output(parts)

    def step(self, text: str) -> StepOutput:
        """Run the reply's tool calls and return their results, or else score it as the final answer."""
        toolbox, turn = self._dataset.toolbox, self._turns
        self._turns += 1
        self._transcript.append(text)
        may_call = toolbox.for_question(self._question) and self._turns != self._dataset.settings.rollout.max_turns
        if may_call and (calls := toolbox.format.find(text)):
            observation = toolbox.run(self._context, calls, turn).observation
            self._context.add_returned(observation.media)
            self._transcript += [part for part in observation.parts if isinstance(part, str)]
            return _to_output(observation.parts)
        (reward,) = self._dataset.scorer.score([(self._question, text, "\n".join(self._transcript))])
        if reward.error:
            raise _redacted_error("the reward failed", f"{self._question.origin}: {reward.error}")
        return StepOutput(reward=reward)


def _redacted_error(what: str, cause: object) -> ReelError:
    """Log the cause, and return an error without it: it may quote the ground truth, or a file named after that."""
    log.warning(f"{what}: {cause}")
    return ReelError(f"{what}; the server's log says why")


def _view_size(medium: Medium) -> Size:
    return within(medium.frames[0].size, medium.max_pixels)


def _to_output(parts: Sequence[str | Medium]) -> StepOutput:
    """Join the parts into one text with a marker for each image, and break up markers that the text already had."""
    flat = list(_flatten(parts))
    text = "".join(part.replace(IMAGE_MARKER, "< image>") if isinstance(part, str) else IMAGE_MARKER for part in flat)
    return StepOutput(text, [_base64_png(part) for part in flat if not isinstance(part, str)])


def _flatten(parts: Iterable[str | Medium]) -> Iterator[str | Image]:
    """Yield text and images. OpenEnv has no video type, so a video becomes its frames, each after its timestamp."""
    for part in parts:
        if isinstance(part, str):
            yield part
            continue
        for index, frame in enumerate(part.frames):
            yield part.caption(index) if part.timestamps else ""
            yield shrink(frame, part.max_pixels)
        yield "\n\n" * bool(part.timestamps)


def _base64_png(image: Image) -> str:
    """Return the image as a PNG in base64, without its metadata."""
    bare = image.copy()
    bare.info = {}
    bare.save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
