"""Makes a few global questions answer as they would on a GPU, for the tracing thread alone."""

import contextlib
import gc
import os
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import checkpoint

from .autocast import Autocast

_TRACED = "traced_dtype"
_lock = threading.RLock()
_thread = threading.local()


if hasattr(os, "register_at_fork"):  # A child must not inherit another thread's trace, half done.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _tracing() -> Autocast | None:
    autocast: Autocast | None = getattr(_thread, "autocast", None)
    return autocast


def _replacements(in_graph: bool) -> list[tuple[Any, str, Any]]:
    is_capturing = torch.cuda.is_current_stream_capturing
    autocast_state: Any = checkpoint._get_autocast_kwargs
    region_type: Any = torch.autocast
    create, enter, leave = region_type.__init__, region_type.__enter__, region_type.__exit__

    def capturing() -> bool:  # Libraries choose other operators while a CUDA graph is being captured.
        return in_graph if _tracing() else is_capturing()

    def create_region(
        region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *a: Any, **k: Any
    ) -> None:
        if _TRACED in k:
            region.traced_dtype = k.pop(_TRACED)
        if _tracing() is None or device_type not in ("cuda", "meta"):
            create(region, device_type, dtype, enabled, *a, **k)
        else:
            create(region, "cpu", enabled=False)
            region.traced_dtype = (dtype or torch.float16) if enabled else None

    def enter_region(region: Any) -> Any:
        if autocast := _tracing():
            made_outside = region.fast_dtype if region._enabled else None
            autocast.stack.append(
                getattr(region, "traced_dtype", made_outside if region.device == "cuda" else autocast.dtype)
            )
        return enter(region)

    def leave_region(region: Any, *error: Any) -> Any:
        if autocast := _tracing():
            autocast.leave()
        return leave(region, *error)

    def checkpoint_state(*a: Any, **k: Any) -> Any:  # A checkpoint opens these regions when it runs its part again.
        of_device, of_cpu = autocast_state(*a, **k)
        return (None, of_cpu | {_TRACED: autocast.dtype}) if (autocast := _tracing()) else (of_device, of_cpu)

    return [
        (checkpoint, "_get_autocast_kwargs", checkpoint_state),
        (torch.cuda, "is_current_stream_capturing", capturing),
        (torch.autocast, "__init__", create_region),
        (torch.autocast, "__enter__", enter_region),
        (torch.autocast, "__exit__", leave_region),
    ]


@contextlib.contextmanager
def as_on_gpu(autocast: Autocast, in_graph: bool) -> Iterator[None]:
    """Traces take turns: they are Python throughout, so threads would gain nothing."""
    with _lock:
        outer, replacements = _tracing(), _replacements(in_graph)
        originals = [getattr(owner, name) for owner, name, _ in replacements]
        _thread.autocast = autocast
        try:
            for owner, name, replacement in replacements:
                setattr(owner, name, replacement)
            yield
        finally:
            for (owner, name, _), original in zip(replacements, originals, strict=True):
                setattr(owner, name, original)
            _thread.autocast = outer


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A stand-in is thousands of objects. If they outlive a collection, Python soon searches the whole heap."""
    with _lock:
        enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if enabled:
                gc.enable()


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    with _lock:
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
