"""Draws calls of numerical routines: FFTs, complex arithmetic, factorisations, solves and distances."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fft, linalg

from . import draws
from .setting import Setting, meta

_ON_ONE_SPECTRUM: tuple[Callable[[Tensor], Tensor], ...] = (
    *(torch.abs, torch.abs, torch.angle, torch.exp, torch.sgn, torch.conj_physical, torch.zeros_like),
    lambda z: z * 0.5,
    lambda z: z.conj() * z,
    lambda z: z.abs() * z,
    lambda z: z.real.square() + z.imag.square(),
    lambda z: z.transpose(1, -1).contiguous(),
    lambda z: z.sum(1),
    lambda z: z.roll(z.shape[-1] // 2, -1),
    lambda z: torch.cat([z, z], -1),
    lambda z: torch.polar(z.abs(), z.angle()),
    lambda z: torch.complex(z.real.contiguous(), z.imag.contiguous()),
    lambda z: z.real.contiguous().to(z.dtype),
    lambda z: torch.zeros_like(z)[..., : z.shape[-1] // 2].copy_(z[..., : z.shape[-1] // 2].contiguous()),
)


def _real(setting: Setting, *shape: int) -> Tensor:
    """Return a float32 tensor. These routines lack 16-bit kernels, or have them for few sizes."""
    return Setting("fp32", setting.layout, setting.train).tensor(*shape)


def _complex(setting: Setting, *shape: int) -> Tensor:
    return torch.view_as_complex(Setting("fp32", "nchw", setting.train).tensor(*shape, 2))


def _signal_length(rng: random.Random, low: int, high: int) -> int:
    """Draw a power of two, a product of small primes, or any number. cuFFT runs each by another algorithm."""
    length = draws.log_uniform(rng, low, high)
    odd = draws.weighted(rng, {1: 9, rng.choice((3, 3, 5, 5, 7, 7, 9, 15, 25, 49)): 6, length: 5})
    return odd << max(0, round(math.log2(length / odd)))


def transform(rng: random.Random, setting: Setting) -> Any:
    rank = draws.weighted(rng, {1: 5, 2: 4, 3: 1.5})
    high = {1: 2048 if rng.random() < 0.6 else 200_000, 2: 600, 3: 128}[rank]
    sizes = [_signal_length(rng, {1: 24, 2: 7, 3: 8}[rank], high) for _ in range(rank)]
    sizes = sizes[:1] * rank if rng.random() < 0.7 else sizes
    signals = draws.log_uniform(rng, 1, max(1, 60_000_000 // math.prod(sizes)))
    batch = min(draws.batch(rng), signals)
    channels, last = signals // batch, rng.random() < 0.3  # Tokens and some images have their channels last.
    dims, function = range(2 - last, 2 - last + rank), rng.choice((fft.rfftn, fft.rfftn, fft.irfftn, fft.irfftn, None))
    stored = [*sizes[:-1], sizes[-1] // 2 + 1] if function is fft.irfftn else sizes
    shape = (batch, *stored, channels) if last else (batch, channels, *stored)
    x = (_real if function is fft.rfftn else _complex)(setting, *shape)
    function = function or rng.choice((fft.fftn, fft.ifftn))
    return function(x, sizes, tuple(dims), rng.choice(("backward", "backward", "ortho")))


def complex_arithmetic(rng: random.Random, setting: Setting) -> Any:
    batch, channels = draws.batch(rng), draws.width(rng, 8, 256)
    modes = rng.choice(((draws.width(rng, 8, 1024),), (draws.width(rng, 4, 128), draws.width(rng, 4, 64))))
    z, form = _complex(setting, batch, channels, *modes), rng.random()
    if form < 0.3:  # A neural operator mixes the channels of each low mode.
        low = z[..., : modes[-1] // 2]
        weight = _complex(setting, channels, rng.choice((channels, draws.width(rng, 8, 256))), *low.shape[2:])
        return torch.einsum("bi...,io...->bo...", low, weight)
    if form < 0.38:
        return z.movedim(1, -1) @ _complex(setting, channels, draws.width(rng, 8, 1024))
    z = z.transpose(1, -1) if rng.random() < 0.25 else z
    if form < 0.6:
        other = rng.choice((_complex, _complex, _real))(setting, *z.shape[rng.randrange(3) :])
        return rng.choice((torch.mul, torch.mul, torch.mul, torch.add, torch.sub, torch.div))(z, other)
    return rng.choice(_ON_ONE_SPECTRUM)(z)


def linear_algebra(rng: random.Random, setting: Setting) -> Any:
    side = draws.width(rng, 2, 64) if rng.random() < 0.45 else draws.width(rng, 32, 2048)
    batch = (draws.log_uniform(rng, 1, max(2, min(8192, 4_000_000 // side**2))),) if rng.random() < 0.7 else ()
    columns = rng.choice((1, side, draws.width(rng, 2, 1000), draws.width(rng, 2, 1000 if batch else 8192)))
    a, b = _real(setting, *batch, side, side), _real(setting, *batch, side, columns)
    if rng.random() < 0.12:
        a, b = a.double(), b.double()
    factor = a.mT if rng.random() < 0.8 else a  # A factorisation stores its result by columns.
    calls: dict[Callable[[], Any], float] = {
        lambda: linalg.cholesky_ex(a).L: 4,
        lambda: linalg.solve_triangular(factor, b, upper=rng.random() < 0.3): 5,
        lambda: torch.cholesky_solve(b, factor): 2,
        lambda: linalg.solve_ex(a, b).result: 3,
        lambda: linalg.inv_ex(a).inverse: 2,
        lambda: rng.choice((linalg.lu_factor_ex, linalg.slogdet, linalg.det, torch.cholesky_inverse))(a): 3,
        lambda: linalg.lu_solve(factor, meta(torch.int32, *batch, side), b): 1,
        lambda: linalg.qr(rng.choice((a, b.mT))): 2,
        lambda: rng.choice((linalg.eigh, linalg.eigh, linalg.eigvalsh))(a): 2.5,
        lambda: linalg.svd(rng.choice((a, b)), full_matrices=False) if rng.random() < 0.7 else linalg.svdvals(a): 2.5,
    }
    return draws.weighted(rng, calls)()


def distances(rng: random.Random, setting: Setting) -> Any:
    """Draw distances between all pairs of points. With more than 25 points, a Euclidean `cdist` is a matmul."""
    features = rng.choice((2, 3, draws.width(rng, 4, 1024), draws.width(rng, 4, 1024)))
    most = math.isqrt(100_000_000 // features)  # The gradient keeps every difference.
    count, order = draws.width(rng, 4, most), rng.choice((1.0, 2.0, 2.0))
    if rng.random() < 0.25:
        return F.pdist(_real(setting, count, features), order)
    others = count if rng.random() < 0.5 else draws.width(rng, 4, most)
    batch = min(draws.batch(rng), max(1, most**2 // (count * others)))
    left, right = (_real(setting, batch, size, features) for size in (count, others))
    return torch.cdist(left, right, order, "donot_use_mm_for_euclid_dist")
