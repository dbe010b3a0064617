"""Describes a training run: what it is asked to do, and the resources that it may use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..tuning.storage import StudyStorage
from .progress import TrainingProgress

MIN_NETWORKS = 100  # For a GNN.
MIN_COMPILED = 100  # For the part for compiled networks.


@dataclass(frozen=True)
class TrainingSettings:
    """The options that decide what a training run produces."""

    folds: int = 4
    trials: int = 4
    effort: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class TrainingResources:
    """The resources of a training run. Only the device and a shared storage can change its result."""

    work: Path  # Finished parts are kept here.
    jobs: int
    log: Callable[[str], None]
    device: str = "cpu"  # For the large networks.
    storage: StudyStorage | None = None  # Where several machines share their tuning.
    progress: TrainingProgress = field(default_factory=TrainingProgress)
