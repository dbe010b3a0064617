"""Graph networks."""

from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional

from .draws import chance
from .records import Built
from .wiring import perceptron


class GraphLayer(nn.Module):
    """Sum a message from each neighbour: its features, those weighted by attention, or a function of the edge."""

    def __init__(self, kind: str, c: int, norm: nn.Module) -> None:
        super().__init__()
        self.kind = kind
        self.message = {"sum": nn.Identity(), "attention": nn.Linear(c, 4), "edge": perceptron(2 * c, c, c)}[kind]
        self.update = nn.Sequential(perceptron(c, c, c) if kind != "attention" else nn.Linear(c, c), norm, nn.ReLU())

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        sent = x.index_select(0, sources)
        if self.kind == "edge":
            sent = self.message(torch.cat([sent, x.index_select(0, targets)], 1))
        elif self.kind == "attention":
            own = self.message(x)
            scores = functional.leaky_relu(own.index_select(0, sources) + own.index_select(0, targets), 0.2).exp()
            spread = targets[:, None].expand_as(scores)
            shares = scores / scores.new_zeros(own.shape).scatter_add_(0, spread, scores).gather(0, spread)
            sent = (sent.view(*shares.shape, -1) * shares[..., None]).flatten(1)
        updated: Tensor = self.update(sent.new_zeros(x.shape).index_add_(0, targets, sent))
        return x + updated


class GraphNetwork(nn.Module):
    """Run layers over a batch of graphs with the same edges, joined into one graph."""

    def __init__(self, edges: Tensor, layers: list[GraphLayer]) -> None:
        super().__init__()
        self.edges, self.layers = nn.Buffer(edges), nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        nodes = x.flatten(0, 1)
        firsts = torch.arange(0, len(nodes), x.shape[1], device=x.device)
        sources, targets = (self.edges[:, None] + firsts[:, None]).flatten(1)
        for layer in self.layers:
            nodes = layer(nodes, sources, targets)
        return nodes.view_as(x)


def graph_network(rng: Random, size: int) -> Built:
    """Build a GIN, a GAT or an interaction network over random graphs of `size` nodes."""
    kind, c = rng.choice(("sum", "attention", "edge")), rng.choice((32, 64, 96, 128, 256, 300))
    features, norm = rng.choice((9, 32, 100, 128, 602)), rng.choice((nn.BatchNorm1d, nn.LayerNorm, nn.Identity))
    layers = [GraphLayer(kind, c, norm(c)) for _ in range(rng.randint(2, 8))]
    head = perceptron(c, c, rng.choice((1, 7, 40)))
    ordered, count = chance(rng, 0.5), size * rng.choice((2, 4, 6, 10, 16))
    sources, targets = (rng.choices(range(size), k=count) for _ in range(2))
    edges = torch.tensor([sources, sorted(targets) if ordered else targets])
    return Built(nn.Sequential(nn.Linear(features, c), GraphNetwork(edges, layers), head), (size, features))
