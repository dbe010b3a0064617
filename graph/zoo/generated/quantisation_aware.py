"""Networks that round their weights and activations in floating point, to train for integer arithmetic."""

from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional

from .draws import chance
from .records import Built
from .style import Style
from .wiring import residual


class FakeQuantise(nn.Module):
    """Round to 8 bits at a fixed scale, at an observed one, or at a learned one with a straight-through gradient."""

    def __init__(self, how: str) -> None:
        super().__init__()
        self.how, self.scale = how, nn.Parameter(torch.full((1,), 0.02), requires_grad=how == "learned")
        self.zero, self.on = nn.Buffer(torch.zeros(1, dtype=torch.int32)), nn.Buffer(torch.ones(1, dtype=torch.int64))
        self.low, self.high = nn.Buffer(torch.zeros(())), nn.Buffer(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        if self.how == "learned":
            steps = (x / self.scale).clamp(-128, 127)
            return (steps + (steps.round() - steps).detach()) * self.scale
        if self.how == "fixed":
            return torch.fake_quantize_per_tensor_affine(x, self.scale.float(), self.zero, -128, 127)
        state = self.low.float(), self.high.float(), self.scale.float(), self.zero
        return torch.fused_moving_avg_obs_fake_quant(x.float(), self.on, self.on, *state, 0.01, 0, 255, 0).to(x.dtype)


class QuantisedConv(nn.Conv2d):
    """A convolution that rounds each of its filters to 8 bits."""

    def forward(self, x: Tensor) -> Tensor:
        scales = self.weight.detach().abs().amax((1, 2, 3)).float() / 127
        zeros = torch.zeros_like(scales)  # Integer ones would be checked on the host.
        weight = torch.fake_quantize_per_channel_affine(self.weight, scales, zeros, 0, -128, 127)
        return functional.conv2d(x, weight, None, self.stride, self.padding, groups=self.groups)


def quantisation_aware(rng: Random, size: int) -> Built:
    """Build a classifier of residual or inverted residual blocks with fake quantisation."""
    how, inverted = rng.choice(("fixed", "observed", "learned")), chance(rng, 0.5)

    def unit(cin: int, cout: int, k: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
        conv = QuantisedConv(cin, cout, k, stride, k // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(cout), nn.ReLU6() if inverted else nn.ReLU(), FakeQuantise(how))

    def block(c: int) -> nn.Module:
        if inverted:
            return residual(unit(c, 4 * c), unit(4 * c, 4 * c, 3, groups=4 * c), unit(4 * c, c))
        return residual(unit(c, c, 3), unit(c, c, 3))

    c = rng.choice((8, 12, 16) if inverted else (16, 24, 32))
    layers = [FakeQuantise(how), unit(3, c, 3, 2)]
    for _ in range(4):
        c *= 2
        layers += [unit(c // 2, c, 3, 2), *(block(c) for _ in range(rng.randint(1, 3)))]
    return Built(nn.Sequential(*layers, Style().head(c)), (3, size, size))
