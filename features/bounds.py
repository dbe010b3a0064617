"""Finds what limits an operator: launching it, its arithmetic, its memory traffic, or blocks that leave SMs idle."""

import functools
import math
import re
from typing import Literal, NamedTuple

from ..datasets.schema import Gpu
from ..graph.kinds import Kind, forward_kind
from ..graph.op import Op
from . import hardware
from .access import Row
from .formulas import describe
from .gemm import causal_share
from .kernels import Kernel
from .scaling import Rates

Bound = Literal["launch", "compute", "memory", "occupancy"]
Unit = Literal["fp32", "tf32", "fp16", "8bit"]

BUSY_ENOUGH = 0.7  # With less of the SMs' time in use, the blocks are the limit,
_FULL_MEMORY = 0.5  # unless they still draw this share of the bandwidth, which takes fewer than all SMs.
_BLOCK_ELEMENTS = 1024  # About what PyTorch's own kernels give a block.
_USUAL_TILE = 64
# In launches: the quickest measured matmuls and convolutions take twice as long as the quickest elementwise kernels.
_MATRIX_FLOOR = 2
_NO_PRODUCT = re.compile("fft|winograd|depthwise|first_layer")  # The sizes in these names are no tile of the result.
_SPLIT = re.compile("split-k|segment_k_on")
# With a memset before them, these split the sum too: their blocks add to the result in turn.
_SPLIT_AFTER_MEMSET = re.compile(r"cutlass_\d\d_|sm80_xmma_(gemm|wgrad)|cutlass.*wgrad")
_GROUPS_A_TILE = re.compile(r"_g(\d+)")


class Diagnosis(NamedTuple):
    bound: Bound
    gpu_us: float  # The time of its kernels.
    launch_us: float  # Its launch floor, with the rest of its time: the graph's launch, or the wait for the host.
    flops: float
    moved_bytes: float
    unit: Unit | None  # None for float64, whose peak is not known.
    share_of_peak: float | None
    busy: float  # The share of the SMs' time that its blocks use. It is estimated if `tiles` is None.
    tile: tuple[int, int] | None
    tiles: int | None  # Of one launch.
    waves: float | None
    occupancy: float | None
    kernel: Kernel | None  # The one that the library is expected to launch.


_describe = functools.lru_cache(maxsize=4096)(describe)


def diagnose(op: Op, us: float, gpu_us: float, kernel: Kernel | None, gpu: Gpu, peaks: Rates) -> Diagnosis:
    """Find what limits an operator, given its whole time `us` and the time of its kernels `gpu_us`."""
    row, kind = _describe(op), op.traits
    flops, moved_bytes, unit = _flops(kind, row), row["in_bytes"] + row["out_bytes"], _unit(kind, row)
    compute_us, memory_us = flops / peak_flops(peaks, unit or "fp32"), moved_bytes / peaks.memory_bytes
    launch_us = min(floor_launches(op, kernel) / peaks.launches, gpu_us) + max(us - gpu_us, 0)
    tile = tile_of(kernel) if kernel else None
    tiles = waves = occupancy = None
    if kernel and tile:
        resident = hardware.blocks_per_sm(gpu, kernel.threads, kernel.registers, kernel.shared_bytes)
        occupancy = hardware.warp_share(gpu, resident, kernel.threads)
        if tiles := count_tiles(op, kernel):
            waves = tiles / (resident * gpu.sm_count)
    busy = busy_share(tiles, gpu.sm_count) if tiles else min(_rough_blocks(kind, row, kernel) / gpu.sm_count, 1)
    bound: Bound = "compute" if compute_us > memory_us else "memory"
    share = None if bound == "compute" and unit is None else min(max(compute_us, memory_us) / gpu_us, 1)
    if launch_us > us / 2:
        bound = "launch"
    elif busy < BUSY_ENOUGH and memory_us < _FULL_MEMORY * gpu_us and compute_us < BUSY_ENOUGH * gpu_us:
        bound = "occupancy"
    return Diagnosis(
        bound, gpu_us, launch_us, flops, moved_bytes, unit, share, busy, tile, tiles, waves, occupancy, kernel
    )


def peak_flops(peaks: Rates, unit: Unit) -> float:
    """Return the FLOPs that a unit does in a microsecond. The 8-bit rate follows from the 16-bit one."""
    return peaks.fp16_flops * float(hardware.eight_bit_gain(1)) if unit == "8bit" else peaks.flops(unit)


def busy_share(tiles: int, sm_count: int) -> float:
    """Return the share of the SMs' time in use. Those that get one tile fewer than the others wait for them."""
    return tiles / (math.ceil(tiles / sm_count) * sm_count)


def floor_launches(op: Op, kernel: Kernel | None) -> float:
    """Return how many empty kernels take as long as this operator would without any work."""
    row, kind = _describe(op), op.traits
    if not kind.gemm:
        return max(row["steps"] * kind.launches_per_step, 1)
    name, route = (kernel.name, kernel.route) if kernel else ("", "")
    again = row["gemm_batch"] - 1 if "per-group" in name else "split-k" in name or "per-image" in name
    copies = row.get("copies_input", 0) + row.get("copies_weight", 0)
    return _MATRIX_FLOOR + again + len(route.split()) + copies + (kind.name == "conv" and row["bias"])


def tile_of(kernel: Kernel) -> tuple[int, int] | None:
    return (kernel.tile_m, kernel.tile_n) if kernel.tile_m and not _NO_PRODUCT.search(kernel.name) else None


def count_tiles(op: Op, kernel: Kernel) -> int | None:
    """Return the tiles of one launch, or None if the kernel splits the sum, since its name does not say how often."""
    name, row = kernel.name, _describe(op)
    if not tile_of(kernel) or _SPLIT.search(name) or ("memset" in kernel.route and _SPLIT_AFTER_MEMSET.search(name)):
        return None
    products, m, n = 1 if "per-group" in name else row["gemm_batch"], row["m"], row["n"]
    if op.kind == "attention":  # A block walks through all keys for its queries; in the gradient, the reverse.
        n = 1
    elif op.kind == "attention_grad":
        m = 1
    elif "per-image" in name:
        products *= row["batch"]
    elif kernel.per_image:
        products, m = products * m // max(row["m_per_image"], 1), row["m_per_image"]
    if found := _GROUPS_A_TILE.search(name):
        products = math.ceil(products / int(found[1]))
    return max(int(products) * math.ceil(m / kernel.tile_m) * math.ceil(n / kernel.tile_n), 1)


def _rough_blocks(kind: Kind, row: Row, kernel: Kernel | None) -> float:
    """Estimate the blocks of an operator whose grid is not known, well enough to tell whether every SM has work."""
    forward = forward_kind(kind.name)
    by_channel = forward == "batch_norm" and row["training"] and row["x_contiguous"] and row["x_spatial"] > 1
    if by_channel or (kind.block_per_row and row.get("inner", 1) == 1):
        return max(row["rows"], 1)
    if forward == "recurrent":  # One step's product.
        return _usual_tiles(row["batch"], row["gates"] * row["hidden"])
    if kernel is None and kind.gemm and "filter" not in kind.name and not row.get("depthwise"):
        return row["gemm_batch"] * _usual_tiles(row["m"], 1 if forward == "attention" else row["n"])
    return math.ceil(max(row["in_bytes"], row["out_bytes"], 1) / row["item_bytes"] / _BLOCK_ELEMENTS)


def _usual_tiles(m: float, n: float) -> int:
    return max(math.ceil(m / _USUAL_TILE) * math.ceil(n / _USUAL_TILE), 1)


def _flops(kind: Kind, row: Row) -> float:
    """Return the FLOPs that really run. Causal attention skips the scores above the diagonal."""
    causal = forward_kind(kind.name) == "attention" and row["causal"]
    return row["flops"] * causal_share(row["m"], row["n"]) if causal else row["flops"]


def _unit(kind: Kind, row: Row) -> Unit | None:
    if row["item_bytes"] > 4:
        return None
    if not kind.tensor_cores or row.get("depthwise"):
        return "fp32"
    if row["item_bytes"] == 1:
        return "8bit"
    return "fp16" if row["item_bytes"] == 2 else "tf32" if row["tf32"] else "fp32"
