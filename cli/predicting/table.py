"""`tilewave table`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ...datasets.io.atomic import write_atomically
from ...errors import TilewaveError, check_choice
from ...graph.config import RunConfig
from ..shared import options
from ..shared.outputs import checked_file
from ..shared.printing import log, print_warnings
from ..shared.request import ModelRequest, user_output_to_stderr

_FORMATS = ("csv", "ofa", "halp")
_STEP = 32
_SLOW_SHAPES = 20_000
_Model = Annotated[str, typer.Argument(help=f"{options.MODEL_HELP} For ofa: mobilenetv3 or proxyless.")]


class _TableText(NamedTuple):
    text: str
    summary: str
    warnings: Sequence[str]


@options.shared(without=options.TRAINING, model=_Model)
def table(
    request: ModelRequest,
    config: RunConfig,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    form: Annotated[str, typer.Option("--format", help="csv, ofa (Once-for-All's YAML) or halp (JSON).")] = "csv",
    gpu: options.Gpu = "h200",
    step: Annotated[
        int | None, typer.Option(min=1, help=f"csv, halp: widths are multiples of this. Default: {_STEP}.")
    ] = None,
    width: Annotated[float | None, typer.Option(help="ofa: the supernet's width multiplier. Default: 1.0.")] = None,
    resolution: Annotated[int | None, typer.Option(min=1, help="ofa: the image's side. Default: 224.")] = None,
    classes: Annotated[int | None, typer.Option(min=1, help="ofa: the classifier's outputs. Default: 1000.")] = None,
) -> None:
    """Export a latency table: as CSV, for Once-for-All or for HALP."""
    check_choice("format", form, _FORMATS)  # Before seconds are spent on imports.
    space = {"width": width, "resolution": resolution, "classes": classes}
    if form == "ofa":
        sizes = {"--input": request.shape, "--step": step, "--seq-len": request.seq_len}
        options.refuse(sizes, "is for --format csv or halp, not ofa")
    else:
        options.refuse({f"--{name}": value for name, value in space.items()}, f"is for --format ofa, not {form}")
    if out.suffix.lower() in (".pkl", ".pickle"):
        raise TilewaveError(f"tilewave writes no pickles. HALP's table is JSON: use --out {out.with_suffix('.json')}")
    target = checked_file(out, [request.model, gpu])
    if form == "ofa":
        made = _ofa(request, config, gpu, {name: value for name, value in space.items() if value is not None})
    else:
        with user_output_to_stderr():
            made = _widths(request, config, gpu, form, step or _STEP)
    write_atomically(target, made.text.encode())
    print(f"wrote {out}: {made.summary}")
    print_warnings(made.warnings)


def _ofa(request: ModelRequest, config: RunConfig, gpu: str, given: dict[str, Any]) -> _TableText:
    from ...graph.zoo.ofa import Space
    from ...predictor.predictor import Predictor
    from ...predictor.tables.ofa import ofa_times, ofa_yaml

    name, [batch] = request.model, request.batches or [1]
    space, predictor = Space(name, **given), Predictor(gpu)
    times_ms, warnings = ofa_times(predictor, space, batch, config)
    settings = {"space": name, "width": space.width, "resolution": space.resolution, "gpu": predictor.gpu}
    text = ofa_yaml(times_ms, settings | {"batch": batch} | config.keywords("mode", *options.TRAINING))
    summary = f"{len(times_ms)} entries for {name} at width {space.width:g} and resolution {space.resolution}"
    return _TableText(text, f"{summary} on {predictor.gpu}", warnings)


def _widths(request: ModelRequest, config: RunConfig, gpu: str, form: str, step: int) -> _TableText:
    from ...predictor.predictor import Predictor

    predictor = Predictor(gpu)
    config = predictor.profile.configure(config)
    from ...predictor.tables import as_csv, halp
    from ...predictor.tables.grid import check_size, shape_count, width_table
    from ...predictor.widths.tracing import trace_resizable

    network = trace_resizable(predictor, *request.load(), config)
    grids = (as_csv.csv_grids if form == "csv" else halp.halp_grids)(network, step)
    check_size(grids)
    if (shapes := shape_count(grids)) > _SLOW_SHAPES:
        log(f"predicting {shapes:,} shapes. A larger --step is quicker")
    prediction = predictor.predict(network.running)
    layers = width_table(predictor, prediction, grids)
    bases = [entry.basis for _, entries in layers for entry in entries]
    if form == "csv":
        text, count = as_csv.csv_text(layers), len(bases)
    else:
        times_ms = halp.halp_times(layers)
        text, count = json.dumps(times_ms, indent=0) + "\n", len(times_ms)
    share = sum(entries[-1].ms for _, entries in layers) / prediction.ms
    summary = (
        f"{count:,} entr{'y' if count == 1 else 'ies'} for {len(layers)} layer{'s' * (len(layers) > 1)}, "
        f"with {share:.1%} of the model's {prediction.ms:.3f} ms on {predictor.gpu}"
    )
    warnings = list(prediction.warnings)
    if unsure := 1 - bases.count("learned") / len(bases):
        warnings.append(f"{unsure:.1%} of the entries are extrapolated or guessed")
    return _TableText(text, summary, warnings)
