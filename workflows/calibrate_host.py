"""Fits this machine's costs of issuing operators, from plain calls of a few small networks."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..collect.gpu.device import Device
from ..collect.gpu.timers import timer_for
from ..collect.timing.bench import Bench, plain_calls_us
from ..errors import TilewaveError, first_line
from ..graph.zoo.recipe import Recipe
from ..models.fit.host_fit import PlainCall, adapt_host, plain_call_of
from ..models.operators.predict import predict_operators
from ..models.store import host_file, model_folder
from ..predictor.host import typical_host

# Small enough that the GPU waits for the host. None of these settings makes cuDNN compile a convolution.
_NETWORKS = (
    Recipe("torchvision", "resnet18", 2, 64, "fp32", "nchw"),
    Recipe("torchvision", "resnet18", 2, 64, "amp-fp16", "nhwc"),
    Recipe("torchvision", "mobilenet_v3_small", 2, 64, "fp32", "nchw"),
    Recipe("torchvision", "squeezenet1_1", 2, 64, "fp16", "nchw"),
    Recipe("generated", "text_encoder", 1, 16, "fp32", "nchw", seed=1),
    Recipe("generated", "text_decoder", 1, 16, "fp32", "nchw", seed=1),
    Recipe("generated", "unet", 2, 64, "fp32", "nchw", seed=1),
)
_OPTIMIZERS = ("sgd", None, "adamw", None, None, "adamw", None)
PROBES = (
    *_NETWORKS,
    *(recipe._replace(train=True, optimizer=name) for recipe, name in zip(_NETWORKS, _OPTIMIZERS, strict=True)),
)


class HostCalibration(NamedTuple):
    path: Path
    slowness: float  # Against the typical host.
    error: float  # On the networks that it was fitted to.


def calibrate_host(device: str, out: Path | None) -> HostCalibration:
    """Fit the host's costs, and save them in `out` or where predictors look for them."""
    hardware = Device(device)
    if hardware.torch.type == "cpu" and out is None:
        raise TilewaveError("the CPU only rehearses a calibration, so name a file for it with --out")
    path = out or host_file.default_path()
    host_file.check_replaceable(path)
    networks = time_networks(PROBES, hardware)
    typical = typical_host()
    host = adapt_host(typical, networks)
    times_us = [(round(float(network.gpu_us.sum())), round(network.eager_us)) for network in networks]
    host_file.save(host, path, {"gpu": hardware.describe().name, "torch": torch.__version__, "times_us": times_us})
    ratios = [host.issue_us(net.features).sum() / typical.issue_us(net.features).sum() for net in networks]
    errors = [abs(net.predicted_us(host) / net.eager_us - 1) for net in networks]
    return HostCalibration(path, float(np.median(ratios)), float(np.mean(errors)))


def time_networks(recipes: Sequence[Recipe], hardware: Device) -> list[PlainCall]:
    """Time each network in a CUDA graph and as a plain call."""
    try:
        with torch.no_grad():
            bench = Bench(timer_for(hardware.torch))
            prepared = [bench.prepare(recipe) for recipe in recipes]
            graphs_us = [bench.time(network)["graph_us"] for network in prepared]
            eager_us = list(plain_calls_us(prepared, bench.timer))
    except RuntimeError as error:
        raise TilewaveError(f"cannot time a network on {hardware.describe().name}: {first_line(error)}") from error
    return plain_calls(recipes, graphs_us, eager_us)


def plain_calls(recipes: Sequence[Recipe], graphs_us: Sequence[float], eager_us: Sequence[float]) -> list[PlainCall]:
    """Turn the times of networks into what a host's costs are fitted to.

    Any GPU will do, since the bundled model only divides the measured GPU time among the operators.
    """
    model, graphs = model_folder.load(model_folder.BUNDLED), [recipe.trace() for recipe in recipes]
    gpu = next(iter(model.validations.values())).gpu
    alone = predict_operators(model.kinds, [node.op for graph in graphs for node in graph.nodes], gpu)
    return [
        plain_call_of(graph, alone, us, plain) for graph, us, plain in zip(graphs, graphs_us, eager_us, strict=True)
    ]
