"""Computes an operator's physical floor: the time that no kernel can beat, however good it is.

That is the longer of its arithmetic at the card's peak for its compute dtype, and of the bytes that cannot be in the
cache at the card's bandwidth. Only work that every kernel must do counts, which is often less than the features say.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..datasets.schema import Gpu
from ..graph.arguments import Attention, Conv
from ..graph.kinds import UNKNOWN, forward_kind
from ..graph.op import Op
from ..graph.operators.algorithms import is_by_algorithm, parts_of
from .gemm import causal_share
from .hardware import Floats
from .scaling import Rates, driver_peaks
from .table import Columns

# The FP64 rate over the FP32 rate, with tensor cores where they help, by compute capability.
_FP64_SHARES = {"8.0": 1, "9.0": 1} | dict.fromkeys(("6.0", "7.0", "10.0"), 1 / 2)
_OTHER_FP64_SHARE = 1 / 32
# `driver_peaks` knows these generations' tensor cores, or overrates them. Others may be up to this much faster.
_RATED_CAPABILITIES = frozenset("6.0 6.1 6.2 7.0 7.5 8.0 8.6 8.9 9.0 12.0 12.1".split())
_UNRATED_GAIN = 16
_TRANSFORMED_TAPS = 2  # After a Winograd or Fourier transform, a filter of any size costs at least this many taps.


class Floors(NamedTuple):
    """The least times of some operators, by each of the two limits."""

    arithmetic_us: Floats
    memory_us: Floats

    @property
    def us(self) -> Floats:
        return np.asarray(np.maximum(self.arithmetic_us, self.memory_us))


def speed_limits(gpu: Gpu) -> Rates:
    """Return rates that a GPU cannot exceed, judged by what its driver reports."""
    peaks = driver_peaks(gpu)
    gain = 1 if gpu.capability in _RATED_CAPABILITIES else _UNRATED_GAIN
    if gpu.capability == "0.0":  # Nothing is known about the CPU on which a collection is rehearsed.
        return Rates(*[math.inf] * len(peaks))
    return peaks._replace(tf32_flops=gain * peaks.tf32_flops, fp16_flops=gain * peaks.fp16_flops)


def floors(ops: Sequence[Op], columns: Columns, gpu: Gpu, limits: Rates) -> Floors:
    """Return the floors of operators of one kind, given their features."""
    arithmetic_us = np.zeros(len(ops))
    if ops[0].traits.counts_flops or ops[0].kind == UNKNOWN:  # Other kinds' FLOPs are only a measure of effort.
        pairs = zip(ops, columns["flops"].tolist(), strict=True)
        arithmetic_us = np.array([_arithmetic_us(op, flops, gpu, limits) if flops else 0.0 for op, flops in pairs])
    cached_bytes = gpu.l2_bytes * (1 + columns["in_place"])  # An operand that is overwritten is counted twice.
    cold_bytes = np.maximum(columns["moved_bytes"] - cached_bytes, 0)
    for row in np.flatnonzero(cold_bytes).tolist():
        cold_bytes[row] -= _spared_bytes(ops[row], columns["in_bytes"][row], columns["out_bytes"][row])
    return Floors(arithmetic_us, np.maximum(cold_bytes, 0) / limits.memory_bytes)


def _arithmetic_us(op: Op, flops: float, gpu: Gpu, limits: Rates) -> float:
    dtype = op.inputs[-1 if op.kind == "matmul" else 0].dtype  # A matmul's first operand may be its addend.
    if forward_kind(op.kind) == "attention":  # Its kernels compute float32 from several products in TF32.
        call = Attention.of(op)
        share = causal_share(call.query.shape[-2], call.key.shape[-2]) if call.is_causal else 1
        return share * flops / _flops_per_us(dtype, True, gpu, limits)
    direct_us = flops / _flops_per_us(dtype, op.tf32, gpu, limits)
    if dtype == "float32" and (conv := _convolution(op)) and not conv.depthwise and max(conv.stride) == 1:
        return min(direct_us, flops * _TRANSFORMED_TAPS / math.prod(conv.weight.shape[2:]) / limits.fp32_flops)
    return direct_us


def _flops_per_us(dtype: str, tf32: bool, gpu: Gpu, limits: Rates) -> float:
    """Return the peak rate for a compute dtype. A complex multiply-add takes four real ones."""
    real = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}.get(dtype)
    if real:
        return _flops_per_us(real, tf32, gpu, limits) / 4
    if dtype == "float64":
        return limits.fp32_flops * _FP64_SHARES.get(gpu.capability, _OTHER_FP64_SHARE)
    if dtype in ("float16", "bfloat16"):
        return limits.fp16_flops
    if dtype.startswith(("float8", "int8", "uint8")):
        return 2 * limits.fp16_flops
    return limits.tf32_flops if tf32 else limits.fp32_flops


def _spared_bytes(op: Op, in_bytes: float, out_bytes: float) -> float:
    """Return how many of the bytes that an operator's features count a kernel may leave untouched."""
    kind = forward_kind(op.kind)
    if op.kind in ("index", "sample", "sample_backward", "scatter"):  # All its indices may point to one place.
        return in_bytes + op.in_place * out_bytes
    if op.kind in ("upsample", "rearrange"):  # One that shrinks its input skips the rest.
        return max(in_bytes - out_bytes, 0)
    if op.base_name == "log_sigmoid_forward":  # CUDA leaves its second result empty.
        return out_bytes - op.outputs[0].nbytes
    if kind == "attention" and (call := Attention.of(op)).is_causal:  # No query sees the keys after the last query.
        return (call.key.nbytes + call.value.nbytes) * max(1 - call.query.shape[-2] / max(call.key.shape[-2], 1), 0)
    if kind == "grouped_matmul":  # An expert without a token is not read.
        tokens, experts, *_ = op.inputs
        return experts.nbytes * max(1 - tokens.shape[0] / experts.shape[0], 0) * (len(experts.shape) == 3)
    if conv := _convolution(op):
        return in_bytes * _stepped_over(conv.weight.shape[2:], conv.stride)
    if op.kind == "pool" and "adaptive" not in op.name:
        _, window, stride, *_ = op.args
        rank = 3 if "3d" in op.name else 2
        return in_bytes * _stepped_over((window * rank)[:rank], stride or window)
    overlaps = sum(max(tensor.nbytes - tensor.span * tensor.item_bytes, 0) for tensor in op.inputs)
    return min(overlaps, in_bytes)  # The windows of an unfolded view share their elements.


def _stepped_over(window: Sequence[int], stride: Sequence[int]) -> float:
    """Return the share of an input that lies between the windows. One stride may stand for all dimensions."""
    return 1 - math.prod(min(size / step, 1) for size, step in zip(window, [*stride] * len(window), strict=False))


def _convolution(op: Op) -> Conv | None:
    """Return the arguments of a convolution in any of its forms: forward, a gradient, or by a named algorithm."""
    if is_by_algorithm(op):
        return Conv.of(parts_of(op)[0].as_in_pytorch())
    return Conv.of(op) if op.traits.view is Conv else None
