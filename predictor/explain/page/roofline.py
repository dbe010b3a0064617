"""Lays out the roofline plot: its axes, roofs and dots, and labels that hide as little as possible."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....features.bounds import peak_flops
from ....features.scaling import Rates
from ...results.kernel_labels import operator_label
from ...results.wording import clipped, figure
from ..bottlenecks import UNIT_NAMES
from ..grouping import Alike

_MAX_DOTS = 1500
_DRAWN_SHARE = 0.998  # Of the time.
_NAMED_DOTS, _MAX_NAME = 10, 32
_LETTER_WIDTH = 6.8

Point = tuple[float, float]


class Disc(NamedTuple):
    """A round area of the drawing."""

    x: float
    y: float
    radius: float


class PlotLabel(NamedTuple):
    """A text in the drawing, turned by `degrees` about its anchor."""

    text: str
    at: Point
    anchor: str
    degrees: float = 0
    style: str = "label"


class LogAxis(NamedTuple):
    """Maps the values from `low` to `high` onto the drawing, from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * math.log(value / self.low, self.high / self.low), 1)

    def ticks(self, most: int) -> dict[float, str]:
        """Return the labels of at most `most` powers of ten, by their places."""
        powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        shown = powers[:: math.ceil(len(powers) / most) or 1]
        return {self.at(10.0**power): f"{10.0**power:,.{max(-power, 0)}f}" for power in shown}


def plotted(groups: Sequence[Alike]) -> list[Alike]:
    """Return the groups that do arithmetic and whose time is no guess. The tiniest would only stretch the axes."""
    found = ((group, group.layer.diagnosis) for group in groups if group.layer.basis != "guessed")
    placed = [group for group, own in found if own.flops and own.moved_bytes]
    before_us = list(itertools.accumulate((group.us for group in placed), initial=0.0))
    drawn_us = _DRAWN_SHARE * before_us[-1]
    return [group for group, us in zip(placed, before_us, strict=False) if us < drawn_us][:_MAX_DOTS]


class Roofline:
    """What `roofline.html` draws. `groups` come from `plotted`, the costliest first, so that small dots lie on top."""

    def __init__(self, groups: Sequence[Alike], peaks: Rates, total_us: float, width: int, height: int) -> None:
        found = [group.layer.diagnosis for group in groups]
        intensities = [own.flops / own.moved_bytes for own in found]
        rates = [own.flops / own.gpu_us / 1e6 for own in found]  # In TFLOP/s, as are the roofs.
        roofs = {peak_flops(peaks, unit) / 1e6: unit for unit in UNIT_NAMES if any(own.unit == unit for own in found)}
        roofs = roofs or {peaks.fp32_flops / 1e6: "fp32"}
        top, slope = max(roofs), peaks.memory_bytes / 1e6
        ridge, left = top / slope, min(min(intensities), min(roofs) / slope / 10) / 2
        self.width, self.height = width, height
        self.x = x = LogAxis(left, max(max(intensities) * 4, ridge * 10), 52, width - 12)
        self.y = y = LogAxis(min(min(rates) / 2, slope * left), max(max(rates), top) * 2.5, height - 44, 30)

        largest_us, largest = max(groups[0].us, total_us / 8), min(width / 36, 22)
        radii = (round(max(largest * math.sqrt(group.us / largest_us), 2.5), 1) for group in groups)
        self._taken = list(map(Disc, map(x.at, intensities), map(y.at, rates), radii))  # What a label should not hide.
        self.dots = list(zip(self._taken, groups, strict=True))
        self.roofs: list[tuple[str, list[Point]]] = []  # Each with its style.
        self.labels: list[PlotLabel] = []
        for rate in roofs:
            start, end = (x.at(rate / slope), y.at(rate)), (x.end, y.at(rate))
            self.roofs.append(("roof", [start, end]))
            self._taken += _covered(start, end, 1)
        for rate, unit in roofs.items():
            self._label_level_roof(y.at(rate), f"{UNIT_NAMES[unit]} {figure(rate)}")
        for name, bytes_per_us in (("memory", peaks.memory_bytes), ("L2", peaks.l2_bytes)):
            if bytes_per_us:
                start, end = (x.start, y.at(bytes_per_us / 1e6 * left)), (x.at(top * 1e6 / bytes_per_us), y.at(top))
                self.roofs.append(("roof cache" if name == "L2" else "roof", [start, end, (x.at(ridge), y.at(top))]))
                self._label_sloping_roof(start, end, f"{name} {figure(bytes_per_us / 1e3)} GB/s", above=name == "L2")
        for dot, group in self.dots[:_NAMED_DOTS]:
            self._name_dot(dot, clipped(group.layer.module or operator_label(group.layer.op), _MAX_NAME))

    def _clashes(self, discs: Sequence[Disc]) -> int:
        return sum(math.dist(own[:2], other[:2]) < own.radius + other.radius for own in discs for other in self._taken)

    def _place(self, choices: dict[PlotLabel, list[Disc]]) -> None:
        """Add the label that hides least, given the area that each would cover."""
        label = min(choices, key=lambda label: self._clashes(choices[label]))
        self.labels.append(label)
        self._taken += choices[label]

    def _label_level_roof(self, level: float, text: str) -> None:
        left, right = self.x.end - _LETTER_WIDTH * len(text), self.x.end
        levels = level - 10, level + 11
        self._place({PlotLabel(text, (right - 3, y), "end"): _covered((left, y), (right, y)) for y in levels})

    def _label_sloping_roof(self, start: Point, end: Point, text: str, above: bool) -> None:
        length, angle = math.dist(start, end), math.atan2(end[1] - start[1], end[0] - start[0])
        half, offset, cos, sin = _LETTER_WIDTH * len(text) / 2, -10 if above else 11, math.cos(angle), math.sin(angle)

        def point(distance: float) -> Point:
            return start[0] + distance * cos - offset * sin, start[1] + distance * sin + offset * cos

        choices = {}
        for share in (0.5, 0.65, 0.35, 0.8, 0.2, 1, 0):
            middle = half + 24 + share * max(length - 2 * half - 48, 0)
            label = PlotLabel(text, point(middle), "middle", math.degrees(angle))
            choices[label] = _covered(point(middle - half), point(middle + half))
        self._place(choices)
        self._taken += _covered(start, end, 1)

    def _name_dot(self, dot: Disc, name: str) -> None:
        """Put a name on the first side of its dot where it hides nothing, if there is one."""
        half, gap = _LETTER_WIDTH * len(name) / 2, dot.radius + 7
        sides = (gap + half, 0, "start"), (-gap - half, 0, "end"), (0, gap, "middle"), (0, -gap, "middle")
        for dx, dy, anchor in sides:
            x, y = dot.x + dx, dot.y + dy
            covered = _covered((x - half, y), (x + half, y))
            inside = self.x.start + half < x < self.x.end - half and self.y.end < y < self.y.start - 6
            if inside and not self._clashes(covered):
                at = x - math.copysign(half + 3, dx) if dx else x, y
                return self._place({PlotLabel(name, at, anchor, style="name"): covered})


def _covered(start: Point, end: Point, radius: float = 6) -> list[Disc]:
    """Return a row of discs that covers a label or a line."""
    count = max(round(math.dist(start, end) / 8), 1)
    shares = (step / count for step in range(count + 1))
    return [Disc(start[0] + s * (end[0] - start[0]), start[1] + s * (end[1] - start[1]), radius) for s in shares]
