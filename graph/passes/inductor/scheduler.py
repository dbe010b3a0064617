"""Merges each new kernel with earlier ones that have a matching loop and share its data."""

import itertools
import math

from .ir import BROADCAST, Body, KernelLoop, Load, Scheduled, Value, both_loads

_MAX_DISTANCE = 64  # Kernels that merely read the same value merge only if they are this close.


class Scheduler:
    def __init__(self) -> None:
        self._kernels: dict[Scheduled, None] = {}
        self._positions = itertools.count()

    def kernels(self) -> list[Scheduled]:
        """Return the kernels in launch order."""
        return sorted(self._kernels, key=lambda kernel: kernel.position)

    def add(self, kernel: Scheduled) -> None:
        kernel.position = next(self._positions)
        self._kernels[kernel] = None
        partners = _partners(kernel) if kernel.loop else []
        for value in kernel.stores:
            value.kernel = kernel
        for value in kernel.body.loads:
            value.loaded_by.append(kernel)
        for other in partners:
            if (loop := _shared_loop(other, kernel)) and (position := _shared_position(other, kernel)) is not None:
                self._merge(other, kernel)
                kernel.loop, kernel.position = loop, position

    def _merge(self, other: Scheduled, kernel: Scheduled) -> None:
        del self._kernels[other]
        for value in other.stores:
            value.kernel = kernel
        loads = dict(other.body.loads)
        for value, load in kernel.body.loads.items():
            loads[value] = both_loads(value, loads[value], load) if value in loads else load
        for value in other.body.loads:
            value.loaded_by = [reader for reader in value.loaded_by if reader not in (other, kernel)] + [kernel]
        for value in other.stores:
            if loads.pop(value, None):
                value.loaded_by.remove(kernel)
        kernel.body = Body(loads, other.body.steps | kernel.body.steps)
        kernel.stores = other.stores + kernel.stores


def _partners(kernel: Scheduled) -> list[Scheduled]:
    """List the Triton kernels that store what this one loads or that load it too, the latest first."""
    found = []
    for value, load in kernel.body.loads.items():
        found.append(value.kernel)
        if load.inner or load.one_to_one:
            near = (other for other in value.loaded_by if kernel.position - other.position <= _MAX_DISTANCE)
            found += [other for other in near if _read_alike(value, kernel, other)]
    fusible = {other for other in found if other and other.loop and other.call.region == kernel.call.region}
    return sorted(fusible, key=lambda other: -other.position)


def _read_alike(value: Value, kernel: Scheduled, other: Scheduled) -> bool:
    """Whether two kernels both read a value element by element, or both gather all of it in one loop, as pools do."""
    one, two = kernel.body.loads[value], other.body.loads[value]
    if one.one_to_one and two.one_to_one:
        return True
    return kernel.loop == other.loop and all(load.inner and load.nbytes == value.spec.nbytes for load in (one, two))


def _shared_loop(first: Scheduled, second: Scheduled) -> KernelLoop | None:
    """Return the loop that can run both kernels, if there is one."""
    one, other = first.loop, second.loop
    assert one and other
    small, large = sorted((one, other), key=lambda loop: loop.row_length)
    handed_over = [(value, load) for value, load in second.body.loads.items() if value.kernel is first]
    in_step = all(load.one_to_one for _, load in handed_over)
    if small.row_length > 1:
        fits = one[:3] == other[:3] and all(_in_row(value, load, large) for value, load in handed_over)
    elif small.rows == large.rows:
        fits = in_step
    elif small.rows != large.rows * large.row_length or large.partial:
        fits = False
    elif small is one:  # The reduction takes the order of its loops from what it reads.
        fits = in_step and (large.whole_rows or not large.along_memory)
    else:
        same_order = large.whole_rows or (large.plain_order and small.plain_order)
        fits = same_order and all(_in_row(value, load, large) for value, load in handed_over)
    return large if fits else None


def _in_row(value: Value, load: Load, loop: KernelLoop) -> bool:
    """Whether each thread needs only the elements that it has just computed, or the result of its own row."""
    return load.one_to_one or (value.spec.numel == loop.rows and load.taps == 1 and load.inner == BROADCAST)


def _shared_position(first: Scheduled, second: Scheduled) -> int | None:
    """Return where both can run: after all that they load, and before all that loads from them."""
    both = first, second
    producers = {value.kernel for kernel in both for value in kernel.body.loads}.difference(both)
    consumers = {reader for kernel in both for value in kernel.stores for reader in value.loaded_by}.difference(both)
    after = max([other.position for other in producers if other], default=-1)
    before = min([other.position for other in consumers], default=math.inf)
    return next((kernel.position for kernel in both if after < kernel.position < before), None)
