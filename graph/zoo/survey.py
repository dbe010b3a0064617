"""Seeded batches of convolutions, matrix products and their gradients, for surveys of what the libraries pick.

A dataset stores a batch as its seed, so every draw here is frozen. To draw other shapes, add a generator.
"""

import math
import zlib
from collections.abc import Callable
from random import Random

from ..arguments import Conv
from ..op import Op
from ..operators.gradients import gradient_op
from ..tensor import Ints, TensorSpec
from .generated.draws import chance, weighted

BATCH_OPS = 1024
GRADIENT_KINDS = "conv_data_grad", "conv_filter_grad", "matmul_backward"
_MAX_BYTES = 420_000_000  # Of one tensor.
_MAX_MACS = 4e11
_BATCHES = {1: 10, 2: 4, 3: 1, 4: 6, 6: 2, 8: 9, 12: 3, 16: 10, 24: 4, 32: 11, 48: 4, 64: 8, 96: 3, 128: 5, 256: 2}
_SIDES: dict[int, float] = {7: 8, 8: 4, 10: 2, 12: 2, 14: 11, 16: 6, 20: 2, 24: 2, 28: 11, 32: 6, 40: 2, 48: 2, 56: 8}
_SIDES |= {64: 4, 80: 1, 4: 1, 5: 1, 6: 1, 9: 1, 18: 1, 36: 1, 96: 1, 112: 3, 128: 2, 160: 0.5, 224: 0.7, 256: 1}
_MULTIPLES = {1: 18, 2: 4, 4: 5, 8: 27, 16: 14, 32: 18, 64: 14}
_PRECISIONS = {("float32", True): 31, ("float32", False): 4, ("float16", False): 39, ("bfloat16", False): 26}
_CONV_FORMS = {"1x1": 31, "3x3": 35, "strided": 10, "other": 6, "stem": 3, "grouped": 5, "transposed": 3}
_CONV_FORMS |= {"1d": 4, "3d": 3}
_GRADIENT_FORMS = _CONV_FORMS | {"1x1": 22, "3x3": 24, "other": 8, "transposed": 5, "1d": 6, "3d": 5}
_CHANNELS = {"as drawn": 76, "depthwise": 12, "few in": 6, "few out": 6}


def batch_of(seed: str) -> list[Op]:
    """Draw the batch of a stored seed: a number, or a kind of gradient, a slash and a number."""
    kind, _, number = seed.rpartition("/")
    return gradient_batch(kind, int(number)) if kind else survey_batch(int(number))


def survey_batch(seed: int) -> list[Op]:
    """Draw one batch of operators, which share a form, a precision and a layout."""
    rng = Random(f"survey/{seed}")
    dtype, tf32 = weighted(rng, _PRECISIONS)
    draw: Callable[[], Op | None]
    if chance(rng, 0.7):
        form, nhwc = weighted(rng, _CONV_FORMS), chance(rng, 0.35 if dtype == "float32" else 0.62)
        draw = lambda: _random_conv(rng, form, dtype, nhwc, tf32)  # noqa: E731
    else:
        product, tf32 = _random_linear if chance(rng, 0.75) else _random_batched, tf32 and chance(rng, 0.45)
        draw = lambda: product(rng, dtype, tf32)  # noqa: E731
    return _filled(draw)


def gradient_batch(kind: str, seed: int) -> list[Op]:
    """Draw one batch of a kind in GRADIENT_KINDS. Each operator has its own form, precision and layout."""
    if kind not in GRADIENT_KINDS:
        raise ValueError(f"no survey covers {kind}")
    rng = Random(f"survey/{kind}/{seed}")
    if kind == "matmul_backward":
        return _filled(lambda: _random_product_gradient(rng))
    return _filled(lambda: _random_conv_gradient(rng, wanted=int(kind == "conv_filter_grad")))


def _filled(draw: Callable[[], Op | None]) -> list[Op]:
    ops: list[Op] = []
    while len(ops) < BATCH_OPS:
        if (op := draw()) and all(0 < tensor.numel * tensor.item_bytes <= _MAX_BYTES for tensor in _tensors(op)):
            ops.append(op)
    return ops


def checksum(ops: list[Op]) -> int:
    """Return a checksum of the shapes, which tells whether a seed still gives those that were surveyed."""
    return zlib.crc32(repr([tensor.shape for op in ops for tensor in _tensors(op)]).encode())


def _tensors(op: Op) -> tuple[TensorSpec, ...]:
    return *op.inputs, *op.outputs


def conv_op(
    x: TensorSpec, c_out: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, groups: int, transposed: bool
) -> Op:
    """Return the record of such a convolution, without a bias. The filter takes the input's memory order."""
    nhwc, c_in = x.strides != TensorSpec.dense(x.shape, x.dtype).strides, x.shape[1]
    channels = (c_in, c_out // groups) if transposed else (c_out, c_in // groups)
    weight = TensorSpec.dense((*channels, *kernel), x.dtype, nhwc)
    sides = [
        (side - 1) * s - 2 * p + d * (k - 1) + 1 if transposed else (side + 2 * p - d * (k - 1) - 1) // s + 1
        for side, k, s, p, d in zip(x.shape[2:], kernel, stride, padding, dilation, strict=True)
    ]
    shape = x.shape[0], c_out, *(max(side, 0) for side in sides)
    y = TensorSpec.dense(shape, x.dtype, x.suggests_channels_last or weight.suggests_channels_last)
    args = x, weight, None, stride, padding, dilation, transposed, (0,) * len(kernel), groups
    return Op("convolution.default", args, (y,))


def linear_op(rows: int, c_in: int, c_out: int, dtype: str, bias: bool) -> Op:
    """Return the record of such a linear layer."""
    operands = TensorSpec.dense((rows, c_in), dtype), TensorSpec((c_in, c_out), (1, c_in), dtype)
    outputs = (TensorSpec.dense((rows, c_out), dtype),)
    if bias:
        return Op("addmm.default", (TensorSpec.dense((c_out,), dtype), *operands, 1, 1), outputs)
    return Op("mm.default", operands, outputs)


def _log_uniform(rng: Random, low: float, high: float) -> int:
    return max(1, round(low * (high / low) ** rng.random()))


def _width(rng: Random, low: int, high: int) -> int:
    """Draw a width, mostly from the middle of the range, and as often round as odd."""
    value = _log_uniform(rng, low, high)
    if chance(rng, 0.6):
        value = math.isqrt(value * _log_uniform(rng, low, high))
    top_bit = 1 << value.bit_length() - 1
    if chance(rng, 0.25):
        return top_bit * rng.choice((2, 2, 2, 3)) // 2
    multiple = min(weighted(rng, _MULTIPLES), top_bit)
    return round(value / multiple) * multiple


def _batch(rng: Random) -> int:
    return _log_uniform(rng, 1, 320) if chance(rng, 0.15) else weighted(rng, _BATCHES)


def _side(rng: Random) -> int:
    return _log_uniform(rng, 2, 300) if chance(rng, 0.25) else weighted(rng, _SIDES)


def _random_conv(rng: Random, form: str, dtype: str, nhwc: bool, tf32: bool) -> Op | None:
    side = 1 if form == "1x1" and chance(rng, 0.08) else _side(rng)
    size: Ints = (side, _side(rng)) if chance(rng, 0.06) else (side, side)
    c_in = _width(rng, 12, min(3072, max(128, 48_000 // side)))
    c_out = c_in if chance(rng, 0.2) else _width(rng, max(4, c_in // 10), min(4096, c_in * 8))
    c_out = rng.choice((1, 2, 3, 3, 4, 12, 19, 21)) if chance(rng, 0.02) else c_out
    k, stride, dilation, groups = 1 if form == "1x1" else 3, 1, 1, 1
    if form == "strided":
        k, stride = weighted(rng, {3: 65, 1: 22, 2: 6, 4: 5, 5: 2}), 2
    elif form == "other":
        k = weighted(rng, {3: 8, 5: 5, 7: 4, 9: 1})
        dilation = rng.choice((2, 2, 3, 4, 6, 8, 12, 18, 24, 36)) if k == 3 and chance(rng, 0.6) else 1
    elif form == "stem":
        c_in, c_out = rng.choice((3, 3, 3, 3, 1, 4)), _width(rng, 8, 128)
        k, stride = rng.choice(((3, 2), (3, 2), (3, 1), (7, 2), (7, 4), (4, 4), (16, 16), (16, 8), (5, 2), (8, 8)))
        size = (_width(rng, 32, 800) if chance(rng, 0.7) else 224,) * 2
        c_out = _width(rng, 64, 1280) if k >= 8 else c_out
    elif form == "grouped":
        groups = rng.choice((2, 2, 3, 4, 4, 8, 16, 32, 32, 64)) if chance(rng, 0.7) else _log_uniform(rng, 2, 64)
        c_in = groups * _width(rng, 2, max(16, 1536 // groups))
        c_out = c_in if chance(rng, 0.7) else groups * max(1, c_out // groups)
        k, stride = weighted(rng, {3: 8, 1: 2, 5: 0.5}), weighted(rng, {1: 4, 2: 1})
    elif form == "transposed":
        k, stride = rng.choice(((2, 2), (2, 2), (4, 2), (4, 2), (4, 2), (3, 2), (3, 1), (4, 1), (8, 4)))
    elif form == "1d":
        size, k = (_width(rng, 16, 48_000),), rng.choice((1, 1, 1, 2, 3, 3, 3, 4, 5, 7, 7, 8, 10, 11, 15, 16))
        stride = rng.choice((2, 2, 4, 5, 8)) if k > 1 and chance(rng, 0.3) else 1
        dilation = rng.choice((2, 3, 4, 5, 8, 9, 16, 32)) if k > 1 and stride == 1 and chance(rng, 0.35) else 1
    elif form == "3d":
        size, k = (_width(rng, 1, 32), *size), weighted(rng, {3: 3, 1: 1})
        c_in, stride = 3 if chance(rng, 0.08) else c_in, weighted(rng, {1: 4, 2: 1})
    kernel = [k] * len(size)
    if form == "3d":
        kernel = rng.choice((kernel, [1, k, k], [k, 1, 1]))
    elif form == "other" and dilation == 1 and chance(rng, 0.5):
        kernel[rng.randrange(2)] = 1
    padded = chance(rng, 0.95) and k != stride
    padding = tuple(dilation * (extent - 1) // 2 * padded for extent in kernel)
    x = TensorSpec.dense((_batch(rng), c_in, *size), dtype, nhwc and len(size) > 1)
    transposed = form == "transposed" or (form == "1d" and 1 < stride <= k and chance(rng, 0.4))
    op = conv_op(x, c_out, tuple(kernel), (stride,) * len(size), padding, (dilation,) * len(size), groups, transposed)
    macs = (x if transposed else op.outputs[0]).numel * math.prod(Conv.of(op).weight.shape[1:])
    return op._replace(tf32=tf32) if macs <= _MAX_MACS else None


def _random_linear(rng: Random, dtype: str, tf32: bool) -> Op | None:
    tokens = weighted(rng, {"one": 2, "image": 4, "text": 4})
    rows = 1 if tokens == "one" else _side(rng) ** 2 + rng.randrange(2) if tokens == "image" else _width(rng, 16, 2048)
    rows *= _batch(rng) * (rng.choice((1, 1, 4, 16)) if tokens == "one" else 1)
    top = 16384 if chance(rng, 0.3) else 4096
    c_in, c_out = _width(rng, 16, top), _width(rng, 8, top * (4 if chance(rng, 0.1) else 1))
    if chance(rng, 0.35):
        base = 32 * max(1, _width(rng, 48, 3072) // 32)  # A transformer's layers are small multiples of one width.
        c_in, c_out = (base * ratio for ratio in rng.choice(((1, 1), (1, 2), (1, 3), (1, 4), (4, 1), (2, 1), (3, 1))))
    elif tokens == "one" and chance(rng, 0.2):
        c_out = rng.choice((1, 2, 10, 100, 1000, 1000))
    op = linear_op(rows, c_in, c_out, dtype, chance(rng, 0.7))
    return op._replace(tf32=tf32) if rows * c_in * c_out <= 4 * _MAX_MACS else None


def _random_batched(rng: Random, dtype: str, tf32: bool) -> Op | None:
    """Draw a batched matmul, mostly one of the two products of attention."""
    count = _batch(rng) * rng.choice((1, 2, 3, 4, 6, 8, 12, 16, 32, 64))
    tokens = _side(rng) ** 2 + rng.randrange(2) if chance(rng, 0.5) else _width(rng, 8, 2048)
    keys = tokens if chance(rng, 0.75) else _width(rng, 8, 1024)
    depth = rng.choice((16, 24, 32, 32, 48, 64, 64, 64, 80, 96, 128)) if chance(rng, 0.7) else _width(rng, 8, 768)
    m, n, k = rng.choice(((tokens, keys, depth), (tokens, depth, keys), (depth, _width(rng, 8, 1024), tokens)))

    def matrices(height: int, width: int, transposed: bool) -> TensorSpec:
        return TensorSpec((count, height, width), (height * width, *((1, height) if transposed else (width, 1))), dtype)

    operands = matrices(m, k, chance(rng, 0.12)), matrices(k, n, chance(rng, 0.35))
    return Op("bmm.default", operands, (matrices(m, n, False),), tf32) if count * m * n * k <= _MAX_MACS else None


def _random_conv_gradient(rng: Random, wanted: int) -> Op | None:
    dtype, tf32 = weighted(rng, _PRECISIONS)
    form, nhwc = weighted(rng, _GRADIENT_FORMS), chance(rng, 0.35 if dtype == "float32" else 0.55)
    if not (op := _random_conv(rng, form, dtype, nhwc, tf32)):
        return None
    op = _with_other_channels(rng, Conv.of(op))._replace(tf32=tf32)
    return gradient_op(op, op.outputs[0], [wanted], [op.inputs[wanted]])


def _random_product_gradient(rng: Random) -> Op | None:
    """Draw one of the two products in the backward pass of a linear layer or a batched matmul."""
    dtype, tf32 = weighted(rng, _PRECISIONS)
    product = _random_linear if chance(rng, 0.8) else _random_batched
    if not (op := product(rng, dtype, tf32 and chance(rng, 0.45))):
        return None
    (*_, a, b), grad, batched = op.inputs, op.outputs[0], op.base_name == "bmm"
    for_b = (_transposed(a), grad) if batched else (_transposed(grad), a)  # A weight's is computed in its own order.
    left, right = (grad, _transposed(b)) if chance(rng, 0.5) else for_b
    result = TensorSpec.dense((*left.shape[:-1], right.shape[-1]), dtype)
    return Op("bmm.default" if batched else "mm.default", (left, right), (result,), op.tf32, backward=True)


def _transposed(matrix: TensorSpec) -> TensorSpec:
    shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (matrix.shape, matrix.strides))
    return TensorSpec(shape, strides, matrix.dtype)


def _with_other_channels(rng: Random, conv: Conv) -> Op:
    x, weight, groups = conv.input, conv.weight, conv.groups
    c_in, c_out = x.shape[1], weight.shape[1] * groups if conv.transposed else weight.shape[0]
    channels, nhwc = weighted(rng, _CHANNELS), not x.is_contiguous
    if channels == "depthwise":
        groups, c_out = c_in, c_in * weighted(rng, {1: 9, 2: 1})
    elif channels == "few in":
        groups, c_in = 1, _log_uniform(rng, 1, 32)
    elif channels == "few out":
        groups, c_out = 1, _log_uniform(rng, 1, 32)
    x = TensorSpec.dense((x.shape[0], c_in, *x.shape[2:]), x.dtype, nhwc)
    return conv_op(x, c_out, weight.shape[2:], conv.stride, conv.padding, conv.dilation, groups, conv.transposed)
