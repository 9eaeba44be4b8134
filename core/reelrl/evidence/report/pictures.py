"""Make thumbnails of what the model saw. Trajectories hold no pixels, so they are decoded again from the data."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Split
from reelrl.errors import ReelError
from reelrl.evidence.recorded import RecordedRun
from reelrl.media import load_media
from reelrl.media.load import load_clip
from reelrl.media.recovery import Recovery
from reelrl.types import Medium, Question

IMAGE_SIDE, FRAME_SIDE, MAX_FRAMES = 260, 130, 8
Key = tuple[str, str]


@dataclass(frozen=True)
class Picture:
    """A Picture is a thumbnail as a data URL, with an optional box to draw on it."""

    url: str
    caption: str
    box: Sequence[float] = ()  # left, top, right and bottom, as fractions of the image's size


class Pictures:
    """Pictures makes the thumbnails for some questions of a run. If any can't be made, `problem` says why."""

    def __init__(self, run: RecordedRun, split: Split, wanted: set[Key]) -> None:
        self._settings, self._questions, self.problem = run.settings.data, dict[Key, Question](), ""
        self._loaded: dict[Key, list[Medium]] = {}
        if not wanted:
            return
        if run.settings.env.url:
            self.problem = "An environment's pictures are not stored."
            return
        try:
            dataset = Dataset(self._settings, split)
            if run.record.get("digests", {}).get(f"data.{split}", dataset.digest) != dataset.digest:
                raise ReelError(f"data.{split} has changed since the run")
            for question in dataset.draw_all():
                if (key := (question.source, question.id)) in wanted:
                    self._questions.setdefault(key, question)
                if len(self._questions) == len(wanted):
                    break
        except ReelError as error:
            self.problem = (
                f"Pictures are missing: {str(error).partition('; ')[0]}. Make the report where the run was started."
            )

    def _media(self, key: Key) -> list[Medium]:
        if key not in self._loaded and key in self._questions:
            try:
                self._loaded = {key: load_media(self._questions[key], self._settings, Recovery(falls_back=True))}
            except ReelError as error:
                self.problem = f"Some pictures are missing: {error}."
        return self._loaded.get(key, [])

    def for_question(self, key: Key) -> list[Picture]:
        """Return thumbnails of the question's images and video frames."""
        return [picture for medium in self._media(key) for picture in _pictures(medium)]

    def for_tool_results(self, key: Key, returned: list[dict[str, Any]]) -> list[Picture]:
        """Return the box and crop of each zoom, and the frames of each clip. Custom tools' media can't be rebuilt."""
        media, shown = self._media(key), []
        images: list[Image | None] = [m.original or m.frames[0] for m in media if m.kind == "image"]
        videos = [ref for ref in self._questions[key].media if ref.kind == "video"] if media else []
        for found in returned:
            if found["kind"] == "image":
                source = images[found["of"]] if found.get("of", len(images)) < len(images) else None
                images.append(crop := source and _crop(source, found["box"]))
                if source and crop:
                    shown += [
                        Picture(_data_url(source, FRAME_SIDE), "box", found["box"]),
                        Picture(_data_url(crop, FRAME_SIDE), "zoom"),
                    ]
            elif found.get("of", len(videos)) < len(videos):
                times = found["timestamps"]
                try:
                    shown += _pictures(
                        load_clip(
                            videos[found["of"]], times[0], times[-1] + 1e-3, len(times), self._settings, Recovery(True)
                        )
                    )
                except ReelError:
                    continue
        return shown


def _crop(image: Image, box: Sequence[float]) -> Image:
    left, top, right, bottom = (round(fraction * side) for fraction, side in zip(box, image.size * 2, strict=True))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _pictures(medium: Medium) -> list[Picture]:
    if medium.kind == "image":
        return [Picture(_data_url(medium.frames[0], IMAGE_SIDE), "")]
    last = len(medium.frames) - 1
    places = sorted({round(i * last / (MAX_FRAMES - 1)) for i in range(MAX_FRAMES)})
    return [Picture(_data_url(medium.frames[i], FRAME_SIDE), f"{medium.timestamps[i]:.2f} s") for i in places]


def _data_url(image: Image, side: int) -> str:
    scale = side / max(image.size)
    image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale)))).save(
        file := io.BytesIO(), "JPEG", quality=80
    )
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
