"""Thumbnails of what the model saw. Trajectories hold no pixels, so they are made again from the run's data."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from reelrl.data.dataset import Dataset
from reelrl.data.manifest import Split
from reelrl.errors import ReelError
from reelrl.evidence.recorded import Recorded
from reelrl.media import load_media
from reelrl.media.load import load_clip
from reelrl.media.recovery import Recovery
from reelrl.types import Medium, Question

IMAGE_SIDE, FRAME_SIDE, MOST_FRAMES = 260, 130, 8
Key = tuple[str, str]


@dataclass(frozen=True)
class Picture:
    url: str
    caption: str
    box: Sequence[float] = ()  # left, top, right and bottom, as shares


class Pictures:
    def __init__(self, run: Recorded, split: Split, wanted: set[Key]) -> None:
        self._settings, self._questions, self.problem = run.settings.data, dict[Key, Question](), ""
        self._loaded: dict[Key, list[Medium]] = {}
        if not wanted:
            return
        if run.settings.env.url:
            self.problem = "An environment's pictures are not kept."
            return
        try:
            dataset = Dataset(self._settings, split)
            if run.record.get("digests", {}).get(f"data.{split}", dataset.digest) != dataset.digest:
                raise ReelError(f"data.{split} has changed since the run")
            for question in dataset:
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

    def of_question(self, key: Key) -> list[Picture]:
        return [picture for medium in self._media(key) for picture in _pictures(medium)]

    def of_tools(self, key: Key, returned: list[dict[str, Any]]) -> list[Picture]:
        """A zoom as its box and its crop, and a clip as its frames. What a user's tool made can't be made again."""
        media, shown = self._media(key), []
        images: list[Image | None] = [m.original or m.frames[0] for m in media if m.kind == "image"]
        videos = [ref for ref in self._questions[key].media if ref.kind == "video"] if media else []
        for found in returned:
            if found["kind"] == "image":
                source = images[found["of"]] if found.get("of", len(images)) < len(images) else None
                images.append(crop := source and _crop(source, found["box"]))
                if source and crop:
                    shown += [
                        Picture(_url(source, FRAME_SIDE), "box", found["box"]),
                        Picture(_url(crop, FRAME_SIDE), "zoom"),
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
    left, top, right, bottom = (round(share * side) for share, side in zip(box, image.size * 2, strict=True))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _pictures(medium: Medium) -> list[Picture]:
    if medium.kind == "image":
        return [Picture(_url(medium.frames[0], IMAGE_SIDE), "")]
    last = len(medium.frames) - 1
    places = sorted({round(i * last / (MOST_FRAMES - 1)) for i in range(MOST_FRAMES)})
    return [Picture(_url(medium.frames[i], FRAME_SIDE), f"{medium.timestamps[i]:.2f} s") for i in places]


def _url(image: Image, side: int) -> str:
    scale = side / max(image.size)
    image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale)))).save(
        file := io.BytesIO(), "JPEG", quality=80
    )
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
