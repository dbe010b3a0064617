"""`tilewave train`, `tilewave evaluate` and `tilewave gpus`."""

import json
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...errors import TilewaveError
from ..shared import options
from ..shared.outputs import checked_file, checked_folder
from ..shared.printing import log, print_table, print_warnings
from ..shared.progress import duration, showing_training

if TYPE_CHECKING:
    import pandas as pd

    from ...models.model import Model

_COLUMNS = {
    "flops": "FLOPs",
    "roofline": "roofline",
    "summed": "no GNN",
    "error": "tilewave",
    "median": "median",
    "within_10": "within 10%",
}


def train(
    datasets: Annotated[
        list[str] | None, typer.Argument(help="Datasets of one or more GPUs. Default: the bundled ones.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The model folder to write.")] = Path("tilewave-model"),
    trials: Annotated[int, typer.Option(min=0, help="Optuna trials for each operator kind and for the GNN.")] = 4,
    folds: Annotated[int, typer.Option(min=2, help="Groups of families, each held out in turn.")] = 4,
    effort: Annotated[float, typer.Option(min=0.001, max=100, help="Scales the number of trees and steps.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**30, help="Seeds the searches and the fits.")] = 0,
    jobs: Annotated[int, typer.Option(min=1, help="Processes. Each takes about 3 GB on the bundled data.")] = 2,
    work: Annotated[Path | None, typer.Option(help="Where progress is kept, to resume. Default: in the cache.")] = None,
    device: Annotated[str, typer.Option(help="Where the large networks train: cpu, cuda or cuda:N.")] = "cpu",
    storage: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="TILEWAVE_STORAGE",
            help="Share the searches with other machines, through this database or journal file.",
        ),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(metavar="KIND,...", help="Fit only these operator kinds, and put them into the model in --out."),
    ] = None,
    only_compiled: Annotated[
        bool, typer.Option("--only-compiled", help="Train only the part for compiled networks, of the model in --out.")
    ] = False,
) -> None:
    """Train a model on measurements. Run it again to resume."""
    from ...datasets import store
    from ...models.measured.learned_kinds import checked_kinds
    from ...models.measured.traces import cache_folder
    from ...models.store import model_folder
    from ...models.training.estimate import TrainingLoad, stage_times_s
    from ...models.training.progress import TrainingProgress
    from ...models.training.settings import TrainingResources, TrainingSettings
    from ...models.tuning.storage import StudyStorage

    started = time.monotonic()

    def log_timed(message: str) -> None:
        log(f"{time.monotonic() - started:5.0f} s  {message}")

    if only is not None and only_compiled:
        raise TilewaveError("--only and --only-compiled cannot be combined: run one, and then the other")
    kinds = [] if only is None else checked_kinds(only.split(","))
    out = checked_folder(out, [*(datasets or ()), storage])
    if kinds or only_compiled:
        model_folder.trained_manifest(out)
    elif model_folder.is_model(out):
        model_folder.load(out)  # A damaged one is refused before any data is read.
    if len(sources := datasets or store.bundled_names()) > 1:
        log_timed(f"reading {len(sources)} datasets")
    loaded, settings = [store.load(source) for source in sources], TrainingSettings(folds, trials, effort, seed)

    workload = TrainingLoad.of(loaded, kinds, only_compiled)
    times_s = stage_times_s(workload, settings, jobs, device)
    if str(workload):
        log_timed(f"fitting {workload}")
        log_timed(f"as a rough guess this takes {duration(sum(times_s.values()))}, and less if it resumes a run")
    if workload.needs_gpu and device == "cpu":
        log_timed("with this much data, --device cuda is much faster")

    from ...models.training import refit
    from ...models.training import train as training

    # joblib takes a worker's late imports for a memory leak. It replaces that worker, and no work is lost.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", UserWarning)
    with showing_training(log_timed) as show:
        shared, progress = None if storage is None else StudyStorage(storage), TrainingProgress(times_s, show)
        resources = TrainingResources(work or cache_folder() / "training", jobs, log_timed, device, shared, progress)
        if kinds:
            held_out = refit.refit_kinds(loaded, kinds, out, settings, resources)
        else:
            model = (training.retrain_compiled if only_compiled else training.train)(loaded, out, settings, resources)
    if kinds:
        _print_kinds(kinds, held_out)
    else:
        _print_model(model, out, only_compiled)


def _print_model(model: "Model", out: Path, only_compiled: bool) -> None:
    from ...models.store import model_folder
    from ...models.verdict import inaccuracy

    several_gpus = len(model_folder.load(out).validations) > 1  # The compiled part may have fewer.
    for key, validation in model.validations.items():
        name = out / key if several_gpus else out
        error = _percent(validation.facts["held_out_error"])
        notice = inaccuracy(validation)
        advice = f"It is saved as {name}, but is not recommended." if notice else f"Use it with: --gpu {name}"
        print(f"{key}: held-out {'compiled ' * only_compiled}network error {error}. {advice}")
        print_warnings([str(notice)] if notice else [])


def _print_kinds(kinds: list[str], held_out: "pd.DataFrame") -> None:
    from ...models.evaluation.results import mean_error

    groups = dict(list(held_out.groupby("kind"))) if len(held_out) else {}
    for kind in kinds:
        if kind not in groups:
            print(f"{kind}: held-out error unknown, since all its families are in one fold")
            continue
        errors = (
            f"{mean_error(own):.1%} on {gpu} ({len(own):,} operators)" for gpu, own in groups[kind].groupby("gpu")
        )
        print(f"{kind}: held-out error {', '.join(errors)}")


def evaluate(
    gpu: options.Gpu = "h200",
    data: Annotated[str | None, typer.Option(help="Check on this dataset, not on the held-out families.")] = None,
    families: Annotated[bool, typer.Option("--families", help="Also print each network family.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Write predicted against measured to this PNG, SVG or PDF.")] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Report on networks under torch.compile.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print a model's errors by operator kind and by network."""
    from ...datasets import store
    from ...models.evaluation import errors as evaluation

    if plot:
        from ...models.evaluation import plots

        plot = checked_file(plot, [gpu, data])
        plots.plot_format(plot)  # Refuses a wrong suffix before the work is done.
    report, results = evaluation.evaluate(gpu, store.load(data) if data else None, compiled=compile)
    cases = "on families held out from training" if report["held_out"] else f"on {data}"
    title = f"{report['gpu']}{' under torch.compile' * compile}, {cases}"
    if plot:
        if not report["operators"] and not report["networks"]:
            raise TilewaveError("there are no results to plot")
        plots.plot_results(results, title, plot)
    if as_json:
        print(json.dumps(report))
        return
    print(f"Mean error for {title}")
    sweeps = {"width and batch sweeps": report["staircases"]} if report["staircases"] else {}
    _print_errors("operators", report["operators"] | sweeps)
    _print_errors("family", report["families"] if families else {})
    _print_errors("networks", report["networks"])
    if report["ranking"]:
        rows = [
            (name, str(r["cases"]), f"{r['range']:.1f}x", f"{r['tau']:.3f}") for name, r in report["ranking"].items()
        ]
        print()
        print_table(("search space", "cases", "range", "Kendall's tau"), rows, "<>>>")
    _print_intervals(report["intervals"])
    if steps := report["training"]:
        _print_errors("family, in training", steps["families"] if families else {})
        _print_errors("training steps", steps["networks"])
        _print_intervals(steps["intervals"])


def _print_intervals(intervals: dict[str, float] | None) -> None:
    if intervals:
        covered, half_width = intervals["covered"], intervals["half_width"]
        print(f"\nIntervals hold {covered:.1%} of networks, at a median half-width of {half_width:.1%}.")


def _percent(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.1%}"


def _print_errors(heading: str, groups: dict[str, dict[str, Any]]) -> None:
    if groups:
        columns = [column for column in _COLUMNS if column in next(iter(groups.values()))]
        rows = [
            (name, f"{row['cases']:,}", *(_percent(row[column]) for column in columns)) for name, row in groups.items()
        ]
        print()
        print_table((heading, "cases", *map(_COLUMNS.__getitem__, columns)), rows, "<>" + ">" * len(columns))
