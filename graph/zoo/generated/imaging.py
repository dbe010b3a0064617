"""U-shaped networks that segment volumes and restore images."""

from collections.abc import Callable
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, normalize

from .draws import chance
from .records import Built
from .style import Style
from .wiring import Apply, Branches, Learned, channels_last, gate, residual

_ByWidth = Callable[[int], nn.Module]
_PLAIN = Style(norm_kind="none")


def _u_shape(c: int, levels: int, stage: _ByWidth, down: _ByWidth, up: _ByWidth, join: _ByWidth | None) -> nn.Module:
    """Nest levels that double the width. Skips are concatenated and passed to `join`, or else added."""
    if not levels:
        return stage(c)
    inner = nn.Sequential(down(c), _u_shape(2 * c, levels - 1, stage, down, up, join), up(c))
    merged = nn.Sequential(Branches("cat", nn.Identity(), inner), join(c)) if join else residual(inner)
    return nn.Sequential(stage(c), merged, stage(c))


def volume_unet(rng: Random, size: int) -> Built:
    """Build a 3-D U-Net or a V-Net over a cube of `size` voxels a side."""
    norm, activation = rng.choice(("instance", "instance", "group")), rng.choice(("leaky_relu", "prelu", "relu"))
    style, c = Style(norm_kind=norm, norm_groups=8, activation=activation, dims=3), rng.choice((8, 16, 16, 24, 32))
    scans, levels, v_net = rng.choice((1, 1, 2, 4)), rng.randint(2, 4 if c < 24 else 3), chance(rng, 0.4)
    k = rng.choice((3, 5)) if v_net and c < 24 else 3
    body = _u_shape(
        c,
        levels,
        stage=lambda c: residual(style.unit(c, c, k)) if v_net else style.unit(c, c, k),
        down=lambda c: style.unit(c, 2 * c, 2 if v_net else 3, 2),
        up=lambda c: nn.ConvTranspose3d(2 * c, c, 2, 2),
        join=None if v_net else lambda c: style.unit(2 * c, c, 3),
    )
    head = style.conv(c, rng.choice((2, 3, 4, 14))), nn.Softmax(1)
    return Built(nn.Sequential(style.unit(scans, c, k), body, *head), (scans, size, size, size))


def _widen(c: int, wide: int) -> list[nn.Module]:
    return [channels_last(nn.LayerNorm(c)), _PLAIN.conv(c, wide), _PLAIN.conv(wide, wide, 3, groups=wide)]


def _naf_block(c: int) -> nn.Module:
    product, attention = Apply(lambda x: torch.mul(*x.chunk(2, 1))), gate(nn.AdaptiveAvgPool2d(1), _PLAIN.conv(c, c))
    mix = residual(*_widen(c, 2 * c), product, attention, _PLAIN.conv(c, c), Learned("mul", c, 1, 1))
    return nn.Sequential(mix, residual(*_widen(c, 2 * c)[:2], product, _PLAIN.conv(c, c), Learned("mul", c, 1, 1)))


def _channel_attention(x: Tensor, heads: int) -> Tensor:
    q, k, v = (part.flatten(2).unflatten(1, (heads, -1)) for part in x.chunk(3, 1))
    scores = normalize(q, dim=-1) @ normalize(k, dim=-1).transpose(2, 3)
    return torch.matmul(scores.softmax(-1), v).reshape(len(x), -1, *x.shape[2:])


def _restormer_block(c: int) -> nn.Module:
    hidden, attention = int(2.66 * c), Apply(lambda x: _channel_attention(x, 2 if c < 128 else 4))
    gated = *_widen(c, 2 * hidden), Apply(lambda x: gelu(x[:, :hidden]) * x[:, hidden:]), _PLAIN.conv(hidden, c)
    return nn.Sequential(residual(*_widen(c, 3 * c), attention, _PLAIN.conv(c, c)), residual(*gated))


def restoration(rng: Random, size: int) -> Built:
    """Build a denoiser like NAFNet or Restormer."""
    c, naf = rng.choice((16, 24, 32, 48, 64)), chance(rng, 0.5)
    block, conv = _naf_block if naf else _restormer_block, _PLAIN.conv
    body = _u_shape(
        c,
        rng.randint(2, 3),
        stage=lambda c: nn.Sequential(*(block(c) for _ in range(rng.randint(1, 2)))),
        down=lambda c: conv(c, 2 * c, 2, 2) if naf else nn.Sequential(conv(c, c // 2, 3), nn.PixelUnshuffle(2)),
        up=lambda c: nn.Sequential(conv(2 * c, 4 * c, 1 if naf else 3, bias=False), nn.PixelShuffle(2)),
        join=None if naf else lambda c: conv(2 * c, c),
    )
    return Built(residual(conv(3, c, 3), body, conv(c, 3, 3)), (3, size, size))
