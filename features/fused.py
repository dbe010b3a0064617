"""The features of a Triton kernel that Inductor has fused: its loop, how it reads, and what it computes."""

from collections import Counter

from ..graph.arguments import Fused
from ..graph.kinds import ELEMENTWISE_COST
from ..graph.op import Op
from .access import Row, alignment

_ACCESSES = ("in_order", "indexed", "transposed", "broadcast")
# Operators that cost more than their bytes, by a part of their name. A norm divides and takes a root for each element.
_COSTLY = """batch_norm layer_norm group_norm var_mean softmax _grad cat pool upsample pad index embedding rand
    slice_scatter clone bias grid_sampler cumsum max_pool atomic_add""".split()
_OTHER_COST = 1


def fused(op: Op) -> Row:
    kernel = Fused.of(op)
    elements, names = kernel.rows * kernel.row_length, kernel.operators
    loaded_bytes: Counter[str] = Counter()
    for tensor, access in zip(kernel.inputs, kernel.accesses, strict=True):
        loaded_bytes[access] += tensor.nbytes
    costs = [ELEMENTWISE_COST.get(name, _OTHER_COST) for name in names]
    width = kernel.width * (set(kernel.accesses) != {"in_order"})  # A flat loop knows nothing of dimensions.
    return {
        "elements": elements,
        "flops": elements * (sum(1 + 4 * cost for cost in costs) + sum(kernel.taps)),
        "item_bytes": min(tensor.item_bytes for tensor in op.outputs),
        "widest_item_bytes": max(tensor.item_bytes for tensor in (*kernel.inputs, *op.outputs)),
        "loop_rows": kernel.rows,
        "row_length": kernel.row_length,
        "row_fill": kernel.row_length / (1 << (kernel.row_length - 1).bit_length()),  # Blocks are powers of two.
        "row_align": alignment(kernel.row_length),
        "rows_align": alignment(kernel.rows),
        "along_memory": kernel.along_memory,
        "whole_rows": kernel.whole_rows,
        "width": width,
        "width_align": alignment(width),
        "stores": len(op.outputs),
        "stored_share": sum(tensor.numel for tensor in op.outputs) / elements,
        "taps": sum(kernel.taps),
        "most_taps": max(kernel.taps, default=0),
        "operators": len(names),
        "highest_cost": max(costs),
        "total_cost": sum(costs),
        **{f"{access}_loads": kernel.accesses.count(access) for access in _ACCESSES},
        **{f"{access}_bytes_each": loaded_bytes[access] / elements for access in _ACCESSES},
        **{f"with_{part.lstrip('_')}": sum(part in name for name in names) for part in _COSTLY},
    }
