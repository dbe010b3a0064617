"""Chooses the layers of a copied model that get 8-bit weights, as torchao's `quantize_` does, and converts them."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ...errors import TilewaveError
from ..config import PRECISIONS, RunConfig
from ..memory import allocated
from ..notice import Notice
from .convert import DTYPES
from .eight_bits import QuantisedWeight, quantise_rows
from .stand_in import StandIns

STORED_PRECISION = "_stored_precision"  # A reader sets this attribute on a layer that its file has in "fp8" or "int8".
_MULTIPLES = {"fp8": 16, "int8": 8}  # CUDA needs both sizes of a weight to be multiples of this.
_ODD_INT8 = Notice(
    "left_out",
    "a linear layer whose sizes are not multiples of 8 stays in bfloat16: torchao would multiply it on the CPU",
    "int8",
)
_UNCHANGED = Notice("left_out", "no linear layer has sizes that 8 bits allow, so all of it runs in bfloat16", "8 bits")
_COMPUTED = Notice("left_out", "a linear layer that is lazy or computes its weight stays in bfloat16", "weight")


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Return the layers that torchao looks at, which those inside a `MultiheadAttention` are not."""
    layers = (module for module in model.modules() if isinstance(module, nn.Linear))
    return [layer for layer in layers if not isinstance(layer, NonDynamicallyQuantizableLinear)]


def config_for_block(block: nn.Module, config: RunConfig) -> RunConfig:
    """Return the config to trace a part of a model with. Unlike a whole model, it need not have a linear layer."""
    return replace(config, precision="bf16") if config.arithmetic.linear and not linear_layers(block) else config


def quantise(model: nn.Module, config: RunConfig, copies: StandIns) -> None:
    """Convert the layers that the config asks for or, if it names no precision, those that were stored in 8 bits."""
    if not (chosen := _precisions(model, config)):
        return
    before = set(model.parameters())
    for layer, precision in chosen.items():
        weight = layer._parameters.get("weight")
        if weight is None or nn.parameter.is_lazy(weight):
            copies.notices[_COMPUTED] = None
        elif not any(size % _MULTIPLES[precision] for size in weight.shape):
            layer.weight = nn.Parameter(_quantised(weight, precision, copies), requires_grad=False)
        elif precision == "int8":
            copies.notices[_ODD_INT8] = None
    if not _is_quantised(model):
        copies.notices[_UNCHANGED] = None
    _leave_fast_paths(model)
    dropped = before - set(model.parameters())  # A weight that an embedding shares stays.
    copies.dropped_bytes += sum(allocated(weight.nbytes) for weight in dropped)


def _precisions(model: nn.Module, config: RunConfig) -> dict[nn.Linear, str]:
    if config.precision is None and not config.train:
        return {layer: stored for layer in linear_layers(model) if (stored := vars(layer).get(STORED_PRECISION))}
    if not (config.precision and config.arithmetic.linear):
        return {}
    if not (layers := linear_layers(model)) or hasattr(type(model), "is_flattened"):
        raise TilewaveError(
            f"{config.precision} changes only nn.Linear modules, and this model has none: use bf16."
            " For an ONNX, .pt2 or TorchScript file, pass the module that it was made from"
        )
    return dict.fromkeys(layers, config.precision)


def _leave_fast_paths(model: nn.Module) -> None:
    """Make PyTorch's encoder layers call their linear layers. They do so for any such weight, but not when compiled."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and _is_quantised(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and _is_quantised(module):
            module.use_nested_tensor = False


def _is_quantised(module: nn.Module) -> bool:
    return any(isinstance(weight, QuantisedWeight) for weight in module.parameters())


def _quantised(weight: Tensor, precision: str, copies: StandIns) -> QuantisedWeight:
    dtype = DTYPES[PRECISIONS[precision].linear or ""]
    if weight.is_meta:  # It has no values to convert.
        parts = weight.new_empty(weight.shape, dtype=dtype), weight.new_empty(len(weight), 1, dtype=torch.float32)
    else:
        parts = quantise_rows(weight.detach().contiguous(), dtype)
    return QuantisedWeight(*map(copies.tensor, parts))
