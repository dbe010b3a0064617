"""Describes operators whose work follows their operands' values: sorting, selecting, sampling and experts."""

import math

from ..graph.arguments import TopK
from ..graph.op import Op
from ..graph.operators.sampling import grid_taps
from . import grids
from .access import Row, alignment, describe_tensor

_DIM_ARGUMENT = {"topk.default": 2, "topk.values": 2, "sort.stable": 2, "sort.values_stable": 2}  # Else it is second.


def sort(op: Op) -> Row:
    # The kernels change with the length of a row: one warp, one block, or passes of a radix sort.
    source, *_ = op.args
    shape, strides = source.shape or (1,), source.strides or (1,)
    dim = op.args[_DIM_ARGUMENT.get(op.name, 1)] % len(shape)
    width, kept = shape[dim], (op.outputs[0].shape or (1,))[dim]
    ordered = kept if op.base_name == "sort" or TopK.of(op).sorted else 1
    rows = source.numel // max(width, 1)
    return {
        "rows": rows,
        "width": width,
        "kept": kept,
        "ordered": ordered,
        "padding": 2 ** math.ceil(math.log2(ordered)) / ordered,
        "stride": strides[dim],
        "dense": source.is_dense,
        "flops": 64 * (source.numel + rows * ordered * math.log2(ordered)),
        "steps": 2 + 4 * (width > 4096),
    }


def select(op: Op) -> Row:
    source, *_ = op.args
    boxes = source.shape[0] if op.base_name.endswith("nms") else 0
    return {
        "candidates": boxes or source.numel,
        "rank": len(source.shape),
        "in_item_bytes": source.item_bytes,
        "flops": 16 * boxes**2 or 32 * source.numel,
        "steps": 8 + boxes / 32,  # One block walks through all boxes in turn.
    }


def sample(op: Op) -> Row:
    source, output, name = op.inputs[0], op.outputs[0], op.base_name
    taps: float  # How many values are read for each of the result's.
    if name.startswith("grid_sampler"):
        _, grid, interpolation_mode, *_ = op.args
        taps, points = grid_taps(grid, interpolation_mode), grid.numel // grid.shape[-1]
    elif name.endswith("roi_align"):
        *_, sampling_ratio, _aligned = op.args
        taps, points = 4 * (sampling_ratio if sampling_ratio > 0 else 2) ** 2, output.numel
    elif name.startswith("_embedding_bag"):
        _, indices, *_ = op.args
        taps, points = indices.numel / output.shape[0], output.numel
    else:
        spans = (max(1, old / new) for old, new in zip(source.shape[2:], output.shape[2:], strict=True))
        taps, points = math.prod(spans) * (16 if "bicubic" in name else 4), math.prod(output.shape[2:])
    serial = output.numel / points * taps  # The reads of one thread.
    row = describe_tensor("x", source) | grids.thread_each(points, serial)
    return row | {
        "taps": taps,
        "points": points,
        "serial": serial,
        "in_bytes": min(source.nbytes, taps * output.nbytes),
        "flops": 16 * taps * output.numel,
        "steps": 1 + serial / 64,
    }


def weight_norm(op: Op) -> Row:
    weight, *_, dim = op.args  # Or its gradient, which has the same shape.
    rows = weight.shape[dim]
    width = weight.numel // rows
    return {"rows": rows, "width": width, "last": dim != 0, "steps": 1 + width / (256 if dim else 4096)}


def grouped_matmul(op: Op) -> Row:
    # The groups are taken to be of one size. A 2-D operand is the one that is split among them.
    left, right, group_ends, *_ = op.args
    (m, k), n = left.shape[-2:], right.shape[-1]
    ranks = len(left.shape), len(right.shape)
    groups = left.shape[0] if ranks == (3, 3) else group_ends.numel
    m, n, k = (size / groups if ranks == split else size for size, split in ((m, (2, 3)), (n, (3, 2)), (k, (2, 2))))
    tiles = groups * math.ceil(m / 128) * math.ceil(n / 128)
    return {
        "groups": groups,
        "m": m,
        "n": n,
        "k": k,
        "n_align": alignment(math.ceil(n)),
        "k_align": alignment(math.ceil(k)),
        "left_by_rows": left.strides[-1] == 1,
        "right_by_rows": right.strides[-1] == 1,
        "splits_k": ranks == (2, 2),
        "rows": tiles,
        "tile_fill": groups * m * n / (tiles * 128**2),
        "flops": 2 * groups * m * n * k,
        "steps": 2,
    }


def sample_backward(op: Op) -> Row:
    """Describe a gradient that adds each element of the result's to the places from which it was sampled."""
    grad, target, name = op.inputs[0], op.outputs[0], op.base_name
    taps: float  # How many places that are.
    wants_input = True
    if name.startswith("grid_sampler"):
        _, _, grid, interpolation_mode, *_, (wants_input, _) = op.args
        taps, points = grid_taps(grid, interpolation_mode), grid.numel // grid.shape[-1]
    elif name.endswith("roi_align_backward"):
        *_, sampling_ratio, _aligned = op.args
        taps, points = 4 * (sampling_ratio if sampling_ratio > 0 else 2) ** 2, grad.numel
    elif name == "_embedding_bag_backward":  # It sorts the indices, and sums each run of equal ones.
        _, indices, *_ = op.args
        taps, points = indices.numel / max(grad.shape[0], 1), indices.numel
    elif name == "unfold_backward":
        taps, points = 1, target.numel
    else:
        taps, points = max(target.numel / max(grad.numel, 1), 1) * 4, math.prod(grad.shape[2:])
    serial = grad.numel / max(points, 1) * taps  # The additions of one thread.
    tensors = describe_tensor("g", grad) | describe_tensor("y", target)
    row = tensors | grids.thread_each(points, serial)
    return row | {
        "taps": taps,
        "points": points,
        "serial": serial,
        "additions": taps * grad.numel,
        "collisions": taps * grad.numel / max(target.numel, 1),
        "wants_input": wants_input,
        "in_bytes": sum(min(tensor.nbytes, taps * grad.nbytes) for tensor in op.inputs),
        "flops": 16 * taps * grad.numel,
        "steps": 2 + serial / 64,
    }
