"""Apply the grounding rules to a row's medium and units, as routes and as functions for your own reward.

In the functions, `media_info` is the reward's keyword of that name, or one of its items. Without it, the reply's
coordinates are taken to be in the ground truth's unit. A reply without an answer scores 0, and a bad ground truth
raises ValueError.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from reelrl.rewards.extraction import NoAnswer, Response, Turn
from reelrl.rewards.grounding_rules import GROUNDING_RULES, Description, GroundingRule, Options
from reelrl.types import Medium, Question

if TYPE_CHECKING:
    from reelrl.config.schema import GroundingSettings

MediaInfo = Description | Sequence[Description] | None
_ROW_OPTIONS = ("truth_unit", "truth_format")


class GroundingOptions(TypedDict, total=False):
    """GroundingOptions are the `reward.grounding` settings, as keywords of the functions."""

    reply_unit: Literal["auto", "pixels", "view_pixels", "thousandths", "percent", "fraction"]
    truth_unit: Literal["pixels", "stored_pixels", "thousandths", "percent", "fraction"]
    truth_format: Literal["xyxy", "xywh"]
    iou_threshold: float | None
    point_radius: float


@dataclass(frozen=True)
class RowGrounding:
    """A RowGrounding holds what the run's settings and one row's own fields say about its coordinates."""

    settings: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    media_count: int = 0

    @classmethod
    def of(cls, question: Question, settings: "GroundingSettings") -> "RowGrounding":
        given = {key: question.extra.get(key) for key in (*_ROW_OPTIONS, "media_index", "width", "height")}
        fields = {key: value for key, value in given.items() if value is not None and str(value)}
        return cls(settings.model_dump(), fields, len(question.media))

    def rule(self, name: str, truth: Any, medium: Description, options: Mapping[str, Any]) -> GroundingRule:
        """Build a rule. `options` win over the row's fields, and those over the settings."""
        own = {key: self.fields[key] for key in _ROW_OPTIONS if key in self.fields}
        return GROUNDING_RULES[name](truth, medium, Options(**{**self.settings, **own, **options}))

    def medium(self, media: Sequence[Description]) -> Description:
        """Return the medium that the coordinates refer to, or else what the row says of its size."""
        index = str(self.fields.get("media_index", 0))
        if index not in map(str, range(len(media) or self.media_count or 1)):
            raise ValueError(f"its media_index is {index}, which is none of its media, counted from 0")
        if media:
            return media[int(index)]
        if not {"width", "height"} <= self.fields.keys():
            return {}
        if min(size := (int(self.fields["width"]), int(self.fields["height"]))) < 1:
            raise ValueError("its width and height must be positive")
        return {"original_size": size}


# A reward worker makes one call at a time, and sets this before each, so that the functions score as the routes do.
current_row = RowGrounding()


def grounding_rule(
    name: str, question: Question, media: Sequence[Description], settings: "GroundingSettings"
) -> GroundingRule:
    """Build a route's rule for a question."""
    row = RowGrounding.of(question, settings)
    return row.rule(name, question.answer, row.medium(media), {})


def box_iou(
    reply: str | Turn, ground_truth: Any, media_info: MediaInfo = None, **options: Unpack[GroundingOptions]
) -> float:
    """Return the IoU of the reply's box and the true box, or 0 if the reply offers several."""
    return _score("box_iou", reply, ground_truth, media_info, options)


def multi_box_iou(
    reply: str | Turn, ground_truth: Any, media_info: MediaInfo = None, **options: Unpack[GroundingOptions]
) -> float:
    """Return the summed IoU of the boxes that pair up, over the number of boxes on the side that has more."""
    return _score("multi_box_iou", reply, ground_truth, media_info, options)


def point_accuracy(
    reply: str | Turn, ground_truth: Any, media_info: MediaInfo = None, **options: Unpack[GroundingOptions]
) -> float:
    """Return the number of true boxes or points that the reply's points hit, over the larger of their two counts."""
    return _score("point_accuracy", reply, ground_truth, media_info, options)


def track_iou(
    reply: str | Turn, ground_truth: Any, media_info: MediaInfo = None, **options: Unpack[GroundingOptions]
) -> float:
    """Return the mean IoU of one object's boxes, over the frames in which either side has one."""
    return _score("track_iou", reply, ground_truth, media_info, options)


def multi_span_iou(reply: str | Turn, ground_truth: Any, **options: Unpack[GroundingOptions]) -> float:
    """Return the IoU of the times that the reply's spans and the true spans cover."""
    return _score("multi_span_iou", reply, ground_truth, {}, options)


def _score(name: str, reply: str | Turn, truth: Any, media_info: MediaInfo, options: GroundingOptions) -> float:
    if isinstance(media_info, Medium) or any(isinstance(item, Medium) for item in media_info or ()):
        raise TypeError(f"{name} was given the reward's `media`; give it `media_info`")
    medium = media_info if isinstance(media_info, Mapping) else current_row.medium(media_info or ())
    try:
        return current_row.rule(name, truth, medium, options).score(Response.of(reply))[0]
    except NoAnswer:
        return 0.0
