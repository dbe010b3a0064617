"""Modules that connect other modules."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

Layer = Callable[[Tensor], Tensor]
Merge = Literal["add", "cat", "mul"]


def merge(parts: Sequence[Tensor], how: Merge, dim: int = 1) -> Tensor:
    if how == "cat" and len(parts) > 1:
        return torch.cat(list(parts), dim)
    return reduce(operator.mul if how == "mul" else operator.add, parts)


class Apply(nn.Module):
    """A function without parameters, as a module."""

    def __init__(self, function: Layer) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def transpose(first: int = 1, second: int = 2) -> nn.Module:
    return Apply(lambda x: x.transpose(first, second))


def channels_last(*layers: nn.Module) -> nn.Module:
    """Run `layers` with the channels moved to the last dimension."""
    return nn.Sequential(Apply(lambda x: x.movedim(1, -1)), *layers, Apply(lambda x: x.movedim(-1, 1)))


class Branches(nn.Module):
    """Give one input to every branch and merge the results."""

    def __init__(self, how: Merge, *branches: nn.Module, dim: int = 1) -> None:
        super().__init__()
        self.how, self.dim = how, dim
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        return merge([branch(x) for branch in self.branches], self.how, self.dim)


def residual(*layers: nn.Module) -> nn.Module:
    return Branches("add", nn.Identity(), nn.Sequential(*layers))


def gate(*layers: nn.Module) -> nn.Module:
    return Branches("mul", nn.Identity(), nn.Sequential(*layers))


class Split(nn.Module):
    """Give each branch its share of the channels. With `cascade`, a share is first added to the previous result."""

    def __init__(self, widths: list[int], branches: Sequence[nn.Module], cut: str, cascade: bool = False) -> None:
        super().__init__()
        self.widths, self.cut, self.cascade = widths, cut, cascade
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        parts: Sequence[Tensor]
        if self.cut == "slice":
            parts = [x[:, sum(self.widths[:i]) : sum(self.widths[: i + 1])] for i in range(len(self.widths))]
        elif self.cut == "chunk" and min(self.widths) == max(self.widths):
            parts = x.chunk(len(self.widths), 1)
        else:
            parts = torch.split(x, self.widths, 1)
        results: list[Tensor] = []
        for part, branch in zip(parts, self.branches, strict=True):
            results.append(branch(part + results[-1] if self.cascade and results else part))
        return torch.cat(results, 1)


class Dag(nn.Module):
    """Nodes that read earlier values. Value 0 is the input, value i + 1 is node i's result; the last is returned."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes = nn.ModuleList()
        self.edges: list[tuple[tuple[int, ...], Merge]] = []

    def add(self, node: nn.Module, *sources: int, how: Merge = "add") -> int:
        """Append a node that reads the merged `sources`, and return the number of its value."""
        self.nodes.append(node)
        self.edges.append((sources, how))
        return len(self.nodes)

    def forward(self, x: Tensor) -> Tensor:
        last_reader = {source: i for i, (sources, _) in enumerate(self.edges) for source in sources}
        values = {0: x}
        for i, (node, (sources, how)) in enumerate(zip(self.nodes, self.edges, strict=True)):
            x = node(merge([values[source] for source in sources], how))
            values = {source: value for source, value in values.items() if last_reader.get(source, 0) > i}
            values[i + 1] = x
        return x


class Learned(nn.Module):
    """Merge the input with a parameter: a layer scale, a position table, or a class token in front."""

    def __init__(self, how: Merge, *shape: int) -> None:
        super().__init__()
        self.how = how
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        if self.how == "cat":
            return torch.cat([self.weight.expand(x.shape[0], -1, -1), x], 1)
        return merge([x, self.weight], self.how)


def perceptron(*widths: int) -> nn.Module:
    """Return linear layers from each width to the next, with a ReLU between them."""
    layers = [layer for cin, cout in pairwise(widths) for layer in (nn.Linear(cin, cout), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def folded(count: int, *layers: nn.Module) -> nn.Module:
    """Run `layers` with the second dimension, which has `count` entries, folded into the batch."""
    return nn.Sequential(nn.Flatten(0, 1), *layers, nn.Unflatten(0, (-1, count)))
