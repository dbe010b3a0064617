"""Describes how PyTorch's own CUDA kernels share their work out among threads, after the rules in ATen's source.

A kernel with few threads and a long loop in each waits for memory at every step, and may take a hundred times as long
as its bytes suggest. So each function here counts the blocks, their threads, and the steps that one thread takes.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..datasets.schema import Gpu
from ..graph.op import Op
from .access import Row
from .hardware import MAX_BLOCK_THREADS, MAX_BLOCKS_PER_SM, Floats

_WARP, _BLOCK = 32, 512  # In threads.
_VECTOR = 4  # The elements of one wide load.
_STEP_US = 0.4  # A rough wait for memory. Models learn the true factor.


def grid(blocks: float, threads: int, serial: float, launches: int = 1) -> Row:
    """Return a launch's features. `serial` is the number of steps that each thread takes in turn."""
    return {"grid_blocks": max(blocks, 1), "grid_threads": threads, "grid_serial": serial, "grid_launches": launches}


def thread_each(items: float, serial: float = 1, launches: int = 1) -> Row:
    return grid(math.ceil(items / _BLOCK), _BLOCK, serial, launches)


def block_each(rows: int, width: int) -> Row:
    return grid(rows, _BLOCK, math.ceil(width / _BLOCK))


def _log2_up(value: int) -> int:
    return (max(value, 1) - 1).bit_length()


def _power_within(value: int, limit: int) -> int:
    return 1 << (max(min(value, limit), 1).bit_length() - 1)


def reduction(results: int, width: int, loops: Sequence[tuple[int, list[int]]]) -> Row:
    """Share out a reduction of `width` elements for each result. A loop has the input's and the result's strides."""
    reduced = [stride for _, (stride, kept) in loops if not kept]
    others = [(kept, stride, length) for length, (stride, kept) in loops if kept]
    _, result_stride, result_run = min(others, default=(0, math.inf, 1))
    along_row = min(reduced, default=1) < result_stride  # Neighbouring threads then work on the same result.
    stride = min(reduced, default=1) if along_row else result_stride
    vector = math.gcd(_VECTOR, result_run) if stride == 1 and not along_row else 1
    results, most = results // vector, _BLOCK // vector
    across, down = (width, results) if along_row else (results, width)
    if along_row and stride == len(reduced) == 1 and width >= 128:
        across //= _VECTOR
    height = _power_within(down, most // _power_within(across, _WARP))
    breadth = _power_within(across, most // height)
    sharing = breadth if along_row else 1  # The threads that work on one result.
    if width / sharing >= min(16 * height, 256):
        sharing *= height
    threads, serial = breadth * height, math.ceil(width / sharing)
    splits = serial >= 256  # If there are few blocks, several then share a result.
    found = grid(math.ceil(results * sharing / threads), threads, serial)
    return found | {
        "along_row": along_row,
        "thread_stride": stride,
        "vector": vector,
        "sharing": sharing,
        "splits": splits,
    }


def softmax(outer: int, width: int, inner: int) -> Row:
    """Share out a softmax over the middle size of a tensor of shape (outer, width, inner)."""
    if inner == 1 and width > 2048:
        return grid(outer, MAX_BLOCK_THREADS, width / MAX_BLOCK_THREADS)
    if inner == 1:  # A warp, or a part of one, holds a row that is padded to a power of two.
        padded = 1 << _log2_up(width)
        return grid(math.ceil(outer * min(padded, _WARP) / 128), 128, math.ceil(padded / _WARP))
    across = max(min(inner, MAX_BLOCK_THREADS), 1)
    sharing = _power_within(width, MAX_BLOCK_THREADS // across) if across <= 64 <= width else 1
    return grid(outer * math.ceil(inner / across), across * sharing, math.ceil(width / sharing))


def scan(outer: int, width: int, inner: int) -> Row:
    """Share out a cumulative sum or product over the middle size of a tensor of shape (outer, width, inner)."""
    if outer == inner == 1:  # CUB scans a single row in parallel.
        return thread_each(width)
    if inner != 1:
        across = max(min(inner, _BLOCK), 1)
        return grid(outer * math.ceil(inner / across), across, width)
    # PyTorch computes this without a sign, so that very many short rows get a whole block each.
    balance = 9 + _log2_up(width) - _log2_up(outer)
    levels = min(max(balance // 2, 4), 9) if balance >= 0 else 9
    return grid(math.ceil(outer * 2**levels / _BLOCK), _BLOCK, levels * math.ceil(width / 2 ** (levels + 1)))


def batch_statistics(batch: int, channels: int, pixels: int) -> Row:
    """Share out a channels-first batch norm, whose block for each channel lies along the pixels first."""
    across = min(max(1 << _log2_up(pixels), _WARP), _BLOCK)
    return grid(channels, _BLOCK, math.ceil(pixels / across) * math.ceil(batch * across / _BLOCK))


def pool(op: Op, window: int) -> Row:
    source, output = op.inputs[0], op.outputs[0]
    if "adaptive" not in op.name or source.suggests_channels_last:
        return thread_each(output.numel, window)
    planes, (height, width) = max(math.prod(output.shape[:-2]), 1), output.shape[-2:]
    bands = max(16 // planes, 1)  # Each plane has as many blocks, of 8 rows of 32 threads.
    return grid(planes * bands, 8 * _WARP, window * math.ceil(width / _WARP) * math.ceil(height / 8 / bands))


def rearrangement(op: Op) -> Row:
    source, output = op.inputs[0], op.outputs[0]
    if op.base_name == "im2col":  # It launches once for each image, and a thread copies all the taps of one place.
        _, kernel_size, *_ = op.args
        taps, images = math.prod(kernel_size), max(math.prod(source.shape[:-3]), 1)
        return thread_each(output.numel / taps / images, taps, images)
    return thread_each(output.numel, source.numel / max(output.numel, 1) if op.base_name == "col2im" else 1)


def grid_columns(columns: Mapping[str, Floats], gpu: Gpu) -> dict[str, Floats]:
    """Say how a grid fills a GPU. The shares of the estimate are named as those of a library's kernel are."""
    blocks, threads, serial, launches = (
        columns[f"grid_{name}"] for name in ("blocks", "threads", "serial", "launches")
    )
    waves = blocks / (gpu.sm_count * np.minimum(gpu.threads_per_sm / threads, MAX_BLOCKS_PER_SM))
    loop_share = launches * serial * _STEP_US / columns["estimate_us"]
    return {
        "grid_waves": waves,
        "kernel_padded_share": loop_share * waves,  # Idle threads take their place too.
        "kernel_serial_share": loop_share * np.ceil(waves),
        "kernel_launch_share": launches / columns["estimate_us"],
    }
