"""The records that the compiling pass works on: values, the calls between them, and the kernels that they become.

Strides are always those of the uncompiled run. A compiled tensor's memory order is one number beside them, `inner`:
the stride of the dimension that is really contiguous. So 1 means the uncompiled order, and H * W means that an NCHW
tensor is kept channels-last.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from ...graph import Node
from ...op import Op
from ...tensor import TensorSpec

EAGER = 0  # The region of the calls that are not compiled.
BROADCAST = 0  # The `inner` of a load that has no say in the memory order.

# For functions of an operator or a tensor alone. Layers repeat within a network, and among the candidates of a search.
memoised = functools.lru_cache(maxsize=20_000)


@dataclass(eq=False, slots=True)
class Value:
    """One version of a buffer's content. Writing in place makes a new value."""

    spec: TensorSpec
    given: int | None = None  # Its buffer, if it exists before the call as a weight or an input does.
    kept: bool = False  # It outlives the call.
    readers: "list[tuple[OpCall, TensorSpec]]" = field(default_factory=list)  # Each with its view of the value.

    body: "Body | None" = None  # How to compute it, for as long as it is not stored in memory.
    inner: int = 1
    kernel: "Scheduled | None" = None  # The one that stores it.
    loaded_by: "list[Scheduled]" = field(default_factory=list)
    home: "Value | None" = None  # The value whose memory it shares.
    kept_as: "Value | None" = None  # Itself or its copy, whichever the caller gets.


class Read(NamedTuple):
    value: Value
    view: TensorSpec


@dataclass(eq=False, slots=True)
class OpCall:
    """A node of the uncompiled graph, with values in the place of its buffers."""

    index: int
    node: Node
    region: int  # Kernels fuse only within one compiled graph.
    reads: list[Read]
    results: list[Value]
    fusible: bool  # Whether Inductor writes its code, rather than call a library.
    channels_last: bool = False  # Whether it is a convolution that Inductor runs in that format.
    pads_strides: bool = False  # Whether its buffers may have gaps, as they do unless a convolution comes after it.


class Load(NamedTuple):
    """How a computation reads one stored value."""

    nbytes: float
    inner: int  # In the strides of what is being computed.
    one_to_one: bool = True  # Each element is read for exactly one element of the result.
    taps: int = 1  # The elements that are read for each element of the result.


def both_loads(source: Value, one: Load, other: Load) -> Load:
    """Join two loads of one value. Parts of it are taken to be different parts."""
    nbytes = min(one.nbytes + other.nbytes, max(source.spec.nbytes, one.nbytes, other.nbytes))
    taps = one.taps + other.taps if nbytes > max(one.nbytes, other.nbytes) else max(one.taps, other.taps)
    return Load(nbytes, one.inner or other.inner, one.one_to_one and other.one_to_one, taps)


class Step(NamedTuple):
    """An operator that has become a part of a computation."""

    position: int
    name: str
    module: str


class Body(NamedTuple):
    """A computation over stored values."""

    loads: dict[Value, Load]
    steps: dict[Step, int]  # Each with about how many of Inductor's primitive operations it takes.


class KernelLoop(NamedTuple):
    """The iteration space of a kernel. A pointwise one has rows of one element."""

    rows: int
    row_length: int = 1
    along_memory: bool = True  # Whether a row's elements are neighbours.
    whole_rows: bool = True  # Whether the contiguous dimension lies within a row, unlike a group norm's channels.
    plain_order: bool = True  # Whether it walks the dimensions in the order of the shape.
    in_order: bool = True  # Whether a row, read as one flat range, runs through memory without jumps back.
    partial: bool = False  # Whether its rows are the parts of longer ones.


@dataclass(eq=False, slots=True)
class Scheduled:
    """A Triton kernel, a library call, or a concatenation whose parts were written in place and which runs nothing."""

    call: OpCall  # The last one that it serves.
    body: Body
    stores: list[Value]
    loop: KernelLoop | None = None  # Only a Triton kernel has one.
    library: Op | None = None  # A library call,
    operands: tuple[Value, ...] = ()  # and the value behind each of its inputs.
    position: int = 0
