"""`tilewave generate`."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from ...graph.config import PRECISIONS, RunConfig
from ...predictor.generation.job import GenerationJob
from ...text import printable
from ..shared import options
from ..shared.outputs import checked_file
from ..shared.printing import format_ms, print_table, print_warnings
from ..shared.request import user_output_to_stderr

if TYPE_CHECKING:
    from ...graph.files.huggingface.decoding import LanguageModel
    from ...predictor.generation.result import Generation
    from ...predictor.predictor import Predictor

_COLUMNS = (
    "batch",
    "prompt",
    "first ms",
    "later ms",
    "total ms",
    "tokens/s",
    "plain tokens/s",
    "cache MiB",
    "peak MiB",
    "max batch",
)
_MASKED = "Plain calls can beat the GPU time, since transformers runs slower, masked attention in a CUDA graph."


class _Case(NamedTuple):
    gpu: "Generation"
    plain: "Generation"

    @property
    def warnings(self) -> dict[tuple[str, str], str]:
        """The text of each warning, by its code and subject."""
        gpu, plain = ({(notice.code, notice.subject): str(notice) for notice in each.notices} for each in self)
        return gpu | {cause: f"as plain calls, {text}" for cause, text in plain.items() if cause not in gpu}

    def record(self) -> dict[str, Any]:
        from ...predictor.generation.result import TIMES

        plain = {f"eager_{name}": getattr(self.plain, name) for name in (*TIMES, "peak_mib", "max_batch")}
        return self.gpu.to_dict() | plain | {"warnings": list(self.warnings.values())}


def generate(
    model: Annotated[str, typer.Argument(help="hf:NAME on the hub, hf:PATH, or file.py:factory.")],
    batch: Annotated[str, typer.Option(help="The prompts in a batch, or several sizes, as 1,8,64.")] = "1",
    prompt: Annotated[str, typer.Option(help="The tokens of each prompt, or several lengths.")] = "128",
    new: Annotated[int, typer.Option(min=1, help="The tokens to generate for each prompt.")] = 128,
    cache: Annotated[str, typer.Option(help="dynamic, which grows, or static.")] = "dynamic",
    precision: Annotated[str | None, typer.Option(help=f"{', '.join(PRECISIONS)}. Default: the config's.")] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Run the decoding steps as torch.compile does.")] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Draw throughput against latency in a .png, .svg or .pdf file.")
    ] = None,
    gpu: options.Gpu = "h200",
    host: options.Host = None,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Predict how fast a language model generates, and its memory."""
    config = RunConfig(precision, compile=compile or None)
    sizes = itertools.product(options.parse_batches(prompt, "--prompt"), options.parse_batches(batch))
    jobs = [GenerationJob(size, length, new, cache) for length, size in sizes]
    from ...models.evaluation.plots import plot_format
    from ...predictor.predictor import Predictor

    if plot:
        plot_format(plot := checked_file(plot, [model, gpu]))
    predictor = Predictor(gpu, host=host)
    with user_output_to_stderr():
        cases = _predict(predictor, model, jobs, config, strict)
    title = title_of(model, config, jobs[0], predictor.gpu)
    if plot:
        _draw(cases, title, plot)
    if as_json:
        records = [case.record() for case in cases]
        settings = {"model": model, "precision": precision, "compile": compile, "gpu": predictor.gpu}
        print(json.dumps(settings | ({"results": records} if records[1:] else records[0])))
        return
    print(title)
    if cases[1:]:
        _print_cases(cases)
    else:
        _print_case(cases[0], "calibrated" if predictor.host_is_calibrated else "typical")
    if any(case.plain.total_ms < case.gpu.total_ms for case in cases):
        print(_MASKED)
    _print_case_warnings(cases)


def load_language_model(source: str) -> "LanguageModel":
    from ...graph.files.huggingface.decoding import LanguageModel
    from ...graph.zoo.source import from_factory

    is_factory = source.rpartition(":")[0].endswith(".py")
    return LanguageModel(from_factory(source)[0] if is_factory else source)


def title_of(model: str, config: RunConfig, job: GenerationJob, gpu: str) -> str:
    parts = model, config.precision, f"{job.cache} cache", "compiled" if config.compile else None
    return printable(f"{', '.join(filter(None, parts))} on {gpu}")


def describe_job(job: GenerationJob) -> str:
    return f"batch {job.batch:,}, with {job.prompt:,} tokens of prompt and {job.new:,} new ones each"


def _predict(
    predictor: "Predictor", source: str, jobs: Sequence[GenerationJob], config: RunConfig, strict: bool
) -> list[_Case]:
    model, configs = load_language_model(source), (config, replace(config, mode="eager"))
    return [_Case(*(predictor.predict_generation_with(each, model, job, strict) for each in configs)) for job in jobs]


def _draw(cases: Sequence[_Case], title: str, path: Path) -> None:
    from ...predictor.generation.plot import throughput_figure
    from ...predictor.widths.plot import save_figure

    series: dict[str, list[Generation]] = {}
    for case in cases:
        for way, generation in zip(("GPU time", "plain calls"), case, strict=True):
            series.setdefault(f"prompts of {generation.job.prompt:,}, {way}", []).append(generation)
    save_figure(throughput_figure(series, title), path)


def format_time(ms: float) -> str:
    return format_ms(ms) if ms < 100 else f"{ms:,.1f}" if ms < 1000 else f"{ms:,.0f}"


def _rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def _cells(each: "Generation") -> list[str]:
    """Return a column of the report on one job."""
    figures = (
        map(format_time, (each.first_token_ms, each.first_token_low_ms, each.first_token_high_ms)),
        map(format_time, (each.token_ms, each.token_low_ms, each.token_high_ms)),
        map(format_time, (each.total_ms, each.total_low_ms, each.total_high_ms)),
        map(_rate, (each.tokens_per_s, each.tokens_per_s_low, each.tokens_per_s_high)),
    )
    return [*("{} ({} to {})".format(*figure) for figure in figures), f"{each.peak_mib:,.0f}", f"{each.max_batch:,}"]


def _print_case(case: _Case, host_kind: str) -> None:
    print(f"{describe_job(case.gpu.job)}\n")
    names = "first token, ms", "each later token, ms", "total, ms", "tokens a second", "peak, MiB", "largest batch"
    header = "", "GPU time (90% interval)", f"plain calls, on a {host_kind} host"
    print_table(header, list(zip(names, *map(_cells, case), strict=True)), "<<<")
    print(f"\nThe weights take {case.gpu.weights_mib:,.0f} MiB, and the cache {case.gpu.cache_mib:,.0f} MiB.")


def _print_cases(cases: Sequence[_Case]) -> None:
    first = cases[0].gpu
    print(f"{first.job.new:,} new tokens for each prompt; the weights take {first.weights_mib:,.0f} MiB\n")
    rows = [
        (
            *(f"{size:,}" for size in (gpu.job.batch, gpu.job.prompt)),
            *map(format_time, (gpu.first_token_ms, gpu.token_ms, gpu.total_ms)),
            *map(_rate, (gpu.tokens_per_s, plain.tokens_per_s)),
            *(f"{amount:,.0f}" for amount in (gpu.cache_mib, gpu.peak_mib, gpu.max_batch)),
        )
        for gpu, plain in cases
    ]
    print_table(_COLUMNS, rows, ">" * len(_COLUMNS))


def _print_case_warnings(cases: Sequence[_Case]) -> None:
    """Print once each warning whose cause all the cases share, and the rest under the name of their case."""
    common = set.intersection(*(set(case.warnings) for case in cases))
    print_warnings(text for cause, text in cases[0].warnings.items() if cause in common)
    for case in cases:
        name = f"batch {case.gpu.job.batch}, prompt {case.gpu.job.prompt}"
        print_warnings(f"{name}: {text}" for cause, text in case.warnings.items() if cause not in common)
