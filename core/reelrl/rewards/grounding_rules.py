"""Define the rules that score the boxes, points, tracks and time spans in a reply."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reelrl.rewards import overlap
from reelrl.rewards.coordinates import (
    Location,
    answer_text,
    find_boxes,
    find_points,
    find_spans,
    has_stray_list,
    says_nothing_is_there,
    truth_text,
    with_absent_boxes,
)
from reelrl.rewards.extraction import NoAnswer, Response
from reelrl.rewards.units import REPLY_UNITS, SCALES, TRUTH_UNITS, reply_to_pixels, truth_to_pixels

Description = Mapping[str, Any]
# As a share of the image's side. Labels often reach a little beyond the edge, but not this far unless in another unit.
MAX_OVERHANG = 0.25


@dataclass(frozen=True)
class Options:
    """Options are the `reward.grounding` settings, after a row or a caller has overridden any."""

    reply_unit: str = "auto"
    truth_unit: str = "pixels"
    truth_format: str = "xyxy"
    iou_threshold: float | None = None
    point_radius: float = 0.05

    def __post_init__(self) -> None:
        choices = {"reply_unit": ("auto", *REPLY_UNITS), "truth_unit": TRUTH_UNITS, "truth_format": ("xyxy", "xywh")}
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise ValueError(f"its {name} is {getattr(self, name)!r}, and not one of {', '.join(known)}")


class GroundingRule(ABC):
    """A GroundingRule is built for one ground truth, and raises ValueError then if it can't use it."""

    noun = "box"
    example = "[left, top, right, bottom]"
    may_be_empty = False
    find: Callable[[str], list[Location]] = staticmethod(find_boxes)

    def __init__(self, truth: Any, medium: Description, options: Options) -> None:
        self.medium, self.options = medium, options
        self.truth = self._read_truth(text := truth_text(truth))
        if not self.truth and not (self.may_be_empty and truth is not None and says_nothing_is_there(text)):
            raise ValueError(f"the ground truth {truth!r:.60} has no {self.noun}, such as {self.example}")
        if has_stray_list(text):
            raise ValueError(f"the ground truth {truth!r:.60} has a list that is neither a box, a point nor a span")

    def score(self, response: Response) -> tuple[float, str]:
        """Return the reply's score and the text of its answer, or raise NoAnswer."""
        text = answer_text(response)
        if given := self.find(text):
            return self._compare(*self._in_one_unit(given)), text
        if not (self.may_be_empty and says_nothing_is_there(text)):
            raise NoAnswer(f"it gives no {self.noun}")
        return float(not self.truth), text

    @abstractmethod
    def _compare(self, given: list[Location], truth: list[Location]) -> float:
        """Score the reply's locations, of which there is at least one, against the true ones in the same unit."""

    def _iou(self, a: Location, b: Location) -> float:
        return overlap.thresholded(overlap.iou(a.values, b.values), self.options.iou_threshold)

    def _read_truth(self, text: str) -> list[Location]:
        return self._checked(self.find(text))

    def _checked(self, truth: list[Location]) -> list[Location]:
        """Return the true boxes by their edges, and refuse boxes and points that can't be in the stated unit."""
        unit, remedy = self.options.truth_unit, "if it is in another unit, set reward.grounding.truth_unit"
        if self.options.truth_format == "xywh":
            truth = [replace(one, values=_edges(*one.values)) if len(one.values) == 4 else one for one in truth]
        if unit not in SCALES and 0 < max((value for one in truth for value in one.values), default=0) <= 1:
            raise ValueError(f"the ground truth lies within the image's first pixel ({remedy})")
        size = (SCALES[unit],) * 2 if unit in SCALES else self.medium.get("original_size")
        for values in (one.values for one in truth if not self._is_absent(one)):
            written = "[" + ", ".join(f"{value:g}" for value in values) + "]"
            if len(values) == 4 and (values[0] >= values[2] or values[1] >= values[3]):
                hint = "if it ends in a width and a height, set reward.grounding.truth_format=xywh"
                raise ValueError(f"the true box {written} has no area ({hint})")
            upright = truth_to_pixels(values, unit, self.medium) if size and unit not in SCALES else values
            if size and any(abs(value / size[i % 2] - 0.5) > 0.5 + MAX_OVERHANG for i, value in enumerate(upright)):
                raise ValueError(f"the ground truth {written} lies outside {size[0]}x{size[1]} {unit} ({remedy})")
        return truth

    def _is_absent(self, location: Location) -> bool:
        """Return whether a location stands for an object that can't be seen."""
        return False

    def _in_one_unit(self, given: list[Location]) -> tuple[list[Location], list[Location]]:
        """Return the reply's and the true locations in the original's pixels, or on a unit square if it is unknown."""
        medium, reply_unit, truth_unit = self.medium, self.options.reply_unit, self.options.truth_unit
        if reply_unit == "auto":
            reply_unit = medium.get("box_unit") or truth_unit.removeprefix("stored_")
        if "original_size" not in medium:
            if reply_unit == truth_unit == "pixels":
                return given, self.truth
            if reply_unit not in SCALES or truth_unit not in SCALES:
                raise _no_size(f"to compare {reply_unit} with {truth_unit}")
            medium = {"original_size": (1, 1)}

        def convert(found: list[Location], to_pixels: Callable[..., tuple[float, ...]], unit: str) -> list[Location]:
            return [x if self._is_absent(x) else replace(x, values=to_pixels(x.values, unit, medium)) for x in found]

        return convert(given, reply_to_pixels, reply_unit), convert(self.truth, truth_to_pixels, truth_unit)


def _edges(left: float, top: float, width: float, height: float) -> tuple[float, ...]:
    return left, top, left + width, top + height


def _no_size(purpose: str) -> ValueError:
    return ValueError(f"the image's size is needed {purpose}; give the row its image, or a width and a height")


def _pairs(given: list[Location], truth: list[Location], score: Callable[[Location, Location], float]) -> list[float]:
    """Pair the locations one to one, and return the pairs' scores. Labels count if the true ones are not all alike."""
    has_classes = len({one.label for one in truth}) > 1
    return overlap.match([[0.0 if has_classes and a.label != b.label else score(a, b) for b in truth] for a in given])


class BoxRule(GroundingRule):
    """A BoxRule scores the IoU of one box. A reply that offers several different boxes scores 0."""

    def _read_truth(self, text: str) -> list[Location]:
        if len(truth := super()._read_truth(text)) > 1:
            raise ValueError(f"the ground truth has {len(truth)} boxes, which multi_box_iou or track_iou can score")
        return truth

    def _compare(self, given: list[Location], truth: list[Location]) -> float:
        return self._iou(given[0], truth[0]) if len({one.values for one in given}) == 1 else 0.0


class MultiBoxRule(GroundingRule):
    """A MultiBoxRule scores the IoU of several boxes in any order. A spare box costs as much as a missing one."""

    may_be_empty = True

    def _compare(self, given: list[Location], truth: list[Location]) -> float:
        return sum(_pairs(given, truth, self._iou)) / max(len(given), len(truth))


class TrackRule(GroundingRule):
    """A TrackRule scores the mean IoU over the frames in which the reply or the ground truth has a box (vIoU)."""

    find = staticmethod(lambda text: find_boxes(with_absent_boxes(text)))

    def _is_absent(self, location: Location) -> bool:
        return not any(location.values)

    def _read_truth(self, text: str) -> list[Location]:
        truth = super()._read_truth(text)
        if len(set(frames := [one.frame for one in truth if one.frame is not None])) < len(frames):
            raise ValueError("the ground truth has several boxes for one frame, and a track follows one object")
        return [] if all(map(self._is_absent, truth)) else truth

    def _compare(self, given: list[Location], truth: list[Location]) -> float:
        by_frame = all(one.frame is not None for one in (*given, *truth))
        ours, theirs = (
            [(one.frame if by_frame else i, one) for i, one in enumerate(track) if not self._is_absent(one)]
            for track in (given, truth)
        )
        true_boxes, offers = dict(theirs), Counter(frame for frame, _ in ours)
        pairs = [(one, true_boxes[frame]) for frame, one in ours if frame in true_boxes and offers[frame] == 1]
        return sum(self._iou(*pair) for pair in pairs) / len(offers.keys() | true_boxes.keys())


class PointRule(GroundingRule):
    """A PointRule scores the share of points that hit: inside a true box, or near a true point."""

    noun = "point"
    example = "[x, y], or a box around it"
    may_be_empty = True
    find = staticmethod(find_points)

    def _read_truth(self, text: str) -> list[Location]:
        return self._checked(find_boxes(text, corners="box" in text) or find_points(text))

    def _compare(self, given: list[Location], truth: list[Location]) -> float:
        def closeness(point: Location, target: Location) -> float:
            """Return 0 for a miss. A hit is positive, and higher the nearer it is to the target's centre."""
            (x, y), xs, ys = point.values, target.values[::2], target.values[1::2]
            distance = math.dist((x, y), (sum(xs) / len(xs), sum(ys) / len(ys)))
            hits = xs[0] <= x <= xs[1] and ys[0] <= y <= ys[1] if len(xs) == 2 else distance <= self._radius()
            return hits / (1 + distance)

        return len(_pairs(given, truth, closeness)) / max(len(given), len(truth))

    def _radius(self) -> float:
        size = self.medium.get("original_size") or ((1, 1) if self.options.truth_unit in SCALES else None)
        if not size:
            raise _no_size("for reward.grounding.point_radius")
        return self.options.point_radius * math.hypot(*size)


class MultiSpanRule(GroundingRule):
    """A MultiSpanRule scores the IoU of the times that two lists of spans cover. An inverted span makes it 0."""

    noun = "time span"
    example = "[[start, end], [start, end]]"
    may_be_empty = True
    find = staticmethod(find_spans)

    def _checked(self, truth: list[Location]) -> list[Location]:
        spans = [one.values for one in truth]
        if spans and (any(start > end for start, end in spans) or all(start == end for start, end in spans)):
            raise ValueError("the ground truth has a time span that does not end after it starts")
        return truth

    def _in_one_unit(self, given: list[Location]) -> tuple[list[Location], list[Location]]:
        return given, self.truth

    def _compare(self, given: list[Location], truth: list[Location]) -> float:
        spans = [one.values for one in given]
        if any(start > end for start, end in spans):
            return 0.0
        return overlap.thresholded(overlap.spans_iou(spans, [one.values for one in truth]), self.options.iou_threshold)


GROUNDING_RULES: dict[str, type[GroundingRule]] = {
    "box_iou": BoxRule,
    "multi_box_iou": MultiBoxRule,
    "point_accuracy": PointRule,
    "track_iou": TrackRule,
    "multi_span_iou": MultiSpanRule,
}
