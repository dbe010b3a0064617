"""Predicts the operators of one kind, each as if it ran alone."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...datasets.schema import Gpu
from ...features.hardware import Floats
from ...features.kernels import Kernel
from ...features.large_batches import with_smaller_batches
from ...features.table import Columns, own_features
from ..nn import layers
from . import kernel_net
from .heuristic_tree import HeuristicTree
from .kernel_table import KernelTable, matrix

if TYPE_CHECKING:
    import xgboost

CANDIDATES = 4  # The likeliest kernels, whose times are averaged.
_SIZE_COLUMNS = ("flops", "moved_bytes", "steps")
_SIZE_MARGIN = 4  # Large operators scale with their estimate, so a little beyond the data is still safe.
_CONSTANT_MARGIN = 1.05  # A feature that had one value throughout must have it again.
_AMOUNTS = "bytes", "flops", "elements"  # In a feature's name. Less of these than was measured only takes a launch.
_LATER_FLAGS = "complex", "float8", "strided_indices"  # A model from before these features has not learned them.
_CHUNK_ROWS = 2048
CUDNN_BENCHMARK_SHARES = 0.05, 2.0  # The limits of a time under `cudnn.benchmark`, over the plain one.


class Estimates(NamedTuple):
    """A kind's predictions, with a row for each operator."""

    us: Floats
    uncertainty: Floats  # The spread of log time over the candidate kernels and the two regressors.
    kernel: NDArray[np.intp]  # The likeliest.
    extrapolated: NDArray[np.bool_]
    workspace_bytes: Floats
    untimed: Floats  # From 0 to 1: how unlike the operators that a fitted card was timed on. Zero on other GPUs.


class Blend(NamedTuple):
    """How a model weighs its parts."""

    trees: float = 0.5  # The booster's share of the log time, beside the network's.
    own_choice: float = 0.0  # Where the chooser applies, the kernels' scores are a weighted sum of the network's
    surveyed_choice: float = 1.0  # and the chooser's.


@dataclass(frozen=True)
class Chooser:
    """Predicts the library's choice of kernel, as a survey showed it."""

    features: list[str]
    limits: dict[str, float]  # Features that had one value throughout the survey.
    net: layers.Weights

    def covers(self, columns: Columns) -> NDArray[np.bool_]:
        within = matrix(columns, ["m", *self.limits])[:, 1:] == np.array(list(self.limits.values()), dtype=np.float32)
        return np.asarray(within.all(1))

    def logits(self, columns: Columns, fit: Floats, table: KernelTable) -> Floats:
        hidden = layers.trunk(self.net, layers.encode(self.net, "op", matrix(columns, self.features)))
        return np.asarray(kernel_net.choice_logits(self.net, hidden, fit, table.parts))


def coverage(columns: Columns) -> dict[str, list[float]]:
    """Record the range of the training data, which tells later whether an operator lies outside it."""
    found = {name: [float(columns[name].max())] for name in _SIZE_COLUMNS}
    # An elementwise operator is known by its cost, whatever its name.
    categories = "item_bytes", "cost" if "cost" in columns else "variant"
    return found | {name: np.unique(columns[name]).tolist() for name in categories}


@dataclass
class KindModel:
    features: list[str]
    kernel_features: list[str]
    kernels: list[Kernel]
    covered: dict[str, list[float]]
    parameters: dict[str, Any]  # The booster's, for the record.
    net: layers.Weights
    booster: "xgboost.Booster"
    chooser: Chooser | None = None
    blend: Blend = field(default_factory=Blend)
    workspace: "xgboost.Booster | None" = None  # Without it, no temporary memory is expected.
    cudnn_benchmark: "xgboost.Booster | None" = None  # Predicts the share of a time that the flag leaves.
    heuristic: HeuristicTree | None = None  # Its answers are the last of `features`.

    def __post_init__(self) -> None:
        self._tables: dict[Gpu, KernelTable] = {}

    def predict(self, columns: Columns, gpu: Gpu) -> Estimates:
        """Predict each row. An optional column, `cudnn_benchmark`, marks those that run under that flag."""
        columns = self._with_answers(columns)
        starts = range(0, len(columns["estimate_us"]), _CHUNK_ROWS)
        parts = [self._predict({name: c[at : at + _CHUNK_ROWS] for name, c in columns.items()}, gpu) for at in starts]
        plain = Estimates(*map(np.concatenate, zip(*parts, strict=True)))
        if self.cudnn_benchmark is None or not np.any(flagged := columns.get("cudnn_benchmark", 0)):
            return plain
        shares = self.cudnn_benchmark.inplace_predict(self.cudnn_benchmark_inputs(columns, plain))
        return plain._replace(us=plain.us * np.where(flagged, np.clip(shares, *CUDNN_BENCHMARK_SHARES), 1))

    def cudnn_benchmark_inputs(self, columns: Columns, plain: Estimates) -> Floats:
        """Build that booster's inputs. The flag gains most where cuDNN's own choice is slow, or hard to predict."""
        features = matrix(self._with_answers(columns), self.features)
        return np.column_stack([features, plain.us / columns["estimate_us"], plain.uncertainty])

    def _with_answers(self, columns: Columns) -> Columns:
        return self.heuristic.with_answers(columns) if self.heuristic else columns

    def _predict(self, columns: Columns, gpu: Gpu) -> Estimates:
        columns, copies = with_smaller_batches(columns, gpu)
        table = self._tables.get(gpu) or self._tables.setdefault(gpu, KernelTable(self.kernels, gpu))
        features = matrix(columns, self.features)
        hidden = layers.trunk(self.net, layers.encode(self.net, "op", features))
        candidates, odds = self._candidates(table, columns, hidden)
        count = candidates.shape[1]
        paired = {name: np.repeat(column, count) for name, column in columns.items()} if count > 1 else dict(columns)
        paired |= table.columns(paired, candidates.ravel())
        waves = matrix(paired, self.kernel_features)
        encoded = layers.encode(self.net, "kernel", waves)
        embedding = self.net["time.kernel"][table.name[candidates.ravel()]]
        # A stored model must not get shares that were added after it was trained.
        anchors = kernel_net.anchors({name: paired[name] for name in (*self.features, *self.kernel_features)})
        terms = kernel_net.log_terms(self.net, hidden.repeat(count, 0), embedding, encoded, anchors)
        by_net = np.logaddexp.reduce(terms, axis=1).reshape(-1, count)
        inputs = np.hstack([features.repeat(count, 0), waves])
        by_trees = self.booster.inplace_predict(inputs).reshape(-1, count)
        both, shares = np.stack([by_net, by_trees]), np.array([1 - self.blend.trees, self.blend.trees])[:, None, None]
        mean = (both * shares * odds).sum((0, 2))
        uncertainty = np.sqrt(((both - mean[:, None]) ** 2 * shares * odds).sum((0, 2)))
        ratio = np.expm1(self.workspace.inplace_predict(inputs[::count])) if self.workspace else 0
        us, workspace_bytes = np.exp(mean) * columns["estimate_us"], np.maximum(ratio, 0) * columns["moved_bytes"]
        outside = self._outside(columns, features)
        return Estimates(
            copies * us, uncertainty, candidates[:, 0], outside, copies * workspace_bytes, np.zeros(len(us))
        )

    def _candidates(self, table: KernelTable, columns: Columns, hidden: Floats) -> tuple[NDArray[np.intp], Floats]:
        if not table.has_choice:
            return np.zeros((len(hidden), 1), dtype=np.intp), np.ones((len(hidden), 1))
        fit = kernel_net.tile_fit(matrix(columns, kernel_net.SIZES), table.tiles, table.gpu.sm_count)
        logits = kernel_net.choice_logits(self.net, hidden, fit, table.parts)
        if self.chooser and (covered := self.chooser.covers(columns)).any():
            surveyed = self.blend.surveyed_choice * self.chooser.logits(columns, fit, table)
            logits = np.where(covered[:, None], surveyed + self.blend.own_choice * logits, logits)
        count = min(CANDIDATES, logits.shape[1])
        best = np.argpartition(-logits, count - 1, axis=1)[:, :count]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(logits, best, axis=1), axis=1), axis=1)
        odds = np.exp(np.take_along_axis(logits, best, axis=1) - logits.max(1, keepdims=True))
        return best, odds / odds.sum(1, keepdims=True)

    def _outside(self, columns: Columns, features: Floats) -> NDArray[np.bool_]:
        """Tell which operators are far from all that were measured: by name, dtype or any one feature."""
        least, most = self._limits
        outside = np.asarray(((features < least) | (features > most)).any(1))
        for name, values in self.covered.items():
            if name in _SIZE_COLUMNS:
                outside |= columns[name] > _SIZE_MARGIN * values[0]
            else:
                outside |= (columns[name][:, None] != values).all(1)
        for name in _LATER_FLAGS:
            if name in columns and name not in self.features:
                outside |= columns[name] > 0
        return outside

    @functools.cached_property
    def _limits(self) -> tuple[Floats, Floats]:
        """The least and the most of each feature that count as measured. The network's encoding has their ranges."""
        low, high = np.exp(self.net["op.scaling"][:2])  # Each with a little added, which keeps the log of zero finite.
        margin = np.where(low == high, _CONSTANT_MARGIN, _SIZE_MARGIN)
        bounded = np.isin(self.features, [name for name in own_features(self.features) if name != "variant"])
        amount = np.array([any(word in name for word in _AMOUNTS) for name in self.features])
        return np.where(bounded & ~amount & (low >= 1), low / margin, 0), np.where(bounded, high * margin, np.inf)


class LazyKinds(Mapping[str, KindModel]):
    """Operator models by name, each of which is made when it is first needed."""

    def __init__(self, names: Collection[str], model_of: Callable[[str], KindModel]) -> None:
        self._names, self._model_of, self._made = names, model_of, dict[str, KindModel]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> KindModel:
        return self._made.get(name) or self._made.setdefault(name, self._model_of(name))
