"""Builds kernels as Inductor does. A pointwise value is not computed until something needs it in memory.

Until then it is a formula, which each of its readers takes into its own.
"""

from collections.abc import Collection, Sequence

from ...op import Op
from ...tensor import TensorSpec
from .ir import BROADCAST, Body, KernelLoop, Load, OpCall, Read, Scheduled, Step, Value, both_loads, memoised
from .layout import carried, required_inner, wanted_inner
from .loops import pointwise_loop, reduced, reduction_loop, split
from .scheduler import Scheduler

_MAX_SHARED_READS, _MAX_READS, _MAX_OPERATIONS = 4, 8, 30  # Inductor stores a formula that has grown past these.
_MAX_UNROLLED_ROW = 7
_NEVER_SPLIT = ("argmax", "argmin")  # One block walks each row, however long.
_OPAQUE_LOAD = Load(0, BROADCAST, False)  # It orders the kernels, but nothing can be fused across it.


def whole(value: Value) -> Read:
    return Read(value, value.spec)


class Builder:
    """Offers the few primitives that every operator is made of. `call` is the operator that is being lowered."""

    call: OpCall

    def __init__(self) -> None:
        self.scheduler = Scheduler()
        self._copies: dict[tuple[Value, int], Value] = {}
        self._conversions: dict[tuple[Read, str], Value] = {}

    def pointwise(self, result: Value, name: str, reads: Sequence[Read], operations: int = 1) -> Read:
        """Compute each element of the result from the same element of each operand."""
        result.body = self._body(result.spec, name, reads, operations)
        return whole(result)

    def gather(self, result: Value, name: str, reads: Sequence[Read], operations: int, taps: int = 1) -> Read:
        """Compute each element of the result from `taps` elements that lie elsewhere in each operand."""
        result.body = self._body(result.spec, name, reads, operations, taps)
        return whole(result)

    def reduce(self, results: Sequence[Value], name: str, reads: Sequence[Read], dims: Collection[int]) -> list[Read]:
        """Reduce over some dimensions of the first operand."""
        space = TensorSpec.dense(reads[0].view.shape, "float32")
        body = self._body(space, name, reads, len(results))
        loop = reduction_loop(space, dims, _inner_of(body))
        if loop.row_length <= _MAX_UNROLLED_ROW:
            for result in results:
                result.body = _unrolled(body, space, dims)
            return list(map(whole, results))
        if name in _NEVER_SPLIT:
            self.scheduler.add(Scheduled(self.call, body, list(results), loop))
        else:
            self._reduce_in_stages(body, loop, list(results))
        return list(map(whole, results))

    def reduce_windows(self, results: Sequence[Value], name: str, reads: Sequence[Read], window: int) -> None:
        """Reduce a window of the operand for each element of the results, in a loop of its own."""
        space = results[0].spec
        loop = KernelLoop(space.numel, window, along_memory=False, whole_rows=False, in_order=False)
        self.scheduler.add(Scheduled(self.call, self._body(space, name, reads, 2, window), list(results), loop))

    def _reduce_in_stages(self, body: Body, loop: KernelLoop, results: list[Value]) -> None:
        if not (stages := split(loop)):
            self.scheduler.add(Scheduled(self.call, body, results, loop))
            return
        partials = [Value(TensorSpec.dense((stages[0].rows,), "float32")) for _ in results]
        loads = {partial: Load(partial.spec.nbytes, 1, one_to_one=False) for partial in partials}
        self._reduce_in_stages(body, stages[0], partials)
        self._reduce_in_stages(Body(loads, {self._step("sum"): 1}), stages[1], results)

    def join(self, result: Value, parts: Sequence[Value]) -> None:
        """Complete a value whose parts were stored straight into its memory. That launches nothing."""
        self.scheduler.add(Scheduled(self.call, Body(dict.fromkeys(parts, _OPAQUE_LOAD), {}), [result]))

    def library(self, op: Op, reads: Sequence[Read], results: Sequence[Value]) -> None:
        """Call a library, which needs its operands stored, and in its own memory order."""
        operands = tuple([self._operand(read) for read in reads])
        for result in results:
            result.inner = required_inner(self.call, result.spec)
        body = Body(dict.fromkeys(operands, _OPAQUE_LOAD), {})
        self.scheduler.add(Scheduled(self.call, body, list(results), None, op, operands))

    def _operand(self, read: Read) -> Value:
        value, view = read
        inner = required_inner(self.call, view)
        self.store(value)
        if value.inner == inner:
            return value
        if view.numel < value.spec.numel:  # Only that part is copied.
            value = self.copy_of(read)
            inner = required_inner(self.call, value.spec)
        return self.stored(value, inner)

    def copy_of(self, read: Read, name: str = "clone") -> Value:
        """Return the formula of a view's contiguous copy."""
        return self.pointwise(Value(TensorSpec.dense(read.view.shape, read.view.dtype)), name, [read]).value

    def converted(self, read: Read, dtype: str) -> Value:
        """Return a view's contiguous copy in another dtype. All who ask for it share one."""
        if (read, dtype) not in self._conversions:
            copy = self._conversions[read, dtype] = Value(TensorSpec.dense(read.view.shape, dtype))
            self.pointwise(copy, "_to_copy", [read])
        return self._conversions[read, dtype]

    def stored(self, value: Value, inner: int) -> Value:
        """Return the value in memory and in this order, which may take a copy."""
        self.store(value, inner)
        if value.inner == inner:
            return value
        if (value, inner) not in self._copies:
            copy = self._copies[value, inner] = Value(value.spec)
            self.pointwise(copy, "clone", [whole(value)])
            self.store(copy, inner)
        return self._copies[value, inner]

    def store(self, value: Value, inner: int | None = None) -> None:
        """Give a formula its kernel. Its memory order is that which a library will need, or that of its operands."""
        if body := value.body:
            value.inner = inner or wanted_inner(value) or _inner_of(body)
            value.body = None
            self.scheduler.add(Scheduled(self.call, body, [value], pointwise_loop(value.spec, value.inner)))

    def store_if_costly(self, value: Value) -> None:
        """Store a formula that is too large to be worked out again by each of several readers."""
        if value.body and _exceeds(value.body, _MAX_SHARED_READS):
            self.store(value)

    def store_if_compound(self, value: Value) -> None:
        """Store a formula that reads more than one element, as Inductor's `realize_hint` does."""
        if value.body and _reads(value.body) > 1:
            self.store(value)

    def store_if_overgrown(self, value: Value) -> None:
        if value.body and _exceeds(value.body, _MAX_READS):
            self.store_if_compound(value)

    def _step(self, name: str) -> Step:
        return Step(self.call.index, name, self.call.node.module)

    def _body(self, space: TensorSpec, name: str, reads: Sequence[Read], operations: int, taps: int = 0) -> Body:
        loads: dict[Value, Load] = {}
        steps: dict[Step, int] = {}
        elements = space.numel
        for value, view in reads:
            broadcast = None if taps else _broadcast(view, elements)
            if broadcast and value.body:
                self.store_if_costly(value)
            if broadcast and not value.body:  # Such as a bias, or a norm's weight.
                loads[value] = both_loads(value, loads[value], broadcast) if value in loads else broadcast
                continue
            if value.body:
                steps |= value.body.steps
            for source, load in _loads(value, view, space, taps, repeated=bool(broadcast)).items():
                loads[source] = both_loads(source, loads[source], load) if source in loads else load
        steps[self._step(name)] = operations
        return Body(loads, steps)


@memoised
def _broadcast(view: TensorSpec, elements: int) -> Load | None:
    """Return the load of a view whose elements are repeated to make this many, or None if it has enough."""
    return Load(view.nbytes, BROADCAST, False) if view.nbytes // view.item_bytes < elements else None


def _loads(value: Value, view: TensorSpec, space: TensorSpec, taps: int, repeated: bool) -> dict[Value, Load]:
    """Return what it takes to read a view of a value, for each element of `space`. `taps` is 0 if that is pointwise."""
    own = value.body.loads if value.body else {value: Load(view.nbytes, value.inner)}
    if not taps and view[:2] == value.spec[:2] == space[:2]:
        return own
    share = min(view.nbytes / max(value.spec.nbytes, 1), 1)
    one_to_one, scale = share == 1 and not (taps or repeated), share if value.body else 1
    return {
        source: Load(
            load.nbytes * (scale if load.inner else 1),
            carried(load.inner, view, space) if load.inner and not repeated else BROADCAST,
            load.one_to_one and one_to_one,
            load.taps * (taps or 1),
        )
        for source, load in own.items()
    }


def _unrolled(body: Body, space: TensorSpec, dims: Collection[int]) -> Body:
    """Turn a reduction of a few elements into a pointwise formula."""
    result = reduced(space, dims)
    taps = space.numel // result.numel
    loads = {
        value: Load(load.nbytes, carried(load.inner, space, result), load.one_to_one and taps == 1, load.taps * taps)
        for value, load in body.loads.items()
    }
    return Body(loads, body.steps)


def _inner_of(body: Body) -> int:
    """Return the memory order of most loads. A tie goes to the uncompiled order."""
    orders = [load.inner for load in body.loads.values() if load.inner]
    return max(sorted(set(orders)), key=orders.count, default=1)


def _reads(body: Body) -> int:
    return sum([load.taps for load in body.loads.values()])


def _exceeds(body: Body, max_reads: int) -> bool:
    """Tell whether a formula has more reads than this, or too many operations. Each read counts as one."""
    reads = _reads(body)
    return reads > max_reads or reads + sum(body.steps.values()) > _MAX_OPERATIONS
