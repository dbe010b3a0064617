"""Follows what Inductor pads around a matmul: the sizes of its operands, and the strides of its buffers."""

from ...op import Op
from ...operators.resize import with_sizes, with_tensors
from ...tensor import VECTOR_BYTES, TensorSpec
from .builder import Builder, whole
from .ir import Read, Value

_PADDED_WORK, _PADDED_INTENSITY = 2e8, 40  # Multiply-adds in all, and for each element that is moved.
_MAX_UNPADDED_STRIDE, _STRIDE_BYTES = 1024, 128  # A longer stride is rounded up to whole cache lines.


def with_padded_sizes(builder: Builder, op: Op, reads: list[Read]) -> tuple[Op, list[Read]]:
    """Pad a large product whose rows are not aligned for the tensor cores' fast kernels.

    Inductor times both forms. The padded one wins where the product takes much longer than the copies.
    """
    *_, left, right = op.inputs
    (m, k), n, multiple = left.shape[-2:], right.shape[-1], VECTOR_BYTES // left.item_bytes
    unaligned = any(max(tensor.strides[-2:]) % multiple for tensor in (left, right, *op.outputs))
    tensor_cores = left.item_bytes == 2 or op.tf32
    large = left.numel * n > _PADDED_WORK and m * n * k > _PADDED_INTENSITY * (m * k + k * n + m * n)
    if not (unaligned and tensor_cores and large):
        return op, reads

    def aligned(tensor: TensorSpec) -> TensorSpec:
        sizes = {dim: size + -size % multiple for dim, size in enumerate(tensor.shape) if size in (m, n, k)}
        return with_sizes(tensor, {dim: size for dim, size in sizes.items() if dim >= len(tensor.shape) - 2})

    padded = [
        read if aligned(read.view) == read.view else builder.gather(Value(aligned(read.view)), "pad", [read], 3)
        for read in reads
    ]
    return with_tensors(op, [*(read.view for read in padded), aligned(op.outputs[0])]), padded


def around_padded_strides(builder: Builder, op: Op, reads: list[Read]) -> list[Read]:
    """Add the copies that a matmul needs because its buffers have gaps, and return what it then reads.

    An operand is copied if the gaps fall between rows that the matmul takes as one dimension. And cuBLAS adds a bias
    only to a result without gaps, so PyTorch first fills any other result with the bias.
    """
    reads = [_without_gaps(builder, read) if _has_gaps_within(read) else read for read in reads]
    result = op.outputs[0]
    is_linear = op.name == "addmm.default" and len(op.inputs[0].shape) == 1
    if is_linear and _gap(result.shape[1], result) and not builder.call.results[0].kept:
        filled = Value(result)
        builder.library(Op("clone.default", (result._replace(strides=(0, 1)), None), (result,)), reads[:1], [filled])
        reads[0] = whole(filled)
    return reads


def _gap(stride: int, tensor: TensorSpec) -> int:
    return -stride % (_STRIDE_BYTES // tensor.item_bytes) if stride > _MAX_UNPADDED_STRIDE else 0


def _has_gaps_within(read: Read) -> bool:
    """Tell whether a Triton kernel stores an operand with gaps inside one of its view's dimensions."""
    value, view = read
    if value.kept or not (value.body or (value.kernel and value.kernel.loop)) or view.numel != value.spec.numel:
        return False
    stride = elements = 1
    for _, size in sorted(zip(value.spec.strides, value.spec.shape, strict=True)):
        stride, elements = stride * size, elements * size
        if _gap(stride, view) and elements not in (*view.strides, view.numel):
            return True
        stride += _gap(stride, view)
    return False


def _without_gaps(builder: Builder, read: Read) -> Read:
    builder.store(read.value)
    return builder.gather(Value(TensorSpec.dense(read.view.shape, read.view.dtype)), "clone", [read], 1)
