"""Finds where a sequence of blocks can be cut without a change to its kernels, so that each piece is compiled once."""

from collections.abc import Sequence
from typing import NamedTuple

from ...arguments import Conv
from ...block_list import TracedBlock, shifted
from ...graph import Graph, Memory, Node
from .compile import Surroundings, compile_graph
from .layout import Census, census_of, channels_inner
from .lowerings import is_fusible


class BlockFacts(NamedTuple):
    census: Census
    opens_apart: bool  # Whether no kernel can take in work of both this block and the one before.
    input_order: int  # The `inner` that it needs of its input when convolutions run channels-last.
    is_recurrent: bool = False  # Then no block of the sequence is compiled.


def facts_of(block: TracedBlock) -> BlockFacts:
    """A block opens apart if a library call is the first to read its input, and all else waits for a library."""
    nodes, census = block.graph.nodes, census_of([node.op for node in block.graph.nodes])
    if any(node.op.kind == "recurrent" for node in nodes):
        return BlockFacts(census, False, 1, is_recurrent=True)
    first = next((node for node in nodes if block.inputs[:1] == node.reads[:1]), None)
    if len(block.inputs) != 1 or first is None or is_fusible(first.op) or block.inputs[0] in block.graph.outputs:
        return BlockFacts(census, False, 1)
    later: set[int] = set()  # The buffers that depend on a library call.
    for node in nodes:
        if not is_fusible(node.op) or not later.isdisjoint(node.reads):
            later.update(node.writes)
        elif block.inputs[0] in node.reads:
            return BlockFacts(census, False, 1)
    view = first.op.inputs[0]
    return BlockFacts(census, view.is_dense, channels_inner(view) if first.op.traits.view is Conv else 1)


def compile_blocks(blocks: Sequence[TracedBlock], around: Surroundings) -> TracedBlock:
    """Compile some neighbouring blocks as one."""
    graph = compile_graph(_joined(blocks), around=around)
    return TracedBlock(graph, sum(block.length for block in blocks), blocks[0].inputs)


def _joined(blocks: Sequence[TracedBlock]) -> Graph:
    """Return the graph that tracing the blocks as one sequence would give, as far as compiling needs it."""
    nodes: list[Node] = []
    outputs, first_buffer, first_module, weight_bytes = blocks[0].inputs, 0, 0, 0
    for block in blocks:
        graph = block.graph
        used = {*block.inputs, *graph.outputs, *(buffer for node in graph.nodes for buffer in node.reads + node.writes)}
        numbers = {buffer: first_buffer + buffer for buffer in used} | dict(zip(block.inputs, outputs, strict=True))
        for op, module, reads, writes in graph.nodes:
            buffers = (tuple([numbers[buffer] for buffer in own]) for own in (reads, writes))
            nodes.append(Node(op, shifted(module, first_module), *buffers))
        outputs = tuple(numbers[buffer] for buffer in graph.outputs)
        first_buffer, first_module = first_buffer + max(used, default=0) + 1, first_module + block.length
        weight_bytes += _memory(graph).weight_bytes
    memory = Memory(weight_bytes, _memory(blocks[0].graph).input_bytes, (), _memory(blocks[-1].graph).result_bytes)
    return Graph(tuple(nodes), outputs=outputs, memory=memory)


def _memory(graph: Graph) -> Memory:
    assert graph.memory  # A trace always has it.
    return graph.memory
