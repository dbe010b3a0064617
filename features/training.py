"""Describes the operators that only training runs. A gradient starts from the features of its forward operator."""

import math

from ..graph.arguments import Conv, OptimizerStep
from ..graph.op import Op
from ..graph.operators.optimizers import OPTIMIZERS, optimizer_of
from ..graph.operators.writes import accumulates, written_elements
from ..graph.tensor import TensorSpec
from . import grids
from .access import Row, alignment, describe_tensor, describe_walk
from .gemm import gemm_sizes

_CHUNK_ELEMENTS = 65536  # An optimiser's kernels give each block this much of one tensor,
_CHUNKS_A_LAUNCH, _TENSORS_A_LAUNCH = 320, 64  # and take this many.
_REDUCTIONS = "sum", "mean", "amax", "amin", "prod"


def gradient(op: Op, forward: Row) -> Row:
    """Add a gradient's own features to those of its forward operator."""
    grad, wanted, *_ = op.args
    source = op.inputs[1]
    row = forward | describe_tensor("g", grad)
    row |= {
        "same_order": grad.suggests_channels_last == source.suggests_channels_last,
        "g_broadcast": grad.nbytes < grad.numel * grad.item_bytes,
        "wants_input": 0 in wanted,
        "wanted": len(wanted),
    }
    if op.traits.gradient_of == "conv":
        return row | _convolution(op, grad, row)
    walk = describe_walk(TensorSpec.dense(grad.shape, grad.dtype, source.suggests_channels_last), [grad])
    row |= {f"g_{name}": walk[name] for name in ("loops", "flat", "inner_length", "inner_stride_bytes", "gaps")}
    if "flops" in row:
        row["flops"] *= 2.5
    if op.kind == "upsample_grad":  # Threads add to the same input pixel in turn.
        row["steps"] = row["steps"] + math.sqrt(row["growth"]) * ("nearest" not in op.name)
    return row


def _convolution(op: Op, y: TensorSpec, row: Row) -> Row:
    """Describe a convolution's gradient, whose product has the forward one's three sizes in other roles."""
    conv = Conv.of(op)
    x, groups = conv.input, conv.groups
    c_in, c_out, taps = x.shape[1] // groups, y.shape[1] // groups, int(row["taps"])
    if op.kind == "conv_data_grad":
        pixels = int(row["pixels_in"])
        sizes = gemm_sizes(groups, x.shape[0] * pixels, c_in, c_out * taps, pixels) | {"k_run": c_out}
    else:
        c_in, c_out, pixels = (c_out, c_in, x.numel) if conv.transposed else (c_in, c_out, y.numel)
        pixels //= max(c_out * groups, 1)
        sizes = gemm_sizes(groups, c_out, c_in * taps, pixels, c_out) | {"k_run": pixels}
    pixels_out = math.prod(y.shape[2:])
    return sizes | {
        "flops": row["flops"],
        "c_out_per_group": y.shape[1] // groups,
        "group_out_align": alignment(y.shape[1] // groups),
        "c_out_fill_64": y.shape[1] / max(-(-y.shape[1] // 64) * 64, 1),
        "pixel_in_align": alignment(int(row["pixels_in"]) * x.item_bytes),
        "all_pixels": x.shape[0] * pixels_out,
        "filter_elements": conv.weight.numel,
        "x_bytes": x.nbytes,
        "g_bytes": y.nbytes,
    }


def optimizer(op: Op) -> Row:
    step, work = OptimizerStep.of(op), OPTIMIZERS[optimizer_of(op)]
    flat, sizes = step.flat, step.sizes
    chunks = sum(-(-size // _CHUNK_ELEMENTS) for size in sizes)
    launches = math.ceil(max(chunks / _CHUNKS_A_LAUNCH, len(sizes) / _TENSORS_A_LAUNCH))
    return {
        "in_bytes": work.reads * flat.nbytes,
        "out_bytes": work.writes * flat.nbytes,
        "flops": work.reads * flat.numel,
        "steps": 3 * work.passes * launches,
        "tensors": len(sizes),
        "chunks": chunks,
        "chunks_a_launch": chunks / launches,
        "chunk_fill": flat.numel / (chunks * _CHUNK_ELEMENTS),
        "largest": max(sizes),
        "size_align": alignment(*sizes),
    }


def scatter(op: Op) -> Row:
    target, values = op.inputs[0], op.inputs[-1]
    indices = next((tensor for tensor in op.inputs[1:] if "float" not in tensor.dtype), values)
    if indices.dtype == "bool":  # A mask may select everything.
        values = target
    written = written_elements(op)
    if op.base_name in ("index_fill", "masked_scatter"):
        values = TensorSpec.dense((written,), target.dtype)
    moved = 2 * values.nbytes + indices.nbytes
    in_bytes = moved if op.in_place else moved + target.nbytes * (not op.name.startswith("nll_loss"))
    collisions = values.numel / max(target.numel, 1)
    # An `index_put` that accumulates sorts its indices, and one warp adds up each run of equal ones.
    sorts = op.base_name == "index_put" and accumulates(op)
    grid = grids.thread_each(min(written, target.numel), max(collisions, 1)) if sorts else grids.thread_each(written)
    row = describe_tensor("x", target) | grid
    return row | {
        "in_bytes": in_bytes,
        "out_bytes": values.nbytes if op.in_place else op.outputs[0].nbytes,
        "indices": indices.numel,
        "values": values.numel,
        "values_dense": values.is_dense,
        "inner": values.numel / max(indices.numel, 1),
        "collisions": collisions,
        "accumulates": accumulates(op),
        "written": written,
        "written_share": written / max(target.numel, 1),
        "index_bytes": indices.nbytes,
        "values_contiguous": values.is_contiguous,
        "reduction": next((code for code, name in enumerate(_REDUCTIONS, 1) if name in op.args), 0),
        "resets": op.base_name == "scatter_reduce" and not op.args[-1],  # Without `include_self`, in a pass of its own.
        "to_scalar": not op.outputs[0].shape,
    }


def ctc(op: Op) -> Row:
    # A block walks through the frames of one sequence, with a thread for each label and each blank.
    backward = op.base_name.endswith("backward")
    scores, paths = op.inputs[backward], op.inputs[-1] if backward else op.outputs[1]
    (frames, batch, classes), states = scores.shape, paths.shape[-1]
    return {
        "frames": frames,
        "rows": batch,
        "classes": classes,
        "states": states,
        "gradient": backward,
        "contiguous": scores.is_contiguous,
        "lengths_on_device": op.name.endswith(".Tensor"),
        "in_bytes": paths.nbytes + backward * scores.nbytes,
        "flops": 64 * paths.numel,
        "steps": 8 + frames / 4,
    }


def fake_quant(op: Op) -> Row:
    source, name = op.inputs[0], op.base_name
    observes, channels = "obs" in name, op.inputs[-1].numel if op.inputs[1:] else 1
    return describe_tensor("x", source) | {
        "channels": channels,
        "by_channel": channels > 1,
        "observes": observes,
        "learned": "learnable" in name,
        "gradient": name.endswith("backward"),
        "in_bytes": sum(tensor.nbytes for tensor in op.inputs) + observes * source.nbytes,
        "steps": 1 + 3 * observes,
        "whole_zero_points": any(tensor.dtype == "int32" for tensor in op.inputs),  # The host checks those of channels.
    }
