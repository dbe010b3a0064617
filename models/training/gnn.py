"""Trains the GNNs on the held-out predictions of the operator models: one for inference, and from it one for training.

There are few training steps, so their GNN starts from what the other has learned about caches and neighbours.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from ...datasets.io.atomic import write_atomically
from ..evaluation.results import mean_error
from ..fit import gnn_fit
from ..fit.gnn_fit import Example, Parameters
from ..measured.cases import NetworkCase
from ..measured.parallel import Call, in_parallel, with_one_thread
from ..network.gnn import Gnn
from ..network.gnn_features import FEATURES, GnnInput
from ..nn.layers import Weights
from ..store.packing import pack_arrays, unpack_arrays
from ..store.parts import digest
from ..tuning import studies
from ..tuning.studies import Tuning, tune_gnn
from .progress import TrainingStage
from .settings import MIN_NETWORKS, TrainingResources, TrainingSettings

_ENSEMBLES_SHARE = 0.65  # Of the time. The rest is for distilling.
_STEP_RATE_SHARE = 0.5


def fit_gnns(
    cases: Sequence[NetworkCase], fold_of: Mapping[str, int], settings: TrainingSettings, resources: TrainingResources
) -> tuple[list[Gnn | None], pd.DataFrame]:
    """Return both GNNs, and the cases' table with a held-out prediction. A GNN that loses to the sum is None."""
    resources.progress.begin(TrainingStage.GNNS)
    tables, ensemble, distillations = [], None, {}
    for train, name in ((False, "inference"), (True, "training steps")):
        own = [case for case in cases if case.measured.train == train]
        if not own:
            continue
        table = pd.DataFrame([case.row | {"predicted_us": case.row["summed_us"]} for case in own])
        tables.append(table)
        if (whole := table["name"].notna()).sum() < MIN_NETWORKS:
            continue
        folds = [fold_of[family] for family in table["family"]]
        ensemble, table["gnn_us"] = fit_ensemble(own, folds, ensemble, settings, resources, keep=True)
        resources.progress.advance(_ENSEMBLES_SHARE * len(own) / len(cases))
        summed, with_gnn = (mean_error(table[whole], column) for column in ("summed_us", "gnn_us"))
        resources.log(f"held-out error for {name}: {summed:.2%} as a sum of operators, {with_gnn:.2%} with the GNN")
        if with_gnn < summed:
            table["predicted_us"] = table["gnn_us"]
            path = resources.work / f"gnn-{_fingerprint(own, ensemble.parameters, ensemble)}-distilled.npz"
            distillations[train] = partial(_distilled, path, [case.gnn_input for case in own], ensemble, settings)
    gnns = dict(zip(distillations, in_parallel(resources.jobs, distillations.values()), strict=True))
    return [gnns.get(False), gnns.get(True)], pd.concat(tables, ignore_index=True)


def fit_ensemble(
    cases: Sequence[NetworkCase],
    folds: Sequence[int],
    start: Gnn | None,
    settings: TrainingSettings,
    resources: TrainingResources,
    keep: bool = False,
) -> tuple[Gnn, list[float]]:
    """Return a GNN for each fold, and each case's time by the one that did not see it.

    With `keep` they are stored in the work folder, which must then belong to these settings and folds alone.
    """
    examples = [Example(case.gnn_input, case.measured.kernels_us, case.measured.parts) for case in cases]

    def split(fold: int, held_out: bool) -> list[Example]:
        return [example for example, own in zip(examples, folds, strict=True) if (own == fold) == held_out]

    if start:
        parameters = start.parameters | {"rate": start.parameters["rate"] * _STEP_RATE_SHARE}
    else:
        tuning = Tuning(
            resources.work / "gnn.log", settings.trials, settings.seed, settings.effort / 4, resources.storage
        )
        parameters = with_one_thread(tune_gnn, split(0, False), split(0, True), tuning)
    fit = partial(gnn_fit.fit_member, parameters=parameters, effort=settings.effort)
    fits: Iterable[Call] = (
        partial(fit, split(fold, False), seed=settings.seed + fold, start=start.members[fold] if start else None)
        for fold in range(settings.folds)
    )
    if keep:
        stem = f"gnn-{_fingerprint(cases, parameters, start)}"
        fits = (partial(_kept, resources.work / f"{stem}-{fold}.npz", fit) for fold, fit in enumerate(fits))
    members = list(in_parallel(resources.jobs, fits))
    by_fold = [Gnn(list(FEATURES), parameters, [member]) for member in members]
    times_us = [case.predicted_us(by_fold[fold]) for case, fold in zip(cases, folds, strict=True)]
    return Gnn(list(FEATURES), parameters, members), times_us


def _fingerprint(cases: Sequence[NetworkCase], parameters: Parameters, start: Gnn | None) -> str:
    """Tell one fit from another. Other libraries may trace other networks, and shared trials find other parameters."""
    times_us = [(case.measured.us, f"{case.row['summed_us']:.4g}") for case in cases]
    weights = [digest(pack_arrays(member)) for member in start.members] if start else None
    return studies.digest([FEATURES, parameters, times_us, weights])


def _kept(path: Path, fit: Callable[[], Weights]) -> Weights:
    """Return the weights in this file. If there is none yet, fit and write them first."""
    if not path.exists():
        write_atomically(path, pack_arrays(fit()))
    return unpack_arrays(path.read_bytes())


def _distilled(path: Path, graphs: Sequence[GnnInput], ensemble: Gnn, settings: TrainingSettings) -> Gnn:
    student = _kept(
        path, lambda: gnn_fit.distil(graphs, ensemble, seed=settings.seed, effort=settings.effort).members[0]
    )
    return Gnn(ensemble.features, ensemble.parameters, [student])
