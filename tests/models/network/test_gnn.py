import numpy as np
import pytest
import torch
from torch import nn

import tilewave
from tilewave.models.fit.gnn_fit import DEFAULT_PARAMETERS, Example, TrainableGnn, collate, distil, fit_member
from tilewave.models.network.batch import join, pack
from tilewave.models.network.gnn import Gnn
from tilewave.models.network.gnn_features import FEATURES, gnn_input
from tilewave.models.network.op_rows import op_rows
from tilewave.models.operators.predict import predict_operators


class Fork(nn.Module):
    def forward(self, x):
        y = x.relu()
        return y.sin() + y.cos()


@pytest.fixture
def input_of(h200):
    def of(model, shape=(64, 64)):
        graph = tilewave.trace(model, shape)
        rows = op_rows(predict_operators({}, [node.op for node in graph.nodes], h200), h200)
        return gnn_input(join([[pack(graph, rows)]]), h200)

    return of


def test_edges_run_with_the_data_against_it_and_in_launch_order(input_of):
    edges = input_of(Fork()).edges.T.tolist()
    by_relation = [{(a, b) for a, b, own in edges if own == relation} for relation in range(3)]
    assert by_relation == [{(0, 1), (0, 2), (1, 3), (2, 3)}, {(1, 0), (2, 0), (3, 1), (3, 2)}, {(0, 1), (1, 2), (2, 3)}]


def test_weights_go_cold_when_a_network_outgrows_the_cache(input_of):
    def coldness(depth):
        model = nn.Sequential(*(nn.Linear(1024, 1024, device="meta") for _ in range(depth)))
        return input_of(model, (1, 1024)).features[0, FEATURES.index("cold_weights_1.0")]

    assert coldness(60) > 10 * coldness(2) > 0


@pytest.mark.parametrize("layers", [1, 2])
def test_numpy_equals_pytorch_geometric(input_of, layers):
    generator = torch.Generator().manual_seed(0)
    gnn = TrainableGnn(16, layers, generator)
    weights = {name: w.detach().normal_(0, 0.15, generator=generator).numpy() for name, w in gnn.weights().items()}
    graphs = [input_of(model) for model in (Fork(), nn.ReLU(), nn.TransformerEncoderLayer(64, 4, 64))]
    expected = gnn.log_factors(collate([Example(graph, 1.0) for graph in graphs])).detach().numpy()
    model = Gnn(list(FEATURES), {"layers": layers}, [weights])
    found = np.concatenate([np.log(model.times_us(graph) / graph.us) for graph in graphs])
    assert expected.std() > 0.02
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_distilled_gnn_answers_as_its_ensemble(input_of):
    def member(seed):
        generator = torch.Generator().manual_seed(seed)
        weights = TrainableGnn(16, 1, generator).weights()
        return {name: w.detach().normal_(0, 0.15, generator=generator).numpy() for name, w in weights.items()}

    def distance(model):
        return np.mean([np.abs(np.log(model.times_us(g) / ensemble.times_us(g))).mean() for g in graphs])

    graphs = [input_of(model) for model in (Fork(), nn.ReLU(), nn.TransformerEncoderLayer(64, 4, 64))]
    ensemble = Gnn(list(FEATURES), {"width": 16, "layers": 1}, [member(0), member(1)])
    student = distil(graphs, ensemble, seed=0, effort=40)
    assert len(student.members) == 1
    assert distance(student) < 0.02 < distance(Gnn(list(FEATURES), {"layers": 1}, [member(0)]))


def test_the_gnn_finds_the_slow_layers_from_totals_alone(input_of):
    def example(linears, relus):
        graph = input_of(nn.Sequential(*[nn.Linear(64, 64)] * linears, *[nn.ReLU()] * relus))
        return Example(graph, 1.5 * graph.us[:linears].sum() + graph.us[linears:].sum())

    examples = [example(linears, relus) for linears in (1, 2, 4, 7) for relus in (1, 2, 4, 7)]
    model = Gnn(list(FEATURES), DEFAULT_PARAMETERS, [fit_member(examples, DEFAULT_PARAMETERS, seed=0, effort=12)])
    graph, measured_us, _ = example(3, 5)
    times_us = model.times_us(graph)
    assert times_us.sum() == pytest.approx(measured_us, rel=0.03)
    assert (times_us / graph.us)[:3].mean() > 1.3 > 1.15 > (times_us / graph.us)[3:].mean()


def test_networks_that_are_far_off_do_not_mislead_the_gnn(input_of):
    graph = input_of(Fork())
    examples = [Example(graph, graph.us.sum() * factor) for factor in (1.05, 1.05, 2, 3, 4)] * 5
    model = Gnn(list(FEATURES), DEFAULT_PARAMETERS, [fit_member(examples, DEFAULT_PARAMETERS, seed=0, effort=8)])
    assert model.times_us(graph).sum() / graph.us.sum() == pytest.approx(1.05, abs=0.02)
