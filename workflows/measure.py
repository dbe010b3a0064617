"""Times one network on this machine's GPU, beside its prediction."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..collect.gpu.benchmark_thread import cudnn_benchmark
from ..collect.gpu.device import Device
from ..collect.gpu.timers import timer_for
from ..collect.runnable.networks import compiler_cause
from ..collect.timing.bench import Bench, plain_calls_us
from ..datasets.gpus.cards import find_card, same_name
from ..errors import TilewaveError, first_line
from ..graph.config import RunConfig
from ..graph.pytorch.eight_bits import NO_CUBLAS_KERNEL
from ..graph.pytorch.fold_modules import folded_copy
from ..graph.pytorch.run import Traced
from ..graph.pytorch.tf32 import tf32_restored
from ..graph.pytorch.trace import trace_call
from ..models.store import model_folder
from ..predictor.predictor import Predictor, plain_call
from ..predictor.results.prediction import Prediction

_ROUNDS = 3  # The first ones raise the clocks of an idle GPU.


class Rig(NamedTuple):
    """The device that measures, and the predictor that its times are compared with, if there is one."""

    hardware: Device
    predictor: Predictor | None


class Comparison(NamedTuple):
    device: str
    measured_ms: float
    spread: float
    eager_ms: float
    peak_mib: float | None
    gpu: str | None  # The GPU that the prediction is for; None if there is no model of this device.
    prediction: Prediction | None
    warnings: list[str]
    predicted_eager_ms: float | None

    @property
    def error(self) -> float | None:
        return self.prediction.ms / self.measured_ms - 1 if self.prediction else None


def mismatches(predictor: Predictor | None, hardware: Device) -> list[str]:
    """Return a warning for each way in which the predictor is not for this GPU and its software."""
    described = hardware.describe()
    if predictor is None:
        return [f"no bundled model of {described.name}: name one with --gpu, or run tilewave calibrate"]
    profile, here = predictor.profile, hardware.software()
    if not same_name(profile.name, described.name):
        meant = profile.name if profile.gpu.key == described.key else predictor.gpu  # Variants share a key.
        return [f"the prediction is for {meant}, but the measurement is from {described.name}"]
    versions = ((name, profile.software.get(name), here.get(name)) for name in ("torch", "cudnn"))
    return [
        f"the model is for {name} {then}, but this is {now}, which may choose other kernels: run tilewave calibrate"
        for name, then, now in versions
        if then and now and then.split(".")[:2] != now.split(".")[:2]
    ]


def rig_for(device: str, gpu: str | None, host: str | None) -> Rig:
    """Pair a device with the predictor that `gpu` names or, without it, its own bundled model or spec sheet."""
    hardware = Device(device)
    described = hardware.describe()
    if gpu is None and described.key in model_folder.load(model_folder.BUNDLED).validations:
        gpu = described.key
    elif gpu is None and (card := find_card(described.name)):
        gpu = card.key
    return Rig(hardware, Predictor(gpu, host=host) if gpu else None)


def folded_to_run(model: nn.Module, traced: Traced) -> tuple[nn.Module, RunConfig]:
    """Return a folded copy and the config to run it with. The copy has lost its `torch.compile` wrappers."""
    config = traced.config
    if config.compile is None and traced.wrapped:
        if "" not in traced.wrapped:
            raise TilewaveError("cannot fold a model that is compiled in parts: add --compile or --no-compile")
        config = replace(config, compile=True)
    return folded_copy(model, traced), config


def failure_text(error: Exception, config: RunConfig) -> str:
    """Say in one line why a run on the device failed."""
    text = first_line(compiler_cause(error))
    if config.arithmetic.linear and NO_CUBLAS_KERNEL in text:
        return f"cuBLAS has no {config.precision} kernel for the sizes of a linear layer. Try another batch, or bf16"
    return text


def measure(model: nn.Module, inputs: Any, config: RunConfig, rig: Rig) -> Comparison:
    """Time a network under a CUDA graph and as a plain call, and predict both."""
    hardware, predictor = rig
    device = hardware.describe().name
    if predictor:
        config = predictor.profile.configure(config)
    traced = trace_call(model, inputs, config)
    plain = plain_call(predictor, model, inputs, config) if predictor else None
    if config.fold_bn:
        model, config = folded_to_run(model, traced)
    prediction = predictor.predict(traced.after_passes()) if predictor else None
    warnings = list(prediction.warnings if prediction else ()) + mismatches(predictor, hardware)
    benchmarking = config.cudnn_benchmark or torch.backends.cudnn.benchmark
    try:
        with torch.no_grad(), tf32_restored(), cudnn_benchmark(benchmarking):
            bench = Bench(timer_for(hardware.torch))
            prepared = bench.prepare_network(model, traced.arguments, config)
            row = min((bench.time(prepared) for _ in range(_ROUNDS)), key=lambda row: row["graph_us"])
            [eager_us] = plain_calls_us([prepared], bench.timer)
    except RuntimeError as error:
        raise TilewaveError(f"cannot time the model on {device}: {failure_text(error, config)}") from error
    peak_mib = row["peak_bytes"] and row["peak_bytes"] / 2**20
    times = row["graph_us"] / 1e3, row["spread"], eager_us / 1e3, peak_mib
    gpu = predictor.gpu if predictor else None
    return Comparison(device, *times, gpu, prediction, warnings, plain.ms if plain else None)
