"""Says what a training run will fit, and roughly how long that takes, from counts of rows alone.

The rates are CPU times on one core of a server, unless they name the GPU. PyTorch is not imported, which would take
longer than the answer does.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...datasets.dataset import Dataset
from ...graph.kinds import KINDS
from ..fit import sizes
from ..measured.learned_kinds import LEARNED_KINDS, MIN_ROWS, check_enough, rows_by_kind, surveyed_by_kind
from .progress import TrainingStage
from .settings import MIN_COMPILED, MIN_NETWORKS, TrainingSettings

_START_S = 8  # To import the libraries.
_FEATURES_S = 115e-6  # For an operator.
_ANSWER_S, _HEURISTIC_TREE_S = 200e-6, 150e-6  # For one of cuDNN's answers: its features, and its share of the tree.
_TREE_S, _TREE_ROW_S = 1e-3, 1.5e-6
_STEP_S, _STEP_WORK_S = 5e-3, 2.5e-9  # The work of a step is its batch times the square of the network's width.
_GPU_STEP_S = 2e-3
_PREDICT_S, _PREDICT_WITH_CHOICE_S = 15e-6, 370e-6  # For an operator.
_BLEND_PASSES, _BLEND_ROWS = 4, 60_000  # How often a blend predicts its rows, and at most how many in all.
_PACK_S = 0.5  # To pack or unpack the files of a kind.
_TRACE_S, _CASE_S, _GNN_S, _HOST_S = 0.12, 14e-3, 10e-3, 6e-3  # For a network. `_GNN_S` is for one fit.
_STEP_NETWORKS = 4  # A training step counts as this many networks.
_COMPILED_S = 0.4  # For a compiled network, apart from tracing it.


class TrainingLoad(NamedTuple):
    """What a run has to fit."""

    rows: Mapping[str, int]  # By operator kind.
    surveyed: Sequence[int] = ()  # The operators of each kind whose kernels were surveyed,
    answers: Sequence[int] = ()  # and of each for which cuDNN's heuristic was asked.
    networks: int = 0
    steps: int = 0
    compiled: int = 0

    @classmethod
    def of(cls, datasets: Sequence[Dataset], only: Collection[str] = (), only_compiled: bool = False) -> "TrainingLoad":
        compiled = sum(len(dataset.compiled) for dataset in datasets)
        if only_compiled:
            return cls({}, compiled=compiled)
        counts = rows_by_kind(datasets)
        rows = {kind: counts[LEARNED_KINDS[kind]] for kind in only}
        for kind, count in rows.items():
            check_enough(kind, count)
        rows = rows or {kind: count for kind, count in counts.items() if kind in LEARNED_KINDS and count >= MIN_ROWS}
        surveyed, answers = (
            [count for kind, count in surveyed_by_kind(datasets, table).items() if kind in rows]
            for table in ("survey", "heuristic")
        )
        if only:
            return cls(rows, surveyed, answers)
        recipes = {(data.gpu.key, recipe) for data in datasets for recipe in data.networks["recipe"].to_pylist()}
        steps = sum('"train":true' in recipe for _, recipe in recipes)
        return cls(rows, surveyed, answers, len(recipes) - steps, steps, compiled * (compiled >= MIN_COMPILED))

    @property
    def needs_gpu(self) -> bool:
        return max([0, *self.surveyed, *self.rows.values()]) > sizes.GPU_ROWS

    def __str__(self) -> str:
        kinds = ", ".join(self.rows) if len(self.rows) <= 6 else f"{len(self.rows)} operator kinds"
        parts = [f"{kinds} to {sum(self.rows.values()):,} operators"] if self.rows else []
        if max(self.networks, self.steps) >= MIN_NETWORKS:
            parts.append(f"the GNNs to {self.networks + self.steps:,} networks")
        if self.compiled:
            parts.append(f"the compiled part to {self.compiled:,} networks")
        return ", and ".join(parts)


def booster_s(rows: int, effort: float) -> float:
    return sizes.rounds_for(effort) * (_TREE_S + _TREE_ROW_S * min(rows, sizes.MAX_TREE_ROWS))


def workspace_s(rows: int, effort: float) -> float:
    return booster_s(min(rows, sizes.MAX_WORKSPACE_ROWS), effort) / 2


def tuning_s(rows: int, settings: TrainingSettings) -> float:
    return settings.trials * booster_s(min(rows, sizes.MAX_TUNING_ROWS), settings.effort)


def net_s(config: sizes.NetConfig, rows: int, effort: float, on_gpu: bool) -> float:
    step_s = _GPU_STEP_S if on_gpu else _STEP_S + _STEP_WORK_S * config.batch * config.width**2
    return config.steps(rows, effort) * step_s


def stage_times_s(
    workload: TrainingLoad, settings: TrainingSettings, jobs: int, device: str
) -> dict[TrainingStage, float]:
    """Estimate the wall time of each stage, if no earlier run has done any of it."""
    cores, rows = min(jobs, os.cpu_count() or 1), workload.rows
    networks, compiled = workload.networks + _STEP_NETWORKS * workload.steps, workload.compiled

    def side_by_side(times_s: Collection[float]) -> float:
        return max([sum(times_s) / cores, *times_s])

    cpu_fits_s, gpu_fits_s = _fits_s(workload, settings, device != "cpu")
    predict_s = {kind: _PREDICT_WITH_CHOICE_S if KINDS[LEARNED_KINDS[kind]].gemm else _PREDICT_S for kind in rows}
    blends_s = [predict_s[kind] * min(_BLEND_PASSES * count, _BLEND_ROWS) for kind, count in rows.items()]
    checks_s = [predict_s[kind] * count / settings.folds for kind, count in rows.items()] * settings.folds
    # The trials and the distillation run one after the other, and the folds side by side.
    gnn_fits = settings.trials / 4 + 1 + side_by_side([1] * settings.folds)
    return {
        TrainingStage.FEATURES: _START_S + _FEATURES_S * sum([*rows.values(), *workload.surveyed]) / cores,
        TrainingStage.HEURISTIC: _ANSWER_S * sum(workload.answers) / cores
        + side_by_side([_HEURISTIC_TREE_S * count for count in workload.answers]),
        TrainingStage.TUNING: side_by_side([tuning_s(count, settings) for count in rows.values()]),
        TrainingStage.FITTING: max(side_by_side(cpu_fits_s), sum(gpu_fits_s)),
        TrainingStage.BLENDING: side_by_side(blends_s) + _PACK_S * len(rows),
        TrainingStage.TRACING: _TRACE_S * networks / cores,
        TrainingStage.CASES: _CASE_S * networks / min(cores, 2),
        TrainingStage.GNNS: _GNN_S * networks * gnn_fits * settings.effort * (networks >= MIN_NETWORKS),
        TrainingStage.CHECKING: side_by_side(checks_s),
        TrainingStage.FINISHING: _HOST_S * networks + _PACK_S * len(rows),
        TrainingStage.COMPILED: compiled * (_TRACE_S * _STEP_NETWORKS / cores + _COMPILED_S * settings.effort),
    }


def _fits_s(workload: TrainingLoad, settings: TrainingSettings, has_gpu: bool) -> tuple[list[float], list[float]]:
    """Return the time of each fit on the CPU, and of each on the GPU."""
    cpu_s: list[float] = []
    gpu_s: list[float] = []
    effort, folds = settings.effort, settings.folds
    for count in workload.rows.values():
        on_gpu = has_gpu and count > sizes.GPU_ROWS
        cpu_s.append(workspace_s(count, effort))
        for rows in (count, *[count * (folds - 1) // folds] * folds):
            cpu_s.append(booster_s(rows, effort))
            (gpu_s if on_gpu else cpu_s).append(net_s(sizes.timer_config(count), rows, effort, on_gpu))
    for surveyed in workload.surveyed:
        (gpu_s if has_gpu else cpu_s).append(net_s(sizes.chooser_config(surveyed), surveyed, effort, has_gpu))
    return cpu_s, gpu_s
