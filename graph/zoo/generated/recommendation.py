"""Networks that rank candidates by their categorical features."""

from random import Random

import torch
from torch import Tensor, nn

from .draws import chance, log_uniform
from .records import Built
from .wiring import Apply, Branches, Dag, folded, perceptron

_COUNTS = 13  # Numerical features, which come last in a row of ids.


class Features(nn.Module):
    """Give each field of a row a vector: single ids, bags of `bag` ids each, and the counts."""

    def __init__(self, rows: list[int], bags: int, bag: int, width: int, mode: str) -> None:
        super().__init__()
        self.bag = bag
        self.tables = nn.ModuleList(nn.Embedding(count, width) for count in rows[bags:])
        self.bags = nn.ModuleList(nn.EmbeddingBag(count, width, mode=mode) for count in rows[:bags])
        self.bottom = perceptron(_COUNTS, 8 * width, 4 * width, width)

    def forward(self, ids: Tensor) -> Tensor:
        vectors = [table(ids[:, i]) for i, table in enumerate(self.tables)]
        lists = ids[:, len(self.tables) :].split(self.bag, 1)
        vectors += [bag(own) for bag, own in zip(self.bags, lists, strict=False)]
        return torch.stack([*vectors, self.bottom(ids[:, -_COUNTS:].log1p().to(vectors[0].dtype))], 1)


class PairwiseDots(nn.Module):
    """DLRM's interaction: the dot product of each pair of fields, after the vector of the counts."""

    def __init__(self, fields: int) -> None:
        super().__init__()
        self.pairs = nn.Buffer(torch.tensor([i * fields + j for i in range(fields) for j in range(i)]))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, -1], torch.bmm(x, x.transpose(1, 2)).flatten(1).index_select(1, self.pairs)], 1)


def recommender(rng: Random, size: int) -> Built:
    """Build a DLRM, DCN or DeepFM that scores `size` candidates for each request."""
    rows = [int(log_uniform(rng, 1000, 60_000)) for _ in range(rng.randint(8, 40))]
    bags, bag = rng.randint(1, len(rows) - 1) if chance(rng, 0.5) else 0, rng.choice((4, 10, 20, 50))
    width, fields, kind = rng.choice((8, 10, 16, 16, 32, 64)), len(rows) + 1, rng.choice(("dlrm", "dcn", "deepfm"))
    hidden, flat = rng.choice(((512, 256), (400, 400, 400), (1024, 512, 256), (256, 128, 64))), fields * width
    top: nn.Module
    if kind == "dlrm":
        top = nn.Sequential(PairwiseDots(fields), perceptron(width + fields * len(rows) // 2, *hidden, 1))
    elif kind == "dcn":
        cross, value, rank = Dag(), 0, rng.choice((0, 64, 256))
        for _ in range(rng.randint(2, 4)):
            mixed = cross.add(perceptron(flat, rank, flat) if rank else nn.Linear(flat, flat), value)
            value = cross.add(nn.Identity(), value, cross.add(nn.Identity(), 0, mixed, how="mul"))
        top = nn.Sequential(nn.Flatten(), cross, perceptron(flat, *hidden, 1))
    else:
        factorised = Apply(lambda x: 0.5 * (x.sum(1).square() - x.square().sum(1)).sum(1, keepdim=True))
        top = Branches("add", factorised, nn.Sequential(nn.Flatten(), perceptron(flat, *hidden, 1)))
    model = folded(size, Features(rows, bags, bag, width, rng.choice(("sum", "mean"))), top, nn.Sigmoid())
    return Built(model, (size, len(rows) + bags * (bag - 1) + _COUNTS), tokens=True)
