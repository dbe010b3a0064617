"""Puts a copy of a network on a real device, ready to be timed."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from ...graph.config import RunConfig
from ...graph.operators.optimizers import OPTIMIZERS
from ...graph.pytorch.convert import DTYPES, meta_tensor
from ...graph.pytorch.holders import outputs_of
from ...graph.pytorch.inputs import Arguments
from ...graph.pytorch.quantise import quantise
from ...graph.pytorch.stand_in import StandIns
from ...graph.pytorch.step import loss_of
from ...graph.pytorch.tf32 import allow_tf32
from ...graph.tensor import TensorSpec
from .operands import new_optimizer


class _OnDevice(StandIns):
    """Copies tensors to a real device, and draws plausible values for those that have none."""

    def __init__(self, dtype: str | None, layout: str | None, train: bool, device: torch.device) -> None:
        super().__init__(dtype, layout, train)
        self.device = device
        self.as_inputs = False
        self.total_bytes = 0

    def create(self, spec: TensorSpec, original: Tensor) -> Tensor:
        tensor = torch.empty_like(meta_tensor(spec), device=self.device)
        self.total_bytes += tensor.nbytes
        if not original.is_meta:
            return tensor.copy_(original.detach())
        if not tensor.is_floating_point():
            return tensor.random_(5, 1000) if self.as_inputs and tensor.dtype == torch.int64 else tensor.zero_()
        if self.as_inputs:
            return tensor.normal_()
        if tensor.dim() < 2:  # Scales and variances must be positive.
            return tensor.uniform_(0.5, 1.0)
        return tensor.normal_(std=max(tensor[0].numel(), 1) ** -0.5 / 2)


def compiler_cause(error: BaseException) -> BaseException:
    """Return what a compiler raised inside one of Dynamo's errors, and any other error as it is."""
    return getattr(error, "inner_exception", error)


def _compiled(model: nn.Module, chosen: Collection[int]) -> Callable[..., Any]:
    """Return the model with `torch.compile` around each module whose id is chosen, which may be the model itself."""

    def wrapped(module: Any) -> Any:
        return torch.compile(module, dynamic=False) if id(module) in chosen else module

    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if id(child) in chosen:
                parent._modules[name] = wrapped(child)
    forward: Callable[..., Any] = wrapped(model)
    return forward


def bind_network(
    model: nn.Module, arguments: Arguments, config: RunConfig, device: torch.device
) -> tuple[Callable[[], Any], int]:
    """Return a function that runs a copy of the model once, and the bytes that stay between its runs.

    What the config has compiled is compiled in the first call, in Inductor's default mode at fixed shapes.
    The caller folds the batch norms and switches on `cudnn.benchmark`, where the config asks for them.
    A named precision sets the switches of TF32, and leaves them set.
    """
    precision = config.arithmetic
    copies = _OnDevice(precision.dtype, config.layout, config.train, device)
    copy: nn.Module = copies.whole(model)
    copy.train() if config.train else copy.eval()
    for module in copy.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    quantise(copy, config, copies)
    copies.as_inputs = True
    args, kwargs = copies.whole(arguments, cast=True)
    forward = _compiled(copy, {True: {id(copy)}, False: set(), None: copies.compiled}[config.compile])

    def call() -> Any:
        if config.precision:
            allow_tf32(precision.conv_tf32, precision.matmul_tf32)
        amp = precision.autocast
        with torch.autocast(device.type, DTYPES[amp]) if amp else contextlib.nullcontext():
            return forward(*args, **kwargs)

    if not config.train:
        return call, copies.total_bytes - copies.dropped_bytes
    weights = [weight for weight in copies.parameters.values() if weight.requires_grad]
    optimizer = new_optimizer(config.optimizer, weights) if config.optimizer and weights else None
    states = OPTIMIZERS[config.optimizer].states if config.optimizer else 0

    def step() -> Any:
        with torch.enable_grad():
            result = call()
            torch.autograd.backward(loss_of(outputs_of(result) or result))
        if optimizer:
            optimizer.step()
        gradients = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
        return gradients

    return step, copies.total_bytes + states * sum(weight.nbytes for weight in weights)
