"""Packs what the GNN and the intervals need of each operator, once, so that networks are quick to put together."""

import math
from collections.abc import Mapping
from typing import NamedTuple, get_args

import numpy as np

from ...datasets.schema import Gpu
from ...features.formulas import read_tensors, unread_input
from ...features.hardware import Floats
from ...features.unmodelled import touches_part_of_first
from ...graph.arguments import Conv
from ...graph.op import Op
from ..operators.predict import Basis, OperatorTime, updates_statistics

BASES: tuple[Basis, ...] = get_args(Basis)
_KINDS = """conv matmul attention recurrent batch_norm layer_norm group_norm softmax pool elementwise reduce copy cat
    rearrange upsample index""".split()  # Each has a feature of its own. The GNN takes any other for its `like`.
_KERNEL_TAGS = ("nvjet", "sm90_xmma", "sm80_xmma", "cutlass", "per-group", "split-k", "segment_k_on", "conv2d_c1_k1")
STEP_FEATURES = ("backward", "gradient", "filter_gradient", "statistics")  # Zero throughout in most inference.
OP_FEATURES = (
    *(f"is_{kind}" for kind in _KINDS),
    *(f"kernel_{tag}" for tag in _KERNEL_TAGS),
    *("doubt", "in_place", "half", "nhwc", "bias", "pointwise", "dense_input", "read_l2", "write_l2"),
    *("log_us", "launch_share", "compute_share", "memory_share", "bandwidth"),
    *STEP_FEATURES,
)
ID_LIMIT = 2**44
NUMBERS = np.dtype(
    [(name, np.float64) for name in ("us", "floor_us", "compute_us", "uncertainty", "untimed", "traffic_bytes")]
    + [(name, np.int64) for name in ("basis", "op_id", "prediction_id")]  # Equal ids mean equal things.
)


class OpRow(NamedTuple):
    time: OperatorTime
    features: bytes  # A float32 for each of OP_FEATURES.
    numbers: bytes  # One NUMBERS record.
    read_bytes: list[float]  # Of each input.


def squash(ratio: Floats | float) -> Floats:
    """Put a ratio on a log scale, bounded so that a network of any size looks like one in the data."""
    return np.asarray(np.log(np.minimum(np.maximum(ratio, 0.02), 8)) / 2)


def bandwidth_feature(gpu: Gpu) -> float:
    return min(max(math.log(gpu.memory_gb_per_s / 4000) * 4, -1), 1)


def op_rows(predictions: Mapping[Op, OperatorTime], gpu: Gpu) -> dict[Op, OpRow]:
    if not predictions:
        return {}
    features = np.array([_features(op, alone, gpu) for op, alone in predictions.items()])
    sizes = [OP_FEATURES.index(name) for name in ("read_l2", "write_l2")]
    features[:, sizes] = squash(features[:, sizes])
    rows = {}
    for (op, alone), own in zip(predictions.items(), features.astype(np.float32), strict=True):
        limit = 2 * op.outputs[0].nbytes if op.traits.samples_input else math.inf
        reads = [min(tensor.nbytes, limit) for tensor in op.inputs]
        if unread := unread_input(op):
            reads[unread] = 0
        if touches_part_of_first(op):
            reads[0] = 0
        traffic = sum(reads) + (0 if op.in_place else sum(tensor.nbytes for tensor in op.outputs))
        # An operator goes by its text, since -1 and -2 hash alike. A prediction goes by numbers, whose hashes and
        # therefore order are the same in every process.
        prediction = alone.us, alone.uncertainty, alone.flops, alone.compute_us, alone.memory_us
        ids = BASES.index(alone.basis), hash(repr(op)) % ID_LIMIT, hash(prediction) % ID_LIMIT
        facts = alone.us, alone.floor_us, alone.compute_us, alone.uncertainty, alone.untimed
        numbers = np.array((*facts, traffic, *ids), NUMBERS)
        rows[op] = OpRow(alone, own.tobytes(), numbers.tobytes(), reads)
    return rows


def _features(op: Op, alone: OperatorTime, gpu: Gpu) -> list[float]:
    traits, inputs, output, us = op.traits, read_tensors(op), op.outputs[0], alone.us
    kind, conv = traits.like or traits.name, Conv.of(op) if traits.view is Conv else None
    return [
        *(kind == name for name in _KINDS),
        *(tag in alone.kernel for tag in _KERNEL_TAGS),
        min(alone.uncertainty * 5, 2),
        op.in_place,
        output.item_bytes <= 2,
        output.suggests_channels_last,
        conv is not None and conv.bias is not None,
        conv is not None and math.prod(conv.weight.shape[2:]) == 1,
        all(tensor.is_dense for tensor in inputs),
        sum(tensor.nbytes for tensor in inputs) / gpu.l2_bytes,
        output.nbytes / gpu.l2_bytes,
        math.log(min(us, 1000) / 8) / 1.5,
        min(2 / us, 2),
        min(alone.compute_us / us, 1) * 2,
        min(alone.memory_us / us, 2) * 2,
        bandwidth_feature(gpu),
        op.backward,
        op.is_gradient,
        op.kind == "conv_filter_grad",
        updates_statistics(op),
    ]
