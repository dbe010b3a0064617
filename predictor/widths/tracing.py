"""Traces a user's model into a network whose widths can be changed."""

from typing import Any

from ...errors import TilewaveError
from ...graph.block_list import is_block_list
from ...graph.config import RunConfig
from ...graph.widths.groups import weighted_layers
from ...graph.widths.network import ResizableNetwork
from ..predictor import Predictor


def trace_resizable(predictor: Predictor, model: Any, inputs: Any, config: RunConfig) -> ResizableNetwork:
    if not isinstance(predictor, Predictor):
        raise TilewaveError(f"the first argument must be a tilewave.Predictor, got a {type(predictor).__name__}")
    if config.arithmetic.linear:
        raise TilewaveError(f"widths cannot be followed through {config.precision} layers: use bf16")
    config = predictor.profile.configure(config)
    from ...graph.files.formats import resolved
    from ...graph.pytorch.blocks import build_sequence
    from ...graph.pytorch.trace import trace_call

    model, inputs = resolved(model, inputs)
    traced = trace_call(build_sequence(model) if is_block_list(model) else model, inputs, config)
    if not weighted_layers(traced.graph, traced.inputs):
        raise TilewaveError("the model runs no convolution or linear layer")
    return ResizableNetwork.of(traced)


def traced_name(model: Any, name: str) -> str:
    """Turn a name from `named_modules()` into the one in a trace, which leaves out wrappers such as `_orig_mod`."""
    from torch import nn

    from ...graph.pytorch.wrappers import wrapped_name

    kept = []
    for part in name.split("."):
        is_module = isinstance(model, nn.Module)
        if not is_module or part != wrapped_name(model):
            kept.append(part)
        model = model._modules.get(part) if is_module else None
    return ".".join(kept)
