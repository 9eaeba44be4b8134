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
from reelrl.rewards import Response, Scorer, Turn
from reelrl.rewards.pixels import within_budget
from reelrl.types import Episode, Medium, Question, Reward, StopReason, ToolCall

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
        splits: list[Split] = ["val"] if settings.data.has_val else []
        splits += ["train"] if settings.data.train or not splits else []
        self.splits: dict[str, Dataset] = {split: Dataset(settings.data, split) for split in sorted(splits)}
        self.scorer = stack.enter_context(closing(Scorer(settings.reward)))
        self.scorer.set_run(settings)
        if self.scorer.compares_samples:
            raise InputError("the reward takes `group`, and a served episode has none; use a reward without it")
        if self.scorer.counts_tokens:
            log.warning("the server gets no tokens, so the reward counts each word and each mark as one")
        self.toolbox = Toolbox(stack.enter_context(open_tools(settings)), "", settings)
        for dataset in self.splits.values():
            dataset.check(self._check)
        self.scorer.check_columns()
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
        self._turns, self._calls = list[Turn](), list[ToolCall]()
        try:
            media = load_media(question, dataset.settings.data, Recovery(dataset.settings.data.bad_media == "recover"))
            messages = dataset.toolbox.offer(question).messages
        except ReelError as error:
            raise _redacted_error("the question can't be read", error) from None
        self._media = list(media) if dataset.scorer.needs_media else []
        self._descriptions = tuple(medium.describe() | {"view_size": list(_view_size(medium))} for medium in media)
        images = [medium for medium in media if medium.kind == "image" and dataset.toolbox.tools]
        self._context = ToolContext(question, images, _view_size)
        parts: list[str | Medium] = []
        for message in messages:
            parts += ["\n\n" * bool(parts) + f"{message.role}: " * (len(messages) > 1)]
            parts += [part if isinstance(part, str) else media[part] for part in message.parts]
        self.first_observation = _to_output(parts)

    def step(self, text: str) -> StepOutput:
        """Run the reply's tool calls and return their results, or else score it as the final answer."""
        toolbox, turn = self._dataset.toolbox, len(self._turns)
        self._transcript.append(text)
        calls = toolbox.format.find(text) if toolbox.for_question(self._question) else []
        if calls and turn + 1 != self._dataset.settings.rollout.max_turns:
            result = toolbox.run(self._context, calls, turn)
            parts, media = result.observation.parts, result.observation.media
            self._context.add_returned(media)
            self._media += media if self._dataset.scorer.needs_media else []
            self._transcript += (texts := [part for part in parts if isinstance(part, str)])
            self._turns.append(Turn(text, "".join(texts)))
            self._calls += result.calls
            return _to_output(parts)
        response = Response(
            text,
            transcript="\n".join(self._transcript),
            turns=(*self._turns, Turn(text)),
            episode=Episode((), stop_reason=StopReason.TURNS if calls else StopReason.END, calls=tuple(self._calls)),
            media=self._descriptions,
            pixels=within_budget(self._media),
        )
        try:
            (reward,) = self._dataset.scorer.score([(self._question, response)])
        except InputError as error:
            reward = Reward(error=str(error))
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
