"""Says how much of its target an indexed write touches, and whether it adds to it."""

import math

from ..op import Op
from ..tensor import TensorSpec


def written_elements(op: Op) -> int:
    """Return how many elements an operator of the kind `scatter` writes or adds to. A mask may select everything."""
    (target, where, *rest), name = op.args, op.base_name
    if name.startswith("nll_loss"):  # One for each label.
        return op.inputs[1 + name.endswith("backward")].numel
    if name.startswith("scatter"):
        return int(rest[0].numel)
    if name == "masked_scatter":
        return int(min(target.numel, rest[0].numel))
    if name == "index_put":
        return _put_elements(target, where)
    return int(target.numel // max((target.shape or (1,))[where], 1) * rest[0].numel)


def accumulates(op: Op) -> bool:
    """Tell whether an operator of the kind `scatter` combines its values with the target's, or replaces them."""
    if op.base_name == "index_put":
        _, _, _, accumulate, *_ = op.args
        return bool(accumulate)
    return op.base_name not in ("scatter", "index_copy", "index_fill", "masked_scatter")


def _put_elements(target: TensorSpec, indices: tuple[TensorSpec | None, ...]) -> int:
    given = {dim: index for dim, index in enumerate(indices) if index}
    if any(index.dtype == "bool" for index in given.values()):
        return target.numel
    rank = max((len(index.shape) for index in given.values()), default=0)
    shapes = ((1,) * (rank - len(index.shape)) + index.shape for index in given.values())
    broadcast = map(max, zip(*shapes, strict=True))
    return math.prod(broadcast) * math.prod(size for dim, size in enumerate(target.shape) if dim not in given)
