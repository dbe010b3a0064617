"""Chooses the weights of an operator model's parts, by their error on held-out families."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...datasets.schema import Gpu
from ...features.hardware import Floats
from ..measured.samples import Samples
from ..operators.kind_model import Blend, KindModel

_TREE_SHARES = np.arange(0.15, 0.9, 0.05)  # Both keep a share, since their disagreement is a sign of uncertainty.
_CHOICE_WEIGHTS = ((0.0, 1.0), (0.3, 0.7), (0.5, 0.5), (0.5, 1.0), (1.0, 0.5), (1.0, 1.0), (1.0, 0.0))


def best_blend(checks: Sequence[tuple[KindModel, Samples, Gpu]]) -> Blend:
    """Return the best blend, given models of one kind, each with rows of one GPU that it has not seen."""
    if not checks:
        return Blend()

    def log_errors(blend: Blend) -> Floats:
        found = [(replace(model, blend=blend).predict(rows.columns, gpu).us, rows.us) for model, rows, gpu in checks]
        return np.concatenate([np.log(predicted / measured) for predicted, measured in found])

    best = Blend()
    if any(model.chooser for model, *_ in checks):
        tried = (Blend(0.3, *weights) for weights in _CHOICE_WEIGHTS)
        best = min(tried, key=lambda blend: float(np.abs(log_errors(blend)).mean()))
    by_net, by_trees = (log_errors(best._replace(trees=share)) for share in (0, 1))
    share = min(_TREE_SHARES, key=lambda share: np.abs(by_net + share * (by_trees - by_net)).mean())
    return best._replace(trees=round(float(share), 2))
