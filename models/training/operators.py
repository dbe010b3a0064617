"""Fits the operator models of every fold. Each finished part is a file, so an interrupted run resumes."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...datasets.dataset import Dataset
from ...datasets.io.atomic import write_atomically
from ...graph.kinds import KINDS
from ..fit import kind_fit, net_fit
from ..fit.cudnn_benchmark import with_cudnn_benchmark
from ..measured.cases import operator_results
from ..measured.parallel import Call, in_parallel, with_one_thread
from ..measured.samples import Samples
from ..measured.surveyed import KernelPicks, picks_by_kind
from ..operators.kind_model import Blend, Chooser, KindModel
from ..store import packing
from ..tuning import studies
from ..tuning.studies import Tuning
from .settings import TrainingResources, TrainingSettings

FINAL = -1  # The fold that leaves nothing out.
_SURVEYED_KINDS = [kind.name for kind in KINDS.values() if kind.weighted]
_MIN_PICKS_A_ROW = 0.5  # A smaller survey knows less than the timed rows do.
_GPU_ROWS = 60_000  # Smaller networks train faster side by side on the CPU.
_BLEND_ROWS = 2500  # Of each fold.
_TREE_SHARES = np.arange(0.15, 0.9, 0.05)  # Both keep a share, since their disagreement is a sign of uncertainty.
_CHOICE_WEIGHTS = ((0.0, 1.0), (0.3, 0.7), (0.5, 0.5), (0.5, 1.0), (1.0, 0.5), (1.0, 1.0), (1.0, 0.0))


class OperatorTraining:
    def __init__(
        self,
        samples: Mapping[str, Samples],
        fold_of: Mapping[str, int],
        settings: TrainingSettings,
        resources: TrainingResources,
    ) -> None:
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
        models: dict[int, dict[str, KindModel]] = {fold: {} for fold in range(FINAL, self.settings.folds)}
        for kind, parts in itertools.groupby(self.parts, lambda part: part[0]):
            chooser, found = _read_chooser(self.resources.work / f"{kind}-chooser"), {}
            for _, fold in parts:
                net = packing.unpack_arrays(self.path(kind, fold, ".npz").read_bytes())
                booster = packing.unpack_booster(self.booster_path(kind, fold, parameters[kind]).read_bytes())
                found[fold] = kind_fit.assemble(self.rows(kind, fold), parameters[kind], net, booster, chooser)
            blend = self._blend(kind, found)
            for fold, model in found.items():
                models[fold][kind] = dataclasses.replace(model, blend=blend)
        return models

    def held_out(self, models: Mapping[int, Mapping[str, KindModel]]) -> pd.DataFrame:
        """Predict each operator by the model that has not seen its family. A kind within one fold has no such model."""
        checked = {kind: self.samples[kind] for kind in sorted(self.samples) if np.ptp(self.folds[kind])}
        return operator_results(checked, lambda family: models[self.fold_of[family]]) if checked else pd.DataFrame()

    def final(self, models: Mapping[int, Mapping[str, KindModel]], datasets: Sequence[Dataset]) -> dict[str, KindModel]:
        """Return the models of all the data, with their boosters for the workspace and for `cudnn.benchmark`."""
        names, fit = sorted(self.samples), partial(kind_fit.fit_workspace, **self.options)
        fits = in_parallel(self.resources.jobs, (partial(fit, self.rows(kind, FINAL)) for kind in names))
        kinds = {k: dataclasses.replace(models[FINAL][k], workspace=fit) for k, fit in zip(names, fits, strict=True)}
        return with_cudnn_benchmark(kinds, datasets, self.settings.seed)

    def fit(self, datasets: Sequence[Dataset]) -> dict[str, dict[str, Any]]:
        """Write the parts that are missing, and return the boosters' parameters."""
        resources, on_gpu = self.resources, self.resources.device != "cpu"
        nets = [part for part in self.parts if not self.path(*part, ".npz").exists()]
        large = [(kind, fold) for kind, fold in nets if len(self.samples[kind]) > _GPU_ROWS]
        choosers = self._chooser_calls(datasets)
        gpu_calls = (
            itertools.chain(choosers, (self._net_call(*part, resources.device) for part in large)) if on_gpu else ()
        )

        resources.log(
            f"tuning the boosters, {self.settings.trials} trials for each of {len(self.samples)} operator kinds"
        )
        tuned = in_parallel(resources.jobs, map(self._tuning_call, self.samples))
        for call in itertools.islice(gpu_calls, 2):  # The GPU works while the processes do.
            resources.log(with_one_thread(call))
        parameters = dict(zip(self.samples, tuned, strict=True))

        trees = [part for part in self.parts if not self.booster_path(*part, parameters[part[0]]).exists()]
        resources.log(f"fitting {len(trees)} boosters and {len(nets) + len(choosers)} networks")
        if large and not on_gpu:
            resources.log("with this much data, one network can take hours on a CPU. --device cuda is much faster")
        cpu_calls = itertools.chain(
            () if on_gpu else choosers,
            (self._booster_call(kind, fold, parameters[kind]) for kind, fold in trees),
            (self._net_call(*part, "cpu") for part in nets if not (on_gpu and part in large)),
        )
        fits = in_parallel(resources.jobs, cpu_calls)
        for message in itertools.chain(map(with_one_thread, gpu_calls), fits):
            resources.log(message)
        return parameters

    def _tuning_call(self, kind: str) -> Call:
        settings, resources, samples, held_out = (
            self.settings,
            self.resources,
            self.samples[kind],
            self.folds[kind] == 0,
        )
        rows, defaults = studies.tuning_rows(held_out, settings.seed), kind_fit.default_parameters(len(samples))
        tuning = Tuning(
            resources.work / f"{kind}.log", settings.trials, settings.seed, settings.effort, resources.storage
        )
        return partial(studies.tune_booster, samples.take(rows), held_out[rows], defaults, tuning)

    def _booster_call(self, kind: str, fold: int, parameters: dict[str, Any]) -> Call:
        rows = kind_fit.tree_rows(self.rows(kind, fold), self.settings.seed)
        fit = partial(kind_fit.fit_booster, rows, parameters, **self.options)
        return partial(_fit_and_write, fit, packing.pack_booster, self.booster_path(kind, fold, parameters))

    def _net_call(self, kind: str, fold: int, device: str) -> Call:
        config = net_fit.timer_config(len(self.samples[kind]))
        fit = partial(net_fit.fit_timer, self.rows(kind, fold), device=device, config=config, **self.options)
        return partial(_fit_and_write, fit, packing.pack_arrays, self.path(kind, fold, ".npz"))

    def _chooser_calls(self, datasets: Sequence[Dataset]) -> list[Call]:
        """Return the calls that fit the missing choosers. A survey has no families, so one serves every fold."""
        stems = {kind: self.resources.work / f"{kind}-chooser" for kind in _SURVEYED_KINDS if kind in self.samples}
        wanted = {kind: self.samples[kind].kernels for kind, stem in stems.items() if not _read_chooser(stem)}
        wanted = {kind: kernels for kind, kernels in wanted.items() if len(kernels) > 1}
        if not wanted or not any(len(dataset.survey) for dataset in datasets):
            return []
        self.resources.log("reading the surveys")
        options = self.options | {"device": self.resources.device}
        return [
            partial(_write_chooser, stems[kind], picks, wanted[kind], datasets[0].gpu, **options)
            for kind, picks in picks_by_kind(datasets, wanted, self.resources.jobs).items()
            if len(picks.kernel) >= _MIN_PICKS_A_ROW * len(self.samples[kind])
        ]

    def _blend(self, kind: str, models: Mapping[int, KindModel]) -> Blend:
        """Choose the weights of a model's parts by their error on held-out families."""
        rng, checks = np.random.default_rng(self.settings.seed), []
        for fold, model in models.items():
            rows = rng.permutation(np.flatnonzero(self.folds[kind] == fold))[:_BLEND_ROWS]
            part = self.samples[kind].take(rows)
            checks += [(model, part.take(part.gpu == index), part.gpus[index]) for index in np.unique(part.gpu)]
        if not checks:
            return Blend()

        def log_errors(blend: Blend) -> NDArray[Any]:
            found = [(dataclasses.replace(m, blend=blend).predict(p.columns, gpu).us, p.us) for m, p, gpu in checks]
            return np.concatenate([np.log(predicted / measured) for predicted, measured in found])

        best = Blend()
        if models[FINAL].chooser:
            tried = (Blend(0.3, *weights) for weights in _CHOICE_WEIGHTS)
            best = min(tried, key=lambda blend: float(np.abs(log_errors(blend)).mean()))
        by_net, by_trees = (log_errors(best._replace(trees=share)) for share in (0, 1))
        share = min(_TREE_SHARES, key=lambda share: np.abs(by_net + share * (by_trees - by_net)).mean())
        return best._replace(trees=round(float(share), 2))


def _fit_and_write(fit: Call, pack: Callable[[Any], bytes], path: Path) -> str:
    write_atomically(path, pack(fit()))
    return f"fitted {path.name}"


def _write_chooser(stem: Path, picks: KernelPicks, *arguments: Any, **options: Any) -> str:
    chooser = net_fit.fit_chooser(picks, *arguments, **options)
    write_atomically(stem.with_suffix(".npz"), packing.pack_arrays(chooser.net))
    write_atomically(stem.with_suffix(".json"), json.dumps([chooser.features, chooser.limits]).encode())
    return f"fitted {stem.name} on {len(picks.kernel):,} surveyed operators"


def _read_chooser(stem: Path) -> Chooser | None:
    if not stem.with_suffix(".json").exists():
        return None
    features, limits = json.loads(stem.with_suffix(".json").read_bytes())
    return Chooser(features, limits, packing.unpack_arrays(stem.with_suffix(".npz").read_bytes()))
