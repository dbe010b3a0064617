"""Adjusts the calls that Inductor leaves to cuDNN and cuBLAS: their memory order, their bias and their padding."""

from ...arguments import Attention, Conv
from ...op import Op
from ...operators.resize import with_tensors
from .builder import Builder, whole
from .ir import OpCall, Read, Value, memoised
from .layout import as_channels_last
from .padding import around_padded_strides, with_padded_sizes

_POINTWISE_KINDS = ("elementwise", "copy", "random")


def unchanged(builder: Builder, call: OpCall) -> None:
    builder.library(call.node.op, call.reads, call.results)


def convolution(builder: Builder, call: OpCall) -> None:
    """Lower a convolution or one of its gradients. A bias is always added by the next kernel."""
    op, had_bias = _as_cudnn_runs(call.node.op, call.channels_last)
    if had_bias:
        _with_bias_apart(builder, op, call.reads[:2], call.reads[2])
    else:
        builder.library(op, call.reads, call.results)


@memoised
def _as_cudnn_runs(op: Op, channels_last: bool) -> tuple[Op, bool]:
    """Return a convolution in its memory order and without a bias, and whether it had one."""
    if channels_last:
        op = with_tensors(op, [as_channels_last(tensor) for tensor in (*op.inputs, *op.outputs)])
    had_bias = not op.is_gradient and Conv.of(op).bias is not None
    return op.with_args(bias=None) if had_bias else op, had_bias


def matmul(builder: Builder, call: OpCall) -> None:
    op, reads, (result,) = call.node.op, call.reads, call.results
    pointwise_next = all(reader.node.op.kind in _POINTWISE_KINDS for reader, _ in result.readers)
    if op.name == "addmm.default" and result.spec.item_bytes > 2 and pointwise_next and not result.kept:
        product = op._replace(name="mm.default", args=op.args[1:3])
        _with_bias_apart(builder, *_padded(builder, product, reads[1:]), reads[0])
    else:
        builder.library(*_padded(builder, op, reads), call.results)


def _padded(builder: Builder, op: Op, reads: list[Read]) -> tuple[Op, list[Read]]:
    op, reads = with_padded_sizes(builder, op, reads)
    return op, around_padded_strides(builder, op, reads) if builder.call.pads_strides else reads


def attention(builder: Builder, call: OpCall) -> None:
    """Lower an attention call. Of a formula that holds the query, key and value, each part is stored by itself."""
    op, given = call.node.op, Attention.of(call.node.op)
    reads = [
        whole(builder.copy_of(read)) if read.value.body and read.view.numel < read.value.spec.numel else read
        for read in call.reads
    ]
    if given.attn_mask and given.attn_mask.dtype == "bool":  # One kernel turns it into numbers, for all layers.
        reads[-1] = whole(builder.converted(reads[-1], given.query.dtype))
        op = op.with_args(attn_mask=reads[-1].view)
    builder.library(op, reads, call.results)


def _with_bias_apart(builder: Builder, op: Op, reads: list[Read], bias: Read) -> None:
    (result,) = builder.call.results
    product = Value(result.spec)
    builder.library(op, reads, [product])
    builder.pointwise(result, "bias", [whole(product), bias])
