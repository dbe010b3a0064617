"""Says for each kind of operator how a sweep draws it, how many it keeps, and what one roughly costs."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from ...graph.arguments import Attention, BatchNorm, Conv, DeformConv, Recurrent
from ...graph.kinds import UNKNOWN
from ...graph.op import Op
from ...graph.operators.algorithms import parts_of
from . import indexed, irregular, numerical, other, quantised
from .setting import Setting

Draw = Callable[[random.Random, Setting], Any]


class Sampling(NamedTuple):
    """How the sweeps treat one kind. A pair has the values for inference and for training."""

    draw: Draw | None = None  # Makes a random call. Convolutions and linear layers are drawn apart from these.
    weights: tuple[float, float] = (0, 0)  # Of that draw among all.
    kept: tuple[float, float] = (0.4, 0.7)  # The share of a network's operators to measure. Simple ones need few.
    only_in_training: Callable[[Op], bool] = lambda _: False  # Whether the sweep of inference lacks this forward call.
    bytes_per_us: float = 2e6
    macs: Callable[[Op], int] = lambda _: 0  # Its multiply-adds, with a penalty for an awkward shape.
    launches: Callable[[Op], int] = lambda _: 1


def _conv_macs(op: Op) -> int:
    conv = Conv.of(op)
    channels = conv.weight.shape[1]
    penalty = 12 if channels < 8 else 1 if channels % 8 == 0 else 2  # Tensor cores want aligned channels.
    return (conv.input if conv.transposed else op.outputs[0]).numel * math.prod(conv.weight.shape[1:]) * penalty


def _matmul_macs(op: Op) -> int:
    inner, output = op.inputs[-1].shape[-2], op.outputs[0]
    return output.numel * inner * (1 if inner % 8 == output.shape[-1] % 8 == 0 else 3)


def _grouped_macs(op: Op) -> int:
    left, right, *_ = op.inputs
    return 2 * math.prod(left.shape[-2:]) * right.shape[-1]


def _deformed_macs(op: Op) -> int:
    conv = DeformConv.of(op)
    pixels = conv.offset.numel // conv.offset.shape[1]
    sampling = (400 if conv.input.item_bytes == 4 else 5000) * conv.weight.numel // conv.weight.shape[0] * conv.groups
    return pixels * (conv.weight.numel + sampling) * (5 if op.backward else 1)


def _factoring_launches(op: Op) -> int:
    """Count a launch for each few columns. Beyond small matrices, the iterative routines and QR take each in turn."""
    *batch, rows, columns = op.inputs[op.base_name == "cholesky_solve"].shape
    effort = {"_linalg_svd": 40, "_linalg_eigh": 30, "linalg_qr": 8}.get(op.base_name, 1)
    loops = op.base_name == "linalg_qr" or (effort > 1 and max(rows, columns) > 32)
    return (8 + effort * min(rows, columns) // 3) * (math.prod(batch) if loops else 1)


def _distance_macs(op: Op) -> int:
    pairs = (op.inputs if op.backward else op.outputs)[0].numel
    return pairs * (20_000 + 100 * op.inputs[op.backward].shape[-1])  # A whole block computes each.


def _resize_gradient_macs(op: Op) -> int:
    """Count the atomic additions of an antialiased resize's gradient, times the threads that contend for each."""
    if not op.base_name.endswith("_aa_backward"):
        return 0
    grad, result = op.inputs[0], op.outputs[0]
    additions = max(grad.numel, result.numel) * (16 if "bicubic" in op.name else 4)
    return additions * max(grad.numel // result.numel, 1) * (5000 if result.item_bytes == 2 else 4)


def _uses_batch_statistics(op: Op) -> bool:
    return BatchNorm.of(op).training


# What a seed draws depends on the order of the rows, and on their weights.
SAMPLING = {
    "conv": Sampling(kept=(1, 0.7), macs=_conv_macs),
    "elementwise": Sampling(other.elementwise, (9, 5), kept=(0.17, 0.08)),
    "batch_norm": Sampling(other.batch_norm, (5, 14), kept=(0.2, 0.4), only_in_training=_uses_batch_statistics),
    "layer_norm": Sampling(other.layer_norm, (5, 6), bytes_per_us=8e5),
    "group_norm": Sampling(other.group_norm, (5, 5), bytes_per_us=5e5),
    "pool": Sampling(other.pool, (9, 8), bytes_per_us=4e5),
    "reduce": Sampling(other.reduce, (5, 1), kept=(0.4, 0.3)),
    "softmax": Sampling(other.softmax, (2.5, 2.5)),
    "copy": Sampling(other.copy, (7, 0), kept=(0.4, 0.05)),
    "cat": Sampling(other.cat, (9, 0), kept=(0.4, 0.1)),
    "random": Sampling(other.noise, (0, 3), only_in_training=lambda _: True),
    "scatter": Sampling(other.scatter, (0, 2), only_in_training=lambda _: True, bytes_per_us=2e6 / 4),
    "rearrange": Sampling(other.rearrange, (4, 3)),
    "upsample": Sampling(other.upsample, (5, 4), bytes_per_us=1e5),
    "index": Sampling(other.index, (2, 3)),
    "attention": Sampling(
        other.attention,
        (4, 2),
        kept=(1, 0.7),
        only_in_training=lambda op: Attention.of(op).dropout_p > 0,
        macs=lambda op: 3 * op.outputs[0].numel * Attention.of(op).key.shape[-2],
    ),
    "matmul": Sampling(other.batched_matmul, (3, 2), kept=(0.8, 0.8), macs=_matmul_macs),
    "recurrent": Sampling(
        other.recurrent,
        (1, 1),
        kept=(1, 0.7),
        only_in_training=lambda op: Recurrent.of(op).train,
        macs=lambda op: math.prod(op.outputs[0].shape[:2]) * sum(weight.numel for weight in Recurrent.of(op).params),
        launches=lambda op: 2 * op.outputs[0].shape[0] * Recurrent.of(op).num_layers,
    ),
    "sort": Sampling(irregular.sort, (1, 0), bytes_per_us=2e6 / 10),
    "select": Sampling(irregular.select, (0.6, 0), bytes_per_us=2e6 / 4),
    "sample": Sampling(irregular.sample, (1, 1), bytes_per_us=2e6 / 8),
    "weight_norm": Sampling(irregular.weight_norm, (0.3, 0.3)),
    "grouped_matmul": Sampling(irregular.experts, (0.3, 0), macs=_grouped_macs),
    "matmul_8bit": Sampling(
        quantised.matmul, (2, 0), kept=(1, 0), macs=lambda op: op.outputs[0].numel * op.inputs[0].shape[1]
    ),
    "fake_quant": Sampling(quantised.fake_quantisation, (0.5, 0.3), launches=lambda op: len(op.inputs)),
    "deform_conv": Sampling(irregular.deformable, (0.4, 0.3), macs=_deformed_macs, launches=lambda _: 12),
    "fft": Sampling(numerical.transform, (1, 0.3), bytes_per_us=2e6 / 4),
    "linalg": Sampling(
        numerical.linear_algebra,
        (0.5, 0),
        macs=lambda op: 2 * max(tensor.numel for tensor in op.inputs) * op.inputs[0].shape[-2],
        launches=_factoring_launches,
    ),
    "distance": Sampling(numerical.distances, (0.3, 0.3), macs=_distance_macs),
    "ctc": Sampling(
        indexed.ctc, (0, 0.3), only_in_training=lambda _: True, launches=lambda op: op.inputs[op.backward].shape[0] // 2
    ),
    "sample_backward": Sampling(irregular.resample, (0.2, 0.7), bytes_per_us=2e6 / 16, macs=_resize_gradient_macs),
    "optimizer": Sampling(only_in_training=lambda _: True, bytes_per_us=2e6 / 6),
    **dict.fromkeys(
        ("cudnn_forward", "cudnn_backward_data", "cudnn_backward_filter"),
        Sampling(macs=lambda op: 2 * parts_of(op)[0].flops),
    ),
    # A gradient comes with the draw of its forward operator, and its cost follows from that operator's.
    **dict.fromkeys(("conv_data_grad", "conv_filter_grad"), Sampling(kept=(0.4, 1))),
    "batch_norm_grad": Sampling(kept=(0.4, 0.4)),
    **dict.fromkeys("attention_grad recurrent_grad layer_norm_grad group_norm_grad softmax_grad".split(), Sampling()),
    **dict.fromkeys("pool_grad upsample_grad rearrange_grad index_grad".split(), Sampling()),
    "fused": Sampling(),  # It is measured inside compiled networks.
    UNKNOWN: Sampling(),
}
# Draws that widen the kinds above, with their weights in inference and in training.
_FURTHER_DRAWS: dict[Draw, tuple[float, float]] = {
    quantised.linear: (0.7, 0),
    numerical.complex_arithmetic: (1, 0.3),
    indexed.cache_write: (0.7, 0),
    indexed.row_write: (0.7, 0),
    indexed.column_lookup: (1, 0.5),
    indexed.pixel_loss: (0, 0.5),
}


def layer_draws(train: bool) -> dict[Draw, float]:
    """Return the draws of one sweep, with their weights."""
    pairs = {kind.draw: kind.weights for kind in SAMPLING.values() if kind.draw} | _FURTHER_DRAWS
    return {draw: weights[train] for draw, weights in pairs.items() if weights[train]}
