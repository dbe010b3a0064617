"""Fits some operator kinds again, or for the first time, in a model that is already trained."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...datasets.dataset import Dataset
from ...errors import TilewaveError
from ..evaluation import results
from ..evaluation.results import mean_error
from ..measured.learned_kinds import checked_kinds
from ..measured.parallel import with_one_thread
from ..store import model_folder
from .progress import TrainingStage
from .settings import TrainingResources, TrainingSettings
from .train import check_resources, one_for_each_gpu, operator_training, runs_of, uncompiled


def refit_kinds(
    sources: Sequence[Dataset],
    kinds: Collection[str],
    out: Path,
    settings: TrainingSettings,
    resources: TrainingResources,
) -> pd.DataFrame:
    """Fit these kinds as a full training would, and put them into the model in `out`. Return their held-out results."""
    kinds, manifest = checked_kinds(kinds), model_folder.trained_manifest(out)
    stored = results.load(out).operators
    check_resources(resources)
    datasets = uncompiled(one_for_each_gpu(sources))
    if foreign := [dataset.gpu.name for dataset in datasets if dataset.gpu.key not in manifest["gpus"]]:
        raise TilewaveError(f"the data is from {foreign[0]}, which the model in {out} was not trained on")
    training, runs = manifest["training"], runs_of(datasets)
    earlier = {gpu: set(training.get("runs", {}).get(gpu, ())) for gpu in manifest["gpus"]}
    if missing := sum(len(own.difference(runs.get(gpu, ()))) for gpu, own in earlier.items()):
        resources.log(f"warning: the data lacks {missing} of the model's runs, so these kinds will not learn from them")

    fitting, _ = operator_training(datasets, settings, resources, kinds)
    by_fold = fitting.run(datasets)
    held_out = fitting.held_out(by_fold)

    resources.progress.begin(TrainingStage.FINISHING)
    final = with_one_thread(fitting.final, by_fold, datasets)
    stored = results.replace_operators(stored, kinds, held_out, out)
    training["runs"] = {gpu: sorted(own.union(runs.get(gpu, ()))) for gpu, own in earlier.items()}
    training["refitted"] = training.get("refitted", {}) | dict.fromkeys(kinds, asdict(settings) | {"runs": runs})
    for dataset in datasets:
        gpu = dataset.gpu.key
        _update_facts(manifest["gpus"][gpu]["facts"], dataset, earlier[gpu], stored[stored["gpu"] == gpu])
    model_folder.save_kinds(final, out, manifest)
    return held_out


def _update_facts(facts: dict[str, Any], dataset: Dataset, earlier_runs: set[str], stored: pd.DataFrame) -> None:
    """Count the operators that are new to the model, and take its operator error from the stored sample."""
    known = dataset.ops["op"].filter(pc.is_in(dataset.ops["run"], pa.array(earlier_runs, pa.string())))
    facts["operators"] = facts.get("operators", 0) + len(dataset.ops["op"].unique()) - len(known.unique())
    facts["operator_error"] = mean_error(stored) if len(stored) else None
