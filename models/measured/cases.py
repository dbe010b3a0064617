"""Pairs measured operators and networks with predictions from the models of their fold."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...datasets.dataset import Dataset
from ...datasets.schema import Gpu
from ...errors import TilewaveError
from ...features import hardware
from ...graph.graph import Graph, Node
from ...graph.op import Op, op_from_json
from ...graph.zoo.faithful import is_faithful
from ..model import Model
from ..network.batch import join, pack
from ..network.gnn import Gnn
from ..network.gnn_features import GnnInput, gnn_input
from ..network.intervals import Uncertainties, uncertainties
from ..network.op_rows import op_rows
from ..operators.kind_model import KindModel
from ..operators.predict import predict_operators
from .kernel_match import TimedPart
from .parallel import Call, in_parallel
from .samples import Samples
from .traces import Traces

Kinds = Mapping[str, KindModel]


class MeasuredNetwork(NamedTuple):
    """A network and its time in a CUDA graph."""

    graph: Graph
    gpu: Gpu
    family: str
    us: float
    recipe: str = ""  # Empty for one operator, repeated.
    classifier: bool = False
    parts: tuple[TimedPart, ...] = ()  # Those of its nodes whose own time is known.

    @property
    def train(self) -> bool:
        return self.graph.phases is not None or self.graph.nodes[0].op.backward

    @property
    def kernels_us(self) -> float:
        return self.us - hardware.graph_launch_us(self.gpu)


class NetworkCase(NamedTuple):
    measured: MeasuredNetwork
    gnn_input: GnnInput
    row: dict[str, Any]  # Its line in the table of results.
    floor_us: float

    @property
    def is_possible(self) -> bool:
        return self.measured.us >= self.floor_us

    def nodes_us(self, gnn: Gnn | None) -> hardware.Floats:
        return gnn.times_us(self.gnn_input) if gnn else self.gnn_input.us

    def predicted_us(self, gnn: Gnn | None) -> float:
        return float(self.nodes_us(gnn).sum() + hardware.graph_launch_us(self.measured.gpu))


def measured_networks(dataset: Dataset, skip: Callable[[str], None]) -> Iterator[MeasuredNetwork]:
    traces, rows, gpu = Traces(), defaultdict(list), dataset.gpu
    for row in dataset.networks.to_pylist():
        rows[row["recipe"]].append(row)
    for recipe, repeats in rows.items():
        try:
            graph = traces.graph(recipe)
        except TilewaveError as error:
            skip(str(error))
            continue
        if is_faithful(graph):
            us = statistics.median(row["graph_us"] for row in repeats)
            yield MeasuredNetwork(graph, gpu, repeats[0]["family"], us, recipe, repeats[0]["classifier"])


def repeated_operators(samples: Mapping[str, Samples], count: int, seed: int) -> Iterator[MeasuredNetwork]:
    """Draw about `count` operators as the tiny graphs that timed them, which keep the GNN right for single layers."""
    rng, total = np.random.default_rng(seed), sum(map(len, samples.values()))
    for part in samples.values():
        for row in np.flatnonzero(rng.random(len(part)) < count / total).tolist():
            op, calls, gpu = op_from_json(part.ops[row]), int(part.calls[row]), part.gpus[part.gpu[row]]
            us = part.us[row] * calls + hardware.graph_launch_us(gpu)
            yield MeasuredNetwork(_repeated(op, calls), gpu, str(part.family[row]), float(us))


def _repeated(op: Op, calls: int) -> Graph:
    reads, outputs = tuple(range(len(op.inputs))), len(op.outputs)
    firsts = (0 if op.in_place else len(reads) + call * outputs for call in range(calls))
    return Graph(tuple(Node(op, "", reads, tuple(range(first, first + outputs))) for first in firsts))


def network_cases(
    networks: Sequence[MeasuredNetwork], kinds_for: Callable[[str], Kinds], jobs: int = 1
) -> list[NetworkCase]:
    """Predict each network's operators alone, by the models that `kinds_for` gives for its family."""
    groups: dict[tuple[Gpu, int], list[MeasuredNetwork]] = defaultdict(list)
    for network in networks:
        groups[network.gpu, id(kinds_for(network.family))].append(network)

    def prediction_of(members: Sequence[MeasuredNetwork]) -> Call:
        ops = list(dict.fromkeys(node.op for network in members for node in network.graph.nodes))
        return partial(predict_operators, kinds_for(members[0].family), ops, members[0].gpu)

    cases, predictions = [], in_parallel(jobs, map(prediction_of, groups.values()))
    for alone, ((gpu, _), members) in zip(predictions, groups.items(), strict=True):
        rows = op_rows(alone, gpu)
        for network in members:
            batch = join([[pack(network.graph, rows)]])
            entries = [alone[node.op] for node in network.graph.nodes]
            recipe = json.loads(network.recipe or "{}")
            row = {
                "gpu": gpu.key,
                "family": network.family,
                "classifier": network.classifier,
                "train": network.train,
                **{field: recipe.get(field) for field in ("name", "batch", "size", "precision", "layout", "optimizer")},
                "measured_us": network.us,
                "flops": sum(entry.flops for entry in entries),
                "roofline_us": sum(max(entry.compute_us, entry.memory_us, hardware.LAUNCH_US) for entry in entries),
                "summed_us": sum(entry.us for entry in entries) + hardware.graph_launch_us(gpu),
                **Uncertainties(*uncertainties(batch)[0])._asdict(),
            }
            cases.append(NetworkCase(network, gnn_input(batch, gpu), row, sum(entry.floor_us for entry in entries)))
    return cases


def network_results(model: Model, cases: Sequence[NetworkCase]) -> pd.DataFrame:
    def total_us(case: NetworkCase) -> float:
        return float(model.nodes_us(case.gnn_input, case.measured.train).sum()) + hardware.graph_launch_us(
            case.measured.gpu
        )

    return pd.DataFrame([case.row | {"predicted_us": total_us(case)} for case in cases])


def operator_results(samples: Mapping[str, Samples], kinds_for: Callable[[str], Kinds]) -> pd.DataFrame:
    frames = []
    for kind, part in samples.items():
        families, family = np.unique(part.family, return_inverse=True)
        models = [kinds_for(name).get(kind) for name in families]
        for model in {id(model): model for model in models if model}.values():
            served = np.array([other is model for other in models])[family]
            for index, gpu in enumerate(part.gpus):
                if len(rows := part.take(served & (part.gpu == index))):
                    table = {"gpu": gpu.key, "kind": kind, "family": rows.family, "measured_us": rows.us}
                    table |= {name: rows.columns[name] for name in ("flops", "roofline_us")}
                    frames.append(pd.DataFrame(table | {"predicted_us": model.predict(rows.columns, gpu).us}))
    if not frames:
        raise TilewaveError("the data holds no operator that the model can be checked on")
    return pd.concat(frames, ignore_index=True)
