"""A network as the sequence of operators that it launches."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ..errors import TilewaveError
from .notice import Notice
from .op import Op

Phase = Literal["forward", "backward", "optimizer"]
LOSS, OPTIMIZER = "(loss)", "(optimizer)"  # In the place of a module's name, in a training step.


class Node(NamedTuple):
    """One call of an operator, and the buffers that tie it to the others."""

    op: Op
    module: str  # "layer2.0.conv1"; empty for the root module.
    reads: tuple[int, ...]  # The buffer behind each of `op.inputs`. Views share their buffer.
    writes: tuple[int, ...]  # The buffer behind each of `op.outputs`.


class HostWork(NamedTuple):
    """What the host does between two launches, apart from issuing the operator."""

    modules: int = 0  # Calls of a module,
    functions: int = 0  # of any function or attribute of PyTorch,
    views: int = 0  # and of an operator that launches nothing.
    autograd_nodes: int = 0  # Steps of the backward pass.


class Memory(NamedTuple):
    """What a call holds in the GPU's memory, apart from the workspaces of its operators."""

    weight_bytes: int
    input_bytes: int
    live_bytes: tuple[int, ...]  # For each node: the tensors that the call has made and still holds, its results too.
    result_bytes: int = 0  # Of those, what the call returns,
    kept_bytes: int = 0  # and what else outlives it, such as autocast's copies of the weights.


class Phases(NamedTuple):
    """The nodes at which the later parts of a training step begin."""

    backward: int
    optimizer: int


class Gradient(NamedTuple):
    """The gradient of one parameter, in a training step."""

    ready: int  # How many nodes have run when it is complete.
    nbytes: int
    dtype: str


@dataclass(frozen=True)
class Graph:
    """The operators of one call, in launch order, at fixed shapes, precision and layout. Views are left out."""

    nodes: tuple[Node, ...]
    warnings: tuple[str, ...] = ()  # What the reader had to assume, as text.
    capturable: bool = True  # False if the call waits for the host, which a CUDA graph cannot hold.
    outputs: tuple[int, ...] = field(default=(), compare=False)  # The buffers that the call returns, where known.
    memory: Memory | None = field(default=None, compare=False)  # None if the reader could not follow it.
    host: tuple[HostWork, ...] = field(default=(), compare=False)  # Before each node, and after the last.
    phases: Phases | None = None  # None for inference.
    gradients: tuple[Gradient, ...] = field(default=(), compare=False)  # Earliest first, if the trace noted them.
    notices: tuple[Notice, ...] = field(default=(), compare=False)  # The warnings as data; see `with_notices`.
    covers: tuple[tuple[str, ...], ...] | None = field(default=None, compare=False)  # If compiled: each node's modules.
    waits: tuple[int, ...] = field(default=(), compare=False)  # The nodes before which the host reads a tensor.

    def __post_init__(self) -> None:
        known = {str(notice): notice for notice in self.notices}  # A user may set the warnings alone, so they lead.
        object.__setattr__(self, "notices", tuple(known.get(text) or Notice("other", text) for text in self.warnings))
        if self.phases is None:
            return
        count = len(self.nodes)
        whole = isinstance(self.phases, Phases) and all(type(start) is int for start in self.phases)
        if not (whole and 0 <= self.phases.backward < self.phases.optimizer <= count):
            raise TilewaveError(
                f"a graph of {count} operators needs Phases with 0 <= backward < optimizer <= {count},"
                f" got {self.phases!r}"
            )

    def with_notices(self, notices: Collection[Notice]) -> "Graph":
        """Return the graph with these notices, and with their texts as its warnings."""
        return replace(self, warnings=tuple(map(str, notices)), notices=tuple(notices))

    @property
    def is_compiled(self) -> bool:
        """Whether some or all of it is as `torch.compile` runs it."""
        return self.covers is not None

    def phase_of(self, index: int) -> Phase:
        """Return the part of a training step that a node belongs to. All of inference is "forward"."""
        if self.phases is None or index < self.phases.backward:
            return "forward"
        return "backward" if index < self.phases.optimizer else "optimizer"

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The flow of data, as pairs of node indices: the last writer of a buffer, and a reader."""
        writer: dict[int, int] = {}
        edges: list[tuple[int, int]] = []
        for index, node in enumerate(self.nodes):
            edges += [(writer[buffer], index) for buffer in dict.fromkeys(node.reads) if buffer in writer]
            writer.update(dict.fromkeys(node.writes, index))
        return edges

    def rewritten(self, replacements: Mapping[int, Sequence[Node]]) -> "Graph":
        """Return a graph in which the node at each given index is replaced by any number of nodes.

        New nodes inherit the host work, live bytes and phase of the node that they replace.
        """
        groups = [replacements.get(index, (node,)) for index, node in enumerate(self.nodes)]
        starts = [0, *itertools.accumulate(map(len, groups))]

        def inherited(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple([value for index, value in enumerate(values) for _ in replacements.get(index, (None,))])

        return replace(
            self,
            nodes=tuple(itertools.chain.from_iterable(groups)),
            memory=self.memory and self.memory._replace(live_bytes=inherited(self.memory.live_bytes)),
            host=inherited(self.host),
            covers=self.covers and inherited(self.covers),
            waits=tuple(starts[index] for index in self.waits),
            phases=self.phases and Phases(*(starts[start] for start in self.phases)),
            gradients=tuple(gradient._replace(ready=starts[gradient.ready]) for gradient in self.gradients),
        )

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} operators)"
