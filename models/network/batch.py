"""Joins many networks into one set of arrays. Each is a chain of parts, which are packed once and reused."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...features.hardware import Floats
from ...graph.graph import Graph
from ...graph.op import Op
from .op_rows import NUMBERS, OP_FEATURES, OpRow

Indices = NDArray[np.intp]
# One use of a buffer by a node.
_TOUCH = np.dtype(
    [("read_bytes", np.float32), ("node", np.int32), ("buffer", np.int32), ("reads", "?"), ("writes", "?")]
)


class PackedGraph(NamedTuple):
    """A graph as bytes, which join faster than arrays do. Its first buffers are the outputs of the part before it."""

    sizes: bytes  # How many nodes, touches, buffers and outputs it has.
    features: bytes
    numbers: bytes
    touches: bytes
    outputs: bytes


def pack(graph: Graph, rows: Mapping[Op, OpRow], inputs: Sequence[int] = ()) -> PackedGraph:
    """Pack a graph for `join`. `inputs` are the buffers that it takes from the part before it."""
    own = [rows[node.op] for node in graph.nodes]
    numbered = {buffer: number for number, buffer in enumerate(inputs)}
    touches = []
    for index, (node, row) in enumerate(zip(graph.nodes, own, strict=True)):
        sizes = dict.fromkeys(node.reads + node.writes, 0.0)
        for buffer, size in zip(node.reads, row.read_bytes, strict=True):
            sizes[buffer] += size
        touches += [
            (size, index, numbered.setdefault(buffer, len(numbered)), buffer in node.reads, buffer in node.writes)
            for buffer, size in sizes.items()
        ]
    handed_on = [numbered.setdefault(buffer, len(numbered)) for buffer in graph.outputs]
    return PackedGraph(
        np.array([len(own), len(touches), len(numbered), len(handed_on)], np.intp).tobytes(),
        b"".join([row.features for row in own]),
        b"".join([row.numbers for row in own]),
        np.array(touches, _TOUCH).tobytes(),
        np.array(handed_on, np.intp).tobytes(),
    )


class Touches(NamedTuple):
    """Every use of a buffer, sorted by buffer and then by launch order."""

    node: Indices
    buffer: Indices
    read_bytes: Floats
    reads: NDArray[np.bool_]
    writes: NDArray[np.bool_]


class Batch(NamedTuple):
    starts: Indices  # Each network's first node.
    lengths: Indices
    features: Floats  # A row for each node, a column for each of OP_FEATURES.
    numbers: NDArray[Any]  # A NUMBERS record for each node.
    touches: Touches

    def sums(self, values: NDArray[Any]) -> Floats:
        """Add up the nodes of each network."""
        return np.add.reduceat(values, self.starts, dtype=np.float64)

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """Give each node its network's value."""
        return values.repeat(self.lengths, axis=0)


def repeats(values: Indices) -> NDArray[np.bool_]:
    """Tell of each value whether it equals the one before."""
    same = np.zeros(len(values), bool)
    same[1:] = values[1:] == values[:-1]
    return same


def join(chains: Sequence[Sequence[PackedGraph]]) -> Batch:
    """Join each chain of parts into one network of a batch. Each chain must hold at least one node."""
    fields = PackedGraph(*map(b"".join, zip(*itertools.chain.from_iterable(chains), strict=True)))
    sizes = np.frombuffer(fields.sizes, np.intp).reshape(-1, 4)
    node_counts, touch_counts, buffer_counts, output_counts = sizes.T
    first_node, _, first_buffer, first_output = (sizes.cumsum(0) - sizes).T
    part_counts = np.array([len(chain) for chain in chains])
    ends = part_counts.cumsum()
    firsts = ends - part_counts

    owner = np.arange(len(sizes)).repeat(output_counts)
    outputs = np.frombuffer(fields.outputs, np.intp) + first_buffer[owner]
    inputs = (first_buffer + buffer_counts - first_output)[owner] + np.arange(len(owner))
    has_next = np.ones(len(sizes), bool)
    has_next[ends - 1] = False
    followed = has_next[owner]
    same = np.arange(buffer_counts.sum())
    same[inputs[followed]] = outputs[followed]
    while (same[same] != same).any():  # A part may hand on what it was given.
        same = same[same]

    touches = np.frombuffer(fields.touches, _TOUCH)
    buffer = same[touches["buffer"] + first_buffer.repeat(touch_counts)]
    node = touches["node"] + first_node.repeat(touch_counts)
    order = np.argsort(buffer.astype(np.min_scalar_type(len(same))), kind="stable")  # Narrow keys get a radix sort.
    columns = (column[order] for column in (node, buffer, touches["read_bytes"], touches["reads"], touches["writes"]))
    numbers, lengths = np.frombuffer(fields.numbers, NUMBERS), np.add.reduceat(node_counts, firsts)
    features = np.frombuffer(fields.features, np.float32).reshape(-1, len(OP_FEATURES))
    return Batch(first_node[firsts], lengths, features, numbers, Touches(*columns))
