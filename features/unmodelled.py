"""Describes operators that belong to no kind, well enough to guess their time from their arithmetic and traffic.

The FLOPs are those of `torch.utils.flop_counter` where it has a formula, and otherwise the textbook counts. As
everywhere, a multiply-add is 2 FLOPs, even of complex numbers.
"""

import math
from collections.abc import Callable

from ..graph.op import Op
from .access import Row
from .gemm import PRODUCT_EFFICIENCY, causal_share
from .numerical import DIRECT_EFFICIENCY, matrix_work

_PARTIAL_WRITES = frozenset("index_copy index_fill index_reduce scatter_reduce put _index_put_impl".split())
_LOOKUPS = frozenset(("take", "searchsorted"))


def unmodelled(op: Op) -> Row:
    """Return the work of an operator without a kind. One that has no formula only moves its operands."""
    in_bytes, out_bytes = (sum(tensor.nbytes for tensor in tensors) for tensors in (op.inputs, op.outputs))
    if touches_part_of_first(op):
        in_bytes -= op.inputs[0].nbytes
        out_bytes = max(t.numel for t in op.inputs[1:]) * op.inputs[0].item_bytes if op.in_place else out_bytes
        in_bytes += out_bytes
    row = {"in_bytes": in_bytes, "out_bytes": out_bytes, "flops": 0, "steps": 1, "efficiency": DIRECT_EFFICIENCY}
    return row | _ARITHMETIC[op.base_name](op) if op.base_name in _ARITHMETIC else row


def counts_arithmetic(op: Op) -> bool:
    """Tell whether a guess at this operator's time rests on its FLOPs too."""
    return op.base_name in _ARITHMETIC or op.traits.counts_flops


def touches_part_of_first(op: Op) -> bool:
    """Tell whether this is one of the rarer operators that touch their first operand only where indices point."""
    return op.base_name in (_PARTIAL_WRITES if op.in_place else _LOOKUPS)


def _product(flops: float) -> Row:
    return {"flops": flops, "efficiency": PRODUCT_EFFICIENCY}


def _matmul(op: Op) -> Row:
    return _product(2 * op.outputs[0].numel * op.inputs[0].shape[-1])


def _scaled_grouped_matmul(op: Op) -> Row:
    left, right, *_ = op.inputs  # A 2-D operand is split among the groups, so each of its elements is in one product.
    return _product(2 * right.numel * left.shape[-2] if len(right.shape) == 2 else 2 * left.numel * right.shape[-1])


def _summed_matmuls(op: Op) -> Row:
    _, left, right = op.inputs
    return _product(2 * left.numel * right.shape[-1])


def _attention(op: Op, products: float, causal_argument: int) -> Row:
    query, key, value = op.inputs[op.base_name.endswith("backward") :][:3]
    share = causal_share(query.shape[-2], key.shape[-2]) if op.args[causal_argument] is True else 1
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return _product(products * share * scores * (query.shape[-1] + value.shape[-1]))


def _convolution(op: Op) -> Row:
    result, weight = op.outputs[0], op.inputs[1]
    channels = result.shape[-1 if op.base_name == "conv_tbc" else 1]
    return {"flops": 2 * result.numel * weight.numel / max(channels, 1)}


def _linear_algebra(factoring: float, solving: float = 0, matrix: int = 0) -> Callable[[Op], Row]:
    return lambda op: matrix_work(op, op.inputs[matrix], factoring, solving)


_FORMULAS: dict[str, Callable[[Op], Row]] = {
    "_scaled_mm_v2 _weight_int8pack_mm _weight_int4pack_mm _mixed_dtypes_linear": _matmul,
    "_scaled_grouped_mm _scaled_grouped_mm_v2": _scaled_grouped_matmul,
    "addbmm": _summed_matmuls,
    "_scaled_dot_product_flash_attention": lambda op: _attention(op, 2, 4),
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": lambda op: _attention(op, 2, 6),
    "_scaled_dot_product_flash_attention_backward": lambda op: _attention(op, 5, 11),
    "_scaled_dot_product_efficient_attention_backward": lambda op: _attention(op, 5, 11),
    "_scaled_dot_product_cudnn_attention_backward": lambda op: _attention(op, 5, 14),
    """conv_tbc cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu
    _slow_conv2d_forward slow_conv_dilated2d slow_conv_dilated3d _conv_depthwise2d conv_depthwise3d""": _convolution,
    "cholesky linalg_ldl_factor_ex": _linear_algebra(1 / 3),
    "linalg_lu": _linear_algebra(2 / 3),
    "geqrf linalg_householder_product": _linear_algebra(4 / 3),
    "linalg_ldl_solve": _linear_algebra(0, 2),
    "triangular_solve": _linear_algebra(0, 1, matrix=1),
    "linalg_matrix_exp": _linear_algebra(10),  # Five products, for the polynomial of degree 18.
    "linalg_pinv linalg_eig": _linear_algebra(22),
}
_ARITHMETIC = {name: formula for names, formula in _FORMULAS.items() for name in names.split()}
