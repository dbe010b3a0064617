"""Gives a reduction its loops. With few rows to keep the GPU busy, Inductor splits it into stages."""

import math
from collections.abc import Collection

from ...tensor import TensorSpec
from .ir import KernelLoop, memoised
from .layout import inner_dim

_SMS, _THREADS = 132, 132 * 2048  # Those of the H100. A graph is the same for every GPU.
_BLOCK_THREADS, _MIN_FOR_A_THREAD, _MAX_FOR_A_THREAD = 256, 32, 512
_MAX_UNSPLIT_ROW = 8192
_BLOCK_ROWS, _VALUES_FOR_A_STEP = 128, 4  # Of a reduction across memory.


def reduced(tensor: TensorSpec, dims: Collection[int]) -> TensorSpec:
    """Return the float32 result of a reduction, with a size of 1 in each of `dims`."""
    return TensorSpec.dense([1 if dim in dims else size for dim, size in enumerate(tensor.shape)], "float32")


def reduction_loop(space: TensorSpec, dims: Collection[int], inner: int) -> KernelLoop:
    """Return the loop that reduces `dims` of a contiguous tensor, whose operands have the memory order `inner`."""
    row_length = math.prod(space.shape[dim] for dim in dims)
    long_dims = [dim for dim, size in enumerate(space.shape) if size > 1]
    along, kept = inner_dim(inner, space), [dim for dim in long_dims if dim not in dims]
    trailing = long_dims[: len(kept)] == kept
    loop = KernelLoop(space.numel // row_length, row_length, plain_order=trailing)
    if along in kept:
        return loop._replace(along_memory=False, whole_rows=False, in_order=False)
    if along is None or along == long_dims[-1]:
        return loop
    return loop._replace(whole_rows=len(long_dims) == len(kept) + 1 or kept in ([], [0]), in_order=False)


@memoised
def pointwise_loop(result: TensorSpec, inner: int) -> KernelLoop:
    dim = inner_dim(inner, result)
    return KernelLoop(result.numel, plain_order=dim is None or math.prod(result.shape[dim + 1 :]) == 1)


@memoised
def split(loop: KernelLoop) -> tuple[KernelLoop, KernelLoop] | None:
    """Return the loop that reduces parts of each row and the loop that joins them, or None if one loop will do."""
    if (count := _split_count(loop)) == 1:
        return None
    parts = KernelLoop(loop.rows * count, math.ceil(loop.row_length / count), partial=True)
    joining = KernelLoop(loop.rows, count, loop.along_memory, False, False, loop.along_memory)
    return parts._replace(along_memory=loop.in_order, in_order=loop.in_order), joining


def _split_count(loop: KernelLoop) -> int:
    """Return into how many parts each row is cut, as Inductor's `reduction_split_factor` does."""
    rows, length = loop.rows, loop.row_length
    if length <= _MIN_FOR_A_THREAD or rows >= 2 * _SMS * _MIN_FOR_A_THREAD:
        return 1
    if loop.along_memory or rows == 1:
        if rows >= 2 * _SMS or length <= _MAX_UNSPLIT_ROW:
            return 1
        step, blocks = _BLOCK_THREADS, math.ceil(_THREADS // (2 * _BLOCK_THREADS) / rows)
    else:
        step, blocks = _VALUES_FOR_A_STEP, math.ceil(_THREADS // _BLOCK_THREADS / math.ceil(rows / _BLOCK_ROWS))
    steps = math.ceil(length / (step * blocks)) if rows * length > _MIN_FOR_A_THREAD * _THREADS else 0
    return math.ceil(length / (step * min(max(steps, _MIN_FOR_A_THREAD), _MAX_FOR_A_THREAD)))
