"""Turns a graph's buffers into values that never change, as functionalisation does before Inductor sees a graph."""

from collections.abc import Mapping, Sequence

from ...graph import Graph
from ...tensor import TensorSpec
from .ir import EAGER, OpCall, Read, Value


def calls_of(graph: Graph, regions: Sequence[int], orders: Mapping[int, int]) -> tuple[list[OpCall], dict[int, Value]]:
    """Return the graph's calls, and the last value of each buffer. `orders` has the `inner` of some inputs."""
    calls: list[OpCall] = []
    current: dict[int, Value] = {}
    for index, (node, region) in enumerate(zip(graph.nodes, regions, strict=True)):
        op, call = node.op, OpCall(index, node, region, [], [])
        for buffer, view in zip(node.reads, op.inputs, strict=True):
            if buffer not in current:
                current[buffer] = Value(view, given=buffer, inner=orders.get(buffer, 1))
            call.reads.append(Read(current[buffer], view))
        if region != EAGER and op.name == "clone.default" and call.reads[0].value.spec == op.outputs[0] == op.args[0]:
            current[node.writes[0]] = call.reads[0].value  # Inductor drops a copy that changes nothing.
            continue
        for value, view in call.reads:
            value.readers.append((call, view))
        for buffer, spec in zip(node.writes, op.outputs, strict=False):
            current[buffer] = _written(spec, current.get(buffer))
            call.results.append(current[buffer])
        calls.append(call)
    for buffer in graph.outputs:
        if buffer in current:
            current[buffer].kept = True
    for value in (value for call in calls if call.index + 1 in graph.waits for value in call.results):
        value.kept |= not value.readers  # The host reads it.
    return calls, current


def _written(spec: TensorSpec, old: Value | None) -> Value:
    if old is None:
        return Value(spec)
    if old.given is not None or old.home:  # The caller's own tensor changes, such as a cache or a running mean.
        return Value(spec, kept=True, home=old.home or old)
    return Value(old.spec if spec.numel < old.spec.numel else spec)
