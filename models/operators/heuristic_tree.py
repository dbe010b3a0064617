"""Imitates cuDNN's heuristic with one large decision tree, so that predicting needs no cuDNN."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...features.hardware import Floats
from ...features.heuristic import heuristic_features
from ...features.table import Columns
from ..nn.layers import Weights
from .kernel_table import matrix

LEAF = -1
SUPPORT = "cudnn_support"


@dataclass(frozen=True)
class HeuristicTree:
    """Guesses cuDNN's engine and knobs. Its nodes are stored level by level, without pointers, in these arrays:

    - `feature`, for each node: an index into `features`, or LEAF.
    - `threshold`, for each node that splits. Larger values go to its second child.
    - `choice` and `support`, for each leaf: a row of `choices`, and the number of cuDNN's answers that it rests on.
    - `choices`, with a column for each of `answers`: one more than the engine or the knob, and 0 for a knob it lacks.
    """

    features: list[str]
    answers: list[str]
    arrays: Weights

    def with_answers(self, columns: Columns) -> Columns:
        """Add the engine and the knobs that cuDNN is expected to choose, as features for the models of the time."""
        leaves = self._leaves(matrix(heuristic_features(columns), self.features))
        choices = self.arrays["choices"][self.arrays["choice"][leaves].astype(np.intp)]
        found = dict(zip(self.answers, choices.T, strict=True)) | {SUPPORT: self.arrays["support"][leaves]}
        return columns | {name: values.astype(np.float64) for name, values in found.items()}

    def _leaves(self, values: Floats) -> NDArray[np.intp]:
        feature, splits_before = self._nodes
        node, rows = np.zeros(len(values), dtype=np.intp), np.arange(len(values))
        while len(rows := rows[feature[node[rows]] != LEAF]):
            split = splits_before[node[rows]]
            node[rows] = 1 + 2 * split + (values[rows, feature[node[rows]]] > self.arrays["threshold"][split])
        return np.asarray(node - splits_before[node])

    @functools.cached_property
    def _nodes(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        feature = self.arrays["feature"].astype(np.intp)
        return feature, np.cumsum(feature != LEAF) - (feature != LEAF)
