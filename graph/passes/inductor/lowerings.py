"""Says how Inductor computes each kind of operator. What is not listed here stays a call of PyTorch's own kernel."""

import math
from collections.abc import Callable

from ...kinds import CELLS, ELEMENTWISE_COST, SCANS
from ...op import Op
from ...operators.reductions import reduced_dims
from ...operators.sampling import grid_taps
from ...operators.writes import accumulates
from ...tensor import TensorSpec
from . import library_calls, norms
from .builder import Builder, whole
from .concatenation import concatenation
from .ir import OpCall, Read, Value

Lowering = Callable[[Builder, OpCall], None]

_MAX_UNROLLED_WINDOW = 25
_INTERPOLATED = {"linear": 2, "cubic": 4}  # The elements that are read along each spatial dimension.


def _elementwise(builder: Builder, call: OpCall) -> None:
    name = call.node.op.base_name
    if name.startswith("glu"):
        builder.gather(call.results[0], name, call.reads, 6, taps=2)
    else:
        _assign(builder, call, call.reads, 2 + 2 * ELEMENTWISE_COST.get(name, 0))
    for result in call.results[1:]:
        builder.pointwise(result, name, call.reads)


def _copy(builder: Builder, call: OpCall) -> None:
    _assign(builder, call, call.reads[-1:] if call.node.op.base_name in ("clone", "copy", "_to_copy") else [], 1)


def _assign(builder: Builder, call: OpCall, reads: list[Read], operations: int) -> None:
    """Compute a result pointwise. Writing to a part of a tensor makes a new one that picks between old and new."""
    op, result = call.node.op, call.results[0]
    if op.outputs[0].numel == result.spec.numel:
        builder.pointwise(result, op.base_name, reads, operations)
    else:
        part = builder.pointwise(Value(op.outputs[0]), op.base_name, reads, operations)
        builder.gather(result, "slice_scatter", [whole(call.reads[0].value), part], 4)


def _random(builder: Builder, call: OpCall) -> None:
    """Draw the numbers in a step of their own, which is stored, since a second reader would draw others."""
    op, result = call.node.op, call.results[0]
    drawn = builder.pointwise(call.results[-1] if op.base_name == "native_dropout" else result, "rand", [], 8)
    builder.store(drawn.value)
    if op.base_name == "native_dropout":
        builder.pointwise(result, "dropout", [*call.reads, drawn], 3)


def _reduce(builder: Builder, call: OpCall) -> None:
    op = call.node.op
    if len(call.reads) > 1:  # `max` and `min` of two tensors.
        builder.pointwise(call.results[0], op.base_name, call.reads)
    else:
        builder.reduce(call.results, op.base_name, call.reads, reduced_dims(op) if op.inputs[0].shape else ())


def _window(op: Op) -> int:
    source, kernel_size = op.forward_args[:2]
    result, rank = op.inputs[0] if op.is_gradient else op.outputs[0], 3 if "3d" in op.name else 2
    if "adaptive" in op.name:
        sizes = zip(source.shape[-rank:], result.shape[-rank:], strict=True)
        return math.prod(math.ceil(before / after) + (before % after > 0) for before, after in sizes)
    return math.prod((kernel_size * rank)[:rank])


def _pool(builder: Builder, call: OpCall) -> None:
    op = call.node.op
    builder.store_if_compound(call.reads[0].value)
    if op.base_name.startswith("max_pool") and _window(op) >= _MAX_UNROLLED_WINDOW:
        return builder.reduce_windows(call.results, op.base_name, call.reads, _window(op))
    for result in call.results:
        builder.gather(result, op.base_name, call.reads, 4 * _window(op), _window(op))


def _pool_grad(builder: Builder, call: OpCall) -> None:
    op, grad = call.node.op, call.reads[0]
    builder.store_if_compound(grad.value)
    overlap = math.ceil(_window(op) * grad.view.numel / op.outputs[0].numel)
    builder.gather(call.results[0], op.base_name, [grad], 8 * overlap, overlap)


def _upsample(builder: Builder, call: OpCall) -> None:
    op = call.node.op
    width = next((width for name, width in _INTERPOLATED.items() if name in op.name), 1)
    taps = width ** (len(op.outputs[0].shape) - 2)
    builder.gather(call.results[0], op.base_name, call.reads, 6 * taps, taps)


def _upsample_grad(builder: Builder, call: OpCall) -> None:
    op, grad = call.node.op, call.reads[0]
    taps = math.ceil(grad.view.numel / op.outputs[0].numel)
    builder.gather(call.results[0], op.base_name, [grad], 4 * taps, taps)


def _rearrange(builder: Builder, call: OpCall) -> None:
    builder.gather(call.results[0], call.node.op.base_name, call.reads, 4)


def _index(builder: Builder, call: OpCall) -> None:
    """Look elements up. A table is read only where the indices point, which is at most as much as the result."""
    (table, *indices), result = call.reads, call.results[0]
    builder.store_if_costly(table.value)
    picked = Read(table.value, result.spec) if table.view.numel > result.spec.numel else table
    builder.gather(result, call.node.op.base_name, [picked, *indices], 4)


def _indexed_write(builder: Builder, call: OpCall) -> None:
    """Write or add into a table, or into its copy, by a kernel that loops over the new values alone."""
    (source, *indices, values), result, op = call.reads, call.results[0], call.node.op
    table = source.value if op.in_place else builder.copy_of(source)
    builder.store(table)
    written = Value(TensorSpec.dense(values.view.shape, values.view.dtype), home=table)
    builder.pointwise(written, "atomic_add" if accumulates(op) else op.base_name, [values, *indices], 4)
    builder.store(written)
    result.home, result.inner = table, table.inner
    builder.join(result, [table, written])


def _scan(builder: Builder, call: OpCall) -> None:
    source, dim, *_ = call.node.op.args
    builder.reduce(call.results, "cumsum", call.reads, {dim % len(source.shape)} if source.shape else ())


def _grid_sample(builder: Builder, call: OpCall) -> None:
    _, grid, mode, *_ = call.node.op.args
    taps = grid_taps(grid, mode)
    builder.store_if_compound(call.reads[0].value)
    builder.gather(call.results[0], "grid_sampler", call.reads, 20 * taps, taps)


# By the operator's name, or else by its kind.
LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(SCANS, _scan),
    "grid_sampler_2d": _grid_sample,
    **dict.fromkeys(("index_add", "index_copy", "index_put", "scatter_add"), _indexed_write),
    "batch_norm": norms.batch_norm,
    "layer_norm": norms.layer_norm,
    "group_norm": norms.group_norm,
    "softmax": norms.softmax,
    "pool": _pool,
    "elementwise": _elementwise,
    "reduce": _reduce,
    "copy": _copy,
    "cat": concatenation,
    "rearrange": _rearrange,
    "upsample": _upsample,
    "index": _index,
    "random": _random,
    "batch_norm_grad": norms.batch_norm_grad,
    "layer_norm_grad": norms.layer_norm_grad,
    "group_norm_grad": norms.group_norm_grad,
    "softmax_grad": norms.softmax_grad,
    "pool_grad": _pool_grad,
    "upsample_grad": _upsample_grad,
}
_LIBRARY_CALLS: dict[str, Lowering] = {
    "matmul": library_calls.matmul,
    "attention": library_calls.attention,
    **dict.fromkeys(("conv", "conv_data_grad", "conv_filter_grad"), library_calls.convolution),
}
_FALLBACKS = frozenset(
    """_transform_bias_rescale_qkv col2im _adaptive_avg_pool3d adaptive_max_pool3d _adaptive_avg_pool2d_grad
    _adaptive_avg_pool3d_grad adaptive_max_pool2d_grad adaptive_max_pool3d_grad max_pool3d_with_indices_grad
    upsample_linear1d_grad upsample_bilinear2d_grad upsample_bicubic2d_grad upsample_trilinear3d_grad""".split()
).union(CELLS)


def is_fusible(op: Op) -> bool:
    """Whether Inductor writes an operator's code itself."""
    if (op.kind not in LOWERINGS and op.base_name not in LOWERINGS) or op.base_name in _FALLBACKS:
        return False
    if any(tensor.dtype.startswith("complex") for tensor in (*op.inputs, op.outputs[0])):
        return False
    if op.base_name == "index_add":
        return op.outputs[0].dtype != "bfloat16"
    has_window = op.kind == "pool_grad" or (op.kind == "pool" and not op.base_name.startswith("max_pool"))
    return not has_window or _window(op) <= _MAX_UNROLLED_WINDOW


def lower(builder: Builder, call: OpCall) -> None:
    builder.call, op = call, call.node.op
    table = LOWERINGS if call.fusible else _LIBRARY_CALLS if call.region else {}
    (table.get(op.base_name) or table.get(op.kind, library_calls.unchanged))(builder, call)
