"""Computes what a GPU can do at best: its peak rates, occupancy and waves."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..datasets.schema import Gpu

Floats = NDArray[np.floating[Any]]

_GRAPH_LAUNCH_US = 2.5  # The intercept of replay time against the number of kernels, measured on an H200.
LAUNCH_US = 1.0  # About the least that a kernel takes inside a CUDA graph.
MAX_BLOCK_THREADS = 1024
_MAX_THREAD_REGISTERS = 255
MAX_BLOCKS_PER_SM = 32
_FEWER_BLOCKS = {**dict.fromkeys(("7.5", "8.6", "8.7", "8.8"), 16), **dict.fromkeys(("8.9", "10.1", "11.0"), 24)}
RESERVED_SHARED_BYTES = 1024  # The driver's share of each block.
# Dense FLOPs for each SM and clock, by compute capability: float32, TF32 and 16-bit tensor cores.
# These only scale the estimate that a model corrects, so a GPU that is not listed may use the default.
_FLOPS_PER_CLOCK = {"9.0": (256, 2048, 4096), "8.0": (128, 1024, 2048), "0.0": (16, 16, 16)}
_DEFAULT_FLOPS_PER_CLOCK = (256, 512, 1024)


def flops_per_us(gpu: Gpu) -> list[float]:
    """Return the peak arithmetic rates in float32, in TF32 and in 16 bits."""
    per_clock = _FLOPS_PER_CLOCK.get(gpu.capability, _DEFAULT_FLOPS_PER_CLOCK)
    return [float(flops * gpu.sm_count * gpu.sm_mhz) for flops in per_clock]


def eight_bit_gain(item_bytes: Floats | float) -> Floats:
    """Return the factor by which tensor cores beat their 16-bit rate: two with 8-bit operands, and otherwise one."""
    return np.where(np.equal(item_bytes, 1), 2.0, 1.0)


def graph_launch_us(gpu: Gpu) -> float:
    """Return what replaying a CUDA graph costs beyond its kernels. A CPU has no such cost."""
    return 0.0 if gpu.capability == "0.0" else _GRAPH_LAUNCH_US


def without_graph_launch_us(gpu: Gpu, us: ArrayLike, calls: ArrayLike) -> Floats:
    """Take the graph's own launch out of a time per call, which was measured with `calls` calls in one graph."""
    return np.asarray(np.maximum(np.subtract(us, np.divide(graph_launch_us(gpu), calls)), np.divide(us, 4)))


def bytes_per_us(gpu: Gpu) -> float:
    return gpu.memory_gb_per_s * 1e3


class Occupancy(NamedTuple):
    blocks: int  # That an SM holds at once. With 0 the kernel cannot be launched.
    limit: str  # What allows no more: "threads", "registers", "shared memory", "barriers" or "blocks".


def occupancy(gpu: Gpu, threads: int, registers: int, shared_bytes: int, barriers: int = 1) -> Occupancy:
    """Count the blocks that an SM holds, as the CUDA driver does for a kernel that may use all shared memory."""
    major, warps = int(gpu.capability.partition(".")[0]), -(-threads // 32)
    slots = 24 if major == 12 else _FEWER_BLOCKS.get(gpu.capability, MAX_BLOCKS_PER_SM)
    allowed = {"threads": gpu.threads_per_sm // 32 // warps if threads <= MAX_BLOCK_THREADS else 0, "blocks": slots}
    if registers:
        # An SM's registers are in four files, or two. A block that would not fit four is refused on any card.
        fits = registers <= _MAX_THREAD_REGISTERS and _warps_by_registers(gpu, registers, 4) >= warps
        allowed["registers"] = fits * _warps_by_registers(gpu, registers, 2 if gpu.capability == "6.0" else 4) // warps
    if allocated := allocated_shared_bytes(gpu, shared_bytes):
        allowed["shared memory"] = gpu.shared_bytes_per_sm // allocated
    if barriers and major >= 9:
        allowed["barriers"] = slots * (2 if slots == MAX_BLOCKS_PER_SM else 1) // barriers
    limit = min(allowed, key=allowed.__getitem__)
    return Occupancy(allowed[limit], limit)


def warp_share(gpu: Gpu, blocks: int, threads: int) -> float:
    """Return the share of an SM's warps that these blocks occupy."""
    return blocks * _round_up(threads, 32) / gpu.threads_per_sm


def allocated_shared_bytes(gpu: Gpu, shared_bytes: int) -> int:
    """Return the shared memory that an SM sets aside for a block that asks for `shared_bytes`."""
    if float(gpu.capability) < 8:
        return _round_up(shared_bytes, 256)
    return _round_up(shared_bytes + RESERVED_SHARED_BYTES, 128)


def blocks_per_sm(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> int:
    """Count an SM's blocks for the models' features: by the rules of capability 9.0 on every card, and at least 1."""
    warps = -(-threads // 32)
    by_registers = _warps_by_registers(gpu, max(registers, 1), 4) // warps
    by_shared = gpu.shared_bytes_per_sm // _round_up(shared_bytes + RESERVED_SHARED_BYTES, 128)
    return max(1, min(MAX_BLOCKS_PER_SM, gpu.threads_per_sm // 32 // warps, by_registers, by_shared))


def _warps_by_registers(gpu: Gpu, registers: int, files: int) -> int:
    return gpu.registers_per_sm // _round_up(registers * 32, 256) // files * files


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def waves(blocks: Floats, slots: ArrayLike) -> tuple[Floats, Floats]:
    """Return how many rounds the blocks take when `slots` run at once, and how full the last round is."""
    exact = blocks / np.asarray(slots)
    rounds = np.maximum(np.ceil(exact), 1)
    return rounds, exact - rounds + 1
