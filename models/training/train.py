"""Trains a model from the datasets of one or more GPUs, and measures its error on families that it has not seen.

Each fold's operator models predict the families that they left out. The GNN trains on those predictions, so it sees
honest errors, and is held out by the same folds. What is left over calibrates the intervals.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ... import __version__
from ...datasets.dataset import Dataset, check_compatible, union
from ...datasets.gpus.torch_build import check_built_for
from ...datasets.splits import family_folds
from ...errors import TilewaveError
from ..evaluation import results
from ..evaluation.results import Results
from ..fit.host_fit import host_of
from ..measured.cases import measured_networks, network_cases, repeated_operators
from ..measured.learned_kinds import MIN_ROWS, check_enough
from ..measured.parallel import in_parallel, with_one_thread
from ..measured.samples import samples_by_kind
from ..measured.traces import Traces, cache_traces, version_warnings
from ..model import Model
from ..network.gnn_features import FEATURES
from ..store import model_folder
from .compiled import train_compiled
from .gnn import fit_gnns
from .heuristic import heuristic_trees
from .operators import FINAL, OperatorTraining
from .progress import TrainingStage
from .settings import MIN_COMPILED, TrainingResources, TrainingSettings
from .validation import validation_of

_TRACES_A_CALL = 8
_NOTHING_HELD_OUT = "no operator can be held out: measure operators from more families"
_OPERATORS_A_NETWORK = 60  # Balances the folds in both.


def train(sources: Sequence[Dataset], out: Path, settings: TrainingSettings, resources: TrainingResources) -> Model:
    """Train a model and save it in `out`. Finished work stays in `resources.work`, so an interrupted call resumes."""
    check_resources(resources)
    whole, log = one_for_each_gpu(sources), resources.log
    datasets = uncompiled(whole)
    model_folder.check_writable(out)
    for warning in dict.fromkeys(warning for dataset in whole for warning in version_warnings(dataset)):
        log(warning)
    fitting, fold_of = operator_training(datasets, settings, resources)
    if not any(np.ptp(folds) for folds in fitting.folds.values()):
        raise TilewaveError(_NOTHING_HELD_OUT)
    kinds = fitting.run(datasets)

    _trace(datasets, resources)
    resources.progress.begin(TrainingStage.CASES)
    networks = [
        net for data in datasets for net in measured_networks(data, lambda why: log(f"skipped a network: {why}"))
    ]
    networks += repeated_operators(fitting.samples, max(len(networks) // 2, 300), settings.seed)
    cases = network_cases(networks, lambda family: kinds[fold_of[family]], resources.jobs)
    (gnn, step_gnn), table = fit_gnns(cases, fold_of, settings, fitting.resources)

    operators = fitting.held_out(kinds)  # They are not kept, so they come after all that is.
    validations = {data.gpu.key: validation_of(data, Results(operators, table).on(data.gpu.key)) for data in datasets}
    resources.progress.begin(TrainingStage.FINISHING)
    host = with_one_thread(host_of, datasets, kinds[FINAL], settings.seed)
    model = Model(with_one_thread(fitting.final, kinds, datasets), gnn, validations, host, step_gnn)
    results.save(Results(operators, table[table["name"].notna()]), out)
    model_folder.save(model, out, asdict(settings) | {"runs": runs_of(datasets)})
    if (count := sum(len(dataset.compiled) for dataset in whole)) >= MIN_COMPILED:
        train_compiled(whole, model, out, settings, resources)
    elif count:
        log(f"left out the {count} compiled networks, since learning from them takes {MIN_COMPILED}")
    return model


def retrain_compiled(
    sources: Sequence[Dataset], out: Path, settings: TrainingSettings, resources: TrainingResources
) -> Model:
    """Give the trained model in `out` a new part for compiled networks, and return that part."""
    model_folder.trained_manifest(out)
    plain = model_folder.load(out)
    if any(gnn and tuple(gnn.features) != FEATURES for gnn in (plain.gnn, plain.step_gnn)):
        raise TilewaveError(f"the model in {out} is too old to start from. Train it again, without --only-compiled")
    _check_device(resources.device)
    datasets = [dataset for dataset in one_for_each_gpu(sources) if len(dataset.compiled)]
    if foreign := [dataset.gpu.name for dataset in datasets if dataset.gpu.key not in plain.validations]:
        raise TilewaveError(f"the compiled networks are from {foreign[0]}, which the model in {out} was not trained on")
    return train_compiled(datasets, plain, out, settings, resources)


def one_for_each_gpu(sources: Sequence[Dataset]) -> list[Dataset]:
    """Join the datasets of each GPU. The result does not depend on the order of the sources."""
    groups: dict[str, list[Dataset]] = defaultdict(list)
    for source in sources:
        groups[source.gpu.key].append(source)
    for group in groups.values():
        if len(group) > 1:
            check_compatible([run for dataset in group for run in dataset.runs.values()])
    return [union(group) if len(group) > 1 else group[0] for _, group in sorted(groups.items())]


def uncompiled(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return what the plain model learns from, so that more compiled rows do not restart its fits."""
    if bare := [dataset.gpu.name for dataset in datasets if len(dataset.compiled) and not len(dataset.ops)]:
        raise TilewaveError(
            f"the data of {bare[0]} has compiled networks but no operators. Name a dataset of its operators too,"
            " or add the networks to a trained model with --only-compiled"
        )
    return [plain for dataset in datasets if (plain := dataset.uncompiled()).runs]


def operator_training(
    datasets: Sequence[Dataset], settings: TrainingSettings, resources: TrainingResources, only: Collection[str] = ()
) -> tuple[OperatorTraining, dict[str, int]]:
    """Prepare the operators' training, in a folder named after its inputs. Also return each family's fold."""
    progress, rows = resources.progress, sum(len(dataset.ops) for dataset in datasets)
    progress.begin(TrainingStage.FEATURES)
    samples = samples_by_kind(datasets, resources.jobs, only, lambda done: progress.advance(done / rows))
    for kind in only:
        check_enough(kind, len(samples.get(kind, ())))
    if not (samples := {kind: part for kind, part in samples.items() if len(part) >= MIN_ROWS}):
        raise TilewaveError(f"too few measurements: no operator kind has {MIN_ROWS} rows")
    fold_of = _folds(datasets, settings.folds)
    sizes = {kind: (len(part), list(part.columns)) for kind, part in samples.items()}
    key = json.dumps([__version__, model_folder.TRAINED_FORMAT, runs_of(datasets), sizes, fold_of, asdict(settings)])
    resources = replace(resources, work=resources.work / hashlib.sha256(key.encode()).hexdigest()[:12])
    model_folder.check_writable(resources.work)
    heuristics = heuristic_trees(
        datasets, {kind: len(part) for kind, part in samples.items()}, settings.seed, resources
    )
    return OperatorTraining(samples, heuristics, fold_of, settings, resources), fold_of


def _trace(datasets: Sequence[Dataset], resources: TrainingResources) -> None:
    """Trace the measured networks that are not in the cache, side by side."""
    recipes = sorted({recipe for dataset in datasets for recipe in dataset.networks["recipe"].to_pylist()})
    path_of = Traces().path
    missing = [recipe for recipe in recipes if not path_of(recipe).exists()]
    resources.progress.begin(TrainingStage.TRACING, resumed=1 - len(missing) / max(len(recipes), 1))
    batches = [missing[start : start + _TRACES_A_CALL] for start in range(0, len(missing), _TRACES_A_CALL)]
    traced = in_parallel(resources.jobs, (partial(cache_traces, batch) for batch in batches))
    list(resources.progress.through(traced, list(map(len, batches))))


def check_resources(resources: TrainingResources) -> None:
    _check_device(resources.device)
    if resources.storage:
        resources.storage.check()


def _check_device(device: str) -> None:
    if device == "cpu":
        return
    if not re.fullmatch(r"cuda(:\d+)?", device):
        raise TilewaveError(f"the device must be cpu, cuda or cuda:N, got {device!r}")
    if int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise TilewaveError(f"PyTorch sees no GPU {device!r}. Leave out --device to train on the CPU")
    check_built_for(torch.device(device))


def runs_of(datasets: Sequence[Dataset]) -> dict[str, list[str]]:
    return {dataset.gpu.key: sorted(dataset.runs) for dataset in datasets}


def _folds(datasets: Sequence[Dataset], folds: int) -> dict[str, int]:
    """Split the families by the rows of all kinds, so that a kind gets the same folds when it is fitted alone."""
    networks = [name for dataset in datasets for name in dataset.networks["family"].to_pylist()]
    operators = [name for dataset in datasets for name in dataset.ops["family"].to_pylist()]
    for weight in (_OPERATORS_A_NETWORK, 1):  # In a small dataset a few networks can outweigh all the operators.
        fold_of = family_folds(networks * weight + operators, folds)
        if len({fold_of[name] for name in operators}) > 1:
            return fold_of
    raise TilewaveError(_NOTHING_HELD_OUT)
