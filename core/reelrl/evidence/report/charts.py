"""Turn each arm's metrics into the report's line charts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from reelrl.evidence.recorded import Arm

CURVES = {
    "val/accuracy": "Held-out accuracy",
    "val/accuracy/image": "Held out: images",
    "val/accuracy/video": "Held out: videos",
    "val/accuracy/text": "Held out: text",
    "reward/mean": "Reward",
    "entropy": "Entropy of the sampler",
    "response_length": "Tokens in a reply",
    "comm/bytes_sent": "Gradient bytes sent",
    "comm/weight_bytes": "Weight bytes sent to servers",
    "time/step_s": "Seconds for a step",
    "time/tokens_per_s": "Tokens in a second",
    "time/mfu": "MFU of the update",
}
Line = list[tuple[float, float]]
MAX_POINTS = 150
LEFT, RIGHT, TOP, BOTTOM = 46, 312, 8, 158  # in a view of 320 by 180


@dataclass(frozen=True)
class Chart:
    """A Chart holds one metric's lines and axis ticks, in SVG coordinates."""

    title: str
    lines: dict[int, Line]  # by the arm's number
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts(arms: Sequence[Arm]) -> list[Chart]:
    """Return a chart for each metric in CURVES that some arm recorded."""
    return [_chart(CURVES[key], lines) for key, lines in curves(arms, CURVES, MAX_POINTS).items()]


def curves(arms: Sequence[Arm], keys: Iterable[str], max_points: int) -> dict[str, dict[int, Line]]:
    """Return each metric's line for each arm's number. A metric that no arm has, or traffic of 0, is left out."""
    found = {key: {i: line for i, arm in enumerate(arms) if (line := _curve(arm, key, max_points))} for key in keys}
    return {
        key: lines
        for key, lines in found.items()
        if lines and (not key.startswith("comm/") or any(value for line in lines.values() for _, value in line))
    }


def _curve(arm: Arm, key: str, max_points: int) -> Line:
    """Average a metric over seeds, and in a long run also over neighbouring steps."""
    by_step = defaultdict(list)
    for step, value in (pair for run in arm.runs for pair in run.curve(key).items() if math.isfinite(pair[1])):
        by_step[step].append(value)
    steps, size = sorted(by_step), max(1, math.ceil(len(by_step) / max_points))
    parts = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [(fmean(part), fmean(fmean(by_step[step]) for step in part)) for part in parts]


def _chart(title: str, curves: dict[int, Line]) -> Chart:
    points = [point for curve in curves.values() for point in curve]
    xs = _ticks(0, max(1, *(step for step, _ in points)), min_gap=1)
    ys = _ticks(min(0, *(value for _, value in points)), max(0, *(value for _, value in points)))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / xs[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    lines = {number: [(x(step), y(value)) for step, value in curve] for number, curve in curves.items()}
    return Chart(title, lines, [(x(v), _label(v)) for v in xs], [(y(v), _label(v)) for v in ys])


def _ticks(low: float, high: float, min_gap: float = 0) -> list[float]:
    """Return round axis values that cover the range from `low` to `high`."""
    high = high if high > low else low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(min_gap, next(power * n for n in (1, 2, 5, 10) if (high - low) / (power * n) <= 5))
    return [n * gap for n in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]


def _label(value: float) -> str:
    size, unit = next(((s, u) for s, u in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(value) >= s), (1, ""))
    return f"{value / size:.4g}{unit}"
