"""Tunes hyperparameters with Optuna. A study is seeded and pruned, and resumes from a journal or a shared storage."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
import torch
import xgboost
from numpy.typing import NDArray
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from ..fit import gnn_fit, kind_fit
from ..fit.gnn_fit import Example, Parameters
from ..fit.net_fit import with_true_kernels
from ..fit.sizes import MAX_TUNING_ROWS, rounds_for
from ..measured.samples import Samples
from ..network.gnn import Gnn
from ..network.gnn_features import FEATURES
from ..operators.kernel_table import matrix
from .shared import tune_together
from .storage import StudyStorage

_REPORT_EVERY = 50  # Trees.


class Tuning(NamedTuple):
    """How one study runs, and where it is kept."""

    journal: Path
    trials: int
    seed: int
    effort: float
    storage: StudyStorage | None = None  # It takes the journal's place, and lets other machines help.


def _tune(tuning: Tuning, objective: Callable[[optuna.Trial], float], first: Parameters, facts: Any) -> Parameters:
    """Run a study until all its trials have finished, and return the best parameters. The first trial tries `first`.

    `facts` tell this objective from any other, and so name a shared study.
    """
    journal, trials, seed, _, shared = tuning
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2 * _REPORT_EVERY)

    def sampler_of(index: int) -> optuna.samplers.BaseSampler:
        """Seed a sampler for each trial, so that a resumed study goes on as an unbroken one would."""
        return optuna.samplers.TPESampler(seed=seed + index, n_startup_trials=4)

    if shared:
        # The journal's folder is named after the datasets' runs and the settings.
        name = f"tilewave-{journal.stem}-{digest([journal.parent.name, first, trials, seed, facts])}"
        return tune_together(shared, name, objective, first, trials, pruner, sampler_of)
    storage = JournalStorage(JournalFileBackend(str(journal), JournalFileOpenLock(str(journal), grace_period=5)))
    study = optuna.create_study(storage=storage, study_name=journal.stem, pruner=pruner, load_if_exists=True)
    while (done := len(study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED)))) < trials:
        if not done:
            study.enqueue_trial(first)
        study.sampler = sampler_of(done)
        study.optimize(objective, n_trials=1)
    return study.best_params


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def tuning_rows(held_out: NDArray[np.bool_], seed: int) -> NDArray[np.intp]:
    """Choose few enough rows, on each side of the split, for quick trials."""
    rng = np.random.default_rng(seed)
    sides = [rng.permutation(np.flatnonzero(side))[:MAX_TUNING_ROWS] for side in (~held_out, held_out)]
    return np.sort(np.concatenate(sides))


def tune_booster(samples: Samples, held_out: NDArray[np.bool_], defaults: Parameters, tuning: Tuning) -> Parameters:
    if not tuning.trials or held_out.all() or not held_out.any():
        return defaults
    train, test, target, weight = ~held_out, held_out, samples.target, samples.weight
    data = kind_fit.tree_data(samples.take(train), target[train], weight[train])
    columns = samples.columns | with_true_kernels(samples)
    check = xgboost.DMatrix(matrix(columns, list(columns))[test], nthread=torch.get_num_threads())

    def error(booster: xgboost.Booster) -> float:
        return float(np.average(np.abs(booster.predict(check) - target[test]), weights=weight[test]))

    def objective(trial: optuna.Trial) -> float:
        class Prune(xgboost.callback.TrainingCallback):
            def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
                if (epoch + 1) % _REPORT_EVERY == 0:
                    trial.report(error(model), epoch + 1)
                    if trial.should_prune():
                        raise optuna.TrialPruned
                return False

        parameters = {
            # The depth is capped by the size of the weights.
            "max_depth": trial.suggest_int("max_depth", defaults["max_depth"] - 1, min(defaults["max_depth"] + 1, 9)),
            "eta": trial.suggest_float("eta", 0.05, 0.2, log=True),
            "colsample_bytree": trial.suggest_float("colsample_bytree", 0.3, 0.9),
            "min_child_weight": trial.suggest_float("min_child_weight", 1, 12, log=True),
            "lambda": trial.suggest_float("lambda", 0.1, 10, log=True),
        }
        return error(kind_fit.boost(data, parameters, rounds_for(tuning.effort), tuning.seed, Prune()))

    facts = [tuning.effort, list(columns), samples.us.tolist(), held_out.tolist()]
    return _tune(tuning, objective, defaults, facts)


def tune_gnn(train: Sequence[Example], test: Sequence[Example], tuning: Tuning) -> Parameters:
    if not tuning.trials or not train or not test:
        return gnn_fit.DEFAULT_PARAMETERS

    def objective(trial: optuna.Trial) -> float:
        parameters = {
            "width": trial.suggest_int("width", 16, 48, step=16),
            "layers": trial.suggest_int("layers", 1, 2),
            "rate": trial.suggest_float("rate", 2e-3, 1.2e-2, log=True),
            "decay": trial.suggest_float("decay", 0.02, 0.5, log=True),
            "shrink": trial.suggest_float("shrink", 0.005, 0.2, log=True),
        }
        member = gnn_fit.fit_member(train, parameters, seed=tuning.seed, effort=tuning.effort)
        model = Gnn(list(FEATURES), parameters, [member])
        return float(np.mean([abs(model.times_us(own.graph).sum() / own.measured_us - 1) for own in test]))

    facts = [tuning.effort, list(FEATURES), *([float(own.measured_us) for own in side] for side in (train, test))]
    return _tune(tuning, objective, gnn_fit.DEFAULT_PARAMETERS, facts)
