"""Takes apart the operators that CUDA runs as several others, which the meta device would record as one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .meta_kernels import META_KERNELS

aten = torch.ops.aten
_MEAN, _SUM = 1, 2  # ATen's codes for a loss's reduction.


def _safe_softmax(scores: Tensor, dim: int, *_: Any) -> Tensor:
    weights = scores.softmax(dim)
    return torch.where(scores.isneginf().all(dim, keepdim=True), weights.new_zeros(()), weights, out=weights)


def _loss(overload: Any, position: int, *args: Any) -> Any:
    """Compute the loss of each element, and then reduce it. `position` is that of the argument `reduction`."""
    reduction = args[position] if len(args) > position else _MEAN
    if reduction not in (_MEAN, _SUM):
        return NotImplemented
    losses = overload(*(*args, None)[:position], 0, *args[position + 1 :])
    return losses.mean() if reduction == _MEAN else losses.sum()


def _logsumexp(source: Tensor, dims: list[int], keepdim: bool = False) -> Any:
    if not source.numel() or not source.is_floating_point():
        return NotImplemented
    largest = source.amax(dims, keepdim=True)
    largest.masked_fill_(largest.abs() == torch.inf, 0)
    result = (source - largest).exp_().sum(dims, keepdim=True).log_().add_(largest)
    return result if keepdim else result.squeeze(dims)


def _eye(rows: int, columns: int | None = None, **options: Any) -> Tensor:
    result: Tensor = torch.zeros(rows, rows if columns is None else columns, **options)
    result.diagonal().fill_(1)
    return result


def _view_gradient(view: Any, grad: Tensor, shape: list[int], *where: Any) -> Tensor:
    """Return the gradient of a view: zeros, with `grad` copied into the viewed part."""
    result = grad.new_zeros(shape)
    view(result, *where).copy_(grad)
    return result


def _scattered(view: Any, target: Tensor, source: Tensor, *where: Any, **named: Any) -> Tensor:
    result = target.clone()
    view(result, *where, **named).copy_(source)
    return result


def _by_group(left: Tensor, right: Tensor, ends: Tensor | None = None, *_: Any, **__: Any) -> Any:
    """Run a matmul for each group, all taken to be of one size. Only bfloat16 has a grouped kernel."""
    if left.dtype == torch.bfloat16:
        return NotImplemented
    if ends is None:
        return left.bmm(right)
    result = META_KERNELS[aten._grouped_mm.default](left, right, ends)
    # The dimension that is split in each operand and the result. A 3-D tensor has one matrix for each group.
    dims = {(2, 3): (0, None, 0), (3, 2): (None, 1, 1), (2, 2): (1, 0, None)}[left.dim(), right.dim()]
    parts = (
        t if dim is None else t.tensor_split(len(ends), dim) for t, dim in zip((left, right, result), dims, strict=True)
    )
    for one, other, out in zip(*parts, strict=True):
        aten.mm.out(one, other, out=out)
    return result


def _cell_gradient(overload: Any, biases: int, *args: Any) -> Any:
    """Compute the gradients of a recurrent cell's gates, which come first, and sum each over the batch for a bias."""
    *operands, has_bias = args
    if not has_bias:
        return NotImplemented
    grads = overload(*operands, False)[:-biases]
    return *grads, *(gates.sum(0) for gates in grads[:biases])


def _as_composed(overload: Any, *args: Any, **kwargs: Any) -> Any:
    """Run PyTorch's own definition of an operator in terms of others, which every device shares."""
    keys = torch._C.DispatchKey.CompositeExplicitAutograd, torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional
    key = next((key for key in keys if overload.has_kernel_for_dispatch_key(key)), None)
    return NotImplemented if key is None else overload._op_dk(key, *args, **kwargs)


# Each takes the operator's arguments. NotImplemented means that this call is one operator after all.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._safe_softmax.default: _safe_softmax,
    aten._grouped_mm.default: _by_group,
    aten.logsumexp.default: _logsumexp,
    aten.eye.default: _eye,
    aten.eye.m: _eye,
    # cuBLAS gives a matrix with one column the kernel of a vector.
    aten.mv.default: lambda matrix, vector: matrix.mm(vector.unsqueeze(1)).squeeze(1),
    aten.dot.default: lambda left, right: left.unsqueeze(0).mm(right.unsqueeze(1)).view(()),
    aten.addmv.default: lambda bias, matrix, vector, **scales: torch.addmm(
        bias.unsqueeze(-1), matrix, vector.unsqueeze(1), **scales
    ).squeeze(1),
    aten.norm.ScalarOpt_dim: lambda source, order, *where: aten.linalg_vector_norm(
        source, 2 if order is None else order, *where
    ),
    aten.slice_scatter.default: functools.partial(_scattered, aten.slice.Tensor),
    aten.select_scatter.default: functools.partial(_scattered, aten.select.int),
    aten.slice_backward.default: functools.partial(_view_gradient, aten.slice.Tensor),
    aten.select_backward.default: functools.partial(_view_gradient, aten.select.int),
    aten.diagonal_backward.default: functools.partial(_view_gradient, aten.diagonal.default),
    **{
        cell.default: functools.partial(_cell_gradient, cell.default, biases)
        for cell, biases in ((aten._thnn_fused_lstm_cell_backward_impl, 1), (aten._thnn_fused_gru_cell_backward, 2))
    },
    aten.binary_cross_entropy.default: functools.partial(_loss, aten.binary_cross_entropy.default, 3),
    **{
        loss.default: functools.partial(_loss, loss.default, 2)
        for loss in (aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss)
    },
    **{
        operator.default: functools.partial(_as_composed, operator.default)
        for operator in (
            *(aten.binary_cross_entropy_with_logits, aten.soft_margin_loss, aten.soft_margin_loss_backward),
            *(aten.diag_embed, aten._trilinear, aten._euclidean_dist, aten.affine_grid_generator),
        )
    },
}
