"""Keeps the work on a model, such as building or tracing it, from leaving a mark on the caller's process."""

import functools
import gc
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .cleanup import afterwards, cleans_up
from .patches import patch_default_generator
from .randomness import draw_from_copies
from .torch_state import keep_torch_state

P = ParamSpec("P")
R = TypeVar("R")

# Held by whoever changes the state of the whole process. Traces are Python throughout, so taking turns costs nothing.
_PROCESS_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit another thread's trace, half done.
    os.register_at_fork(
        before=_PROCESS_LOCK.acquire, after_in_parent=_PROCESS_LOCK.release, after_in_child=_PROCESS_LOCK.release
    )


def isolated(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function outside inference mode, with random generators of its own, and restore PyTorch's state after it.

    Threads take turns in such functions, which may use `afterwards` and `OtherThreads`.
    """

    @cleans_up
    def prepared(gradients: bool, /, *args: P.args, **kwargs: P.kwargs) -> R:
        _pause_gc()
        keep_torch_state()
        torch.set_grad_enabled(gradients)
        draw_from_copies()
        patch_default_generator()
        return function(*args, **kwargs)

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        gradients = torch.is_grad_enabled()  # Leaving inference mode turns them on.
        with _PROCESS_LOCK, torch._C._InferenceMode(False):  # Both are written in C, so no interrupt can split them.
            return prepared(gradients, *args, **kwargs)

    return run


def _pause_gc() -> None:
    """Pause Python's garbage collector until the clean-up.

    Python 3.11 may crash if it collects while one thread reads the frames of another. Besides, a stand-in is thousands
    of objects, and if they outlive a collection, Python soon searches the whole heap.
    """
    if gc.isenabled():
        afterwards(gc.enable)
        gc.disable()


def ignore_warnings() -> None:
    """Ignore warnings until the clean-up. Unlike `catch_warnings`, this keeps the filters that other threads add."""
    filters: Any = warnings.filters
    own = "ignore", None, Warning, None, 0

    def remove() -> None:
        filters[:] = [other for other in filters if other is not own]

    afterwards(remove)
    filters.insert(0, own)
