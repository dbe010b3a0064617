"""Models a plain call, in which the host issues operators one by one while the GPU runs those that have arrived."""

from dataclasses import dataclass

import numpy as np

from ...errors import TilewaveError
from ...features.hardware import Floats
from ...features.host import COMPILED_FEATURES, host_feature_names
from ...graph.kinds import KINDS, UNKNOWN


@dataclass(frozen=True)
class HostModel:
    costs_us: dict[str, float]  # Of each host feature, on a typical host.
    gap_us: float  # What the GPU loses between two kernels, beyond what it does in a CUDA graph.
    fixed_us: float  # The first launch's delay, and the wait at the end.
    spread: float  # The factor within which the host's share lies, for nine in ten networks and hosts.

    def cost_us(self, name: str) -> float:
        """Return the cost of one feature. A kind that is newer than the model costs what an unknown operator does."""
        is_kind = name in KINDS and name not in COMPILED_FEATURES
        return self.costs_us.get(name, self.costs_us.get(UNKNOWN, 0.0) if is_kind else 0.0)

    def issue_us(self, features: Floats) -> Floats:
        names = host_feature_names()
        if unknown := self.costs_us.keys() - set(names):
            raise TilewaveError(f"this model needs a newer tilewave: unknown features {sorted(unknown)}")
        return np.asarray(features @ np.array([self.cost_us(name) for name in names]))

    def finish_us(self, issue_us: Floats, gpu_us: Floats) -> Floats:
        """Return when each operator ends. It starts once it is issued and the one before has ended."""
        busy_us = np.cumsum(gpu_us + self.gap_us)
        idle_us = np.maximum.accumulate(np.cumsum(issue_us) - (busy_us - gpu_us - self.gap_us))
        return np.asarray(self.fixed_us + idle_us + busy_us)
