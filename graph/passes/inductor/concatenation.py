"""Lowers a concatenation: as a formula that picks among its parts, or by storing each part straight into the result."""

from .builder import Builder
from .ir import OpCall, Read, Value
from .layout import carried, wanted_inner

_MAX_PICKED_PARTS = 8
_POINTWISE_KINDS = ("elementwise", "copy", "cat", "batch_norm", "rearrange")


def concatenation(builder: Builder, call: OpCall) -> None:
    (result,), parts = call.results, [read for read in call.reads if read.view.numel]
    movable = [not value.body and _can_move(value, view.numel) for value, view in parts]
    pointwise_next = not result.kept and all(reader.node.op.kind in _POINTWISE_KINDS for reader, _ in result.readers)
    picks = (pointwise_next and not all(movable)) or not (any(movable) or any(map(_follows_reduction, parts)))
    if picks and len(parts) <= _MAX_PICKED_PARTS:
        builder.gather(result, "cat", parts, 4 * len(parts))
        return
    suggested = (carried(value.inner, view, result.spec) for value, view in parts if not value.body)
    result.inner = wanted_inner(result) or max(suggested, default=1) or 1
    builder.join(result, [_place(builder, part, result) for part in parts])


def _can_move(value: Value, elements: int) -> bool:
    """Whether the kernel that stores a value may still be told to store it elsewhere."""
    shared_image = len(value.readers) > 1 and len(value.spec.shape) == 4  # Its layout was fixed as it was stored.
    own_kernel = value.body or (value.kernel and value.kernel.loop and not shared_image)
    fixed = value.home or value.kept or any(kernel.library for kernel in value.loaded_by)
    return bool(own_kernel) and not fixed and elements == value.spec.numel


def _follows_reduction(part: Read) -> bool:
    loops = (value.kernel.loop for value in (part.value.body.loads if part.value.body else ()) if value.kernel)
    return any(loop and loop.row_length > 1 for loop in loops)


def _place(builder: Builder, part: Read, result: Value) -> Value:
    value, view = part
    if not _can_move(value, view.numel):
        value = builder.copy_of(part, "cat")
    builder.store(value, carried(result.inner, result.spec, value.spec))
    value.home = result
    return value
