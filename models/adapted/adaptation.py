"""Predicts for one GPU with the models of another: scaled by their rates, and corrected where it was measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...datasets.schema import Gpu
from ...features.hardware import Floats
from ...features.scaling import Rates, Workload, scaled_us, workload_of
from ...features.table import Columns, on_gpu
from ...graph.kinds import SPECIAL_USES
from ..operators.kernel_table import matrix
from ..operators.kind_model import Estimates, KindModel, LazyKinds
from .evidence import Evidence

if TYPE_CHECKING:
    import xgboost


class Correction(NamedTuple):
    """Predicts what scaling leaves over for one kind: the log of its measured time over its scaled time."""

    shift: float
    features: list[str]
    booster: "xgboost.Booster | None"  # It adds to the shift. None if the rows were too few to earn one.

    def log_factors(self, columns: Columns) -> Floats | float:
        return self.shift + (self.booster.inplace_predict(matrix(columns, self.features)) if self.booster else 0.0)


@dataclass(frozen=True)
class Adaptation:
    """How to predict for a target GPU with the operator models of a source GPU."""

    source_gpu: Gpu
    source_rates: Rates
    rates: Rates  # The target's.
    lacks: tuple[str, ...] = ()  # Of "tf32", "fp16" and "bf16".
    warning: str | None = None  # For every prediction.
    corrections: Mapping[str, Correction] = field(default_factory=dict)
    evidence: Evidence | None = None  # None if the corrections hold for all operators of their kinds.
    is_format_4: bool = False  # It was fitted without split sums and cold operands, so it must predict without them.

    def fetch_us(self, evicted_bytes: Floats) -> Floats:
        """Return the least time of nodes that must fetch these bytes from memory.

        On the source GPUs memory is nearly as fast as the cache, so their GNN has not learned how much this can cost.
        """
        return self.rates.fetch_us(evicted_bytes) * (not self.is_format_4)


class SourceEstimates(NamedTuple):
    """Operators as predicted on the source GPU, with their work on both GPUs, ready to be scaled by any rates."""

    estimates: Estimates
    source_rates: Rates
    on_source: Workload
    on_target: Workload

    def us(self, rates: Rates) -> Floats:
        return scaled_us(self.estimates.us, self.on_source, self.source_rates, self.on_target, rates)

    def columns(self, columns: Columns, us: Floats) -> Columns:
        """Add the features that a correction may learn from. Their names are append-only, as all features are."""
        own = self.estimates
        return columns | {
            "scaled_us": us,
            "scaled_over_estimate": us / columns["estimate_us"],
            "scaled_over_source": us / own.us,
            "source_doubt": own.uncertainty,
            "source_kernel": own.kernel.astype(np.float64),
        }


class AdaptedKind(KindModel):
    """One kind's model of a source GPU, as it predicts for the target of an adaptation."""

    def __init__(self, base: KindModel, name: str, adaptation: Adaptation) -> None:
        super().__init__(*(getattr(base, column.name) for column in fields(KindModel)))
        self._base, self._name, self._adaptation = base, name, adaptation

    def on_source(self, columns: Columns, gpu: Gpu) -> SourceEstimates:
        kind, source = SPECIAL_USES.get(self._name, self._name), self._adaptation.source_gpu
        there = on_gpu(columns, kind, source)
        splits_sums = not self._adaptation.is_format_4
        workloads = workload_of(there, kind, source, splits_sums), workload_of(columns, kind, gpu, splits_sums)
        return SourceEstimates(self._base.predict(there, source), self._adaptation.source_rates, *workloads)

    def predict(self, columns: Columns, gpu: Gpu) -> Estimates:
        adaptation, on_source = self._adaptation, self.on_source(columns, gpu)
        estimates, us = on_source.estimates, on_source.us(adaptation.rates)
        name = self._name  # A special use that was not measured takes the correction of its kind.
        name = name if name in adaptation.corrections else SPECIAL_USES.get(name, name)
        if evidence := adaptation.evidence:
            extrapolated = estimates.extrapolated & ~evidence.spans(name, columns, us)
            estimates = estimates._replace(extrapolated=extrapolated, untimed=1 - evidence.weights(name, columns, us))
        if correction := adaptation.corrections.get(name):
            us = us * np.exp((1 - estimates.untimed) * correction.log_factors(on_source.columns(columns, us)))
        return estimates._replace(us=us)


class AdaptedKinds(LazyKinds):
    """The operator models of a source GPU, as they predict for the target of an adaptation."""

    def __init__(self, base: Mapping[str, KindModel], adaptation: Adaptation) -> None:
        super().__init__(base, self._adapt)
        self.base, self.adaptation = base, adaptation

    def _adapt(self, name: str) -> KindModel:
        return AdaptedKind(self.base[name], name, self.adaptation)
