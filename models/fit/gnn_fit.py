"""Trains the GNN with PyTorch Geometric. It learns a factor for each node from the times of whole networks.

Where a profiler has timed parts of a network, it learns from those too.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...features.hardware import Floats
from ..measured.kernel_match import TimedPart
from ..network.gnn import MAX_LOG_FACTOR, Gnn
from ..network.gnn_features import FEATURES, RELATIONS, GnnInput
from ..network.op_rows import STEP_FEATURES
from ..nn.descent import dense_layer, descend
from ..nn.layers import Weights, linear

with warnings.catch_warnings():  # It calls the deprecated torch.jit.script as it is imported.
    warnings.filterwarnings("ignore", message=".*torch.jit.script")
    from torch_geometric.nn import RGCNConv, global_add_pool

Parameters = dict[str, Any]
Arrays = dict[str, Floats]
_Loss = Callable[[list[int]], torch.Tensor]  # Of the examples at these indices.
DEFAULT_PARAMETERS = {"width": 32, "layers": 1, "rate": 6e-3, "decay": 0.1, "shrink": 0.02}
_BATCH_GRAPHS = 24
_EPOCHS = 16
_STUDENT_RATE = 3e-3
_FAR_OFF = 0.1  # The error at which a network's pull on the weights has halved.


class Example(NamedTuple):
    graph: GnnInput
    measured_us: float  # Without the graph's own launch.
    parts: Sequence[TimedPart] = ()


class TensorBatch(NamedTuple):
    features: torch.Tensor
    edges: torch.Tensor
    graph_of_node: torch.Tensor
    share: torch.Tensor  # Each node's time alone, over its network's measured time.


def collate(examples: Sequence[Example]) -> TensorBatch:
    sizes = [len(example.graph.us) for example in examples]
    starts = np.cumsum([0, *sizes[:-1]])
    edges = [own.graph.edges + np.array([[start], [start], [0]]) for own, start in zip(examples, starts, strict=True)]
    return TensorBatch(
        torch.from_numpy(np.concatenate([example.graph.features for example in examples])),
        torch.from_numpy(np.concatenate(edges, axis=1)),
        torch.from_numpy(np.repeat(np.arange(len(examples)), sizes)),
        torch.from_numpy(np.concatenate([example.graph.us / example.measured_us for example in examples])).float(),
    )


class TrainableGnn:
    def __init__(self, width: int, layers: int, generator: torch.Generator) -> None:
        self.dense = dense_layer("input", len(FEATURES), width, generator) | dense_layer("output", width, 1, generator)
        self.dense["output.weight"].data.zero_()  # It starts as the plain sum,
        unseen = [FEATURES.index(name) for name in STEP_FEATURES]
        self.dense["input.weight"].data[unseen] = 0  # and takes a backward operator for a forward one.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(generator.initial_seed())
            self.convs = [RGCNConv(width, width, RELATIONS, aggr="mean") for _ in range(layers)]

    def weights(self) -> dict[str, torch.Tensor]:
        named = ((layer, conv.named_parameters()) for layer, conv in enumerate(self.convs))
        return self.dense | {f"conv{layer}.{name}": value for layer, pairs in named for name, value in pairs}

    def load(self, weights: Weights) -> None:
        for name, weight in self.weights().items():
            weight.data.copy_(torch.from_numpy(weights[name]))

    def log_factors(self, batch: TensorBatch) -> torch.Tensor:
        hidden = F.silu(linear(self.dense, "input", batch.features))
        for conv in self.convs:
            hidden = hidden + F.silu(conv(hidden, batch.edges[:2], batch.edges[2]))
        return MAX_LOG_FACTOR * torch.tanh(linear(self.dense, "output", hidden)[:, 0])


def fit_member(
    examples: Sequence[Example], parameters: Parameters, *, seed: int, effort: float = 1.0, start: Weights | None = None
) -> Arrays:
    gnn = TrainableGnn(parameters["width"], parameters["layers"], torch.Generator().manual_seed(seed))
    if start:
        gnn.load(start)
    parts = list(map(_parts_of, examples))

    def loss(rows: list[int]) -> torch.Tensor:
        batch = collate([examples[row] for row in rows])
        factors = gnn.log_factors(batch)
        if any(examples[row].parts for row in rows):
            return _error_of_totals(batch, factors, 0.01) + _error_of_parts(
                [parts[row] for row in rows], batch, factors
            )
        # Totals alone would let the errors of layers cancel, so corrections are pulled towards none.
        drift = (batch.share * factors**2).sum() / len(rows)
        return _error_of_totals(batch, factors, 0.01) + float(parameters["shrink"]) * drift

    return _fit(gnn, loss, len(examples), seed, effort, rate=parameters["rate"], decay=parameters["decay"])


def distil(graphs: Sequence[GnnInput], ensemble: Gnn, *, seed: int, effort: float = 1.0) -> Gnn:
    """Teach one GNN what an ensemble says of each node. That keeps the ensemble's gain at one member's cost."""
    gnn = TrainableGnn(ensemble.parameters["width"], ensemble.parameters["layers"], torch.Generator().manual_seed(seed))
    gnn.load(ensemble.members[0])
    times_us = [ensemble.times_us(graph) for graph in graphs]
    targets = [torch.from_numpy(np.log(us / graph.us)).float() for us, graph in zip(times_us, graphs, strict=True)]

    def loss(rows: list[int]) -> torch.Tensor:
        batch = collate([Example(graphs[row], times_us[row].sum()) for row in rows])
        factors = gnn.log_factors(batch)
        errors = F.smooth_l1_loss(factors, torch.cat([targets[row] for row in rows]), beta=0.01, reduction="none")
        return (batch.share * errors).sum() / len(rows) + _error_of_totals(batch, factors, 0.003)

    student = _fit(gnn, loss, len(graphs), seed, effort, rate=_STUDENT_RATE, decay=0.0)
    return Gnn(ensemble.features, ensemble.parameters, [student])


def _error_of_totals(batch: TensorBatch, log_factors: torch.Tensor, smooth_below: float) -> torch.Tensor:
    """Return the mean error of the networks' times, in which a network counts for less the further off it is.

    A network that is far off has a badly predicted operator, and the GNN would blame that on its neighbours.
    """
    log_ratio = global_add_pool(batch.share * log_factors.exp(), batch.graph_of_node).log()
    errors = F.smooth_l1_loss(log_ratio, torch.zeros_like(log_ratio), beta=smooth_below, reduction="none")
    return _FAR_OFF * torch.log1p(errors / _FAR_OFF).mean()


def _parts_of(example: Example) -> Floats:
    """Return a row for each part: its first node, the node after its last, and its share of the measured time."""
    rows = [(part.nodes.start, part.nodes.stop, part.us / example.measured_us) for part in example.parts]
    return np.array(rows).reshape(-1, 3)


def _error_of_parts(parts: Sequence[Floats], batch: TensorBatch, log_factors: torch.Tensor) -> torch.Tensor:
    """Return the absolute errors of the parts, as shares of their networks' times, summed for the mean network."""
    firsts = np.searchsorted(batch.graph_of_node.numpy(), np.arange(len(parts)))
    shifted = np.concatenate([np.add(own, [first, first, 0]) for own, first in zip(parts, firsts, strict=True)])
    start, stop, share = torch.from_numpy(shifted).T
    elapsed = F.pad((batch.share * log_factors.exp()).double().cumsum(0), (1, 0))
    errors: torch.Tensor = (elapsed[stop.long()] - elapsed[start.long()] - share).abs()
    return errors.sum().float() / len(parts)


def _fit(gnn: TrainableGnn, loss: _Loss, count: int, seed: int, effort: float, rate: float, decay: float) -> Arrays:
    rng, steps = np.random.default_rng(seed), math.ceil(effort * _EPOCHS * count / _BATCH_GRAPHS)
    weights = gnn.weights()
    descend(weights, lambda: loss(rng.integers(count, size=_BATCH_GRAPHS).tolist()), steps, rate=rate, decay=decay)
    return {name: value.detach().numpy() for name, value in weights.items()}
