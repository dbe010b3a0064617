"""How each kind of operator passes sizes from its inputs to its outputs."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..arguments import BatchNorm, Cat, Conv, GroupNorm, LayerNorm
from ..kinds import CELLS, PADS
from ..op import Op
from ..operators.reductions import reduced_dims
from .ties import FIXED, Size, Ties, scaled, summed

Sizes = tuple[Size, ...]  # One for each dimension of a tensor.


class SizedCall(NamedTuple):
    """An operator, with the sizes of its inputs in terms of the network's widths."""

    op: Op
    inputs: Sequence[Sizes]
    ties: Ties
    where: str

    def tie(self, first: Size, second: Size, value: int) -> None:
        self.ties.tie(first, second, value, self.where)

    def pinned(self, sizes: Sizes) -> Sizes:
        for size in sizes:
            self.ties.pin(size, f"used by {self.op.base_name} in {self.where}")
        return (FIXED,) * len(sizes)


Rule = Callable[[SizedCall], list[Sizes]]


def unfollowed(call: SizedCall) -> list[Sizes]:
    """Fix all sizes of an operator that no rule follows, so that its widths are reported as unchangeable."""
    for sizes in call.inputs:
        call.pinned(sizes)
    return [(FIXED,) * len(output.shape) for output in call.op.outputs]


def _conv(call: SizedCall) -> list[Sizes]:
    conv, (source, weight, *biases) = Conv.of(call.op), call.inputs
    c_in, c_out, transposed, groups = conv.input.shape[1], call.op.outputs[0].shape[1], conv.transposed, conv.groups
    if conv.depthwise:
        width = scaled(source[1], c_out // c_in)
        call.tie(source[1] if transposed else width, weight[0], conv.weight.shape[0])
        call.pinned(weight[1:2])
    else:
        call.ties.keep_divisible(weight[0], groups)
        grouped = scaled(weight[1], groups)
        taken, width = (weight[0], grouped) if transposed else (grouped, weight[0])
        call.tie(source[1], taken, c_in)
        if transposed and groups > 1 and width:  # So that the variable is the width, and not that of one group.
            width = call.ties.new(c_out)
            call.tie(width, grouped, c_out)
    for bias in biases:
        call.tie(width, bias[0], c_out)
    call.pinned(weight[2:])
    return [(source[0], width, *call.pinned(source[2:]))]


def _linear(call: SizedCall) -> list[Sizes]:
    *biases, source, weight = call.inputs
    call.tie(source[-1], weight[-2], call.op.inputs[-1].shape[-2])
    output = (*call.pinned(source[:-2]), source[-2], weight[-1])
    call.pinned(weight[:-2])
    for bias in biases:
        _tie_broadcast(call, output, bias, call.op.inputs[0].shape)
    return [output]


def _tie_broadcast(call: SizedCall, output: Sizes, sizes: Sizes, shape: Sequence[int]) -> None:
    for wanted, size, value in zip(reversed(output), reversed(sizes), reversed(shape), strict=False):
        if value > 1:
            call.tie(wanted, size, value)


def _elementwise(call: SizedCall) -> list[Sizes]:
    operands = list(zip(call.inputs, (tensor.shape for tensor in call.op.inputs), strict=True))
    output = tuple(
        next((sizes[dim] for sizes, shape in operands if len(shape) >= -dim and shape[dim] > 1), FIXED)
        for dim in range(-len(call.op.outputs[0].shape), 0)
    )
    for sizes, shape in operands:
        _tie_broadcast(call, output, sizes, shape)
    return [output] + [(FIXED,) * len(extra.shape) for extra in call.op.outputs[1:]]


def _batch_norm(call: SizedCall) -> list[Sizes]:
    source, *parameters = call.inputs
    for sizes in parameters:
        call.tie(source[1], sizes[0], BatchNorm.of(call.op).input.shape[1])
    return [source, *((source[1] if statistic.numel else FIXED,) for statistic in call.op.outputs[1:])]


def _group_norm(call: SizedCall) -> list[Sizes]:
    (source, *parameters), norm = call.inputs, GroupNorm.of(call.op)
    if norm.group == norm.C:  # Its groups may be meant to follow the width, or to stay.
        return unfollowed(call)
    for sizes in parameters:
        call.tie(source[1], sizes[0], norm.C)
    call.ties.keep_divisible(source[1], norm.group)
    call.pinned((source[0], *source[2:]))
    return [source, (FIXED, FIXED), (FIXED, FIXED)]


def _layer_norm(call: SizedCall) -> list[Sizes]:
    (source, *parameters), shape = call.inputs, LayerNorm.of(call.op).normalized_shape
    for sizes in parameters:
        _tie_broadcast(call, source, sizes, shape)
    return [source, *((*source[: -len(shape)], *(FIXED,) * len(shape)) for _ in call.op.outputs[1:])]


def _spatial(call: SizedCall) -> list[Sizes]:
    """Follow pooling, upsampling and padding, whose names say how many of the last dimensions they change."""
    source, count = call.inputs[0], int(re.findall(r"(\d)d", call.op.base_name)[0])
    return [(*source[:-count], *call.pinned(source[-count:]))] * len(call.op.outputs)


def _constant_pad(call: SizedCall) -> list[Sizes]:
    source, (_, pads, *_) = call.inputs[0], call.op.args
    padded = {len(source) - 1 - index // 2 for index, pad in enumerate(pads) if pad}
    return [tuple(call.pinned((size,))[0] if dim in padded else size for dim, size in enumerate(source))]


def _reduce(call: SizedCall) -> list[Sizes]:
    source, reduced = call.inputs[0], reduced_dims(call.op)
    keeps_dims = len(call.op.outputs[0].shape) == len(source)
    output = tuple(FIXED if d in reduced else size for d, size in enumerate(source) if keeps_dims or d not in reduced)
    return [output] * len(call.op.outputs)


def _cat(call: SizedCall) -> list[Sizes]:
    shapes, first = [tensor.shape for tensor in call.op.inputs], call.inputs[0]
    if len(set(map(len, shapes))) > 1:
        return unfollowed(call)
    along, stacks = Cat.of(call.op).dim % len(call.op.outputs[0].shape), call.op.base_name == "stack"
    for sizes in call.inputs[1:]:
        for dim, value in enumerate(shapes[0]):
            if stacks or dim != along:
                call.tie(first[dim], sizes[dim], value)
    if stacks:
        return [(*first[:along], FIXED, *first[along:])]
    return [(*first[:along], summed(sizes[along] for sizes in call.inputs), *first[along + 1 :])]


_BY_KIND: dict[str, Rule] = {
    "conv": _conv,
    "matmul": _linear,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "pool": _spatial,
    "upsample": _spatial,
    "elementwise": _elementwise,
    "softmax": _elementwise,
    "reduce": _reduce,
    "cat": _cat,
}
_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys("clone copy _to_copy fill zero zeros_like ones_like full_like flip roll".split(), _elementwise),
    **dict.fromkeys(PADS, _spatial),
    "constant_pad_nd": _constant_pad,
    **dict.fromkeys(("glu", *CELLS), unfollowed),
}


def rule_of(op: Op) -> Rule:
    return _BY_NAME.get(op.base_name) or _BY_KIND.get(op.kind, unfollowed)
