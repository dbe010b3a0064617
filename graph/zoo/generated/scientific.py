"""Networks around FFTs and dense solves, which they run in float32."""

from random import Random

import torch
from torch import Tensor, nn

from .draws import chance
from .records import Built
from .style import Style
from .wiring import Branches, folded, perceptron


class SpectralConv(nn.Module):
    """Mix the channels of the lowest frequencies with complex weights, and drop the other frequencies."""

    def __init__(self, c: int, modes: int, dims: int) -> None:
        super().__init__()
        low, high = slice(modes), slice(-modes, None)
        self.corners = [(..., low)] if dims == 1 else [(..., low, low), (..., high, low)]
        self.shape, self.axes = (c, c, *[modes] * dims), tuple(range(-dims, 0))
        self.weights = nn.ParameterList(torch.empty(c, c * modes**dims, 2) for _ in self.corners)

    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.fft.rfftn(x.float(), dim=self.axes)
        mixed = torch.zeros_like(spectrum)
        for corner, pairs in zip(self.corners, self.weights, strict=True):
            weight = torch.view_as_complex(pairs.float()).view(self.shape)
            mixed[corner] = torch.einsum("bi...,io...->bo...", spectrum[corner], weight)
        result: Tensor = torch.fft.irfftn(mixed, x.shape[2:], self.axes)
        return result.to(x.dtype)


def neural_operator(rng: Random, size: int) -> Built:
    """Build a Fourier neural operator on a square of `size` points a side, or on a line of 16 times as many."""
    dims, c, modes = rng.choice((1, 2, 2, 2)), rng.choice((20, 32, 32, 48, 64)), rng.choice((8, 12, 16))
    style, fields = Style(norm_kind=rng.choice(("none", "none", "instance")), dims=dims), rng.choice((1, 3, 12))
    layers = [style.conv(fields, c)]
    for _ in range(rng.randint(3, 6)):
        layers += [Branches("add", SpectralConv(c, modes, dims), style.conv(c, c)), style.norm(c), nn.GELU()]
    model = nn.Sequential(*layers, style.conv(c, 128), nn.GELU(), style.conv(128, 1))
    return Built(model, (fields, size, size) if dims == 2 else (fields, 16 * size))


class GaussianProcess(nn.Module):
    """Predict means and variances from learned inducing points or, without any, from half of each set's own points."""

    def __init__(self, width: int, known: int, inducing: bool) -> None:
        super().__init__()
        self.inducing = nn.Parameter(torch.empty(known, width)) if inducing else None
        self.targets = nn.Parameter(torch.empty(known, 1))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):
            points, count = x.float(), len(self.targets)
            known = points[:, :count] if self.inducing is None else self.inducing.float()
            prior, cross = (torch.exp(-0.5 * torch.cdist(known, other).square()) for other in (known, points))
            factor = torch.linalg.cholesky_ex(prior + 0.1 * torch.eye(count, device=x.device)).L
            whitened = torch.linalg.solve_triangular(factor, cross, upper=False)
            weights = torch.linalg.solve_triangular(factor, self.targets.float(), upper=False)
            return torch.stack([(whitened * weights).sum(-2), 1 - whitened.square().sum(-2)], -1).to(x.dtype)


def gaussian_process(rng: Random, size: int) -> Built:
    """Build a Gaussian process with a deep kernel over sets of `size` points."""
    features, c, width = rng.choice((8, 18, 90, 385)), rng.choice((64, 128, 256, 1000)), rng.choice((2, 8, 16, 64))
    kernel = perceptron(features, *[c] * rng.randint(1, 3), c // 2, width)
    if chance(rng, 0.5):
        return Built(nn.Sequential(kernel, GaussianProcess(width, size // 2, inducing=False)), (size, features))
    head = GaussianProcess(width, rng.choice((32, 64, 100, 128, 256, 500)), inducing=True)
    return Built(folded(size, kernel, head), (size, features))
