"""Gives what a network launches at other widths. A compiled one is resized as it was traced, and compiled again."""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from ..graph import Graph, Node
from ..op import Op
from ..passes.inductor.compile import Surroundings, compile_graph
from ..passes.pipeline import apply_passes
from .groups import Group, resized_op, width_groups

if TYPE_CHECKING:
    from ..pytorch.run import Traced

_MOST_PADDING = 8  # Inductor pads a matmul's sizes to a multiple of this, or of a part of it.


class LayerCall(NamedTuple):
    """A call of a convolution or a matmul."""

    node: int  # Its place in the network as that runs.
    module: str
    op: Op  # With the memory order and the bias that it runs with, but without padding.
    is_compiled: bool = False

    def launched(self, op: Op) -> list[Op]:
        """Return what the call launches if it becomes `op`: that, or its padded form after the copies that pad."""
        if not self.is_compiled or op.kind == "conv":
            return [op]
        result = len(op.inputs)
        alone = Graph((Node(op, self.module, tuple(range(result)), (result,)),), outputs=(result,))
        return [node.op for node in compile_graph(alone).nodes]


@dataclass(frozen=True)
class ResizableNetwork:
    """A network before it is compiled, when its widths can still be followed from layer to layer."""

    graph: Graph
    inputs: tuple[int, ...] = ()  # The buffers behind its arguments.
    compiled: tuple[str, ...] = ()  # The modules that run compiled; "" is the whole network.

    @classmethod
    def of(cls, traced: "Traced") -> "ResizableNetwork":
        config = traced.config
        graph = apply_passes(traced.graph, replace(config, compile=False)).with_notices(traced.after_passes().notices)
        return cls(graph, traced.inputs, traced.wrapped if config.compile is None else ("",) * config.compile)

    @functools.cached_property
    def groups(self) -> list[Group]:
        return width_groups(self.graph, self.inputs, self.graph.outputs)

    @functools.cached_property
    def running(self) -> Graph:
        """The network as it runs at its present widths."""
        return self.as_run(self.graph)

    def as_run(self, resized: Graph) -> Graph:
        """Return a resized copy of `graph` as it runs."""
        return compile_graph(resized, self.compiled) if self.compiled else resized

    @functools.cached_property
    def calls(self) -> dict[int, LayerCall]:
        """The convolutions and matmuls, by their place in `graph`. Those that compiling removes are missing."""
        places: dict[Hashable, deque[int]] = defaultdict(deque)
        for place, node in enumerate(self.running.nodes):
            if node.op.traits.weighted:
                places[_identity(node)].append(place)
        # The fast path of `TransformerEncoderLayer` is one C++ call, into which the compiler cannot see.
        opaque = {node.module for node in self.graph.nodes if node.op.base_name == "_addmm_activation"}
        found = {}
        for index, node in enumerate(self.graph.nodes):
            if node.op.traits.weighted and (waiting := places[_identity(node)]):
                place = waiting.popleft()
                op = _unpadded(self.running.nodes[place].op, node.op)
                is_compiled = _is_within(node.module, self.compiled) and not _is_within(node.module, opaque)
                found[index] = LayerCall(place, node.module, op, is_compiled)
        return found

    def following(self, group: Group, widths: Sequence[int]) -> list[Counter[Op]]:
        """Count, for each of these widths of a group, the launches that depend on it."""
        nodes = self.graph.nodes
        if not self.compiled:
            alike = Counter((nodes[index].op, tuple(uses)) for index, uses in group.uses.items())
            counts: list[Counter[Op]] = [Counter() for _ in widths]
            for own, width in zip(counts, widths, strict=True):
                for (op, uses), count in alike.items():
                    own[resized_op(op, uses, width - group.width)] += count
            return counts
        counts = [Counter(node.op for node in part.nodes) for part in self._compiled_parts(group, widths)]
        at_the_edges = functools.reduce(Counter.__and__, counts)  # They only hand tensors to the rest, or take them.
        return [own - at_the_edges for own in counts]

    def _compiled_parts(self, group: Group, widths: Sequence[int]) -> list[Graph]:
        """Compile a group's operators without the rest of the network, which would take long at every width."""
        nodes = self.graph.nodes
        read_outside = {buffer for index, node in enumerate(nodes) if index not in group.uses for buffer in node.reads}
        written = {buffer for index in group.uses for buffer in nodes[index].writes}
        outputs = tuple(written & {*read_outside, *self.graph.outputs})
        own_calls = (self.calls[index].op for index in group.uses if index in self.calls)
        around = Surroundings(
            channels_last=any(op.outputs[0].suggests_channels_last for op in own_calls),
            convolution_follows=any(node.op.kind == "conv" for node in nodes[max(group.uses) + 1 :]),
        )
        used = [(nodes[index], group.uses[index]) for index in sorted(group.uses)]

        def part(change: int) -> Graph:
            own = (node._replace(op=resized_op(node.op, uses, change)) for node, uses in used)
            return compile_graph(Graph(tuple(own), outputs=outputs), self.compiled, around)

        return [part(width - group.width) for width in widths]


def _is_within(module: str, outers: Iterable[str]) -> bool:
    return any(not outer or f"{module}.".startswith(f"{outer}.") for outer in outers)


def _identity(node: Node) -> Hashable:
    """Return what compiling leaves as it is of a convolution or a matmul."""
    op = node.op
    sizes = *op.inputs[1 if op.kind == "conv" else -1].shape, *op.outputs[0].shape
    return node.module, op.kind, *(-(-size // _MOST_PADDING) for size in sizes)


def _unpadded(compiled: Op, traced: Op) -> Op:
    if traced.kind == "conv":
        return compiled
    bias_apart = compiled.name != traced.name
    return traced._replace(name=compiled.name, args=traced.args[1:3]) if bias_apart else traced
