"""Measure how well boxes and time spans overlap. These functions take plain numbers, all in one unit."""

from collections.abc import Iterable, Sequence


def iou(a: Sequence[float], b: Sequence[float]) -> float:
    """Return the intersection over union of two boxes (left, top, right, bottom). An inverted box scores 0."""
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0 or not (shared := width * height):
        return 0.0
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def spans_iou(a: Sequence[Sequence[float]], b: Sequence[Sequence[float]]) -> float:
    """Return the time that two lists of spans (start, end) both cover, over the time that either covers."""
    union = _covered([*a, *b])
    return max(0.0, _covered(a) + _covered(b) - union) / union if union else 0.0


def _covered(spans: Iterable[Sequence[float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(map(tuple, spans)):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total


def match(scores: Sequence[Sequence[float]]) -> list[float]:
    """Pair rows with columns one to one, the highest scores first, and return the positive scores of the pairs."""
    cells = [(score, row, column) for row, own in enumerate(scores) for column, score in enumerate(own) if score > 0]
    rows, columns, matched = set[int](), set[int](), []
    for score, row, column in sorted(cells, reverse=True):
        if row not in rows and column not in columns:
            rows.add(row)
            columns.add(column)
            matched.append(score)
    return matched


def thresholded(overlap: float, threshold: float | None) -> float:
    """Return the overlap itself or, given a threshold, 1 if it reaches that and otherwise 0."""
    return overlap if threshold is None else float(overlap > 0 and overlap >= threshold - 1e-9)
