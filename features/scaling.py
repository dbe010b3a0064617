"""Scales an operator's time from one GPU to another, by what each can sustain.

The time is split into launches, memory traffic, arithmetic and the rest, which waits for instructions to issue. Each
part scales with its own rate, and the last three overlap.
"""

from typing import NamedTuple

import numpy as np

from ..datasets.gpus.cards import SpecSheet, lacking
from ..datasets.schema import Gpu
from ..graph.kinds import traits_of
from . import hardware
from .hardware import Floats, eight_bit_gain
from .table import Columns
from .tiles import COMMON_TILES, tiling

# The shares of a peak that a good kernel reaches. Those of memory and of a measured GPU's tensor cores are the H100's
# and H200's. A spec sheet's arithmetic is first cut to its sustained clock, so it keeps a larger share.
_MEMORY_SHARE, _PLAIN_SHARE, _TENSOR_SHARE, _SHEET_TENSOR_SHARE = 0.9, 0.93, 0.72, 0.85
_L2_BYTES_A_CLOCK = 26  # For each SM, as the H100's microbenchmark gives it.

# A calibrated model stores rates and corrections that were fitted through `workload_of` and `scaled_us`. So those two
# and the constants below are part of its format, and a change takes a new one. Those above only make first guesses.
_L2_SHARE = 0.7  # Operands of this share of the cache miss it half of the time.
_OVERLAP = 3  # The parts add up as a norm of this order: between their sum and the largest.
_BLOCK_ELEMENTS = 1024
_MIN_TILE = 64 * 64
_MAX_LAUNCH_SHARE = 0.9
_SPLIT_TILE, _FRAGMENT, _SPLIT_K = (
    64,
    16,
    256,
)  # A block's results, those of one instruction, and a block's part of `k`.
_SPLIT_SHARE = 0.4  # Of the peak that such a kernel reaches.


class Rates(NamedTuple):
    """What a GPU does in a microsecond, at its peak or sustained. A dtype without tensor cores has the FP32 rate."""

    memory_bytes: float
    l2_bytes: float
    sm_clocks: float  # Over all SMs.
    fp32_flops: float
    tf32_flops: float
    fp16_flops: float
    launches: float

    def flops(self, unit: str) -> float:
        return float(getattr(self, f"{unit}_flops"))

    def fetch_us(self, nbytes: Floats, launches: Floats | float = 1.0) -> Floats:
        """Return the time of kernels that do nothing but read these bytes from memory."""
        return launches / self.launches + nbytes / self.memory_bytes


UNITS = tuple(name.removesuffix("_flops") for name in Rates._fields if name.endswith("_flops"))  # Compute dtypes.


def driver_peaks(gpu: Gpu) -> Rates:
    """Estimate a GPU's peak rates from the clocks and sizes that its driver reports."""
    clocks, (fp32, tf32, fp16) = float(gpu.sm_count * gpu.sm_mhz), hardware.flops_per_us(gpu)
    memory_bytes, l2_bytes = hardware.bytes_per_us(gpu), _L2_BYTES_A_CLOCK * clocks
    return Rates(memory_bytes, l2_bytes, clocks, fp32, tf32, fp16, 1 / hardware.LAUNCH_US)


def sheet_peaks(card: SpecSheet) -> Rates:
    """Return the peak rates that a spec sheet gives."""
    flops = {f"{unit}_flops": 1e6 * (getattr(card, f"{unit}_tflops") or card.fp32_tflops) for unit in UNITS}
    return driver_peaks(card.gpu)._replace(**flops)


def nominal_rates(gpu: Gpu) -> Rates:
    """Estimate a GPU's sustained rates from what its driver reports."""
    return _sustained(driver_peaks(gpu), 1.0, _TENSOR_SHARE, ())


def sheet_rates(card: SpecSheet) -> Rates:
    """Estimate a card's sustained rates from its spec sheet, with a clock halfway between base and boost."""
    clock_share = (1 + (card.base_mhz or card.boost_mhz) / card.boost_mhz) / 2
    return _sustained(sheet_peaks(card), clock_share, _SHEET_TENSOR_SHARE, lacking(card.gpu, card))


def _sustained(peaks: Rates, clock_share: float, tensor_share: float, lacks: tuple[str, ...]) -> Rates:
    shares = {"memory_bytes": _MEMORY_SHARE, "l2_bytes": clock_share, "sm_clocks": clock_share}
    for unit in UNITS:
        shares[f"{unit}_flops"] = clock_share * (_PLAIN_SHARE if unit in ("fp32", *lacks) else tensor_share)
    return peaks._replace(**{name: share * getattr(peaks, name) for name, share in shares.items()})


class Workload(NamedTuple):
    """What some operators ask of one GPU, whatever its rates. Work that leaves SMs idle counts for more."""

    launches: Floats
    memory_bytes: Floats
    l2_bytes: Floats
    flops: Floats  # A row for each of the three arithmetic rates.
    use: Floats  # The share of the SMs' time that the best tile, with its padding and its last wave, puts to use.
    arithmetic_use: Floats  # The same, for its arithmetic alone.

    def parts_us(self, rates: Rates) -> tuple[Floats, Floats, Floats]:
        memory_us = self.memory_bytes / rates.memory_bytes + self.l2_bytes / rates.l2_bytes
        compute_us = 1 / np.array([rates.fp32_flops, rates.tf32_flops, rates.fp16_flops]) @ self.flops
        return self.launches / rates.launches, memory_us, compute_us / self.arithmetic_use


def workload_of(columns: Columns, kind: str, gpu: Gpu, splits_sums: bool = True) -> Workload:
    """Return the work that operators ask of a GPU, given their features on that GPU.

    With `splits_sums`, a thin matrix product may spread its arithmetic over the idle SMs, as split-K kernels do.
    """
    moved, fill = columns["moved_bytes"], columns["l2_fill"] ** 3
    missed = fill / (fill + _L2_SHARE**3)
    use = np.minimum(np.ceil(moved / columns["item_bytes"] / _BLOCK_ELEMENTS + 1e-9) / gpu.sm_count, 1)
    matrix = np.logical_not(columns.get("depthwise", 0 * moved)) & traits_of(kind).tensor_cores
    if "gemm_batch" in columns:
        by_tile = [columns[f"tile_{m}x{n}_use"] for m, n in COMMON_TILES if m * n >= _MIN_TILE]
        use = np.where(matrix, np.maximum(np.max(by_tile, axis=0), 1e-9), use)
    unit = matrix * np.where(columns["item_bytes"] <= 2, 2, columns["tf32"])
    gain = np.where(matrix, eight_bit_gain(columns["item_bytes"]), 1)
    flops = columns["flops"] / gain * np.equal.outer(np.arange(3), unit)
    arithmetic_use = np.maximum(use, _split_use(columns, gpu)) if splits_sums and kind == "matmul" else use
    return Workload(columns["steps"], moved * missed, moved * (1 - missed), flops, use, arithmetic_use)


def _split_use(columns: Columns, gpu: Gpu) -> Floats:
    """Return the share of the tensor cores that a product uses if each block sums only a part of `k`."""
    sizes = columns["gemm_batch"], columns["m"], columns["n"]
    (tiles, _), (_, fill) = tiling(*sizes, _SPLIT_TILE, _SPLIT_TILE), tiling(*sizes, _FRAGMENT, _FRAGMENT)
    return np.asarray(
        _SPLIT_SHARE * fill * np.minimum(tiles * np.maximum(columns["k"] / _SPLIT_K, 1) / gpu.sm_count, 1)
    )


def scaled_us(us: Floats, there: Workload, source: Rates, here: Workload, target: Rates) -> Floats:
    """Return the time on the target of operators that take `us` on the source."""
    launch_us, *parts_us = there.parts_us(source)
    new_launch_us, *new_parts_us = here.parts_us(target)
    launching_us = np.minimum(launch_us, _MAX_LAUNCH_SHARE * us)
    work = (us - launching_us) ** _OVERLAP
    explained, new_explained = (sum(part**_OVERLAP for part in parts) for parts in (parts_us, new_parts_us))
    # An operator that beats its bounds, as causal attention does, beats them by as much on the target.
    share = work / np.maximum(explained, work)
    issue = source.sm_clocks * there.use / (target.sm_clocks * here.use)
    new_work = share * new_explained + np.maximum(work - explained, 0) * issue**_OVERLAP
    return np.asarray(launching_us * new_launch_us / launch_us + new_work ** (1 / _OVERLAP))
