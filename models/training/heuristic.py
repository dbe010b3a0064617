"""Fits the imitations of cuDNN's heuristic, whose answers the operator models then get as features.

They learn from no timing, so one serves every fold.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from ...datasets.dataset import Dataset
from ...datasets.io.atomic import write_atomically
from ..fit.heuristic_fit import fit_heuristic
from ..measured.learned_kinds import surveyed_by_kind
from ..measured.parallel import in_parallel
from ..measured.surveyed import HeuristicAnswers, answers_by_kind
from ..operators.heuristic_tree import HeuristicTree
from ..store import packing
from .progress import TrainingStage
from .settings import TrainingResources

_READING_SHARE = 0.7  # Of the time.


def heuristic_trees(
    datasets: Sequence[Dataset], rows: Mapping[str, int], seed: int, resources: TrainingResources
) -> dict[str, HeuristicTree]:
    """Return a tree for each kind that has more answers than timed `rows`. Fewer would teach less than those do."""
    counts = surveyed_by_kind(datasets, "heuristic")
    paths = {kind: resources.work / f"{kind}-heuristic.json" for kind, own in rows.items() if counts[kind] > own}
    if missing := {kind: path for kind, path in paths.items() if not path.exists()}:
        resources.progress.begin(TrainingStage.HEURISTIC, resumed=1 - len(missing) / len(paths))
        _grow(datasets, missing, seed, resources)
    return {kind: _read_tree(path) for kind, path in paths.items()}


def _grow(datasets: Sequence[Dataset], paths: Mapping[str, Path], seed: int, resources: TrainingResources) -> None:
    progress, jobs = resources.progress, resources.jobs
    answers = answers_by_kind(datasets, paths, jobs, lambda share: progress.advance(share * _READING_SHARE))
    grown = in_parallel(jobs, (partial(_write_tree, path, answers[kind], seed) for kind, path in paths.items()))
    list(progress.through(grown, [len(answers[kind].tags) for kind in paths], 1 - _READING_SHARE))


def _write_tree(path: Path, answers: HeuristicAnswers, seed: int) -> None:
    tree = fit_heuristic(answers, seed)
    write_atomically(path.with_suffix(".npz"), packing.pack_arrays(tree.arrays))
    write_atomically(path, json.dumps([tree.features, tree.answers]).encode())


def _read_tree(path: Path) -> HeuristicTree:
    features, answers = json.loads(path.read_bytes())
    return HeuristicTree(features, answers, packing.unpack_arrays(path.with_suffix(".npz").read_bytes()))
