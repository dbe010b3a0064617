"""The pass itself: lower each call, schedule the kernels, and put the compiled graph together."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...arguments import Conv
from ...graph import LOSS, OPTIMIZER, Graph, HostWork, Phases
from ...memory import by_last_use
from ...op import Op
from .attention import fused_attention
from .builder import Builder
from .dataflow import calls_of
from .int8 import without_weight_copies
from .ir import EAGER, OpCall, Scheduled, Value
from .launches import CompiledNode, Launches, needed
from .layout import census_of
from .lowerings import lower


class Surroundings(NamedTuple):
    """What the rest of a network decides for a part that is compiled by itself. The defaults are a whole network's."""

    is_first: bool = True
    channels_last: bool | None = None  # None if the graph's own convolutions decide.
    input_buffers: tuple[int, ...] = ()
    input_order: int = 1  # The `inner` in which the part before has stored those,
    output_order: int = 1  # and that which the part after needs.
    convolution_follows: bool = False


_WHOLE = Surroundings()


def compile_graph(graph: Graph, modules: Collection[str] = ("",), around: Surroundings = _WHOLE) -> Graph:
    """Return the graph as it runs when each of these modules is wrapped in `torch.compile`."""
    if graph.is_compiled:
        return graph
    regions = _regions(graph, modules)
    if replaced := fused_attention(graph, regions) | without_weight_copies(graph, regions):
        graph = graph.rewritten(replaced)
        regions = _regions(graph, modules)
    calls, values = calls_of(graph, regions, dict.fromkeys(around.input_buffers, around.input_order))
    _mark(calls, graph.phases is not None, around)

    builder = Builder()
    for call in calls:
        lower(builder, call)
        for result in call.results:
            if result.kept:
                _keep(builder, result, around.output_order)
            elif result.body:
                _store_if_due(builder, result)

    kernels = builder.scheduler.kernels()
    launches = Launches(needed(kernels), first_free=max((0, *values, *graph.outputs)) + 1)
    outputs = (launches.result_buffer(values[buffer]) if buffer in values else buffer for buffer in graph.outputs)
    graph = _assembled(replace(graph, outputs=tuple(outputs)), regions, launches.all, around.is_first)
    _break_cycles(calls, kernels)
    return graph


def _break_cycles(calls: Sequence[OpCall], kernels: Sequence[Scheduled]) -> None:
    """Let the records be freed at once. Left to the garbage collector, they would make the pass half as slow again."""
    for call in calls:
        del call.reads, call.results
    for kernel in kernels:
        del kernel.body, kernel.stores, kernel.operands


def _regions(graph: Graph, modules: Collection[str]) -> list[int]:
    """Number each node by its compiled graph. A backward graph has the negated number of its forward graph."""
    opaque, compiled = tuple(map(_prefix, _uncompiled_modules(graph))), list(map(_prefix, modules))
    numbers = {name: _region(name, opaque, compiled) for name in {node.module for node in graph.nodes}}
    regions = [numbers[node.module] for node in graph.nodes]
    if graph.phases:
        return [region if index < graph.phases.backward else -region for index, region in enumerate(regions)]
    # Dynamo breaks the graph wherever the host reads a tensor.
    return [own and own + len(modules) * bisect.bisect(graph.waits, index) for index, own in enumerate(regions)]


def _uncompiled_modules(graph: Graph) -> set[str]:
    """Name the modules that run as they are, even inside a compiled one."""
    found = {LOSS, OPTIMIZER}
    for op, module, _, _ in graph.nodes:
        if op.base_name == "_addmm_activation":  # In inference, a TransformerEncoderLayer is one C++ call.
            found.add(module)
        elif op.kind == "recurrent":  # Dynamo breaks the graph here, and gives up on a whole loop that has a break.
            found.add(".".join(itertools.takewhile(lambda part: not part.isdecimal(), module.split("."))))
    return found


def _prefix(module: str) -> str:
    """Close a name with a dot. A module lies within another if its prefix starts with the other's."""
    return module and module + "."


def _region(module: str, opaque: tuple[str, ...], compiled: Sequence[str]) -> int:
    """Number a module by the first of the `compiled` prefixes that it starts with, unless it lies in an opaque one."""
    if not (own := _prefix(module)).startswith(opaque):
        for number, outer in enumerate(compiled, 1):
            if own.startswith(outer):
                return number
    return EAGER


def _mark(calls: Sequence[OpCall], train: bool, around: Surroundings) -> None:
    """Say of each call whether it runs channels-last, and whether its strides are padded."""
    convolutions = [call for call in calls if not call.fusible and call.node.op.traits.view is Conv]
    last_convolution = {call.region: call.index for call in convolutions}
    forward_ops: dict[int, list[Op]] = defaultdict(list)
    for call in calls:
        call.pads_strides = call.index > last_convolution.get(call.region, -1) and not around.convolution_follows
        if call.region > 0:
            forward_ops[call.region].append(call.node.op)
    channels_last = {
        region: census_of(ops).prefers_channels_last(train) if around.channels_last is None else around.channels_last
        for region, ops in forward_ops.items()
    }
    for call in convolutions:
        call.channels_last = channels_last.get(abs(call.region), False) and len(call.node.op.outputs[0].shape) == 4


def _keep(builder: Builder, value: Value, inner: int) -> None:
    """Store a result in the order that the caller expects. If a library has given it another, a copy is kept."""
    value.kept_as = builder.stored(value, 1 if value.home else inner)
    value.kept, value.kept_as.kept = False, True


def _store_if_due(builder: Builder, value: Value) -> None:
    """Store a new formula, unless its readers are better off working it out themselves."""
    assert value.body
    region, readers = builder.call.region, {call for call, _ in value.readers}
    near = [call for call in readers if call.region == region]
    if len(near) < len(readers):
        recomputed = all(call.region in (region, -region) for call in readers)
        saved_bytes = sum(load.nbytes for load in value.body.loads.values() if load.inner)
        if not recomputed or saved_bytes > value.spec.nbytes:  # A backward pass recomputes what saves no memory.
            builder.store(value)
    if len(near) > 1:
        builder.store_if_costly(value)
        if not all(call.fusible for call in near):
            builder.store_if_compound(value)
    builder.store_if_overgrown(value)


def _assembled(graph: Graph, regions: Sequence[int], launches: Sequence[CompiledNode], is_first: bool) -> Graph:
    nodes, sources, modules, live_bytes = zip(*launches, strict=True) if launches else ((),) * 4
    host = [graph.host[source] if graph.host and regions[source] == EAGER else HostWork() for source in sources]
    if host and regions[sources[0]] != EAGER and is_first:
        host[0] = HostWork(modules=1)  # The call of the compiled wrapper.
    turns = list(itertools.accumulate(sources, max))
    return replace(
        graph,
        nodes=nodes,
        memory=(graph.memory or by_last_use(graph))._replace(live_bytes=live_bytes, kept_bytes=0),
        host=(*host, HostWork()),
        phases=graph.phases and Phases(*(sum(turn < start for turn in turns) for start in graph.phases)),
        gradients=(),
        waits=tuple(bisect.bisect_left(turns, index) for index in graph.waits),
        covers=modules,
    )
