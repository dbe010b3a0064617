"""The two GNNs, on networks whose times follow a known law."""

import numpy as np
import pytest
from torch import nn

import tilewave
from tilewave.features.hardware import graph_launch_us
from tilewave.graph.graph import Graph
from tilewave.models.fit import gnn_fit
from tilewave.models.measured.cases import MeasuredNetwork, network_cases
from tilewave.models.training import gnn as gnn_training
from tilewave.models.training.settings import TrainingResources, TrainingSettings

FOLD_OF = {"even": 0, "odd": 1}


@pytest.fixture(scope="module")
def cases(h200):
    """Makes cases that take a multiple of their operators' sum: one for inference, and one for training."""
    networks = []
    for index in range(8):
        model = nn.Sequential(*[nn.Linear(64, 64), nn.ReLU()] * (1 + index // 2))
        for train in (False, True):
            graph = tilewave.trace(model, (16 + index, 64), train=train)
            networks.append(MeasuredNetwork(graph, h200, list(FOLD_OF)[index % 2], 1.0, '{"name": "mlp"}'))
    kinds = {}
    found = network_cases(networks, lambda _: kinds)

    def make(*factors):
        for case in found:
            us = case.gnn_input.us.sum() * factors[case.measured.train] + graph_launch_us(h200)
            yield case._replace(measured=case.measured._replace(us=us), row=case.row | {"measured_us": us})

    return lambda *factors: list(make(*factors))


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.setattr(gnn_training, "MIN_NETWORKS", 8)
    monkeypatch.setitem(gnn_fit.DEFAULT_PARAMETERS, "width", 16)

    def run(cases, effort=4):
        settings = TrainingSettings(folds=2, trials=0, effort=effort)
        return gnn_training.fit_gnns(cases, FOLD_OF, settings, TrainingResources(tmp_path, 1, lambda _: None))

    return run


def test_inference_and_training_each_get_their_own_gnn(cases, fit):
    data = cases(1.3, 1.6)
    gnns, table = fit(data)
    assert table["train"].tolist() == [False] * 8 + [True] * 8
    assert table["predicted_us"].tolist() == pytest.approx(table["measured_us"].tolist(), rel=0.1)
    for case in data:
        factor = gnns[case.measured.train].times_us(case.gnn_input).sum() / case.gnn_input.us.sum()
        assert factor == pytest.approx((1.3, 1.6)[case.measured.train], rel=0.1)


def test_finished_gnns_are_not_fitted_again_unless_the_networks_differ(cases, fit, monkeypatch):
    gnns, table = fit(cases(1.3, 1.6), effort=0.5)
    monkeypatch.setattr(gnn_fit, "descend", lambda *_, **__: pytest.fail("fitted again"))
    resumed, same_table = fit(cases(1.3, 1.6), effort=0.5)
    np.testing.assert_equal([gnn.members for gnn in resumed], [gnn.members for gnn in gnns])
    assert same_table.equals(table)
    with pytest.raises(pytest.fail.Exception):
        fit(cases(1.3, 1.7), effort=0.5)


def test_a_gnn_that_loses_to_the_sum_is_dropped(cases, fit):
    (inference, step), table = fit(cases(1.3, 1), effort=0.5)
    steps = table[table["train"]]
    assert inference and step is None and steps["predicted_us"].equals(steps["summed_us"])


@pytest.mark.parametrize("others", [0, 7])
@pytest.mark.parametrize("train", [False, True])
def test_a_sort_with_too_few_networks_keeps_the_sum(cases, fit, train, others):
    own, other = ([case for case in cases(1.3, 1.3) if case.measured.train == sort] for sort in (train, not train))
    gnns, table = fit(own + other[:others], effort=0.5)
    assert gnns[train] and gnns[not train] is None
    assert len(table) == 8 + others and np.isfinite(table["predicted_us"]).all()


def test_a_backward_operator_alone_counts_as_training(cases, h200):
    nodes = next(case.measured.graph.nodes for case in cases(1, 1) if case.measured.train)
    assert [MeasuredNetwork(Graph((nodes[end],)), h200, "", 1.0).train for end in (0, -1)] == [False, True]
