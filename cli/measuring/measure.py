"""`tilewave measure`."""

import json
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ...graph.config import RunConfig
from ..shared import options
from ..shared.printing import describe_estimate, format_ms, print_left_out, print_table, print_warnings
from ..shared.request import ModelRequest, user_output_to_stderr
from .measure_generation import generation_job, report_generation

if TYPE_CHECKING:
    from ...workflows.measure import Comparison
    from ...workflows.options import TimedChoice, TimedChoices


@options.shared()
def measure(
    request: ModelRequest,
    config: RunConfig,
    gpu: options.LocalGpu = None,
    device: options.Device = "cuda",
    as_json: options.Json = False,
    host: options.Host = None,
    each_option: Annotated[
        bool, typer.Option("--options", help="Time the choices that advise ranks, and torch.compile, side by side.")
    ] = False,
    prompt: Annotated[int | None, typer.Option(min=1, help="Time a generation from prompts of this length.")] = None,
    new: Annotated[int | None, typer.Option(min=1, help="Time a generation of this many tokens.")] = None,
    cache: Annotated[str | None, typer.Option(help="A generation's cache: dynamic, which grows, or static.")] = None,
) -> None:
    """Time a network on this machine's GPU, beside its prediction."""
    if job := generation_job(request, config, each_option, prompt=prompt, new=new, cache=cache):
        report_generation(request.model, job, config, device, gpu, host, as_json)
        return
    from ...workflows.measure import Comparison, measure, rig_for
    from ...workflows.options import measure_options

    with user_output_to_stderr():
        network, inputs = request.load()
        heading, rig = request.heading(inputs, config), rig_for(device, gpu, host)
        result: Comparison | TimedChoices
        if each_option:
            plain = replace(config, mode="eager")
            result = measure_options(network, inputs, request.batching(heading.batch), plain, rig, _announce)
        else:
            result = measure(network, inputs, config, rig)
    if as_json:
        record = _record(result) if isinstance(result, Comparison) else _options_record(result)
        print(json.dumps(heading.record() | record))
        return
    print(f"{heading} on {result.device}")
    _print(result) if isinstance(result, Comparison) else _print_options(result)
    print_warnings(result.warnings)


def _announce(name: str) -> None:
    if sys.stderr.isatty():
        print(f"preparing: {name}", flush=True)


def _record(result: "Comparison") -> dict[str, object]:
    record = {name: value for name, value in result._asdict().items() if name != "prediction"}
    return record | {"predicted_ms": result.prediction and result.prediction.ms, "error": result.error}


def _print(result: "Comparison") -> None:
    prediction = result.prediction
    print(f"measured   {format_ms(result.measured_ms)} ms  (spread {result.spread:.1%})")
    if prediction:
        print(f"predicted  {describe_estimate(prediction)}\nerror      {result.error:+.1%}")
    expected = f"  (predicted {format_ms(result.predicted_eager_ms)})" if result.predicted_eager_ms else ""
    print(f"eager      {format_ms(result.eager_ms)} ms{expected}")
    if result.peak_mib:
        expected = f"  (predicted {prediction.peak_mib:.0f})" if prediction else ""
        print(f"memory     {result.peak_mib:.0f} MiB{expected}")


def _options_record(result: "TimedChoices") -> dict[str, object]:
    return result._asdict() | {
        "baseline": result.baseline._asdict(),
        "options": [option._asdict() for option in result.options],
        "left_out": [{"name": name, "reason": reason} for name, reason in result.left_out.items()],
    }


def _print_options(result: "TimedChoices") -> None:
    def cells(option: "TimedChoice") -> tuple[str, ...]:
        measured = option.name, format_ms(option.ms), f"{option.speedup:.2f}x"
        if not result.gpu:
            return measured
        known = option.predicted_ms is not None
        predicted = (format_ms(option.predicted_ms or 0), f"{option.predicted_speedup:.2f}x") if known else ("-", "-")
        return *measured, *predicted, "advised" * (option.name == result.advised)

    rows = list(map(cells, (*result.options, result.baseline)))
    print()
    columns = len(rows[0])
    print_table(("change", "ms", "speedup", "predicted ms", "speedup", "")[:columns], rows, "<>>>><"[:columns])
    print_left_out(result.left_out)
