"""Sets 90% intervals by split conformal prediction: a scale for each network, times a quantile of held-out errors."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...features.hardware import Floats
from ..operators.predict import Basis
from .batch import Batch, repeats
from .op_rows import BASES, ID_LIMIT

COVERAGE = 0.9
# No measurement backs these, so they are assumptions: the factor by which such an operator may be off.
_UNBACKED_FACTORS: dict[Basis, float] = {"extrapolated": 1.5, "guessed": 4.0}
# An operator's error grows with its uncertainty only up to about here. See benchmarks/accuracy/floors.py.
MAX_UNCERTAINTY = 0.6
# From a spec sheet, nine in ten networks and single operators lie within these factors. Each is the larger of
# those that benchmarks/cards/sheets.py and benchmarks/accuracy/other_gpus.py print, rounded up.
_SHEET_NETWORK_FACTOR, _SHEET_OPERATOR_FACTOR = 1.3, 1.9


class Uncertainties(NamedTuple):
    """The signs that a network's error may be large. Its operators count by their share of the time."""

    shared: float  # The operators' uncertainties, if their errors all point one way.
    independent: float  # The same, if the errors of distinct operators cancel.
    concentration: float  # How much of the time rests on few distinct operators.


def uncertainties(batch: Batch) -> Floats:
    """Return a row of Uncertainties for each network."""
    numbers, network = batch.numbers, batch.spread(np.arange(len(batch.starts)))
    key = network * ID_LIMIT + numbers["prediction_id"]
    order = np.argsort(key)
    is_first = ~repeats(key[order])
    rows, counts = order[is_first], np.bincount(is_first.cumsum())[1:]
    owner = network[rows]
    shares = counts * numbers["us"][rows] / batch.sums(numbers["us"])[owner]
    weighted = shares * np.minimum(numbers["uncertainty"][rows], MAX_UNCERTAINTY)
    shared, *squares = (np.bincount(owner, values) for values in (weighted, weighted**2, shares**2))
    return np.stack([shared, *np.sqrt(squares)], axis=1)


def untimed_shares(batch: Batch) -> Floats:
    """Return the share of each network's time that rests on a fitted card's spec sheet, and not on its timings."""
    return _time_shares(batch, batch.numbers["untimed"])


def _time_shares(batch: Batch, shares: NDArray[Any]) -> Floats:
    """Return the share of each network's time, given that of each node's. On a measured GPU they are mostly zero."""
    us = batch.numbers["us"]
    return batch.sums(us * shares) / batch.sums(us) if shares.any() else np.zeros(len(batch.starts))


@dataclass(frozen=True)
class Intervals:
    weights: list[float]  # Of a constant, then of each of Uncertainties, in the log of the interval's half-width.

    def half_width(self, uncertainties: Floats) -> Floats:
        return np.asarray(np.sqrt(self.weights[0] ** 2 + np.square(uncertainties) @ np.square(self.weights[1:])))

    def widened(self, factor: float) -> "Intervals":
        return Intervals([weight * factor for weight in self.weights])

    def together(self, other: "Intervals") -> "Intervals":
        """Return the intervals of two errors that have nothing to do with each other."""
        return Intervals(np.hypot(self.weights, other.weights).tolist())

    def for_sheet(self) -> "Intervals":
        """Widen these to a spec sheet's. The last weight is of concentration, which is one for a single operator."""
        constant, *others, last = self.weights
        network, operator = math.log(_SHEET_NETWORK_FACTOR), math.log(_SHEET_OPERATOR_FACTOR)
        return Intervals([max(constant, network), *others, max(last, math.sqrt(operator**2 - network**2))])

    def stretch_to_cover(self, log_errors: Floats, uncertainties: Floats) -> float:
        """Return the conformal quantile: the factor by which to widen these to cover COVERAGE of the errors."""
        scores = np.sort(np.abs(log_errors) / self.half_width(uncertainties))
        return float(scores[min(math.ceil((len(scores) + 1) * COVERAGE), len(scores)) - 1])

    def bounds_us(self, total_us: Floats, batch: Batch) -> tuple[Floats, Floats]:
        low = high = np.ones(len(total_us))
        for basis, factor in _UNBACKED_FACTORS.items():
            share = _time_shares(batch, batch.numbers["basis"] == BASES.index(basis))
            low, high = low - share * (1 - 1 / factor), high + share * (factor - 1)
        signs = uncertainties(batch)
        half_width = self.half_width(signs)
        if (untimed := untimed_shares(batch)).any():
            half_width += untimed * np.maximum(self.for_sheet().half_width(signs) - half_width, 0)
        return total_us * low / np.exp(half_width), total_us * high * np.exp(half_width)


def calibrate(log_errors: Floats, uncertainties: Floats) -> Intervals:
    """Fit the scale by Laplace likelihood, then stretch it until it covers COVERAGE of the held-out errors."""
    from scipy.optimize import minimize

    def cost(log_weights: Floats) -> float:
        scale = Intervals(np.exp(log_weights).tolist()).half_width(uncertainties)
        return float(np.mean(np.abs(log_errors) / scale + np.log(scale)))

    start = np.log([0.02, 0.2, 0.5, 0.05])
    fitted = Intervals(np.exp(minimize(cost, start, bounds=[(-9, 3)] * len(start)).x).tolist())
    return fitted.widened(fitted.stretch_to_cover(log_errors, uncertainties))
