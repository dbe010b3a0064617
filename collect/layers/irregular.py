"""Draws calls of the operators that detectors, routers, samplers and recommenders add."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F

from . import draws
from .setting import Setting, meta

_MAX_RESIZE = 4  # The factor of an antialiased resize. Far beyond it, a 16-bit gradient takes seconds.


def sort(rng: random.Random, setting: Setting) -> Any:
    width = draws.width(rng, 4, 300) if rng.random() < 0.35 else draws.width(rng, 100, 500_000)
    rows = draws.log_uniform(rng, 1, 30_000_000 // width) if rng.random() < 0.75 else 1
    x = setting.tensor(rows, width) if rng.random() < 0.85 else setting.tensor(width, rows).t()
    if rng.random() < 0.6:
        return x.topk(draws.log_uniform(rng, 1, min(width, 4000)), sorted=rng.random() < 0.8)
    x = x if rng.random() < 0.7 else meta(torch.int64, rows, width)
    return x.sort(descending=True) if rng.random() < 0.7 else x.sort(stable=True)


def select(rng: random.Random, setting: Setting) -> Any:
    from torchvision.ops import nms

    count, boxes = draws.log_uniform(rng, 8, 12_000_000), draws.log_uniform(rng, 10, 5000)
    shape = (count,) if rng.random() < 0.6 else (rows := draws.log_uniform(rng, 1, count), count // rows)
    mask, ids = meta(torch.bool, *shape), meta(torch.int64, draws.log_uniform(rng, 8, 200_000))
    if rng.random() < 0.5:
        mask.bernoulli_()  # The tracer takes an unknown mask to select everything.
    else:
        mask.zero_().view(-1)[:: draws.log_uniform(rng, 1, 200)].fill_(True)
    calls = (
        mask.nonzero,
        mask.nonzero,
        lambda: setting.tensor(*shape).masked_select(mask),
        lambda: nms(meta(torch.float32, boxes, 4), meta(torch.float32, boxes), 0.5),
        rng.choice((ids.unique, ids.unique_consecutive, ids.bincount)),
        lambda: ids.to(rng.choice((torch.int32, torch.float32))).histc(bins := 2 ** rng.randint(2, 8), 0, bins - 1),
    )
    return rng.choice(calls)()


def sample(rng: random.Random, setting: Setting) -> Any:
    from torchvision.ops import roi_align

    side, form = draws.side(rng), rng.randrange(8)
    x = setting.tensor(draws.batch(rng), draws.width(rng, 1, 512), side, side)
    if form < 2:
        size, count = rng.choice((7, 7, 14)), draws.log_uniform(rng, 4, 8000)
        x = x[:16].half() if x.itemsize == 2 else x[:16]  # It has no kernel for bfloat16.
        return roi_align(x, meta(x.dtype, count, 5), size, 0.25, rng.choice((2, 2, -1)))
    if form == 2:  # A lookup in a correlation volume: many planes, and a small window of each.
        count = draws.log_uniform(rng, 100, 60_000)
        window = meta(x.dtype, count, *[rng.choice((7, 9))] * 2, 2)
        return F.grid_sample(setting.tensor(count, 1, side, side), window, align_corners=True)
    if form < 5:
        size_2d = (side, side) if rng.random() < 0.5 else (draws.log_uniform(rng, 16, 20_000), rng.choice((1, 4, 8)))
        mode = draws.weighted(rng, {"bilinear": 8, "nearest": 1, "bicubic": 1})
        return F.grid_sample(x, meta(x.dtype, len(x), *size_2d, 2), mode, align_corners=False)
    if form == 5:
        size = min(max(draws.side(rng), math.ceil(side / _MAX_RESIZE)), side * _MAX_RESIZE)
        return F.interpolate(x, size, mode=rng.choice(("bilinear", "bicubic")), antialias=True)
    table = setting.tensor(draws.log_uniform(rng, 100, 2_000_000), draws.width(rng, 8, 512))
    ids = meta(torch.int64, draws.log_uniform(rng, 8, 32_768), draws.log_uniform(rng, 1, 200))
    return F.embedding_bag(ids, table, mode=rng.choice(("sum", "mean")))


def resample(rng: random.Random, setting: Setting) -> Any:
    """Draw what `sample` leaves out: a learned grid, which wants a gradient, a volume, and overlapping frames."""
    form, side, plain = rng.randrange(4), draws.side(rng), Setting(setting.precision, "nchw", setting.train)
    batch, channels = draws.batch(rng), draws.width(rng, 1, 256)
    if form == 0 and setting.train:
        frame = draws.width(rng, 4, 1024)
        return (
            plain.tensor(batch, frame * draws.width(rng, 4, 1000)).unfold(1, frame, frame // rng.choice((1, 2, 4))) * 2
        )
    size = (side, side) if form > 1 and setting.train else (min(side, 128),) * 3
    x = setting.tensor(batch if len(size) == 2 else max(1, batch // 16), channels, *size)
    points = size if rng.random() < 0.6 else (draws.log_uniform(rng, 16, 20_000), rng.choice((1, 4, 8)), 1)[: len(size)]
    return F.grid_sample(x, plain.tensor(len(x), *points, len(size)), align_corners=False)


def deformable(rng: random.Random, setting: Setting) -> Any:
    from torchvision.ops import deform_conv2d

    setting = Setting("fp16", setting.layout, setting.train) if setting.precision == "bf16" else setting  # No kernel.
    side, batch = max(draws.side(rng), 5), min(draws.batch(rng), 64)
    size, stride = draws.weighted(rng, {3: 16, 1: 1, 5: 1, 7: 1}), draws.weighted(rng, {1: 6, 2: 1})
    groups, offset_groups = draws.weighted(rng, {1: 12, 2: 1, 4: 1, 8: 1}), rng.choice((1, 1, 1, 2, 4, 8))
    c_in = draws.rounded(draws.width(rng, 16, min(1024, max(64, 16_000 // side))), max(groups, offset_groups))
    c_out = c_in if rng.random() < 0.65 else draws.rounded(draws.width(rng, 16, 1024), groups)
    batch = min(batch, max(1, 100_000_000 // (c_in * size**2 * side**2)))  # It stores every tap of every pixel.
    taps, pixels = offset_groups * size**2, [(side - 1) // stride + 1] * 2
    x, weight = setting.tensor(batch, c_in, side, side), setting.tensor(c_out, c_in // groups, size, size)
    bias = setting.tensor(c_out) if rng.random() < 0.5 else None
    mask = setting.tensor(batch, taps, *pixels) if rng.random() < 0.7 else None
    return deform_conv2d(x, setting.tensor(batch, 2 * taps, *pixels), weight, bias, stride, size // 2, mask=mask)


def weight_norm(rng: random.Random, setting: Setting) -> Any:
    shape, dim = (draws.width(rng, 8, 4096), draws.width(rng, 8, 4096), rng.choice((1, 1, 3, 7, 11, 16))), 0
    if rng.random() < 0.25:
        shape, dim = (draws.width(rng, 64, 2048), draws.width(rng, 8, 128), draws.width(rng, 8, 256)), 2
    scale = [size if at == dim else 1 for at, size in enumerate(shape)]
    return torch._weight_norm(meta(setting.tensor(1).dtype, *shape), setting.tensor(*scale), dim)


def experts(rng: random.Random, setting: Setting) -> Any:
    """Draw a grouped matmul, in bfloat16 as only that has a kernel. A training step adds the two other forms."""
    groups = rng.choice((4, 8, 8, 16, 32, 60, 64, 128, 256))
    k, n = (draws.rounded(draws.width(rng, 256, top), 64) for top in (16_384, 32_768))
    groups = max(2, min(groups, 5 * 10**8 // (k * n)))
    tokens = meta(torch.bfloat16, draws.rounded(draws.log_uniform(rng, 8, 65_536 / math.sqrt(k / 256)), 8), k)
    weights = meta(torch.bfloat16, groups, n, k).mT if rng.random() < 0.65 else meta(torch.bfloat16, groups, k, n)
    ends = meta(torch.int32, groups)
    if rng.random() < 0.2:
        return torch._grouped_mm(tokens.t(), meta(torch.bfloat16, len(tokens), n), ends)
    return torch._grouped_mm(tokens, weights, ends)
