"""Fits the host's costs to networks that were timed as plain calls."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import least_squares, nnls

from ...datasets.dataset import Dataset
from ...errors import TilewaveError
from ...features.hardware import Floats
from ...features.host import COMPILED_FEATURES, STEP_FEATURES, host_feature_names, host_features
from ...graph.graph import Graph
from ...graph.kinds import KINDS, UNKNOWN, forward_kind, traits_of
from ...graph.op import Op, kind_in_json
from ..measured.traces import Traces
from ..network.host import HostModel
from ..network.intervals import COVERAGE
from ..operators.kind_model import KindModel
from ..operators.predict import OperatorTime, predict_operators

_ROUNDS = 12
_PULL = 0.0002
_CALIBRATION_PULL = 0.01  # A calibration has few networks, so it stays near the typical host's proportions.
_WAKE = "starts_backward"
_MIN_SPREAD = 1.25  # Even a calibrated host changes its speed from one process and minute to the next.
_SMALL_US = 2.0  # The first guess at a cost that was not measured alone.
_LEAST_SCALE_US = 6.0  # A cost may move by about its first guess, or by this much.
_MIN_NETWORKS = 300
_MAX_NETWORKS = 600  # Of each run. They are plenty for fifty costs.


class PlainCall(NamedTuple):
    """A network that was timed as a plain call."""

    features: Floats  # A row for each node.
    gpu_us: Floats
    eager_us: float
    run: str = ""  # Each run had its own host.

    def predicted_us(self, host: HostModel) -> float:
        return float(host.finish_us(host.issue_us(self.features), self.gpu_us)[-1])


def plain_call_of(
    graph: Graph, alone: Mapping[Op, OperatorTime], graph_us: float, eager_us: float, run: str = ""
) -> PlainCall:
    features = host_features(graph, alone.__getitem__)[:-1]
    us = np.array([alone[node.op].us for node in graph.nodes])
    return PlainCall(features, us * graph_us / us.sum(), eager_us, run)


def host_of(datasets: Sequence[Dataset], kinds: Mapping[str, KindModel], seed: int) -> HostModel | None:
    networks = [net for data in datasets if data.gpu.name != "CPU" for net in timed_networks(data, kinds, seed)]
    if len(networks) < _MIN_NETWORKS:
        return None
    host = fit_host(networks, single_costs(datasets))
    if any(network.features[:, host_feature_names().index("backward")].any() for network in networks):
        return host
    return replace(host, costs_us={name: us for name, us in host.costs_us.items() if name not in STEP_FEATURES})


def adapt_host(typical: HostModel, networks: Sequence[PlainCall]) -> HostModel:
    """Scale all of a host's costs to another host's measurements, and then let each move a little.

    The start of a backward pass is fitted apart. It wakes another thread, which takes milliseconds on some hosts.
    """
    trains = any(net.features[:, host_feature_names().index(_WAKE)].any() for net in networks)

    def scaled(log_factor: float, wake_ms: float) -> HostModel:
        costs_us = {name: us * math.exp(log_factor) for name, us in typical.costs_us.items()}
        return replace(typical, costs_us=costs_us | {_WAKE: costs_us.get(_WAKE, 0.0) + 1e3 * wake_ms * trains})

    def errors(guess: Floats) -> list[float]:
        return [math.log(net.predicted_us(scaled(*guess)) / net.eager_us) for net in networks]

    start = scaled(*least_squares(errors, [0, 0.1], bounds=([-3, 0], [3, 100]), loss="soft_l1", f_scale=0.05).x)
    prior = [*(start.cost_us(name) for name in host_feature_names()), start.gap_us, start.fixed_us]
    host = _fit(networks, np.array(prior), np.ones(len(prior)) * _CALIBRATION_PULL)
    return replace(host, spread=max(host.spread, _MIN_SPREAD))


def compiling_costs(typical: HostModel, networks: Sequence[PlainCall]) -> HostModel:
    """Fit the costs that only compiled calls have. The hosts that timed them are taken to be typical."""

    def costs_of(logs: Floats) -> dict[str, float]:
        return dict(zip(COMPILED_FEATURES, np.exp(logs).tolist(), strict=True))

    def errors(logs: Floats) -> list[float]:
        host = replace(typical, costs_us=typical.costs_us | costs_of(logs))
        return [math.log(network.predicted_us(host) / network.eager_us) for network in networks]

    start = np.full(len(COMPILED_FEATURES), math.log(_LEAST_SCALE_US))
    fit = least_squares(errors, start, bounds=(-5, 9), loss="soft_l1", f_scale=0.05)
    return replace(typical, costs_us=costs_of(fit.x))


def single_costs(datasets: Sequence[Dataset]) -> dict[str, float]:
    """Return the median time that the host took to issue one operator of each kind."""
    table = pd.concat([dataset.ops.select(["op", "host_us"]).to_pandas() for dataset in datasets]).dropna()
    kinds = table["op"].map(kind_in_json).to_numpy()
    found = {str(kind): float(us) for kind, us in table["host_us"].groupby(kinds).median().items()}
    # Timed alone, a gradient also pays for starting autograd, and an optimiser for all its tensors.
    # A selection waits for a GPU that other workers are using.
    usable = {kind for kind in found if kind != "optimizer" and not traits_of(kind).waits_for_host}
    return {kind: found[own] for kind in KINDS if (own := forward_kind(kind)) in usable}


def timed_networks(dataset: Dataset, kinds: Mapping[str, KindModel], seed: int) -> Iterator[PlainCall]:
    """Yield a dataset's plain calls, but not those of transformers, which launch other operators than their graphs."""
    rows = [row for row in dataset.networks.to_pylist() if row["eager_us"] and '"transformers"' not in row["recipe"]]
    traces, graphs = Traces(), []
    taken: Counter[str] = Counter()
    for row in (rows[index] for index in np.random.default_rng(seed).permutation(len(rows))):
        taken[row["run"]] += 1
        if taken[row["run"]] <= _MAX_NETWORKS:
            with contextlib.suppress(TilewaveError):  # A network that cannot be rebuilt here is left out.
                graphs.append((row, traces.graph(row["recipe"])))
    alone = predict_operators(kinds, [node.op for _, graph in graphs for node in graph.nodes], dataset.gpu)
    for row, graph in graphs:
        yield plain_call_of(graph, alone, row["graph_us"], row["eager_us"], row["run"])


def fit_host(networks: Sequence[PlainCall], singles_us: Mapping[str, float]) -> HostModel:
    """Fit a host's costs. Where counts rise together, as those of matmuls and views do, `singles_us` decides."""
    plain = dict.fromkeys((*KINDS, UNKNOWN, "conv_native", "conv_grad_native"), singles_us.get("copy", _SMALL_US))
    plain |= {_WAKE: 100.0, "sgd_tensors": 5.0, "adamw_tensors": 15.0}
    prior = [singles_us.get(name, plain.get(name, _SMALL_US)) for name in host_feature_names()]
    return _fit(networks, np.r_[prior, 0, 0], np.r_[np.full(len(prior), _PULL), 0, 0])


def _fit(networks: Sequence[PlainCall], prior: Floats, pulls: Floats) -> HostModel:
    """Fit the costs by alternating two steps: find each GPU's last wait for the host, then solve a linear problem.

    `prior` has a first guess at each cost, then at the gap and the fixed time. `pulls` says how firm each guess is.
    """
    runs = np.unique([network.run for network in networks], return_inverse=True)[1]
    measured, slowness = np.array([network.eager_us for network in networks]), np.ones(runs.max() + 1)
    pull = np.diag(np.sqrt(pulls * len(networks)) / np.maximum(prior, _LEAST_SCALE_US))
    costs, weight = prior, np.ones(len(networks))
    for _ in range(_ROUNDS):
        terms = np.array([_terms(net, costs, slowness[run]) for net, run in zip(networks, runs, strict=True)])
        counts, gpu_us = terms[:, :-1], terms[:, -1]
        design = counts.copy()
        design[:, :-2] *= slowness[runs, None]
        scale = weight / measured
        costs = nnls(np.r_[design * scale[:, None], pull], np.r_[(measured - gpu_us) * scale, pull @ prior])[0]
        host_us, predicted = counts[:, :-2] @ costs[:-2], design @ costs + gpu_us
        errors = np.maximum(np.abs(predicted / measured - 1), 0.03)
        noise = (np.bincount(runs, errors) / np.bincount(runs))[runs] / errors.mean()  # A busy host counts for less.
        weight = errors**-0.5 / noise  # Least squares, made least absolute.
        bound = host_us * slowness[runs] > 0.5 * predicted
        ratios = np.maximum(measured - gpu_us - counts[:, -2:] @ costs[-2:], 1) / np.maximum(host_us, 1)
        by_run = (ratios[bound & (runs == run)] for run in range(len(slowness)))
        slowness = np.array([np.median(own) if len(own) else 1 for own in by_run])
        typical = math.exp(np.log(slowness).mean())
        slowness, ratios, costs[:-2] = slowness / typical, ratios / typical, costs[:-2] * typical
    spread = math.exp(np.quantile(np.abs(np.log(ratios[bound])), COVERAGE)) if bound.any() else 2.0
    *costs_us, gap_us, fixed_us = costs.tolist()
    named = zip(host_feature_names(), costs_us, strict=True)
    return HostModel({name: us for name, us in named if name not in COMPILED_FEATURES}, gap_us, fixed_us, spread)


def _terms(network: PlainCall, costs: Floats, slowness: float) -> Floats:
    """Return the host's counts up to the GPU's last wait, the number of kernels after it, a one, and their time."""
    kernels_us = network.gpu_us + costs[-2]
    last = int(np.argmax(np.cumsum(network.features @ costs[:-2]) * slowness - (kernels_us.cumsum() - kernels_us)))
    counts = network.features[: last + 1].sum(0)
    return np.asarray(np.r_[counts, len(kernels_us) - last, 1, network.gpu_us[last:].sum()])
