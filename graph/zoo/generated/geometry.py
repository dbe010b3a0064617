"""Networks over points in space: point clouds and neural fields."""

from itertools import pairwise, product
from random import Random

import torch
from torch import Tensor, nn

from .draws import chance
from .records import Built
from .style import Style
from .wiring import Apply, Branches, Dag, Layer, perceptron


def _edges(x: Tensor, k: int) -> Tensor:
    """Pair each point of (batch, channels, points) with its `k` nearest ones, along a new last dimension."""
    squares = x.square().sum(1, keepdim=True)
    nearest = (2 * x.transpose(1, 2) @ x - squares - squares.transpose(1, 2)).topk(k).indices
    neighbours = x.gather(2, nearest.flatten(1)[:, None].expand(-1, x.shape[1], -1)).unflatten(2, (-1, k))
    centres = x[..., None].expand_as(neighbours)
    return torch.cat([neighbours - centres, centres], 1)


def point_cloud(rng: Random, size: int) -> Built:
    """Build a PointNet or a DGCNN that classifies or segments `size` points."""
    points, edges, dag = Style(dims=1), Style(activation="leaky_relu"), Dag()
    widths = rng.choice(((64, 64, 128), (64, 64, 128, 256), (32, 64, 128), (64, 64, 64), (64, 128, 128, 512)))
    k, wide, values = rng.choice((0, 0, 10, 16, 20, 32)), rng.choice((256, 512, 1024)), [0]
    for cin, c in pairwise((3, *widths)):
        edge_conv = Apply(lambda x: _edges(x, k)), edges.unit(2 * cin, c), Apply(lambda x: x.max(-1).values)
        values.append(dag.add(nn.Sequential(*edge_conv) if k else points.unit(cin, c), values[-1]))
    pool = nn.Sequential(points.unit(sum(widths), wide), Apply(lambda x: x.max(2, keepdim=True).values))
    pooled = dag.add(pool, *values[1:], how="cat")
    if chance(rng, 0.6):
        dag.add(nn.Sequential(nn.Flatten(), perceptron(wide, 512, 256, 40)), pooled)
    else:
        head = nn.Sequential(points.unit(sum(widths) + wide, 256), points.unit(256, 128), points.conv(128, 50))
        dag.add(head, *values[1:], dag.add(Apply(lambda x: x.expand(-1, -1, size)), pooled), how="cat")
    return Built(dag, (3, size))


class HashGrid(nn.Module):
    """Interpolate the features that a hash table holds for the corners of each point's cell."""

    def __init__(self, cells: float, rows: int, width: int) -> None:
        super().__init__()
        self.cells, self.table = cells, nn.Embedding(rows, width)
        self.corners = nn.Buffer(torch.tensor(list(product((False, True), repeat=3))))

    def forward(self, x: Tensor) -> Tensor:
        scaled = x[..., None, :].float() * self.cells
        cell = scaled.floor()
        i, j, k = (cell.long() + self.corners).unbind(-1)
        features: Tensor = self.table((i ^ j * 2654435761 ^ k * 805459861) % self.table.num_embeddings)
        weights = torch.where(self.corners, scaled - cell, 1 - scaled + cell).prod(-1, keepdim=True)
        return (features * weights.to(features.dtype)).sum(-2)


class Renderer(nn.Module):
    """Query a field for density and colour along rays, given by origin and direction, and blend the colours."""

    def __init__(self, field: Layer, samples: int) -> None:
        super().__init__()
        self.field, self.depths = field, nn.Buffer(torch.linspace(0, 1, samples)[:, None])

    def forward(self, rays: Tensor) -> Tensor:
        values = self.field(rays[..., None, :3] + rays[..., None, 3:] * self.depths)
        density = values[..., :1].relu() / len(self.depths)
        weights = (1 - torch.exp(-density)) * torch.exp(density - density.cumsum(-2))
        return (weights * values[..., 1:].sigmoid()).sum(-2)


def neural_field(rng: Random, size: int) -> Built:
    """Build a radiance field, with a sinusoidal or a hashed encoding, that renders `size` rays."""
    levels, c, depth = rng.randint(4, 10), rng.choice((64, 128, 256)), rng.randint(2, 4)
    if chance(rng, 0.35):
        rows, width = 1 << rng.randint(14, 18), rng.choice((2, 4, 8))
        grids = Branches("cat", *(HashGrid(4 * 1.6**level, rows, width) for level in range(levels)), dim=-1)
        field = nn.Sequential(grids, perceptron(levels * width, *[64] * depth, 4))
    else:
        waves = list(product([2.0**level for level in range(levels)], (torch.sin, torch.cos)))
        encode = Apply(lambda x: torch.cat([x, *(wave(x * frequency) for frequency, wave in waves)], -1))
        width = 3 + 6 * levels
        skip = Branches("cat", nn.Identity(), nn.Sequential(perceptron(width, *[c] * depth), nn.ReLU()), dim=-1)
        field = nn.Sequential(encode, skip, perceptron(width + c, *[c] * depth, c // 2, 4))
    return Built(Renderer(field, rng.choice((16, 32, 48, 64))), (size, 6))
