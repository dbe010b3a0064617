"""Follows a training run through its stages, and estimates the time that is left."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, TypeVar

T = TypeVar("T")
_TRUSTED_S = 120  # The estimate weighs as much as this much finished work, so a short stage cannot set the pace.


class TrainingStage(StrEnum):
    FEATURES = "computing features"
    HEURISTIC = "learning cuDNN's heuristic"
    TUNING = "tuning the boosters"
    FITTING = "fitting the operator models"
    BLENDING = "blending boosters and networks"
    TRACING = "tracing the measured networks"
    CASES = "predicting held-out networks"
    GNNS = "training the GNNs"
    CHECKING = "predicting held-out operators"
    FINISHING = "fitting the last parts, and saving"
    COMPILED = "training the part for compiled networks"


class TrainingStatus(NamedTuple):
    stage: TrainingStage
    done: float  # The share of the whole run.
    left_s: float


class TrainingProgress:
    """Counts finished work, and passes each new status to `show`. A stage without an estimate counts as instant."""

    def __init__(
        self,
        estimates_s: Mapping[TrainingStage, float] | None = None,
        show: Callable[[TrainingStatus], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ahead_s, self._show, self._clock = dict(estimates_s or {}), show, clock
        self._total_s = sum(self._ahead_s.values())
        self._started = self._stage_started = clock()
        self._stage, self._stage_s, self._stage_left = TrainingStage.FEATURES, 0.0, 1.0
        self._finished_s = 0.0  # The estimate of what this run did before the current stage.

    def begin(self, stage: TrainingStage, resumed: float = 0.0) -> None:
        """Start a stage, which ends all earlier ones. An earlier run may have done the share `resumed` of it."""
        order = list(TrainingStage)
        self._finished_s += self._stage_s
        self._stage, self._stage_s, self._stage_left = stage, self._ahead_s.get(stage, 0.0) * (1 - resumed), 1.0
        self._ahead_s = {later: s for later, s in self._ahead_s.items() if order.index(later) > order.index(stage)}
        self._stage_started = self._clock()
        self.advance(0)

    def advance(self, share: float) -> None:
        """Count a share of the work that the current stage had left when it began."""
        self._stage_left = max(self._stage_left - share, 0.0)
        pace = (self._stage_started - self._started + _TRUSTED_S) / (self._finished_s + _TRUSTED_S)
        ahead_s, in_stage_s = sum(self._ahead_s.values()), self._clock() - self._stage_started
        left_s = self._stage_left * max(self._stage_s * pace, in_stage_s) + ahead_s * pace
        done = 1 - (self._stage_left * self._stage_s + ahead_s) / self._total_s if self._total_s else 0.0
        self._show(TrainingStatus(self._stage, done, left_s))

    def through(self, results: Iterable[T], costs: Sequence[float], share: float = 1.0) -> Iterator[T]:
        """Yield results, which together are a share of the current stage, and count each by its cost."""
        total = sum(costs)
        for result, cost in zip(results, costs, strict=True):
            self.advance(share * cost / total)
            yield result
