"""`tilewave collect`, `tilewave survey` and `tilewave plan`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import options

if TYPE_CHECKING:
    from ..collect.collector import Progress

_LOG_EVERY_S = 15


def collect(
    out: Annotated[Path, typer.Argument(help="The dataset folder. Rows that it already holds are skipped.")],
    minutes: Annotated[float, typer.Option(min=0, help="The time budget.")] = 10,
    seed: Annotated[int, typer.Option(help="Chooses the sweep.")] = 0,
    plan: Annotated[Path | None, typer.Option(help="Measure the items of this plan file, not a sweep.")] = None,
    device: Annotated[str, typer.Option(help="cuda, cuda:N or cpu.")] = "cuda",
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. Default: by cores and GPU memory.")] = None,
    train: Annotated[bool, typer.Option("--train", help="Sweep training steps and backward operators.")] = False,
) -> None:
    """Measure operators and whole networks into a dataset. Run it again to resume."""
    from ..collect import collector

    with _progress(minutes) as show:
        end = collector.collect(
            out,
            seconds=minutes * 60,
            seed=seed,
            plan=plan,
            device=device,
            workers=workers,
            train=train,
            on_progress=lambda progress: show(progress.seconds, _describe(progress)),
        )
    _finish(_describe(end), out, end.interrupted)


def survey(
    out: Annotated[Path, typer.Argument(help="The dataset folder. Batches that it already holds are skipped.")],
    minutes: Annotated[float, typer.Option(min=0, help="The time budget.")] = 5,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the shapes.")] = 0,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. Default: by cores and GPU memory.")] = None,
) -> None:
    """Record which kernels cuDNN and cuBLAS pick for many shapes, without timing them."""
    from ..collect.survey import Surveyed, survey

    def describe(progress: Surveyed) -> str:
        return f"{progress.seconds:.0f} s: {progress.ops:,} operators ({progress.ops / progress.seconds:.0f}/s)"

    with _progress(minutes) as show:
        end = survey(
            out,
            seconds=minutes * 60,
            seed=seed,
            device=device,
            workers=workers,
            on_progress=lambda progress: show(progress.seconds, describe(progress)),
        )
    _finish(describe(end), out, end.interrupted)


@contextlib.contextmanager
def _progress(minutes: float) -> Iterator[Callable[[float, str], None]]:
    """Show a bar on a terminal, and a line now and then in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    logged_s = 0.0
    with Progress(
        BarColumn(), TextColumn("{task.description}"), console=console, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting the workers", total=minutes * 60)

        def show(seconds: float, text: str) -> None:
            nonlocal logged_s
            bar.update(task, completed=seconds, description=text)
            if not console.is_terminal and seconds >= logged_s + _LOG_EVERY_S:
                logged_s = seconds
                print(text, file=sys.stderr, flush=True)

        yield show


def _finish(text: str, out: Path, interrupted: bool) -> None:
    print(f"{text}. Saved in {out}")
    if interrupted:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        raise typer.Exit(130)


def plan(
    out: Annotated[Path, typer.Argument(help="The plan file to write, for `collect --plan`.")],
    gpu: options.Gpu = "h200",
    count: Annotated[int, typer.Option(min=1, help="How many operators to propose.")] = 2000,
    data: Annotated[list[str] | None, typer.Option(help="A dataset whose operators to leave out.")] = None,
    candidates: Annotated[Path | None, typer.Option(help="Choose from this plan file, not from a sweep.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the sweep.")] = 1000,
) -> None:
    """Propose the operators to measure next. It favours slow ones that the model doubts."""
    from ..workflows.plan import write_proposal

    chosen, pool = write_proposal(out, gpu=gpu, count=count, data=data or [], candidates=candidates, seed=seed)
    print(f"Chose {chosen:,} of {pool:,} operators. Measure them with: tilewave collect DATASET --plan {out}")


def _describe(progress: "Progress") -> str:
    rate = progress.ops / progress.seconds
    counts = f"{progress.ops:,} operators ({rate:.0f}/s), {progress.networks:,} networks, {progress.failures:,} failed"
    return f"{progress.seconds:.0f} s: {counts}"
