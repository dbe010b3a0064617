"""Tells whether two `functools.partial` objects build the same block, without building it."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ...graph.block_list import TracedBlock
from ...graph.misses import MissError
from ...graph.pytorch.environment import isolated
from ...graph.pytorch.holders import ATOMS
from ...graph.pytorch.run import GLOBAL_HOOKS
from ...graph.pytorch.snapshots import Hashed, OpaqueError, Slot, Snapshot, doubt_of
from ...graph.pytorch.threads import OtherThreads
from ...graph.pytorch.torch_state import settings_in_force

Factory = functools.partial[Any]
_MAX_MEMOISED = 1000
_UNSETTLED = "a variable that changed while another thread ran"


def library_settings() -> str:
    """Return the settings that are part of every block's key. As text they are hashed once, and quick to compare."""
    if any(GLOBAL_HOOKS):
        raise MissError("there are hooks for all modules")
    timm = getattr(sys.modules.get("timm.layers.config"), "__dict__", {})
    return repr((settings_in_force(), [value for value in timm.values() if type(value) in (bool, int)]))


class Watched(NamedTuple):
    """A traced block, with the number of variables behind it, and whether tracing it has made earlier keys stale."""

    block: TracedBlock
    variables: int
    keys_changed: bool


class BlockKeys:
    """Gives equal keys to equal blocks. It reads the state behind each function once, so use it while that stands.

    `counters` has the variables that blocks change as they are built or run. They only keep count, and are ignored.
    """

    def __init__(self, counters: set[Slot]) -> None:
        self._counters = counters
        self._unsettled: set[Slot] = set()  # They changed during a trace, perhaps in another thread.
        self._known: dict[int, tuple[Any, Hashable | None, str]] = {}  # Each with its key, or why it has none.

    def of(self, factory: Factory) -> Hashable | None:
        """Return a block's key, or None if the state behind it cannot be compared."""
        if type(factory) is not functools.partial:
            return None
        args, keywords, function = factory.args, factory.keywords, self._state(factory.func)
        kinds = (*map(type, args), *map(type, keywords.values()))  # 1, 1.0 and True are equal, but build other blocks.
        if ATOMS.issuperset(kinds):
            return function and (function, args, kinds, *keywords.items())
        states = [value if type(value) in ATOMS else self._state(value) for value in (*args, *keywords.values())]
        known = all(state is not None or kind in ATOMS for state, kind in zip(states, kinds, strict=True))
        return (function, kinds, *keywords, *states) if function and known else None

    def doubt_about(self, factory: Factory) -> str:
        """Say what cannot be compared in a block that has no key."""
        known = (self._known.get(id(value)) for value in _parts(factory) if self._state(value) is None)
        return next((entry[2] for entry in known if entry), "a subclass of partial")

    def _state(self, value: Any) -> Hashable | None:
        if type(value) is tuple and ATOMS.issuperset(map(type, value)):
            return value, *map(type, value), tuple
        if id(value) not in self._known:
            if len(self._known) > _MAX_MEMOISED:
                self._known.clear()
            snapshot = Snapshot(self._counters)
            try:
                key = Hashed((snapshot.of(value), *snapshot.variables))
                settled = self._unsettled.isdisjoint(slot for slot, _ in snapshot.variables)
                self._known[id(value)] = (value, key, "") if settled else (value, None, _UNSETTLED)
            except (OpaqueError, RecursionError) as error:
                self._known[id(value)] = value, None, doubt_of(error)
        return self._known[id(value)][1]

    @isolated
    def watch(self, factories: Sequence[Factory], trace: Callable[[set[int]], TracedBlock]) -> Watched:
        """Trace some blocks, and note which variables that changes. `trace` gets the ids of the tensors behind them.

        If another thread may have changed the variables, they could be settings, and blocks that read them get no key.
        """
        others, before = OtherThreads(), self._snapshot(factories)
        block = trace(before.tensors)
        changed = {slot for slot, _ in set(before.variables) ^ set(self._snapshot(factories).variables)}
        if changed:
            (self._unsettled if others.may_have_run() else self._counters).update(changed)
            self._known.clear()
        return Watched(block, len(before.variables), keys_changed=bool(changed))

    def _snapshot(self, factories: Sequence[Factory]) -> Snapshot:
        whole = Snapshot(self._counters)
        for value in (part for make in factories for part in _parts(make)):
            part = Snapshot(self._counters)
            try:
                part.of(value)
            except (OpaqueError, RecursionError):
                continue
            whole.variables += part.variables
            whole.tensors |= part.tensors
        return whole


def _parts(factory: Factory) -> tuple[Any, ...]:
    return factory.func, *factory.args, *factory.keywords.values()
