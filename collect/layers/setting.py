"""Turns a few lines of PyTorch into operators, at one precision and layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...graph.config import PRECISIONS, RunConfig
from ...graph.graph import LOSS
from ...graph.op import Op
from ...graph.pytorch.convert import meta_tensor, spec_of, tensors_in
from ...graph.pytorch.trace import trace_call
from ...graph.tensor import TensorSpec


def meta(dtype: torch.dtype, *shape: int) -> Tensor:
    """Return a contiguous operand that has a dtype of its own, and wants no gradient."""
    return torch.empty(shape, dtype=dtype, device="meta")


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self) -> Any:
        result = self.function()
        if torch.is_grad_enabled() and (first := tensors_in(result)[0]).requires_grad:
            # In a network a gradient mostly arrives in the memory order of its tensor, which a loss would not give it.
            spec = spec_of(torch.empty_like(first))
            first.register_hook(lambda _: meta_tensor(spec))
        return result


class _EarlierResult(torch.autograd.Function):
    """Makes a tensor look like an earlier layer's result: it wants a gradient, and nothing more is done with that."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return torch.empty_like(leaf)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        return None


@dataclass(frozen=True)
class Setting:
    """The precision, layout and mode in which a drawn layer is traced."""

    precision: str
    layout: str
    train: bool = False

    def tensor(self, *shape: int) -> Tensor:
        nhwc = self.layout == "nhwc" and len(shape) in (4, 5)
        spec = TensorSpec.dense(shape, PRECISIONS[self.precision].dtype or "float32", nhwc)
        return _EarlierResult.apply(meta_tensor(spec).requires_grad_()) if self.train else meta_tensor(spec)

    def ops(self, function: Callable[[], Any]) -> list[Op]:
        """Return the operators that a function runs."""
        graph = trace_call(_FunctionModule(function), (), RunConfig(self.precision, train=self.train)).after_passes()
        return [node.op for node in graph.nodes if node.module != LOSS]
