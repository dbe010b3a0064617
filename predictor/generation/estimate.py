"""Predicts a generation from its first step, and from decoding steps at a few lengths of the cache."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ...graph.config import RunConfig
from ...graph.files.huggingface import caches
from ...graph.files.huggingface.decoding import LanguageModel
from ...graph.graph import Graph
from ...graph.notice import Notice
from ..results.prediction import Prediction
from .job import GenerationJob
from .lengths import mean_over, sampled_lengths
from .result import Generation

_MIB = 2**20
_GROWING_SHAPES = Notice(
    "compiled_growing",
    "a growing cache is predicted as if compiled anew for each length: a static one is the usual way",
)


def estimate(
    model: LanguageModel, job: GenerationJob, config: RunConfig, predict: Callable[[Graph], Prediction], gpu_bytes: int
) -> Generation:
    """Return what `Predictor.predict_generation` does. `predict` gives a graph's time in the config's mode."""
    found = _from_steps(model, job, config, predict, gpu_bytes)
    if found.max_batch > job.batch and _copies_weights(found.last_step, config):
        fuller = _from_steps(model, replace(job, batch=found.max_batch), config, predict, gpu_bytes)
        return replace(found, max_batch=fuller.max_batch)
    return found


def _copies_weights(step: Prediction, config: RunConfig) -> bool:
    """Say whether autocast or int8 layers copy the weights, which hides how a small batch's peak will grow."""
    has_int8 = any(tensor.dtype == "int8" for layer in step.layers for tensor in layer.op.inputs)
    return has_int8 or bool(config.arithmetic.autocast)


def _from_steps(
    model: LanguageModel, job: GenerationJob, config: RunConfig, predict: Callable[[Graph], Prediction], gpu_bytes: int
) -> Generation:
    inputs, first = model.prompt_inputs(job.batch, job.prompt)
    last, grows = first + max(job.new - 2, 0), job.cache == "dynamic"  # The last token is never fed back.
    notices = model.check_length(job.prompt, job.new)
    start = model.prefill(inputs, None if grows else last + 1, replace(config, compile=False))
    notices += model.notices(start.state)
    notices += [_GROWING_SHAPES] if config.compile and grows else []
    lengths = sampled_lengths(first, last, caches.windows_of(start.state.cache), grows)
    steps = [model.decode(start.state, length, config) for length in lengths]
    prefill, decodes = predict(start.graph), [predict(step.graph) for step in steps]
    token_ms, low_ms, high_ms = (mean_over(lengths, column) for column in zip(*map(_times, decodes), strict=True))

    end, ran = (steps[-1], [prefill, *decodes]) if job.new > 1 else (start, [prefill])
    assert start.graph.memory
    weights_mib, peak_mib = start.graph.memory.weight_bytes / _MIB, max(step.peak_mib for step in ran)
    shared_mib = weights_mib + start.graph.memory.kept_bytes / _MIB  # The rest grows in step with the batch.
    max_batch = int(max(gpu_bytes / _MIB - shared_mib, 0) * job.batch / (peak_mib - shared_mib))
    by_peak = sorted(ran, key=lambda step: -step.peak_mib)  # So a warning of too little memory names the peak.
    return Generation(
        job,
        *_times(prefill),
        token_ms,
        low_ms,
        high_ms,
        weights_mib,
        caches.bytes_of(end.state.cache) / _MIB,
        peak_mib,
        max_batch,
        prefill,
        decodes[-1],
        _each_once([*notices, *(notice for step in by_peak for notice in step.notices)]),
    )


def _times(step: Prediction) -> tuple[float, float, float]:
    return step.ms, step.low_ms, step.high_ms


def _each_once(notices: Iterable[Notice]) -> tuple[Notice, ...]:
    """Keep one notice of each cause and subject: the one that concerns the largest share of its step, or the first."""
    kept: dict[tuple[str, str], Notice] = {}
    for notice in notices:
        if (key := (notice.code, notice.subject)) not in kept or notice.share > kept[key].share:
            kept[key] = notice
    return tuple(kept.values())
