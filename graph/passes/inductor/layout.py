"""Decides whether convolutions run channels-last, and follows a memory order through views and operators."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...arguments import Conv
from ...op import Op
from ...tensor import TensorSpec
from .ir import BROADCAST, OpCall, Value, memoised

# Inductor's figures for a convolution's time in channels-last, over that in NCHW.
_GROUPED, _NARROW, _NARROWING, _OTHER = 1.358, 0.783, 0.725, 0.823
_NARROW_CHANNELS = 64
_NODES_FOR_EACH_CONVOLUTION = 300  # With more, Inductor leaves the order alone.
_FX_NODES_FOR_EACH_OPERATOR = 5.5  # Inductor counts weights, views and the parts of a norm too.


class Census(NamedTuple):
    """What Inductor's `decide_layout_opt` looks at. The counts of a network's parts add up."""

    operators: int
    convolutions: int
    narrow: int
    unsuited: int  # Those that keep a training step in NCHW.
    added_work: float  # The multiply-adds that channels-last would cost more.

    def prefers_channels_last(self, train: bool) -> bool:
        if self.operators * _FX_NODES_FOR_EACH_OPERATOR >= _NODES_FOR_EACH_CONVOLUTION * self.convolutions:
            return False
        return not self.unsuited and self.narrow < self.convolutions if train else self.added_work <= 0


def census_of(ops: Sequence[Op]) -> Census:
    convolutions = [_ratio_and_work(op) for op in ops if op.kind == "conv"]
    ratios = [ratio for ratio, _ in convolutions]
    added_work = sum([(ratio - 1) * work for ratio, work in convolutions])
    unsuited = ratios.count(_GROUPED) + ratios.count(_NARROWING)
    return Census(len(ops), len(ratios), ratios.count(_NARROW), unsuited, added_work)


@memoised
def _ratio_and_work(op: Op) -> tuple[float, int]:
    """Return a convolution's time in channels-last over that in NCHW, and its multiply-adds."""
    conv = Conv.of(op)
    walked = conv.input if conv.transposed else op.outputs[0]
    return _time_ratio(conv), walked.numel * math.prod(conv.weight.shape[1:])


def _time_ratio(conv: Conv) -> float:
    outputs, inputs, height, *_ = conv.weight.shape
    if conv.groups > 1 and inputs > 1:
        return _GROUPED
    if max(outputs, inputs) <= _NARROW_CHANNELS:
        return _NARROW
    return _NARROWING if 2 * outputs <= inputs and height > 1 else _OTHER


@memoised
def inner_dim(inner: int, view: TensorSpec) -> int | None:
    """Return the dimension of a view that runs along memory, if it has one."""
    for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if stride <= inner < stride * size:
            return dim
    return None


def carried(inner: int, view: TensorSpec, result: TensorSpec) -> int:
    """Return the memory order that an operand suggests for a result with the same dimensions."""
    dim, extra = inner_dim(inner, view), len(result.shape) - len(view.shape)
    if dim is None or extra < 0:
        return BROADCAST
    return result.strides[dim + extra] * (inner // view.strides[dim])


def required_inner(call: OpCall, view: TensorSpec) -> int:
    """Return the memory order in which a library call needs an operand, or gives a result."""
    return channels_inner(view) if call.channels_last else 1


@memoised
def channels_inner(view: TensorSpec) -> int:
    """Return the memory order that makes an image channels-last. Any other tensor keeps its own."""
    return next((view.strides[dim] for dim in (1, 3, 2) if view.shape[dim] > 1), 1) if len(view.shape) == 4 else 1


def wanted_inner(value: Value) -> int | None:
    """Return the memory order that a value's first library call needs, or its caller. A slice asks for no change."""
    for call, view in value.readers:
        if not call.fusible:
            return required_inner(call, view) if view.numel == value.spec.numel else 1
    return 1 if value.kept else None


def as_channels_last(view: TensorSpec) -> TensorSpec:
    if len(view.shape) != 4 or (view.suggests_channels_last and not view.is_contiguous):
        return view
    return TensorSpec.dense(view.shape, view.dtype, channels_last=True)
