"""`tilewave measure --prompt N --new N`, which times a generation."""

import json
from typing import TYPE_CHECKING, Any

from ...errors import TilewaveError
from ...graph.config import RunConfig
from ...predictor.generation.job import GenerationJob
from ..predicting.generate import describe_job, format_time, load_language_model, title_of
from ..shared import options
from ..shared.printing import print_table, print_warnings
from ..shared.request import ModelRequest, user_output_to_stderr

if TYPE_CHECKING:
    from ...workflows.measure_generation import GenerationComparison

_FIGURES = {
    "first_token_ms": "first token, ms",
    "token_ms": "each later token, ms",
    "total_ms": "total, ms",
    "peak_mib": "peak, MiB",
}


def generation_job(request: ModelRequest, config: RunConfig, each_option: bool, **given: Any) -> GenerationJob | None:
    """Return the generation that the flags in `given` ask for, or None if none of them is set."""
    if not (given := {name: value for name, value in given.items() if value is not None}):
        return None
    others = {"--input": request.shape, "--seq-len": request.seq_len, "--layout": config.layout}
    switches = {"--fold-bn": config.fold_bn, "--cudnn-benchmark": config.cudnn_benchmark, "--train": config.train}
    set_switches = {flag: on for flag, on in (switches | {"--options": each_option}).items() if on}
    options.refuse(others | set_switches, f"does not apply to a generation, which --{next(iter(given))} asks for")
    job = GenerationJob(next(iter(request.batches), GenerationJob.batch), **given)
    if config.compile and job.cache != "static":
        raise TilewaveError("generate compiles its steps only with a static cache: add --cache static")
    return job


def report_generation(
    source: str, job: GenerationJob, config: RunConfig, device: str, gpu: str | None, host: str | None, as_json: bool
) -> None:
    from ...workflows.measure import rig_for
    from ...workflows.measure_generation import measure_generation

    with user_output_to_stderr():
        rig = rig_for(device, gpu, host)
        result = measure_generation(load_language_model(source), job, config, rig)
    if as_json:
        settings = {"model": source, "precision": config.precision, "compile": bool(config.compile)}
        print(json.dumps(settings | vars(job) | _record(result)))
        return
    print(f"{title_of(source, config, job, result.device)}\n{describe_job(job)}\n")
    rows = [_row(result, name) for name in _FIGURES if getattr(result.measured, name)]
    columns = len(rows[0])
    print_table(("", "measured", "predicted", "error")[:columns], rows, "<>>>"[:columns])
    print(f"\nThe first generation, which is left out, took {format_time(result.cold_ms)} ms.")
    print_warnings(result.warnings)


def _record(result: "GenerationComparison") -> dict[str, object]:
    measured = {name: getattr(result.measured, name) for name in _FIGURES}
    predicted = {f"predicted_{name}": getattr(result.predicted, name, None) for name in _FIGURES}
    rest = {name: getattr(result, name) for name in ("cold_ms", "error", "warnings")}
    return {"device": result.device, "gpu": result.gpu} | measured | predicted | rest


def _row(result: "GenerationComparison", name: str) -> tuple[str, ...]:
    measured, shown = getattr(result.measured, name), format_time if name.endswith("_ms") else "{:,.0f}".format
    if not result.predicted:
        return _FIGURES[name], shown(measured)
    predicted = getattr(result.predicted, name)
    return _FIGURES[name], shown(measured), shown(predicted), f"{predicted / measured - 1:+.1%}"
