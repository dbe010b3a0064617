"""Networks that match or sample features at other places: optical flow, stereo and deformable convolutions."""

from itertools import pairwise, product
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional

from .records import Built
from .style import Style
from .wiring import Apply, Layer, folded, residual


def _grid(side: int, like: Tensor) -> Tensor:
    """Return the (x, y) of each pixel of a square."""
    steps = torch.arange(side, dtype=torch.float32, device=like.device)
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)


def _sample(image: Tensor, pixels: Tensor) -> Tensor:
    grid = (2 * pixels + 1) / image.shape[-1] - 1
    return functional.grid_sample(image.float(), grid, align_corners=False).to(image.dtype)


class Refiner(nn.Module):
    """Improve a flow step by step, from a pyramid of all correlations as in RAFT, or by warping as in PWC-Net."""

    def __init__(self, c: int, radius: int, levels: int, steps: int) -> None:
        super().__init__()
        self.radius, self.levels, self.steps, style = radius, levels, steps, Style(norm_kind="none")
        self.motion = nn.Sequential(style.unit(max(levels, 1) * (2 * radius + 1) ** 2 + 2, c), style.unit(c, c, 3))
        self.gates, self.candidate = style.conv(2 * c, 2 * c, 3), style.conv(2 * c, c, 3)
        self.head = nn.Sequential(style.unit(c, c, 3), style.conv(c, 2, 3))

    def forward(self, pair: Tensor) -> Tensor:
        (first, second), side = pair.unbind(1), pair.shape[-1]
        costs = self._all_pairs(first, second) if self.levels else self._warped(first, second)
        state, flow, pixels = first.tanh(), torch.zeros_like(first[:, :2]), _grid(side, pair)
        for _ in range(self.steps):
            motion = self.motion(torch.cat([costs(pixels + flow.detach().movedim(1, -1)), flow], 1))
            update, reset = self.gates(torch.cat([state, motion], 1)).sigmoid().chunk(2, 1)
            state = (1 - update) * state + update * self.candidate(torch.cat([reset * state, motion], 1)).tanh()
            flow = flow + self.head(state)
        return 8 * functional.interpolate(flow, scale_factor=8, mode="bilinear")

    def _all_pairs(self, first: Tensor, second: Tensor) -> Layer:
        pyramid = [(first.flatten(2).transpose(1, 2) @ second.flatten(2)).float().view(-1, 1, *second.shape[2:])]
        for _ in range(self.levels - 1):
            pyramid.append(functional.avg_pool2d(pyramid[-1], 2))
        window = _grid(2 * self.radius + 1, first) - self.radius

        def costs(pixels: Tensor) -> Tensor:
            found = [_sample(level, pixels.reshape(-1, 1, 1, 2) / 2**i + window) for i, level in enumerate(pyramid)]
            return torch.cat(found, 1).view(*pixels.shape[:3], -1).movedim(-1, 1).to(first.dtype)

        return costs

    def _warped(self, first: Tensor, second: Tensor) -> Layer:
        windows = [slice(start, start + first.shape[-1]) for start in range(2 * self.radius + 1)]

        def costs(pixels: Tensor) -> Tensor:
            warped = functional.pad(_sample(second, pixels), [self.radius] * 4)
            return torch.stack([(first * warped[..., y, x]).mean(1) for y, x in product(windows, windows)], 1)

        return costs


def _cost_volume(pair: Tensor, disparities: int) -> Tensor:
    left, right = pair.unbind(1)
    volume = left.new_zeros(*left.shape[:2], disparities, *left.shape[2:])
    for shift in range(disparities):
        volume[:, :, shift, :, shift:] = left[..., shift:] - right[..., : right.shape[-1] - shift]
    return volume


def _expected_disparity(costs: Tensor) -> Tensor:
    shifts = torch.arange(costs.shape[2], dtype=costs.dtype, device=costs.device)
    return (costs.softmax(2) * shifts[:, None, None]).sum(2)


def optical_flow(rng: Random, size: int) -> Built:
    """Build a network that finds the flow or the disparity between two images."""
    style, kind = Style(norm_kind=rng.choice(("instance", "batch", "none"))), rng.choice(("pyramid", "warp", "stereo"))
    widths, layers = rng.choice(((16, 32, 32), (32, 48, 64), (32, 64, 96), (64, 96, 128))), list[nn.Module]()
    for cin, c in pairwise((3, *widths)):
        layers += [style.unit(cin, c, 7 if cin == 3 else 3, 2), residual(style.unit(c, c, 3), style.unit(c, c, 3))]
    encoder = nn.Unflatten(1, (2, 3)), folded(2, *layers, style.conv(c, c))
    if kind == "stereo":
        cubes, disparities = Style(dims=3), min(rng.choice((12, 16, 24)), size // 8)
        filters = [cubes.unit(32 if index else c, 32, 3) for index in range(rng.randint(3, 6))]
        volume = Apply(lambda x: _cost_volume(x, disparities))
        head = [volume, *filters, cubes.conv(32, 1, 3), Apply(_expected_disparity)]
    elif kind == "warp":
        head = [Refiner(c, rng.randint(2, 3), 0, rng.randint(1, 3))]
    else:
        head = [Refiner(c, rng.randint(3, 4), rng.randint(2, 4), rng.randint(3, 8))]
    return Built(nn.Sequential(*encoder, *head), (6, size, size))


class DeformableTaps(nn.Module):
    """Sample the nine taps of a deformable convolution into the channels.

    torchvision 0.26 launches its own operator for this on the default stream, so a CUDA graph would leave it out.
    """

    def __init__(self, c: int, groups: int) -> None:
        super().__init__()
        self.groups, self.offsets = groups, nn.Conv2d(c, 27 * groups, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        batch, side = len(x) * self.groups, x.shape[-1]
        offsets, masks = self.offsets(x).reshape(batch, 3, 9, side, side).split([2, 1], 1)
        pixels = _grid(side, x) + (_grid(3, x) - 1).view(9, 1, 1, 2) + offsets.movedim(1, -1)
        taps = _sample(x.reshape(batch, -1, side, side), pixels.flatten(1, 2))
        weighted: Tensor = taps * masks.sigmoid().flatten(2, 3)
        return weighted.reshape(len(x), -1, side, side)


def deformable(rng: Random, size: int) -> Built:
    """Build a residual backbone whose later stages have modulated deformable convolutions."""
    style, c, groups = Style(), rng.choice((32, 48, 64)), rng.choice((1, 1, 2, 4))
    layers = [style.unit(3, c, 7, 2), nn.MaxPool2d(3, 2, 1), residual(style.unit(c, c, 3), style.unit(c, c, 3))]
    for _ in range(3):
        c, mid = 2 * c, c * rng.choice((1, 2)) // 2
        layers.append(style.unit(c // 2, c, 3, 2))
        for _ in range(rng.randint(1, 3)):
            deformed = DeformableTaps(mid, groups), style.unit(9 * mid, mid)
            layers += [residual(style.unit(c, mid), *deformed, style.unit(mid, c, act=False)), style.act()]
    return Built(nn.Sequential(*layers, style.conv(c, rng.choice((2, 19, 80)))), (3, size, size))
