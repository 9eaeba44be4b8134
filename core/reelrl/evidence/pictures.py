"""Make thumbnails of what the model saw. Trajectories hold no pixels, so they are decoded again from the data."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from PIL.Image import Image

from reelrl.errors import ReelError
from reelrl.evidence.episodes import RecordedEpisode, RecordedGroup, RecordedMedium
from reelrl.evidence.run_data import RunData
from reelrl.media import load_media
from reelrl.media.load import load_clip
from reelrl.media.recovery import Recovery
from reelrl.types import MediaRef, Medium


@dataclass(frozen=True)
class ThumbnailSizes:
    """These are the longest sides of the thumbnails, in pixels, and the most frames that are shown of a video."""

    image: int
    frame: int
    frames: int


@dataclass(frozen=True)
class Picture:
    """A Picture is a thumbnail as a data URL, with an optional box to draw on it. One that is lost has no URL."""

    url: str
    caption: str
    box: Sequence[float] = ()  # left, top, right and bottom, as fractions of the image's size


@dataclass
class QuestionPictures:
    """QuestionPictures holds the thumbnails of a prompt, and of each episode's tool results. `note` is a caveat."""

    prompt: list[Picture] = field(default_factory=list)
    episodes: list[list[Picture]] = field(default_factory=list)
    note: str = ""


def make_pictures(
    data: RunData, group: RecordedGroup, episodes: Sequence[RecordedEpisode], sizes: ThumbnailSizes
) -> QuestionPictures:
    """Return the thumbnails of a group's question, and of these episodes for it."""
    refs, media, note = list[MediaRef](), list[Medium](), ""
    if group.modality != "text":
        try:
            question = data.question(group)
            refs, media = list(question.media), load_media(question, data.settings, Recovery(falls_back=True))
        except (ReelError, OSError) as error:
            refs, note = [], f"Pictures are missing: {error}."
    is_as_in_row = group.media is not None and [each.kind for each in group.media] == [each.kind for each in media]
    if media and group.from_env:
        note = "These are the row's media. An environment or an agent wrote the prompt, and may have changed them."
    recorded = group.media if group.media and is_as_in_row else [None] * len(media)
    prompt = [each for medium, seen in zip(media, recorded, strict=True) for each in _thumbnails(medium, seen, sizes)]
    return QuestionPictures(prompt, [_tool_results(data, refs, media, each, sizes) for each in episodes], note)


def _tool_results(
    data: RunData, refs: Sequence[MediaRef], media: Sequence[Medium], episode: RecordedEpisode, sizes: ThumbnailSizes
) -> list[Picture]:
    """Return the box and crop of each zoom, and the frames of each clip. Other tools' media can't be rebuilt."""
    images: list[Image | None] = [each.original or each.frames[0] for each in media if each.kind == "image"]
    videos, shown = [ref for ref in refs if ref.kind == "video"], []
    for seen in (medium for observation in episode.observations for medium in observation.media):
        found = []
        if seen.kind == "image":
            source = images[seen.of] if seen.of is not None and seen.of < len(images) and len(seen.box) == 4 else None
            images.append(crop := source and _crop(source, seen.box))
            if source and crop:
                found = [Picture(_data_url(source, sizes.frame), "box", seen.box)]
                found += [Picture(_data_url(crop, sizes.frame, seen.view_size), "zoom")]
        elif seen.of is not None and seen.of < len(videos) and (times := seen.timestamps):
            try:
                clip = load_clip(videos[seen.of], times[0], times[-1] + 1e-3, len(times), data.settings, Recovery(True))
                found = _thumbnails(clip, seen, sizes)
            except ReelError:
                pass
        shown += found or [Picture("", f"a returned {seen.kind}, which is not stored")]
    return shown


def _crop(image: Image, box: Sequence[float]) -> Image:
    shares = (min(1, max(0, share)) for share in box)
    left, top, right, bottom = (round(share * side) for share, side in zip(shares, image.size * 2, strict=True))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _thumbnails(medium: Medium, seen: RecordedMedium | None, sizes: ThumbnailSizes) -> list[Picture]:
    """Return a medium's thumbnails. If the prompt had to be shrunk, the model saw only some of a video's frames."""
    view = seen.view_size if seen else None
    if medium.kind == "image":
        return [Picture(_data_url(medium.frames[0], sizes.image, view), f"{view[0]} × {view[1]}" if view else "")]
    frames = list(zip(medium.timestamps, medium.frames, strict=True))
    if seen and seen.timestamps and set(seen.timestamps) <= set(medium.timestamps):
        frames = [(time, frame) for time, frame in frames if time in seen.timestamps]
    places = sorted({round(i * (len(frames) - 1) / (sizes.frames - 1)) for i in range(sizes.frames)})
    shown = [Picture(_data_url(frames[i][1], sizes.frame, view), f"{frames[i][0]:.2f} s") for i in places]
    if len(places) < len(frames):
        shown[-1] = replace(shown[-1], caption=f"{shown[-1].caption} ({len(places)} of {len(frames)} frames)")
    return shown


def _data_url(image: Image, side: int, view: tuple[int, int] | None = None) -> str:
    """Encode a thumbnail. It has no more detail than the model was given, where that size is known."""
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    if view and 0 < min(view) <= max(view) < max(image.size):
        image = image.resize(view)
    image.resize(size).save(file := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
