"""Fits the operator models of every fold. Each finished part is a file, so an interrupted run resumes."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...datasets.dataset import Dataset
from ...datasets.io.atomic import write_atomically
from ...datasets.schema import Gpu
from ..fit import kind_fit, net_fit, sizes
from ..fit.blend import best_blend
from ..fit.cudnn_benchmark import with_cudnn_benchmark
from ..measured.cases import operator_results
from ..measured.learned_kinds import surveyed_by_kind
from ..measured.parallel import Call, in_parallel, with_one_thread
from ..measured.samples import Samples
from ..measured.surveyed import KernelPicks, picks_by_kind
from ..operators.heuristic_tree import HeuristicTree
from ..operators.kind_model import Blend, Chooser, KindModel
from ..store import packing
from ..tuning import studies
from ..tuning.studies import Tuning
from . import estimate
from .progress import TrainingStage
from .settings import TrainingResources, TrainingSettings

FINAL = -1  # The fold that leaves nothing out.
_MIN_PICKS_A_ROW = 0.5  # A smaller survey knows less than the timed rows do.
_FITS_WHILE_TUNING = 3  # On the GPU, which would otherwise wait.
_BLEND_ROWS = 2500  # Of each fold.


class _Part(NamedTuple):
    """A fit that ends in a file. Its rows are copied only when `prepare` makes its call."""

    path: Path
    seconds: float  # An estimate.
    prepare: Callable[[], Call]
    on_gpu: bool = False


class OperatorTraining:
    def __init__(
        self,
        samples: Mapping[str, Samples],
        heuristics: Mapping[str, HeuristicTree],
        fold_of: Mapping[str, int],
        settings: TrainingSettings,
        resources: TrainingResources,
    ) -> None:
        self.heuristics, samples = heuristics, dict(samples)
        for kind, tree in heuristics.items():
            samples[kind] = dataclasses.replace(samples[kind], columns=tree.with_answers(samples[kind].columns))
        self.samples = dict(sorted(samples.items(), key=lambda item: -len(item[1])))  # The longest fits start first.
        self.folds = {kind: np.array([fold_of[name] for name in part.family]) for kind, part in self.samples.items()}
        every_part = itertools.product(self.samples, range(FINAL, settings.folds))
        self.parts = [(kind, fold) for kind, fold in every_part if (self.folds[kind] != fold).any()]
        self.fold_of, self.settings, self.resources = fold_of, settings, resources
        self.options: dict[str, Any] = {"seed": settings.seed, "effort": settings.effort}

    def rows(self, kind: str, without: int) -> Samples:
        return self.samples[kind].take(self.folds[kind] != without)

    def path(self, kind: str, fold: int, suffix: str) -> Path:
        return self.resources.work / f"{kind}-{'all' if fold == FINAL else fold}{suffix}"

    def booster_path(self, kind: str, fold: int, parameters: dict[str, Any]) -> Path:
        """Name a booster's file. Shared tuning may find other parameters each time, so then they are in the name."""
        return self.path(kind, fold, f"-{studies.digest(parameters)}.ubj.xz" if self.resources.storage else ".ubj.xz")

    def run(self, datasets: Sequence[Dataset]) -> dict[int, dict[str, KindModel]]:
        """Return each fold's models, by kind."""
        parameters = self.fit(datasets)
        by_kind: dict[str, dict[int, KindModel]] = {kind: {} for kind in self.samples}
        choosers = {kind: _read_chooser(self._chooser_path(kind)) for kind in self.samples}
        for kind, fold in self.parts:
            net = packing.unpack_arrays(self.path(kind, fold, ".npz").read_bytes())
            booster = packing.unpack_booster(self.booster_path(kind, fold, parameters[kind]).read_bytes())
            model = kind_fit.assemble(self.rows(kind, fold), parameters[kind], net, booster)
            by_kind[kind][fold] = dataclasses.replace(
                model, chooser=choosers[kind], heuristic=self.heuristics.get(kind)
            )
        models: dict[int, dict[str, KindModel]] = {fold: {} for fold in range(FINAL, self.settings.folds)}
        for kind, blend in self._blends(by_kind).items():
            for fold, model in by_kind[kind].items():
                models[fold][kind] = dataclasses.replace(model, blend=blend)
        return models

    def held_out(self, models: Mapping[int, Mapping[str, KindModel]]) -> pd.DataFrame:
        """Predict each operator by the model that has not seen its family. A kind within one fold has no such model."""
        self.resources.progress.begin(TrainingStage.CHECKING)
        rows = {(kind, fold): np.flatnonzero(self.folds[kind] == fold) for kind, fold in self.parts}
        rows = {part: own for part, own in rows.items() if len(own)}
        calls = (
            partial(_results, kind, self.samples[kind].take(own), models[fold][kind])
            for (kind, fold), own in rows.items()
        )
        costs = list(map(len, rows.values()))
        tables = list(self.resources.progress.through(in_parallel(self.resources.jobs, calls), costs))
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    def final(self, models: Mapping[int, Mapping[str, KindModel]], datasets: Sequence[Dataset]) -> dict[str, KindModel]:
        """Return the models of all the data, with their boosters for the workspace and for `cudnn.benchmark`."""
        kinds = {}
        for kind, model in sorted(models[FINAL].items()):
            packed = self._workspace_path(kind).read_bytes()
            kinds[kind] = dataclasses.replace(model, workspace=packing.unpack_booster(packed) if packed else None)
        return with_cudnn_benchmark(kinds, datasets, self.settings.seed)

    def fit(self, datasets: Sequence[Dataset]) -> dict[str, dict[str, Any]]:
        """Write the parts that are missing, and return the boosters' parameters."""
        jobs, progress = self.resources.jobs, self.resources.progress
        parts = [
            *self._choosers(datasets),
            *itertools.starmap(self._net, self.parts),
            *map(self._workspace, self.samples),
        ]
        parameters = self._tuned([part for part in _missing(parts) if part.on_gpu][:_FITS_WHILE_TUNING])
        parts += [self._booster(kind, fold, parameters[kind]) for kind, fold in self.parts]
        on_gpu, on_cpu = ([part for part in _missing(parts) if part.on_gpu == gpu] for gpu in (True, False))
        resumed_s = sum(part.seconds for part in parts if part.path.exists())
        progress.begin(TrainingStage.FITTING, resumed_s / sum(part.seconds for part in parts))
        cpu_fits = in_parallel(jobs, (part.prepare() for part in on_cpu))
        gpu_fits = (with_one_thread(part.prepare()) for part in on_gpu)
        list(progress.through(itertools.chain(gpu_fits, cpu_fits), [part.seconds for part in on_gpu + on_cpu]))
        return parameters

    def _tuned(self, meanwhile: Sequence[_Part]) -> dict[str, dict[str, Any]]:
        """Return the best parameters of each kind's boosters. While the processes tune, this one fits some parts."""
        progress = self.resources.progress
        costs = [min(len(own), sizes.MAX_TUNING_ROWS) for own in self.samples.values()]
        resumed = sum(cost for kind, cost in zip(self.samples, costs, strict=True) if self._journal(kind).exists())
        progress.begin(TrainingStage.TUNING, resumed / sum(costs))
        tuned = in_parallel(self.resources.jobs, map(self._tuning_call, self.samples))
        for part in meanwhile:
            with_one_thread(part.prepare())
        return dict(zip(self.samples, progress.through(tuned, costs), strict=True))

    def _tuning_call(self, kind: str) -> Call:
        settings, samples, held_out = self.settings, self.samples[kind], self.folds[kind] == 0
        rows, defaults = studies.tuning_rows(held_out, settings.seed), kind_fit.default_parameters(len(samples))
        tuning = Tuning(self._journal(kind), settings.trials, settings.seed, settings.effort, self.resources.storage)
        return partial(studies.tune_booster, samples.take(rows), held_out[rows], defaults, tuning)

    def _booster(self, kind: str, fold: int, parameters: dict[str, Any]) -> _Part:
        path = self.booster_path(kind, fold, parameters)

        def prepare() -> Call:
            rows = kind_fit.tree_rows(self.rows(kind, fold), self.settings.seed)
            return partial(_write_booster, path, kind_fit.fit_booster, rows, parameters, **self.options)

        return _Part(path, estimate.booster_s(self._count(kind, fold), self.settings.effort), prepare)

    def _workspace(self, kind: str) -> _Part:
        path = self._workspace_path(kind)

        def prepare() -> Call:
            return partial(_write_booster, path, kind_fit.fit_workspace, self.rows(kind, FINAL), **self.options)

        return _Part(path, estimate.workspace_s(len(self.samples[kind]), self.settings.effort), prepare)

    def _net(self, kind: str, fold: int) -> _Part:
        path, config = self.path(kind, fold, ".npz"), sizes.timer_config(len(self.samples[kind]))
        device = self.resources.device if len(self.samples[kind]) > sizes.GPU_ROWS else "cpu"

        def prepare() -> Call:
            return partial(_write_net, path, self.rows(kind, fold), device=device, config=config, **self.options)

        seconds = estimate.net_s(config, self._count(kind, fold), self.settings.effort, device != "cpu")
        return _Part(path, seconds, prepare, device != "cpu")

    def _choosers(self, datasets: Sequence[Dataset]) -> list[_Part]:
        """Return the choosers that are missing. A survey has no families, so one chooser serves every fold."""
        surveyed = surveyed_by_kind(datasets, "survey")
        kinds = [kind for kind in self.samples if surveyed[kind] and not self._chooser_path(kind).exists()]
        wanted = {kind: self.samples[kind].kernels for kind in kinds if len(self.samples[kind].kernels) > 1}
        if not wanted:
            return []
        return [
            self._chooser(kind, picks)
            for kind, picks in picks_by_kind(datasets, wanted, self.resources.jobs).items()
            if len(picks.kernel) >= _MIN_PICKS_A_ROW * len(self.samples[kind])
        ]

    def _chooser(self, kind: str, picks: KernelPicks) -> _Part:
        path, samples, device = self._chooser_path(kind), self.samples[kind], self.resources.device
        call = partial(_write_chooser, path, picks, samples.kernels, samples.gpus[0], device=device, **self.options)
        rows, on_gpu = len(picks.kernel), device != "cpu"
        return _Part(
            path, estimate.net_s(sizes.chooser_config(rows), rows, self.settings.effort, on_gpu), lambda: call, on_gpu
        )

    def _blends(self, by_kind: Mapping[str, Mapping[int, KindModel]]) -> dict[str, Blend]:
        work, progress = self.resources.work, self.resources.progress
        paths = {
            kind: work / f"{kind}-blend-{studies.digest(own[FINAL].parameters)}.json" for kind, own in by_kind.items()
        }
        missing = [kind for kind, path in paths.items() if not path.exists()]
        progress.begin(TrainingStage.BLENDING, resumed=1 - len(missing) / len(paths))
        calls = (self._blend_call(kind, by_kind[kind], paths[kind]) for kind in missing)
        list(progress.through(in_parallel(self.resources.jobs, calls), [1] * len(missing)))
        return {kind: Blend(*json.loads(path.read_bytes())) for kind, path in paths.items()}

    def _blend_call(self, kind: str, models: Mapping[int, KindModel], path: Path) -> Call:
        rng, checks = np.random.default_rng(self.settings.seed), []
        for fold, model in models.items():
            rows = rng.permutation(np.flatnonzero(self.folds[kind] == fold))[:_BLEND_ROWS]
            part = self.samples[kind].take(rows)
            checks += [(model, part.take(part.gpu == index), part.gpus[index]) for index in np.unique(part.gpu)]
        return partial(_write_blend, path, checks)

    def _count(self, kind: str, without: int) -> int:
        return int(np.count_nonzero(self.folds[kind] != without))

    def _journal(self, kind: str) -> Path:
        return self.resources.work / f"{kind}.log"

    def _workspace_path(self, kind: str) -> Path:
        return self.resources.work / f"{kind}-workspace.ubj.xz"

    def _chooser_path(self, kind: str) -> Path:
        return self.resources.work / f"{kind}-chooser.json"


def _missing(parts: Sequence[_Part]) -> list[_Part]:
    """Return the parts that have no file yet, longest first, so that no core is left to finish a long one alone."""
    return sorted((part for part in parts if not part.path.exists()), key=lambda part: -part.seconds)


def _results(kind: str, rows: Samples, model: KindModel) -> pd.DataFrame:
    return operator_results({kind: rows}, lambda _: {kind: model})


def _write_booster(path: Path, fit: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """Write the booster that `fit` returns, or an empty file if it finds none needed."""
    booster = fit(*arguments, **options)
    write_atomically(path, packing.pack_booster(booster) if booster else b"")


def _write_net(path: Path, rows: Samples, **options: Any) -> None:
    write_atomically(path, packing.pack_arrays(net_fit.fit_timer(rows, **options)))


def _write_blend(path: Path, checks: Sequence[tuple[KindModel, Samples, Gpu]]) -> None:
    write_atomically(path, json.dumps(best_blend(checks)).encode())


def _write_chooser(path: Path, *arguments: Any, **options: Any) -> None:
    chooser = net_fit.fit_chooser(*arguments, **options)
    write_atomically(path.with_suffix(".npz"), packing.pack_arrays(chooser.net))
    write_atomically(path, json.dumps([chooser.features, chooser.limits]).encode())


def _read_chooser(path: Path) -> Chooser | None:
    if not path.exists():
        return None
    features, limits = json.loads(path.read_bytes())
    return Chooser(features, limits, packing.unpack_arrays(path.with_suffix(".npz").read_bytes()))
