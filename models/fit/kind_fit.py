"""Fits the model of one operator kind: boosted trees and a small network, both given the kernel that really ran."""

from typing import Any

import numpy as np
import torch
import xgboost

from ...features.hardware import Floats
from ..measured.samples import Samples
from ..nn.layers import Weights
from ..operators.kernel_table import matrix
from ..operators.kind_model import KindModel, coverage
from ..store.packing import with_rounded_leaves
from .net_fit import fit_timer, with_true_kernels
from .sizes import MAX_TREE_ROWS, MAX_WORKSPACE_ROWS, rounds_for

_NEGLIGIBLE_WORKSPACE = 0.05  # Of the bytes that an operator moves.
_MIN_WORKSPACE_SHARE = 0.005  # Of the rows, with a workspace that matters.
_WORKSPACE_PARAMETERS = {"max_depth": 8, "eta": 0.2, "colsample_bytree": 0.7, "min_child_weight": 2.0}


def default_parameters(rows: int) -> dict[str, Any]:
    depth = 9 if rows > 30_000 else 7 if rows > 5_000 else 5
    return {"max_depth": depth, "eta": 0.08, "colsample_bytree": 0.5, "min_child_weight": 3.0, "lambda": 1.0}


def boost(rows: xgboost.DMatrix, settings: dict[str, Any], rounds: int, seed: int, *callbacks: Any) -> xgboost.Booster:
    fixed = {"subsample": 0.8, "seed": seed, "nthread": torch.get_num_threads()}
    return xgboost.train(settings | fixed, rows, rounds, callbacks=callbacks)


def tree_rows(samples: Samples, seed: int) -> Samples:
    return samples.take(np.sort(np.random.default_rng(seed).permutation(len(samples))[:MAX_TREE_ROWS]))


def tree_data(samples: Samples, target: Floats, weight: Floats) -> xgboost.DMatrix:
    """Build a booster's inputs: the operator's features, then those of the kernel that really ran."""
    columns = samples.columns | with_true_kernels(samples)
    features, threads = matrix(columns, list(columns)), torch.get_num_threads()
    return xgboost.QuantileDMatrix(features, target, weight=weight, nthread=threads)


def fit_booster(samples: Samples, parameters: dict[str, Any], *, seed: int, effort: float = 1.0) -> xgboost.Booster:
    data = tree_data(samples, samples.target, samples.weight)
    return with_rounded_leaves(boost(data, parameters, rounds_for(effort), seed))


def assemble(samples: Samples, parameters: dict[str, Any], net: Weights, booster: xgboost.Booster) -> KindModel:
    names = list(samples.columns), list(with_true_kernels(samples.take(np.arange(1))))
    return KindModel(*names, samples.kernels, coverage(samples.columns), parameters, net, booster)


def fit_kind(samples: Samples, parameters: dict[str, Any], *, seed: int, effort: float = 1.0) -> KindModel:
    """Fit the booster and the network, without a survey. `effort` scales the number of trees and of gradient steps."""
    booster = fit_booster(tree_rows(samples, seed), parameters, seed=seed, effort=effort)
    return assemble(samples, parameters, fit_timer(samples, seed=seed, effort=effort), booster)


def fit_workspace(samples: Samples, *, seed: int, effort: float = 1.0) -> xgboost.Booster | None:
    """Fit a booster for log(1 + workspace / moved bytes), or return None if the kind needs almost no workspace.

    A workspace is temporary memory: cuDNN's own, and the copies that PyTorch makes of operands.
    """
    known = np.flatnonzero(np.isfinite(samples.workspace_bytes))
    samples = samples.take(np.sort(np.random.default_rng(seed).permutation(known)[:MAX_WORKSPACE_ROWS]))
    moved_bytes = np.maximum(samples.columns["moved_bytes"], 1)
    ratio = np.maximum(samples.workspace_bytes, 0) / moved_bytes
    # A small operator seldom sets the peak, and rounding blurs its figure.
    weight = np.minimum(moved_bytes * (1 + ratio) / 2**23, 1)
    if not len(samples) or np.average(ratio > _NEGLIGIBLE_WORKSPACE, weights=weight) < _MIN_WORKSPACE_SHARE:
        return None
    data = tree_data(samples, np.log1p(ratio), weight)
    rounds = rounds_for(effort) // (2 if "gemm_batch" in samples.columns else 8)
    return with_rounded_leaves(boost(data, _WORKSPACE_PARAMETERS, rounds, seed))
