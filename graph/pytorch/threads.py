"""Tells whether other threads may have run during a trace. If none has, every change is the traced call's."""

import sys
import threading
import types

# One call of these runs none of the user's code, however long it lasts. Jupyter and pytest-xdist idle in the last.
_WAITS = frozenset(
    """threading.wait threading.join threading._wait_for_tstate_lock selectors.select socket.accept
    ipykernel.heartbeat.run ipykernel.parentpoller.run execnet.gateway_base.read""".split()
)


class OtherThreads:
    """Notes where the other threads stand when it is made. Only an `isolated` function may safely look at them."""

    def __init__(self) -> None:
        self._frames = _innermost_frames()

    def may_have_run(self) -> bool:
        """Say no only if each of them is still in the very call in which it was waiting."""
        frames = _innermost_frames()
        return frames != self._frames or not all(_function_of(frame) in _WAITS for frame in frames.values())


def _innermost_frames() -> dict[int, types.FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {thread: frame for thread, frame in frames.items() if frame and not _is_watchdog(frame)}


def _is_watchdog(frame: types.FrameType) -> bool:
    while caller := frame.f_back:  # Read once: the thread runs on, and a generator loses its caller when it yields.
        frame = caller
    return _function_of(frame) == f"{__package__}.watchdog._patrol"


def _function_of(frame: types.FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
