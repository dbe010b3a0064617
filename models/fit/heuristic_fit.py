"""Grows the tree that imitates cuDNN's heuristic.

The heuristic's answers change at sharp thresholds and have no noise. So one tree, grown until its leaves are pure,
learns them as well as a neural network does, in a tenth of the time, and keeps gaining from more of them.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier

from ...features.hardware import Floats
from ...graph.operators.engines import TILE_KNOB, EngineChoice
from ..measured.surveyed import HeuristicAnswers
from ..operators.heuristic_tree import LEAF, HeuristicTree

_CLASSES = 150  # Growing takes time and memory for each class, so rarer answers count by engine and tile alone.
_MOST_SUPPORT = 255


def fit_heuristic(answers: HeuristicAnswers, seed: int) -> HeuristicTree:
    tags, answer = np.unique(answers.tags, return_inverse=True)
    choices = list(map(EngineChoice.of_tag, tags))
    grown = DecisionTreeClassifier(criterion="entropy", random_state=seed).fit(
        answers.values, _classes(choices, answer)
    )
    tree, nodes = grown.tree_, _level_by_level(grown.tree_)
    splits = tree.children_left[nodes] >= 0
    reached = pd.DataFrame({"leaf": grown.apply(answers.values), "answer": answer})
    commonest = reached.value_counts().reset_index().drop_duplicates("leaf").set_index("leaf").loc[nodes[~splits]]
    knobs = sorted({knob for choice in choices for knob in choice.knobs})
    table = [[choice.engine, *(choice.knobs.get(knob, -1) for knob in knobs)] for choice in choices]
    arrays = {
        "feature": np.where(splits, tree.feature[nodes], LEAF),
        "threshold": _rounded_down(tree.threshold[nodes[splits]]),
        "choice": commonest["answer"].to_numpy(),
        "support": np.minimum(commonest["count"].to_numpy(), _MOST_SUPPORT),
        "choices": np.maximum(np.array(table) + 1, 0),
    }
    names = ["cudnn_engine", *(f"cudnn_knob_{knob}" for knob in knobs)]
    return HeuristicTree(answers.features, names, {name: part.astype(np.float32) for name, part in arrays.items()})


def _classes(choices: Sequence[EngineChoice], answer: NDArray[np.intp]) -> NDArray[np.intp]:
    common = {index for index, _ in Counter(answer.tolist()).most_common(_CLASSES)}
    names = [
        str(choice) if index in common else f"{choice.engine} {choice.knobs.get(TILE_KNOB)}"
        for index, choice in enumerate(choices)
    ]
    return np.unique(names, return_inverse=True)[1][answer]


def _level_by_level(tree: Any) -> NDArray[np.intp]:
    children, levels = np.stack([tree.children_left, tree.children_right], axis=1), [np.zeros(1, dtype=np.intp)]
    while len(levels[-1]):
        below = children[levels[-1]].ravel()
        levels.append(below[below >= 0])
    return np.concatenate(levels)


def _rounded_down(thresholds: Floats) -> Floats:
    """Round to 32 bits. Rounding up could take a value of the second child over to the first."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)
