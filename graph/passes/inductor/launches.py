"""Writes the scheduled kernels down as nodes, with the memory that is held while each runs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...graph import Node
from ...memory import allocated
from ...op import Op
from ...operators.fused import fused_op
from ...tensor import TensorSpec
from .ir import BROADCAST, KernelLoop, Load, Scheduled, Value, memoised
from .layout import inner_dim


class CompiledNode(NamedTuple):
    node: Node
    source: int  # The index of the uncompiled node whose turn it is.
    modules: tuple[str, ...]
    live_bytes: int


def needed(kernels: Sequence[Scheduled]) -> list[Scheduled]:
    """Drop the stores that nothing loads, and the kernels that are left with none."""
    live: dict[Scheduled, None] = {}
    for kernel in reversed(kernels):
        used = [value for value in kernel.stores if value.kept or not live.keys().isdisjoint(value.loaded_by)]
        if used or not kernel.call.region:
            live[kernel] = None
            kernel.stores = used if kernel.loop else kernel.stores
    return list(reversed(live))


class Launches:
    """Numbers the buffers, and lets a kernel overwrite an operand that it is the last to need."""

    def __init__(self, kernels: Sequence[Scheduled], first_free: int) -> None:
        self._buffers: dict[Value, int] = {}
        self._numbers = itertools.count(first_free)
        self._held: dict[Value, int] = {}
        self.live_bytes = 0
        freed = _freed_after(kernels)
        self.all = [launch for kernel in kernels if (launch := self._launch(kernel, freed[kernel]))]

    def buffer(self, value: Value) -> int:
        if value.home:
            return self.buffer(value.home)
        if value.given is not None:
            return value.given
        if value not in self._buffers:
            self._buffers[value] = next(self._numbers)
        return self._buffers[value]

    def result_buffer(self, value: Value) -> int:
        return self.buffer(value.kept_as or value)

    def _launch(self, kernel: Scheduled, freed: list[Value]) -> CompiledNode | None:
        in_place = self._overwrite(kernel, freed)
        for home in map(_home, kernel.stores):
            if home.given is None and home not in self._held:
                self._held[home] = allocated(home.spec.nbytes)
                self.live_bytes += self._held[home]
        live_bytes, call = self.live_bytes, kernel.call
        for home in freed:
            self.live_bytes -= self._held.pop(home, 0)
        writes = tuple(map(self.buffer, kernel.stores))
        if kernel.library:
            node = Node(kernel.library, call.node.module, tuple(map(self.buffer, kernel.operands)), writes)
            return CompiledNode(node, call.index, (node.module,), live_bytes)
        if kernel.loop is None:
            return None
        operations = kernel.body.steps
        _, names, modules = zip(*sorted(operations), strict=True)
        _, costliest = max(zip(operations.values(), operations, strict=True))  # A tie goes to the later step.
        reads = tuple(map(self.buffer, kernel.body.loads))
        node = Node(_triton_op(kernel, names, in_place), costliest.module, reads, writes)
        return CompiledNode(node, call.index, tuple(dict.fromkeys(modules)), live_bytes)

    def _overwrite(self, kernel: Scheduled, freed: list[Value]) -> bool:
        result = kernel.stores[0]
        for value, load in kernel.body.loads.items():
            if value in self._held and value in freed and not result.home:
                fits = load.one_to_one and load.inner == result.inner and value.spec.nbytes == result.spec.nbytes
                if fits or (kernel.library and kernel.library.in_place and value is kernel.operands[0]):
                    self._buffers[result], self._held[result] = self.buffer(value), self._held.pop(value)
                    return True
        return False


def _freed_after(kernels: Sequence[Scheduled]) -> dict[Scheduled, list[Value]]:
    """List for each kernel the memory that it is the last to use, unless the caller has given it or gets it."""
    last_use = {
        _home(value): kernel
        for kernel in kernels
        for value in (*kernel.stores, *kernel.body.loads)
        if value.given is None
    }
    kept = {_home(value) for kernel in kernels for value in kernel.stores if value.kept}
    freed: dict[Scheduled, list[Value]] = {kernel: [] for kernel in kernels}
    for home, kernel in last_use.items():
        if home not in kept:
            freed[kernel].append(home)
    return freed


def _home(value: Value) -> Value:
    return _home(value.home) if value.home else value


def _triton_op(kernel: Scheduled, names: tuple[str, ...], in_place: bool) -> Op:
    assert kernel.loop
    loads = tuple([(value.spec, load) for value, load in kernel.body.loads.items()])
    stores = tuple([(value.spec, value.inner) for value in kernel.stores])
    return _fused(loads, stores, names, kernel.loop, in_place)


@memoised
def _fused(
    loads: tuple[tuple[TensorSpec, Load], ...],
    stores: tuple[tuple[TensorSpec, int], ...],
    names: tuple[str, ...],
    loop: KernelLoop,
    in_place: bool,
) -> Op:
    """Describe a Triton kernel. Each tensor that it stores comes with its `inner`."""
    largest, inner = max(stores, key=lambda store: store[0].numel)
    ordered = [(load.nbytes, load.inner) for _, load in loads if load.inner]
    order = inner if loop.row_length == 1 else max(ordered, default=(0, 1))[1]
    dim = inner_dim(inner, largest)
    return fused_op(
        tuple([_loaded(tensor, load) for tensor, load in loads]),
        tuple([_access(load, order) for _, load in loads]),
        tuple([load.taps for _, load in loads]),
        names,
        loop.rows,
        loop.row_length,
        loop.along_memory,
        loop.whole_rows and loop.plain_order,
        1 if dim is None else largest.shape[dim],
        outputs=tuple([tensor for tensor, _ in stores]),
        in_place=in_place,
    )


def _loaded(tensor: TensorSpec, load: Load) -> TensorSpec:
    if load.nbytes == tensor.nbytes:
        return tensor
    return TensorSpec((max(round(load.nbytes / tensor.item_bytes), 1),), (1,), tensor.dtype)


def _access(load: Load, order: int) -> str:
    if load.inner == BROADCAST:
        return "broadcast"
    return "transposed" if load.inner != order else "in_order" if load.one_to_one else "indexed"
