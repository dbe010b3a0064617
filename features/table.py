"""Builds the named feature columns of operators of one kind on one GPU. Training and prediction both use them.

Columns are append-only. A trained model names the ones that it uses, so the meaning of a name must never change.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ..datasets.schema import Gpu
from ..graph.kinds import traits_of
from ..graph.op import Op
from . import hardware
from .formulas import describe
from .grids import grid_columns
from .hardware import Floats
from .tiles import common_tile_columns

Columns = dict[str, Floats]


def feature_table(ops: Sequence[Op], gpu: Gpu) -> Columns:
    rows = [describe(op) for op in ops]
    matrix = np.array([list(row.values()) for row in rows], dtype=np.float64)
    return on_gpu(dict(zip(rows[0], np.ascontiguousarray(matrix.T), strict=True)), ops[0].kind, gpu)


def on_gpu(columns: Columns, kind: str, gpu: Gpu) -> Columns:
    """Add the columns that depend on the GPU, or replace those of another GPU."""
    columns = columns | _roofline(columns, gpu, traits_of(kind).tensor_cores)
    if traits_of(kind).gemm:
        columns |= common_tile_columns(columns, gpu)
    elif "rows" in columns:  # One block for each row.
        columns["row_waves"], columns["row_tail"] = hardware.waves(columns["rows"], gpu.sm_count)
    return columns | grid_columns(columns, gpu) if "grid_blocks" in columns else columns


def own_features(names: Sequence[str]) -> list[str]:
    """Return those of a table's names that describe the operator alone. They precede all that `on_gpu` adds."""
    return list(itertools.takewhile("moved_bytes".__ne__, names))


def estimate_us(steps: Floats, compute_us: Floats | float, memory_us: Floats) -> Floats:
    """Return a rough time. Models predict the log of time over it, so that sizes outside the data still scale."""
    return 2 * hardware.LAUNCH_US * steps + 1.5 * (compute_us + memory_us)


def _roofline(columns: Columns, gpu: Gpu, tensor_cores: bool) -> Columns:
    moved_bytes = columns["in_bytes"] + columns["out_bytes"]
    footprint_bytes = moved_bytes - columns["in_place"] * columns["out_bytes"]
    plain, tensor32, tensor16 = hardware.flops_per_us(gpu)
    peak = np.full_like(moved_bytes, plain)
    if tensor_cores:
        tensor_peak = np.where(columns["item_bytes"] <= 2, tensor16, np.where(columns["tf32"], tensor32, plain))
        peak = np.where(columns.get("depthwise", 0), peak, tensor_peak * hardware.eight_bit_gain(columns["item_bytes"]))
    compute_us, memory_us = columns["flops"] / peak, moved_bytes / hardware.bytes_per_us(gpu)
    rough_us = estimate_us(columns["steps"], compute_us, memory_us)
    return {
        "moved_bytes": moved_bytes,
        "intensity": columns["flops"] / np.maximum(moved_bytes, 1),
        "l2_fill": footprint_bytes / gpu.l2_bytes,
        "read_share": columns["in_bytes"] / np.maximum(moved_bytes, 1),
        "bandwidth": np.full_like(moved_bytes, gpu.memory_gb_per_s),
        "peak_flops_per_us": peak,
        "roofline_us": np.maximum(np.maximum(compute_us, memory_us), hardware.LAUNCH_US),
        "estimate_us": rough_us,
        "compute_share": compute_us / rough_us,
        "memory_share": memory_us / rough_us,
    }
