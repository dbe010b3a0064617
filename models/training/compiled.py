"""Trains what a model needs for compiled networks, and measures its error on families that were held out.

The fused kernels get an operator model. The GNNs start from the plain ones, and learn from each kernel's time too.
"""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from ...datasets.dataset import Dataset
from ...datasets.splits import family_folds
from ...errors import TilewaveError
from ..evaluation import results
from ..evaluation.results import Results
from ..fit import gnn_fit
from ..fit.host_fit import compiling_costs, plain_call_of
from ..fit.kind_fit import default_parameters, fit_kind
from ..measured.cases import Kinds, MeasuredNetwork, NetworkCase, network_cases, operator_results
from ..measured.compiled import compiled_networks, fused_samples
from ..measured.parallel import in_parallel, with_one_thread
from ..measured.samples import Samples
from ..model import Model
from ..network.gnn import Gnn
from ..network.host import HostModel
from ..operators.predict import predict_operators
from ..store import model_folder
from .gnn import fit_ensemble
from .progress import TrainingStage
from .settings import MIN_COMPILED, TrainingResources, TrainingSettings
from .validation import validation_of

_TRACES_A_CALL = 4
_EFFORT_SHARE, _RATE_SHARE = 0.3, 0.6  # Trained longer on so few networks, the GNN forgets what it knew.


def train_compiled(
    datasets: Sequence[Dataset], plain: Model, out: Path, settings: TrainingSettings, resources: TrainingResources
) -> Model:
    """Train the compiled part of the model `plain`, and save it under that model's folder `out`."""
    datasets = [dataset for dataset in datasets if len(dataset.compiled)]
    if (count := sum(len(dataset.compiled) for dataset in datasets)) < MIN_COMPILED:
        raise TilewaveError(f"this needs {MIN_COMPILED} networks from `collect --compile`, but the data has {count}")
    resources.progress.begin(TrainingStage.COMPILED)
    networks = _networks(datasets, resources)
    fold_of = family_folds([network.family for network in networks], settings.folds)

    samples = fused_samples(networks)
    final, *by_fold = _fused_models(samples, fold_of, plain.kinds, settings, resources.jobs)
    operators = operator_results({"fused": samples}, lambda family: by_fold[fold_of[family]])
    cases = network_cases(networks, lambda family: by_fold[fold_of[family]])
    resources.progress.advance(0.25)

    (gnn, step_gnn), table = _gnns(cases, fold_of, plain, settings, resources)
    found = Results(operators, table)
    validations = {data.gpu.key: validation_of(data, found.on(data.gpu.key)) for data in datasets}
    model = Model({"fused": final["fused"]}, gnn, validations, _host(datasets, networks, final, plain), step_gnn)
    runs = {data.gpu.key: sorted(data.compiled["run"].unique().to_pylist()) for data in datasets}
    results.save(found, out / model_folder.COMPILED)
    model_folder.save(model, out / model_folder.COMPILED, asdict(settings) | {"runs": runs})
    return model


def _networks(datasets: Sequence[Dataset], resources: TrainingResources) -> list[MeasuredNetwork]:
    """Trace the compiled networks side by side."""
    calls = [
        partial(_traced, Dataset(data.runs, {"compiled": data.compiled.take(rows)}))
        for data in datasets
        for rows in np.array_split(np.arange(len(data.compiled)), math.ceil(len(data.compiled) / _TRACES_A_CALL))
    ]
    networks = []
    for traced, reasons in resources.progress.through(in_parallel(resources.jobs, calls), [1] * len(calls), share=0.4):
        networks += traced
        for reason in reasons:
            resources.log(f"skipped a compiled network: {reason}")
    return networks


def _traced(dataset: Dataset) -> tuple[list[MeasuredNetwork], list[str]]:
    reasons: list[str] = []
    return list(compiled_networks(dataset, reasons.append)), reasons


def _fused_models(
    samples: Samples, fold_of: Mapping[str, int], plain: Kinds, settings: TrainingSettings, jobs: int
) -> list[Kinds]:
    """Return the plain kinds with a model of all fused kernels, and then with one that has not seen each fold."""
    folds = pd.Series(samples.family).map(fold_of).to_numpy()
    fit = partial(fit_kind, parameters=default_parameters(len(samples)), seed=settings.seed, effort=settings.effort)
    fits = (partial(fit, samples.take(folds != held_out)) for held_out in (-1, *range(settings.folds)))
    return [ChainMap({"fused": model}, cast("Any", plain)) for model in in_parallel(jobs, fits)]


def _gnns(
    cases: Sequence[NetworkCase],
    fold_of: Mapping[str, int],
    plain: Model,
    settings: TrainingSettings,
    resources: TrainingResources,
) -> tuple[list[Gnn | None], pd.DataFrame]:
    """Return the GNNs for inference and for training steps, and each case's held-out prediction.

    Steps are few, so both learn from all cases. Each starts from its plain twin.
    """
    gnns, tables, brief = [], [], replace(settings, effort=settings.effort * _EFFORT_SHARE)
    folds = [fold_of[case.measured.family] for case in cases]
    for train in (False, True):
        gnn, own = plain.gnn_for(train), [case.measured.train == train for case in cases]
        times_us = [case.predicted_us(None) for case in cases]
        if gnn and any(own):
            parameters = gnn.parameters | {"rate": gnn.parameters["rate"] * _RATE_SHARE}
            start = Gnn(gnn.features, parameters, gnn.members[:1] * settings.folds)
            ensemble, times_us = fit_ensemble(cases, folds, start, brief, resources)
            graphs = [case.gnn_input for case in cases if case.measured.train == train]
            gnn = with_one_thread(gnn_fit.distil, graphs, ensemble, seed=settings.seed, effort=settings.effort)
        gnns.append(gnn)
        tables.append(pd.DataFrame([case.row for case in cases]).assign(predicted_us=times_us)[own])
    return gnns, pd.concat(tables, ignore_index=True)


def _host(
    datasets: Sequence[Dataset], networks: Sequence[MeasuredNetwork], kinds: Kinds, plain: Model
) -> HostModel | None:
    """Return a host that has only the costs of compiled calls."""
    typical, calls = plain.host or model_folder.load(model_folder.BUNDLED).host, []
    for dataset in datasets:
        rows = {row["recipe"]: row for row in dataset.compiled.drop_columns("kernels").to_pylist() if row["eager_us"]}
        own = [network for network in networks if network.gpu == dataset.gpu and network.recipe in rows]
        alone = predict_operators(kinds, [node.op for network in own for node in network.graph.nodes], dataset.gpu)
        for graph, row in ((network.graph, rows[network.recipe]) for network in own):
            calls.append(plain_call_of(graph, alone, row["graph_us"], row["eager_us"], row["run"]))
    return compiling_costs(typical, calls) if typical and calls else None
