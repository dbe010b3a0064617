"""Shows the progress of the commands that measure or train."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .printing import log

if TYPE_CHECKING:
    from ...collect.compiled.collector import CompiledProgress
    from ...collect.runs.backlog import Progress
    from ...models.training.progress import TrainingStatus

_LOG_EVERY_S = 15


@contextlib.contextmanager
def showing_progress(minutes: float, describe: Callable[[Any], str]) -> Iterator[Callable[[Any], None]]:
    """Yield a function that shows a record with `seconds`: as a bar on a terminal, and now and then in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console, logged_s = Console(stderr=True), 0.0
    bar = Progress(BarColumn(), TextColumn("{task.description}"), console=console, disable=not console.is_terminal)
    task = bar.add_task("starting the workers", total=minutes * 60)

    def show(progress: Any) -> None:
        nonlocal logged_s
        bar.update(task, completed=progress.seconds, description=describe(progress))
        if not console.is_terminal and progress.seconds >= logged_s + _LOG_EVERY_S:
            logged_s = progress.seconds
            log(describe(progress))

    with bar:
        yield show


@contextlib.contextmanager
def showing_training(log_line: Callable[[str], None]) -> Iterator[Callable[["TrainingStatus"], None]]:
    """Yield a function that shows a training's status: as a bar on a terminal, or else by a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console, logged_stage, logged_at = Console(stderr=True), None, 0.0
    columns = TimeElapsedColumn(), BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=1)

    def show(status: "TrainingStatus") -> None:
        nonlocal logged_stage, logged_at
        text = f"{status.done:.0%}, {duration(status.left_s)} left: {status.stage}"
        bar.update(task, completed=min(status.done, 0.999), description=text)  # A full bar would stop its clock.
        if not console.is_terminal and (status.stage != logged_stage or time.monotonic() >= logged_at + _LOG_EVERY_S):
            logged_stage, logged_at = status.stage, time.monotonic()
            log_line(text)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield show


def duration(seconds: float) -> str:
    """Give an estimated time, no more precisely than it is known."""
    if seconds < 55:
        return f"{max(round(seconds / 10) * 10, 10)} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def describe_progress(progress: "Progress") -> str:
    rate = progress.ops / progress.seconds
    counts = f"{progress.ops:,} operators ({rate:.0f}/s), {progress.networks:,} networks, {progress.failures:,} failed"
    return f"{progress.seconds:.0f} s: {counts}"


def describe_compiling(progress: "CompiledProgress") -> str:
    counts = f"{progress.compiled:,} networks compiled, {progress.timed:,} timed, {progress.profiled:,} profiled"
    return f"{progress.seconds:.0f} s: {counts}, {progress.left_out:,} left out"
