"""`tilewave collect`, `tilewave survey` and `tilewave plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ...errors import TilewaveError
from ..shared import options
from ..shared.outputs import checked_file, checked_folder
from ..shared.printing import log
from ..shared.progress import describe_compiling, describe_progress, showing_progress


def collect(
    out: Annotated[Path, typer.Argument(help="The dataset folder. Rows that it already holds are skipped.")],
    minutes: Annotated[float, typer.Option(min=0, help="The time budget.")] = 10,
    seed: Annotated[int, typer.Option(help="Chooses the sweep.")] = 0,
    plan: Annotated[Path | None, typer.Option(help="Measure the items of this plan file, not a sweep.")] = None,
    device: options.Device = "cuda",
    workers: options.Workers = None,
    train: Annotated[bool, typer.Option("--train", help="Sweep training steps and backward operators.")] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Measure on every GPU of this running Ray cluster.")
    ] = None,
    cudnn_benchmark: Annotated[
        bool, typer.Option("--cudnn-benchmark", help="Sweep convolutions, each with and without cudnn.benchmark.")
    ] = False,
    compile: Annotated[
        bool, typer.Option("--compile", help="Measure networks under torch.compile, with the time of each kernel.")
    ] = False,
) -> None:
    """Measure operators and whole networks into a dataset. Run it again to resume."""
    if cudnn_benchmark and (plan or train):
        raise TilewaveError("--cudnn-benchmark is a sweep of its own, with gradients: leave out --plan and --train")
    if compile and cudnn_benchmark:
        raise TilewaveError("--compile and --cudnn-benchmark are different sweeps: run one after the other")
    if compile and ray is not None:
        raise TilewaveError("--compile measures on this machine alone: leave out --ray, and use a seed for each GPU")
    out = checked_folder(out, [plan])
    run: dict[str, Any] = {"seconds": minutes * 60, "seed": seed, "plan": plan, "device": device, "workers": workers}
    run |= {"train": train, "on_notice": lambda message: log(f"warning: {message}")}
    if compile:
        from ...collect.compiled.collector import collect_compiled

        with showing_progress(minutes, describe_compiling) as show:
            compiled = collect_compiled(out, on_progress=show, **run)
        return _finish(describe_compiling(compiled), out, compiled.interrupted)
    from ...collect import collector
    from ...collect.sweep.cudnn_benchmark import CudnnBenchmarkSweep

    sweep = CudnnBenchmarkSweep(seed, device == "cpu") if cudnn_benchmark else None
    with showing_progress(minutes, describe_progress) as show:
        end = collector.collect(out, sweep=sweep, ray=ray, on_progress=show, **run)
    _finish(describe_progress(end), out, end.interrupted)


def survey(
    out: Annotated[Path, typer.Argument(help="The dataset folder. Batches that it already holds are skipped.")],
    minutes: Annotated[float, typer.Option(min=0, help="The time budget.")] = 5,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the shapes.")] = 0,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    workers: options.Workers = None,
    train: Annotated[bool, typer.Option("--train", help="Survey the gradients of those operators.")] = False,
    algorithms: Annotated[bool, typer.Option("--algorithms", help="Time each of cuDNN's algorithms instead.")] = False,
    shapes: Annotated[Path | None, typer.Option(help="For --algorithms: more shapes, as DeepBench's CSV.")] = None,
    heuristic: Annotated[
        str | None,
        typer.Option(metavar="DATASET", help="Ask cuDNN's heuristic instead, for this dataset's GPU. Needs no GPU."),
    ] = None,
) -> None:
    """Record which kernels cuDNN and cuBLAS pick for many shapes, without timing them."""
    if shapes and not algorithms:
        raise TilewaveError("--shapes has no use without --algorithms")
    if train + algorithms + bool(heuristic) > 1:
        raise TilewaveError("--train, --algorithms and --heuristic are different surveys: run one after the other")
    out = checked_folder(out, [shapes])
    from ...collect.surveys.algorithms import survey_algorithms
    from ...collect.surveys.batches import Surveyed
    from ...collect.surveys.heuristic import survey_heuristic
    from ...collect.surveys.kernels import survey
    from ...collect.sweep.convolutions import cases
    from ...datasets import store

    def describe(progress: Surveyed) -> str:
        what = "convolutions" if algorithms else f"operators ({progress.ops / progress.seconds:.0f}/s)"
        return f"{progress.seconds:.0f} s: {progress.ops:,} {what}"

    run: dict[str, Any] = {"seconds": minutes * 60, "workers": workers}
    with showing_progress(minutes, describe) as show:
        if algorithms:
            run |= {"device": device, "on_progress": lambda *done: show(Surveyed(*done))}
            text, interrupted = f"{survey_algorithms(out, cases(seed, shapes), **run):,} convolutions", False
        elif heuristic:
            end = survey_heuristic(out, store.load(heuristic).latest_run, seed=seed, on_progress=show, **run)
            text, interrupted = describe(end), end.interrupted
        else:
            end = survey(out, seed=seed, train=train, device=device, on_progress=show, **run)
            text, interrupted = describe(end), end.interrupted
    _finish(text, out, interrupted)


def _finish(text: str, out: Path, interrupted: bool) -> None:
    print(f"{text}. Saved in {out}")
    if interrupted:
        log("Interrupted. Run the same command again to resume.")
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
    out = checked_file(out, [gpu, candidates, *(data or ())])
    from ...workflows.plan import write_proposal

    chosen, pool = write_proposal(out, gpu=gpu, count=count, data=data or [], candidates=candidates, seed=seed)
    print(f"Chose {chosen:,} of {pool:,} operators. Measure them with: tilewave collect DATASET --plan {out}")
