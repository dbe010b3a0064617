"""Draws 8-bit matmuls, the operators that scale and round their operands, and fake quantisation."""

import random
from typing import Any

import torch
import torch.nn.functional as F

from ...graph.pytorch.eight_bits import QuantisedWeight
from . import draws
from .setting import Setting, meta


def _product_sizes(rng: random.Random) -> tuple[int, int, int]:
    """Draw the rows and the two widths of a linear layer, from a decoding step's to those of a long prompt."""
    rows = draws.width(rng, 1, 256) if rng.random() < 0.4 else draws.width(rng, 128, 32_768)
    if rng.random() < 0.45:  # A transformer's layers are small multiples of one width.
        base = draws.rounded(draws.log_uniform(rng, 384, 8192), rng.choice((64, 128, 256, 1024)))
        wide = draws.rounded(base * rng.choice((1, 1, 2, 8 / 3, 3, 3.5, 4, 4, 1 / 4, 1 / 8)), 128)
        return (rows, base, wide) if rng.random() < 0.65 else (rows, wide, base)
    widest = 260_000 if rng.random() < 0.08 else 32_768  # A vocabulary.
    return rows, draws.rounded(draws.width(rng, 64, 32_768), 16), draws.rounded(draws.width(rng, 64, widest), 16)


def matmul(rng: random.Random, setting: Setting) -> Any:
    m, k, n = _product_sizes(rng)
    if rng.random() < 0.45:  # Uncompiled, torchao first copies the transposed weight.
        weight = meta(torch.int8, n, k).t() if rng.random() < 0.5 else meta(torch.int8, k, n)
        return torch._int_mm(meta(torch.int8, m if m > 16 else m + 16, k), weight)
    left, right = meta(torch.float8_e4m3fn, m, k), meta(torch.float8_e4m3fn, n, k).t()
    shapes = ((m, 1), (1, n)) if rng.random() < 0.82 else ((), ())
    scale_a, scale_b = (meta(torch.float32, *shape) for shape in shapes)
    bias = meta(torch.bfloat16, n) if rng.random() < 0.45 else None
    return torch._scaled_mm(
        left, right, scale_a, scale_b, bias, None, torch.bfloat16, use_fast_accum=rng.random() < 0.8
    )


def linear(rng: random.Random, setting: Setting) -> Any:
    """Draw a whole layer, with the casts, reductions and products that scale its rows."""
    m, k, n = _product_sizes(rng)
    weight = QuantisedWeight(meta(rng.choice((torch.int8, torch.float8_e4m3fn)), n, k), meta(torch.float32, n, 1))
    batch = min(m, rng.choice((1, 1, 4, 16)))
    return F.linear(meta(torch.bfloat16, batch, m // batch, k), weight, rng.choice((meta(torch.bfloat16, n), None)))


def fake_quantisation(rng: random.Random, setting: Setting) -> Any:
    """Draw the rounding of an activation or a weight in quantisation-aware training, which runs in float32."""
    form = draws.weighted(rng, {"numbers": 2, "tensors": 3, "observed": 4, "learned": 1})
    by_channel, side = form != "numbers" and rng.random() < 0.45, draws.side(rng)
    shape: tuple[int, ...] = draws.batch(rng), draws.width(rng, 8, max(48, 20_000 // side)), side, side
    if by_channel or rng.random() < 0.2:
        shape = draws.width(rng, 8, 4096), *rng.choice(((1, 3, 3), (draws.width(rng, 8, 4096),)))
        shape += (rng.choice((1, 3)),) * 2 if len(shape) == 2 and rng.random() < 0.6 else ()
    elif rng.random() < 0.25:
        shape = shape[0], draws.width(rng, 8, 2048), draws.width(rng, 32, 4096)
    x, count = Setting("fp32", setting.layout, setting.train).tensor(*shape), shape[0] if by_channel else 1
    scale, zero, limits = meta(torch.float32, count), meta(torch.int32, count), (-128, 127)
    if form == "numbers":
        return torch.fake_quantize_per_tensor_affine(x, 0.05, 0, *limits)
    if form == "observed":
        on, extremes = meta(torch.int64, 1), (meta(torch.float32, count), meta(torch.float32, count))
        return torch.fused_moving_avg_obs_fake_quant(x, on, on, *extremes, scale, zero, 0.01, *limits, 0, by_channel)
    if form == "learned" and by_channel:
        return torch._fake_quantize_learnable_per_channel_affine(x, scale, torch.empty_like(scale), 0, *limits)
    if form == "learned":
        return torch._fake_quantize_learnable_per_tensor_affine(x, scale, torch.empty_like(scale), *limits)
    if by_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero, 0, *limits)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, *limits)
