"""Turns the product of an int8 linear layer into the one that torchao runs when it is compiled.

Uncompiled, it copies the transposed weight in each call, and multiplies few rows in float32. Compiled, it does neither.
"""

from collections.abc import Sequence

from ....errors import TilewaveError
from ...graph import Graph, Node
from ...op import Op
from .ir import EAGER

_IN_FLOAT32 = ["_to_copy", "_to_copy", "mm", "_to_copy"]  # What follows the copy, in the place of `_int_mm`.


def without_weight_copies(graph: Graph, regions: Sequence[int]) -> dict[int, list[Node]]:
    """Return the nodes that take the place of each copy and its product, by index. Raise if it has too few rows."""
    replaced: dict[int, list[Node]] = {}
    for index, copy in enumerate(graph.nodes):
        if not _copies_weight(copy.op) or regions[index] == EAGER:
            continue
        after = graph.nodes[index + 1 : index + 1 + len(_IN_FLOAT32)]
        names = [node.op.base_name for node in after]
        if names[:1] == ["_int_mm"] and after[0].reads[1:] == copy.writes:
            product = after[0]
            op = product.op._replace(args=(product.op.inputs[0], *copy.op.inputs))
            replaced |= {index: [], index + 1: [product._replace(op=op, reads=(product.reads[0], *copy.reads))]}
        elif names == _IN_FLOAT32 and after[1].reads == copy.writes:
            raise TilewaveError(
                f"compiled, an int8 layer needs more than 16 rows, but {copy.module or 'the model'} gets"
                f" {after[0].op.inputs[0].shape[0]}. Use a larger batch or fp8, or do not compile"
            )
    return replaced


def _copies_weight(op: Op) -> bool:
    return op.name == "clone.default" and op.args[0].dtype == "int8" and op.args[0].strides[:-1] == (1,)
