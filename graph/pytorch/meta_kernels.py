"""What PyTorch's meta kernels lack: the results of a few operators, and checks of operands."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import BatchNorm, Conv
from ..op import Op
from .convert import map_tensors, tensors_in
from .modes import has_kernel
from .randomness import draw

aten = torch.ops.aten
_MAX_RUN_BYTES = 2**30


def _ctc_loss(scores: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    steps, batch, _classes = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * min(targets.shape[-1], steps) + 1)


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    if left.shape[-1] != right.shape[-2]:
        raise RuntimeError(f"a grouped matmul cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    groups = () if left.dim() != right.dim() else left.shape[:1] if offsets is None else offsets.shape
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _rounded_with_mask(source: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(source), torch.empty_like(source, dtype=torch.bool)


def _weight_norm(weight: Tensor, scale: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """CUDA keeps the norms of any 16-bit weight in float32."""
    result, norms = aten._weight_norm_interface(weight, scale, dim)
    return result, norms.float() if norms.dtype == torch.float16 else norms


def _lstm_cell(input_gates: Tensor, hidden_gates: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Return the next two states, and the gates for the gradient. PyTorch's meta kernel fails without biases."""
    return tuple(tensor.new_empty(tensor.shape) for tensor in (state, state, input_gates))


def _gru_cell(input_gates: Tensor, hidden_gates: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Return the next state, and the five values of each of its elements that the gradient needs."""
    return state.new_empty(state.shape), state.new_empty(len(state), 5 * state.shape[1])


def _gru_cell_backward(grad: Tensor, kept: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    gates = [grad.new_empty(len(grad), 3 * grad.shape[1]) for _ in range(2)]
    return *gates, grad.new_empty(grad.shape), None, None


META_KERNELS: dict[Any, Any] = {
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._grouped_mm.default: _grouped_mm,
    aten.fake_quantize_per_tensor_affine_cachemask.default: _rounded_with_mask,
    aten.fake_quantize_per_channel_affine_cachemask.default: _rounded_with_mask,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _rounded_with_mask,
    **dict.fromkeys(
        (
            aten._fake_quantize_learnable_per_tensor_affine.default,
            aten._fake_quantize_learnable_per_channel_affine.default,
        ),
        lambda source, *_: torch.empty_like(source),
    ),
    **dict.fromkeys(
        (
            aten._fake_quantize_learnable_per_tensor_affine_backward.default,
            aten._fake_quantize_learnable_per_channel_affine_backward.default,
        ),
        lambda _, source, scale, zero_point, *__: tuple(map(torch.empty_like, (source, scale, zero_point))),
    ),
    aten._weight_norm_interface.default: _weight_norm,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten.histc.default: lambda source, bins=100, *_, **__: source.new_empty(bins),
    **dict.fromkeys(
        (aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor),
        lambda _, scores, *__: torch.empty_like(scores),
    ),
}


def meta_result(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return an operator's results without values. If it has no meta kernel, the CPU's runs once to give their form."""
    try:
        return META_KERNELS.get(overload, overload)(*args, **kwargs)
    except NotImplementedError:
        by_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(overload.tags)
        if by_values or overload.namespace != "aten" or sum(t.nbytes for t in tensors_in(args)) > _MAX_RUN_BYTES:
            raise
        if not has_kernel(overload, torch._C.DispatchKey.CPU):
            raise
    return draw(overload, *map_tensors(lambda tensor: torch.zeros_like(tensor, device="cpu"), (args, kwargs)))


def check_operands(op: Op) -> None:
    """Refuse what CUDA refuses but meta kernels let through, or refuse without giving the sizes."""
    if op.traits.weighted and len(dtypes := {tensor.dtype for tensor in op.inputs}) > 1:
        raise RuntimeError(f"{op} mixes {' and '.join(sorted(dtypes))}")
    if op.kind == "conv":
        conv = Conv.of(op)
        expected = conv.weight.shape[0] if conv.transposed else conv.weight.shape[1] * conv.groups
        if conv.input.shape[1] != expected:
            raise RuntimeError(f"a convolution expects {expected} channels, but its input is {conv.input}")
    if op.name == "embedding.default" and (dtype := op.inputs[-1].dtype) not in ("int32", "int64"):
        raise RuntimeError(f"an embedding needs integer indices, but its input is {dtype}")
    if op.kind == "batch_norm" and any(t.numel != BatchNorm.of(op).input.shape[1] for t in op.inputs[1:]):
        raise RuntimeError(f"a batch norm expects {op.inputs[1].numel} channels, but its input is {op.inputs[0]}")
