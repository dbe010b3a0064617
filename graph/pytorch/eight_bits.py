"""Runs a linear layer with 8-bit weights and activations, each scaled by row. It serves both tracing and measuring.

The operators are those that torchao 0.18 launches on CUDA, for `Float8DynamicActivationFloat8WeightConfig` with
`PerRow` and for `Int8DynamicActivationInt8WeightConfig`. So steps that change no value stay, as they take time.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .convert import map_tensors

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_INT8_MIN, _INT8_MAX = -128, 127
_MIN_INT8_SCALE = torch.finfo(torch.float32).eps
_MIN_INT8_ROWS = 17  # CUDA's `_int_mm` refuses fewer.
NO_CUBLAS_KERNEL = "CUBLAS_STATUS_NOT_SUPPORTED"  # In the error for sizes that only a real GPU refuses.


def quantise_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a tensor in 8 bits, and the float32 scale that restores each of its rows."""
    return _int8_rows(x) if dtype == torch.int8 else _fp8_rows(x)


def _fp8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = (x.abs().amax(-1, keepdim=True) / _FP8_MAX).float()
    return (x.float() / scales).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scales


def _int8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    low, high = torch.min(low, torch.zeros_like(low)), torch.max(high, torch.zeros_like(high))
    scales = torch.max(-low, high) / ((_INT8_MAX - _INT8_MIN) / 2)
    zeros = torch.full_like(scales, 0)
    scales, zeros = scales.clamp(min=_MIN_INT8_SCALE).float(), zeros.to(torch.int8)
    return ((x * (1.0 / scales)).round() + zeros).clamp(_INT8_MIN, _INT8_MAX).to(torch.int8), scales


def _linear(input: Tensor, weight: "QuantisedWeight", bias: Tensor | None = None) -> Tensor:
    codes, scales = quantise_rows(input.to(torch.bfloat16), weight.codes.dtype)
    codes, scales = codes.reshape(-1, input.shape[-1]).contiguous(), scales.reshape(-1, 1)
    if codes.dtype == torch.int8:
        output = (_int8_product(codes, weight.codes.t()) * scales).to(torch.bfloat16) * weight.scales.flatten()
        output = (output if bias is None else output.add_(bias)).to(torch.bfloat16)
    else:
        output = torch._scaled_mm(
            codes, weight.codes.t(), scales, weight.scales.t(), bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
    return output.reshape(*input.shape[:-1], output.shape[-1])


def _int8_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in int32. A trace never compiles, so `graph/passes/inductor/int8.py` stands for the first branch."""
    if torch.compiler.is_compiling() or type(left) is not Tensor:  # PyTorch 2.11 shows it only by its fake tensors.
        return torch._int_mm(left, right)
    right = right.contiguous()
    try:
        if left.shape[0] >= _MIN_INT8_ROWS:
            return torch._int_mm(left, right)
    except RuntimeError as error:
        if NO_CUBLAS_KERNEL not in str(error):
            raise
    return (left.float() @ right.float()).int()


class QuantisedWeight(Tensor):
    """Looks like the bfloat16 weight that it replaces, and makes `F.linear` run in 8 bits, whoever calls that.

    Any other operator gets the weight restored to bfloat16.
    """

    def __new__(cls, codes: Tensor, scales: Tensor) -> Self:
        return Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.bfloat16, device=codes.device)

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self.codes, self.scales = codes, scales

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and isinstance(args[1] if len(args) > 1 else kwargs["weight"], cls):
            return _linear(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scales)
        return func(*map_tensors(_restored, args), **map_tensors(_restored, kwargs or {}))

    # With these three, `torch.compile` takes the weight apart and caches its graphs.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> "QuantisedWeight":
        return QuantisedWeight(parts["codes"], parts["scales"])

    def _stable_hash_for_caching(self) -> str:
        return repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantisedWeight({tuple(self.codes.shape)}, {self.codes.dtype})"


def _restored(tensor: Tensor) -> Tensor:
    return (tensor.codes.float() * tensor.scales).to(tensor.dtype) if isinstance(tensor, QuantisedWeight) else tensor
