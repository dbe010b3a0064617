"""Turns an `Op` into named numbers that hold on any GPU, by one formula for each kind. A multiply-add is 2 FLOPs."""

import math
import zlib
from collections.abc import Callable

from ..errors import TilewaveError, first_line
from ..graph.arguments import BatchNorm, Cat, GroupNorm, LayerNorm
from ..graph.kinds import ELEMENTWISE_COST, KINDS, SCANS, UNKNOWN
from ..graph.op import Op
from ..graph.operators.gradients import forward_of
from ..graph.operators.reductions import reduced_dims
from ..graph.tensor import TensorSpec
from . import gemm, grids, irregular, numerical, training
from .access import Row, alignment, coalesced, describe_tensor, describe_walk
from .algorithms import by_algorithm
from .fused import fused
from .recurrent import recurrent
from .unmodelled import unmodelled

_SHAPE_ONLY = frozenset("zeros_like ones_like full_like new_zeros new_ones new_full fill zero".split())
_SHAPE_ONLY |= {"bernoulli", "uniform", "normal", "rand_like", "randn_like"}


def unread_input(op: Op) -> int | None:
    """Return which of a gradient's inputs only gives it a shape, if one does."""
    if not op.backward:
        return None
    return 1 if op.is_gradient and "avg_pool" in op.name else op.traits.unread_input


def read_tensors(op: Op) -> tuple[TensorSpec, ...]:
    """Return the inputs whose values an operator reads."""
    if unread := unread_input(op):
        return op.inputs[:unread] + op.inputs[unread + 1 :]
    return () if op.base_name in _SHAPE_ONLY else op.inputs[op.base_name == "copy" :]


def variant_of(base_name: str) -> int:
    """Return an operator's name as a number that no new operator will shift."""
    return zlib.crc32(base_name.encode()) % 65521


def describe(op: Op) -> Row:
    """Return an operator's features: those that all operators have, and those of its kind's formula."""
    output, inputs = op.outputs[0], read_tensors(op)
    out_bytes = sum(tensor.nbytes for tensor in op.outputs)
    in_bytes = sum(tensor.nbytes for tensor in inputs)
    row: Row = {
        "variant": variant_of(op.base_name),
        "item_bytes": output.item_bytes,
        "bfloat16": output.dtype == "bfloat16",
        "tf32": op.tf32,
        "in_place": op.in_place,
        "elements": output.numel,
        "in_bytes": min(in_bytes, 2 * out_bytes) if op.traits.samples_input else in_bytes,
        "out_bytes": out_bytes,
        "flops": 0,
        "steps": 1,  # Work that cannot run side by side, in launches' worth.
    }
    try:
        return row | FORMULAS[op.kind](op)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise TilewaveError(f"the arguments of {op} do not fit {op.name}: {first_line(error)}") from error


def _copy(op: Op) -> Row:
    inputs = read_tensors(op)
    dtypes = [tensor.dtype for tensor in (op.outputs[0], *inputs)]
    return describe_walk(op.outputs[0], inputs) | {
        "in_item_bytes": max((tensor.item_bytes for tensor in inputs), default=0),
        "complex": any("complex" in dtype for dtype in dtypes),
        "float64": "float64" in dtypes,
        "float8": any("float8" in dtype for dtype in dtypes),  # Its casts are computed, bit by bit.
    }


def _elementwise(op: Op) -> Row:
    cost = ELEMENTWISE_COST.get(op.base_name, 2)
    if op.base_name == "pow":  # A few exponents have kernels of their own.
        _, exponent, *_ = op.args
        cost = 0 if exponent in (2, 3) else 1 if exponent in (0.5, -0.5, -1, -2) else 4
    return _copy(op) | {"cost": cost, "approximate": "tanh" in op.args, "flops": op.outputs[0].numel * (1 + 4 * cost)}


def _batch_norm(op: Op) -> Row:
    norm = BatchNorm.of(op)
    source, channels = norm.input, norm.input.shape[1]
    row = describe_tensor("x", source) | grids.batch_statistics(*_around(source, 1))
    return row | {
        "parameter_bytes": norm.weight.item_bytes if norm.weight else 0,
        "training": norm.training,
        "flops": 4 * source.numel,
        "rows": channels,  # In training, the NCHW kernels give each channel one block.
        "row_bytes": source.nbytes / channels,
        "x_rows": source.numel // channels,
    }


def _rows(source: TensorSpec, width: int) -> Row:
    row = {"rows": source.numel // max(width, 1), "width": width, "width_align": alignment(width)}
    return describe_tensor("x", source) | row | {"flops": 8 * source.numel}


def _block_rows(source: TensorSpec, width: int) -> Row:
    return _rows(source, width) | grids.block_each(source.numel // max(width, 1), width)


def _around(source: TensorSpec, dim: int) -> tuple[int, int, int]:
    """Return the product of the sizes before a dimension, its own size, and the product of those after it."""
    shape = source.shape or (1,)
    dim %= len(shape)
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def _layer_norm(op: Op) -> Row:
    norm = LayerNorm.of(op)
    walk = describe_walk(TensorSpec.dense(norm.input.shape, norm.input.dtype), [norm.input])  # It makes a copy first.
    return _block_rows(norm.input, math.prod(norm.normalized_shape)) | walk | {"parameters": len(op.inputs) - 1}


def _group_norm(op: Op) -> Row:
    norm = GroupNorm.of(op)
    row = _block_rows(norm.input, norm.C // norm.group * norm.HxW)
    return row | {"groups": norm.group, "parameters": len(op.inputs) - 1}


def _softmax(op: Op) -> Row:
    source, dim, *_ = op.args
    outer, width, inner = _around(source, dim)
    return _rows(source, width) | {"outer": outer, "inner": inner} | grids.softmax(outer, width, inner)


def _resized(op: Op) -> Row:
    source, output = op.inputs[0], op.outputs[0]
    return describe_tensor("x", source) | describe_tensor("y", output) | {"growth": output.numel / max(source.numel, 1)}


def _upsample(op: Op) -> Row:
    # Most interpolating kernels give each thread one pixel, for which it walks through every image and channel.
    row, (source, *_) = _resized(op), op.args
    nhwc_kernel = op.base_name == "upsample_bilinear2d" and source.suggests_channels_last and source.shape[1] >= 16
    walks_planes = "nearest" not in op.name and not nhwc_kernel
    by_plane = walks_planes and row["growth"] != 1
    serial = max(row["x_planes"], 1) if walks_planes else 1
    row |= grids.thread_each(op.outputs[0].numel / serial, serial)
    return row | {"by_plane": by_plane, "steps": 1 + by_plane * row["x_planes"] / 16}


def _pool(op: Op) -> Row:
    row, rank = _resized(op), 3 if "3d" in op.name else 2
    if "adaptive" in op.name:
        window, padding = math.ceil(1 / row["growth"]), 0
    else:
        _, kernel_size, _, paddings, *_ = op.args
        window, padding = math.prod((kernel_size * rank)[:rank]), max(paddings, default=0)
    row |= grids.pool(op, window)
    return row | {"window": window, "padding": padding, "flops": 8 * window * op.outputs[0].numel}


def _reduce(op: Op) -> Row:
    (source, *_), output, reduced = op.args, op.outputs[0], reduced_dims(op)
    kept = tuple(0 if dim in reduced else stride for dim, stride in enumerate(source.strides))
    loops = coalesced(source.shape, [source.strides, kept])
    inner_length, (inner_stride, inner_kept) = loops[0]
    width = max(source.numel // output.numel, 1)
    row = _rows(source, width) | grids.reduction(output.numel, width, loops)
    return row | {
        "loops": len(loops),
        "reduces_inner": inner_kept == 0,
        "inner_length": inner_length,
        "inner_stride": inner_stride,
        "inner_align": alignment(inner_length),
        "in_item_bytes": source.item_bytes,
        "flops": source.numel,
    }


def _cat(op: Op) -> Row:
    cat, output = Cat.of(op), op.outputs[0]
    parts = [part for part in cat.tensors if part.numel] or [output]
    nhwc = output.suggests_channels_last
    runs = output.numel // max(output.shape[cat.dim] * output.strides[cat.dim], 1) or 1  # From each part.
    sizes = [part.nbytes for part in parts]
    packed = [part.is_channels_last if nhwc else part.is_contiguous for part in parts]
    along = 1 if nhwc else -1  # Neighbouring threads write along this dimension.
    read_strides = [part.strides[along] * part.item_bytes for part in parts if part.shape and part.shape[along] > 1]
    return describe_tensor("y", output) | {
        "parts": len(parts),
        "dim": cat.dim % len(output.shape),
        "runs": runs,
        "shortest_run_bytes": min(sizes) / runs,
        "longest_run_bytes": max(sizes) / runs,
        "run_align": alignment(*(size // runs for size in sizes), *(part.offset_bytes for part in parts)),
        "start_align": alignment(16, *(part.offset_bytes for part in parts)),
        "largest_bytes": max(sizes),
        "imbalance": max(sizes) * len(parts) / sum(sizes),  # Each part gets the grid of the largest.
        "packed_share": sum(size for size, yes in zip(sizes, packed, strict=True) if yes) / sum(sizes),
        "mixed_orders": len({part.suggests_channels_last for part in parts}) > 1,
        "casts": any(part.dtype != output.dtype for part in parts),
        "all_packed": all(packed),  # One other part, however small, gives all a kernel that is five times as slow.
        "read_stride_bytes": max(read_strides, default=0),
    }


def _rearrange(op: Op) -> Row:
    numbers = next((arg for arg in op.args if type(arg) is tuple), ())
    row = _resized(op) | grids.rearrangement(op)
    return row | {"arguments": len(numbers), "largest_argument": max(map(abs, numbers), default=0)}


def _index(op: Op) -> Row:
    (source, selector, *_), indices = op.args, op.inputs[-1]  # The selector is a dimension, or holds the indices.
    dim = selector if type(selector) is int else len(selector) - 1 if op.base_name == "index" else 0
    outer, length, inner = _around(source, dim)
    grid = grids.scan(outer, length, inner) if op.base_name in SCANS else grids.thread_each(op.outputs[0].numel)
    # Whole rows are copied with wide loads only if the indices are packed. Others cost a copy, or a slower kernel.
    strided = op.base_name in ("embedding", "index_select") and not indices.is_contiguous
    row = _resized(op) | grid
    return row | {
        "indices": indices.numel,
        "index_tensors": len(op.inputs) - 1,
        "inner": inner,
        "inner_align": alignment(inner * source.item_bytes),
        "index_rank": len(indices.shape),
        "index_gaps": indices.span * indices.item_bytes / max(indices.nbytes, 1),
        "strided_indices": strided,
        "steps": 1 + strided,
        "length": length,
        "table_bytes": source.nbytes,
        "scan": op.base_name in SCANS,
    }


def _gradient(op: Op) -> Row:
    forward = forward_of(op)
    return training.gradient(op, FORMULAS[forward.kind](forward))


FORMULAS: dict[str, Callable[[Op], Row]] = {
    "conv": gemm.conv,
    "matmul": gemm.matmul,
    "attention": gemm.attention,
    "recurrent": recurrent,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "softmax": _softmax,
    "pool": _pool,
    "elementwise": _elementwise,
    "reduce": _reduce,
    "copy": _copy,
    "cat": _cat,
    "rearrange": _rearrange,
    "upsample": _upsample,
    "index": _index,
    "scatter": training.scatter,
    "random": _copy,
    "optimizer": training.optimizer,
    "sort": irregular.sort,
    "select": irregular.select,
    "sample": irregular.sample,
    "weight_norm": irregular.weight_norm,
    "grouped_matmul": irregular.grouped_matmul,
    "fused": fused,
    "matmul_8bit": gemm.matmul_8bit,
    "deform_conv": gemm.deform_conv,
    "fft": numerical.fft,
    "linalg": numerical.linalg,
    "distance": numerical.distance,
    "sample_backward": irregular.sample_backward,
    "ctc": training.ctc,
    "fake_quant": training.fake_quant,
    **dict.fromkeys(("cudnn_forward", "cudnn_backward_data", "cudnn_backward_filter"), by_algorithm),
    **{kind.name: _gradient for kind in KINDS.values() if kind.gradient_of},
    UNKNOWN: unmodelled,
}
