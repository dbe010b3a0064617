"""Turns a graph's buffers into values that never change, as functionalisation does before Inductor sees a graph."""

from collections.abc import Mapping, Sequence

from ...graph import Graph
from ...op import Op
from ...tensor import TensorSpec
from .ir import EAGER, OpCall, Read, Value, memoised
from .lowerings import is_fusible


def calls_of(graph: Graph, regions: Sequence[int], orders: Mapping[int, int]) -> tuple[list[OpCall], dict[int, Value]]:
    """Return the graph's calls, and the last value of each buffer. `orders` has the `inner` of some inputs."""
    calls: list[OpCall] = []
    current: dict[int, Value] = {}
    for index, (node, region) in enumerate(zip(graph.nodes, regions, strict=True)):
        op, reads = node.op, []
        views, fusible = _inputs_and_fusibility(op)
        for buffer, view in zip(node.reads, views, strict=True):
            if not (value := current.get(buffer)):
                value = current[buffer] = Value(view, buffer)
                value.inner = orders.get(buffer, 1)
            reads.append(Read(value, view))
        if region != EAGER and op.name == "clone.default" and reads[0].value.spec == op.outputs[0] == op.args[0]:
            current[node.writes[0]] = reads[0].value  # Inductor drops a copy that changes nothing.
            continue
        call = OpCall(index, node, region, reads, [], fusible and region != EAGER)
        for value, view in reads:
            value.readers.append((call, view))
        for buffer, spec in zip(node.writes, op.outputs, strict=False):
            value = current[buffer] = _written(spec, current[buffer]) if buffer in current else Value(spec)
            call.results.append(value)
        calls.append(call)
    for buffer in graph.outputs:
        if buffer in current:
            current[buffer].kept = True
    for value in (value for call in calls if call.index + 1 in graph.waits for value in call.results):
        value.kept |= not value.readers  # The host reads it.
    return calls, current


@memoised
def _inputs_and_fusibility(op: Op) -> tuple[tuple[TensorSpec, ...], bool]:
    return op.inputs, is_fusible(op)


def _written(spec: TensorSpec, old: Value) -> Value:
    """Return the value that a write in place leaves in a buffer."""
    if old.given is not None or old.home:  # The caller's own tensor changes, such as a cache or a running mean.
        return Value(spec, kept=True, home=old.home or old)
    return Value(old.spec if spec.numel < old.spec.numel else spec)
