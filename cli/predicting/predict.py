"""`tilewave predict`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from ...graph.config import RunConfig
from ...predictor.results.wording import counted
from ..shared import options
from ..shared.printing import describe_estimate, format_ms, log, print_table, print_warnings
from ..shared.request import ModelRequest
from . import data_parallel
from .cases import COLUMNS, PredictedCase, predict_cases, print_case_warnings

if TYPE_CHECKING:
    from ...predictor.predictor import Predictor
    from ...predictor.results.prediction import Prediction


@options.shared(batch=options.Batches)
def predict(
    request: ModelRequest,
    config: RunConfig,
    gpu: options.Gpu = "h200",
    top: Annotated[int, typer.Option(min=0, help="How many of the costliest layers to print.")] = 10,
    strict: options.Strict = False,
    as_json: options.Json = False,
    host: options.Host = None,
    gpus: data_parallel.Gpus = None,
    link: data_parallel.Link = None,
    budget_ms: Annotated[
        float | None, typer.Option(min=0, help="Exit with 1 if the upper end of the GPU time's interval is above this.")
    ] = None,
) -> None:
    """Predict a network's time and memory, without a GPU."""
    data_parallel.check_flags(gpus, link, config.train)
    from ...predictor.predictor import Predictor

    predictor = Predictor(gpu, host=host)
    group = data_parallel.group_of(gpus, link, predictor.profile) if gpus else None
    cases = predict_cases(predictor, request, config, strict, len(request.batches) < 2, group)
    if len(cases) > 1:
        _print_batches(cases, as_json)
    else:
        _print_case(cases[0], predictor, top, as_json)
    if budget_ms is not None and not all(case.prediction.fits(budget_ms) for case in cases):
        high_ms = max(case.prediction.high_ms for case in cases)
        log(f"it may take up to {format_ms(high_ms)} ms, which is over the budget of {budget_ms:g} ms")
        raise typer.Exit(1)


def _print_case(case: PredictedCase, predictor: "Predictor", top: int, as_json: bool) -> None:
    from ...predictor.host import HOST_BOUND
    from ...predictor.results.prediction import as_record

    heading, prediction, eager = case.heading, case.prediction, case.eager
    if as_json:
        plain = {f"eager_{name}": getattr(eager, name, None) for name in ("ms", "low_ms", "high_ms")}
        unaligned = {"unaligned": case.unaligned._asdict()} if case.unaligned else {}
        record = as_record(prediction, predictor.profile) | plain | unaligned | case.scaling_record()
        print(json.dumps(heading.record() | {"gpu": predictor.gpu} | record))
        return
    print(f"{heading} on {predictor.gpu}")
    if heading.config.compile is None and any(layer.op.kind == "fused" for layer in prediction.layers):
        print("What is wrapped in torch.compile is predicted compiled. --no-compile gives the time without.")
    print(describe_estimate(prediction))
    if heading.config.train:
        parts = {phase: getattr(prediction, f"{phase}_ms") for phase in ("forward", "backward", "optimizer")}
        print(", ".join(f"{phase} {format_ms(ms)} ms" for phase, ms in parts.items() if ms))
    if eager and eager.ms:
        host_kind = "calibrated" if predictor.host_is_calibrated else "typical"
        print(f"{describe_estimate(eager)} as a plain call, on a {host_kind} host")
        if eager.ms > HOST_BOUND * prediction.ms:
            print(f"That call is bound by the host: a CUDA graph would save {1 - prediction.ms / eager.ms:.0%} of it.")
    print(f"{prediction.peak_mib:,.0f} MiB at the peak")
    if cost := case.unaligned:
        print(
            f"Widths that are not multiples of 8 cost {cost.share:.0%} of the GPU time. With"
            f" {counted(cost.widths, 'width')} rounded up it is {format_ms(cost.aligned_ms)} ms: see `tilewave widths`."
        )
    data_parallel.print_scaling([case])
    if top and prediction.layers:
        _print_layers(prediction, top)
    print_warnings(prediction.warnings)


def _print_batches(cases: list[PredictedCase], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"gpu": cases[0].gpu, "results": [case.record() for case in cases]}))
        return
    print(f"{cases[0].heading._replace(shape=None)} on {cases[0].gpu}\n")
    print_table(COLUMNS, [case.cells() for case in cases], "<>>>>")
    data_parallel.print_scaling(cases)
    print_case_warnings([(f"batch {case.heading.batch}", case) for case in cases])


def _print_layers(prediction: "Prediction", top: int) -> None:
    from ...predictor.explain.grouping import times_us

    costliest, total_us = sorted(prediction.layers, key=lambda layer: -layer.us)[:top], prediction.ms * 1e3
    rows = [(f"{own.us:.1f}", f"{own.us / total_us:.1%}", own.module or "-", str(own.op)) for own in costliest]
    print()
    print_table(("us", "share", "module", "operator"), rows, ">><<")
    largest = list(times_us(prediction.layers, lambda layer: layer.op.kind).items())[:5]
    shares = ", ".join(f"{kind} {us / total_us:.0%}" for kind, us in largest if us >= 0.005 * total_us)
    print(f"\n{counted(len(prediction.layers), 'operator')}: {shares}")
