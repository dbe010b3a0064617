"""Times a language model's generation on this machine's GPU, beside its prediction."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..collect.gpu.timers import timer_for
from ..collect.timing.generation import GenerationBench, GenerationTiming
from ..errors import TilewaveError
from ..graph.config import RunConfig
from ..graph.files.huggingface.decoding import LanguageModel
from ..graph.pytorch.tf32 import tf32_restored
from ..predictor.generation.job import GenerationJob
from ..predictor.generation.result import Generation
from .measure import Rig, failure_text, mismatches

_ROUNDS = 3


class GenerationComparison(NamedTuple):
    device: str
    measured: GenerationTiming
    cold_ms: float  # The first generation, which also compiles and builds cuDNN's plans.
    gpu: str | None  # The GPU that the prediction is for; None if there is no model of this device.
    predicted: Generation | None  # As plain calls.
    warnings: list[str]

    @property
    def error(self) -> float | None:
        return self.predicted.total_ms / self.measured.total_ms - 1 if self.predicted else None


def measure_generation(model: LanguageModel, job: GenerationJob, config: RunConfig, rig: Rig) -> GenerationComparison:
    """Time a greedy `generate` a few times after a first one, and keep the run with the median total."""
    hardware, predictor = rig
    device = hardware.describe().name
    model.check_length(job.prompt, job.new)
    predicted = predictor.predict_generation_with(replace(config, mode="eager"), model, job) if predictor else None
    try:
        with torch.no_grad(), tf32_restored():
            bench = GenerationBench(model, job.batch, job.prompt, job.cache, config, timer_for(hardware.torch))
            cold, *runs = (bench.time(job.new) for _ in range(1 + _ROUNDS))
    except (RuntimeError, ValueError) as error:
        raise TilewaveError(f"cannot time the generation on {device}: {failure_text(error, config)}") from error
    median = sorted(runs, key=lambda run: run.total_ms)[_ROUNDS // 2]
    warnings = list(predicted.warnings if predicted else ()) + mismatches(predictor, hardware)
    gpu = predictor.gpu if predictor else None
    return GenerationComparison(device, median, cold.total_ms, gpu, predicted, warnings)
