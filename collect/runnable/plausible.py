"""Makes operands whose values decide an operator's work, where random numbers would be invalid or unrealistic."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...graph.op import Op
from ...graph.tensor import TensorSpec

Maker = Callable[[Op, TensorSpec, torch.device], Tensor]  # It gets the operator, and the operand to fill.


def _mask(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    return torch.rand(spec.shape, device=device) < op.outputs[0].shape[0] / max(op.inputs[0].numel, spec.numel)


def _leading_mask(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    """Return a mask that selects its first elements, and never more than `masked_scatter` has values for."""
    distinct = [size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True)]
    selected = op.inputs[-1].numel * spec.nbytes // op.outputs[0].numel
    return torch.arange(spec.nbytes, device=device).lt(selected).view(distinct)


def _boxes(count: int, side: float, device: torch.device) -> Tensor:
    corners = torch.rand(count, 2, device=device) * 0.75
    return side * torch.cat([corners, corners + 0.02 + 0.23 * torch.rand_like(corners)], 1)


def _regions(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    source, _, spatial_scale, *_ = op.args
    (batch, *_, side), count = (op.outputs[0] if op.name.startswith(_ROI_BACKWARD) else source).shape, spec.shape[0]
    images = torch.arange(count, device=device) * batch // count
    return torch.cat([images[:, None], _boxes(count, side / spatial_scale, device)], 1)


def _grid(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    """Return a grid whose neighbouring points lie near each other, as under a flow or a warp."""
    axes = torch.meshgrid([torch.linspace(-1, 1, size, device=device) for size in spec.shape[1:-1]], indexing="ij")
    return torch.stack(axes[::-1], -1) + 0.05 * torch.randn(spec.shape, device=device)


def _group_ends(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    left, right, ends, *_ = op.args
    total = {(2, 3): left.shape[0], (2, 2): left.shape[1], (3, 2): right.shape[-1]}[len(left.shape), len(right.shape)]
    step = 1 if len(right.shape) == 3 else 8  # Along a contiguous dimension, a group starts on 16 bytes.
    return torch.arange(1, ends.numel + 1, device=device).mul(total // step).floor_divide(ends.numel).mul(step)


def _bag_ids(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    table = op.outputs[0] if op.base_name.endswith("backward") else op.inputs[0]
    return torch.randint(table.shape[0], spec.shape, device=device)


def _bag_starts(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    return torch.arange(spec.numel, device=device).mul(op.inputs[1].numel).floor_divide(_bags(op))


def _bag_of_each_id(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    return torch.arange(spec.numel, device=device).mul(_bags(op)).floor_divide(max(spec.numel, 1))


def _bag_sizes(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    return torch.tensor(max(op.inputs[1].numel // _bags(op), 1), device=device)


def _bags(op: Op) -> int:
    return (op.inputs if op.base_name.endswith("backward") else op.outputs)[0].shape[0]


def _bins(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    _, bins, *_ = op.args
    return torch.randint(bins, spec.shape, device=device)


def _probabilities(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    return torch.rand(spec.shape, device=device)


def _all(value: float) -> Maker:
    return lambda op, spec, device: torch.tensor(value, device=device)


def _regular_matrices(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    """Return symmetric, positive definite matrices, whose triangles are well conditioned too."""
    side, noise = spec.shape[-1], torch.randn(spec.shape, device=device)
    return torch.eye(side, device=device).add(noise + noise.mT, alpha=side**-0.5 / 8)


def _pivots(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
    return torch.arange(1, spec.shape[-1] + 1, device=device)


def _ctc_operands(scores_at: int) -> dict[int, Maker]:
    """Return the makers of a CTC loss's scores, labels and lengths. Each sequence is as long as its tensors allow."""

    def log_probabilities(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
        return torch.randn(spec.shape, device=device).log_softmax(-1)

    def labels(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
        return torch.randint(1, op.inputs[scores_at].shape[-1], spec.shape, device=device)

    def frames(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
        return torch.tensor(op.inputs[scores_at].shape[0], device=device)

    def label_counts(op: Op, spec: TensorSpec, device: torch.device) -> Tensor:
        scores, targets = op.inputs[scores_at : scores_at + 2]
        return torch.tensor(min(targets.numel // spec.numel, scores.shape[0]), device=device)

    return dict(enumerate((log_probabilities, labels, frames, label_counts), scores_at))


_ROI_BACKWARD = "torchvision::_roi_align_backward"
_SCALE, _ZERO, _ON = _all(0.05), _all(0), _all(1)
_SQUARE_FIRST = """linalg_cholesky_ex cholesky_inverse linalg_solve_triangular linalg_lu_factor_ex _linalg_solve_ex
    linalg_inv_ex _linalg_det _linalg_slogdet _linalg_eigh""".split()


# By operator, and then by the position of the argument.
MAKERS: dict[str, dict[int, Maker]] = {
    "nonzero": {0: _mask},
    "masked_select": {1: _mask},
    "torchvision::nms": {0: lambda _, spec, device: _boxes(spec.shape[0], 800, device)},
    "torchvision::roi_align": {1: _regions},
    "grid_sampler_2d": {1: _grid},
    "_grouped_mm": {2: _group_ends},
    "histc": {0: _bins},
    "_embedding_bag": {1: _bag_ids, 2: _bag_starts},
    "_embedding_bag_forward_only": {1: _bag_ids, 2: _bag_starts},
    "_embedding_bag_backward": {1: _bag_ids, 2: _bag_starts, 3: _bag_of_each_id, 4: _bag_sizes, 5: _bag_ids},
    _ROI_BACKWARD: {1: _regions},
    "grid_sampler_3d": {1: _grid},
    "grid_sampler_2d_backward": {2: _grid},
    "grid_sampler_3d_backward": {2: _grid},
    "masked_scatter": {1: _leading_mask},
    "_ctc_loss": _ctc_operands(0),
    "_ctc_loss_backward": _ctc_operands(1),
    **{name: {0: _regular_matrices} for name in _SQUARE_FIRST},
    "cholesky_solve": {1: _regular_matrices},
    "linalg_lu_solve": {0: _regular_matrices, 1: _pivots},
    "fake_quantize_per_channel_affine_cachemask": {1: _SCALE, 2: _ZERO},
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": {1: _SCALE, 2: _ZERO, 3: _ON},
    "_fused_moving_avg_obs_fq_helper": {1: _ON, 2: _ON, 3: _all(-4), 4: _all(4), 5: _SCALE, 6: _ZERO},
    **{f"_fake_quantize_learnable_per_{unit}_affine": {1: _SCALE, 2: _ZERO} for unit in ("tensor", "channel")},
    **{f"_fake_quantize_learnable_per_{unit}_affine_backward": {2: _SCALE, 3: _ZERO} for unit in ("tensor", "channel")},
    "binary_cross_entropy": {0: _probabilities, 1: _probabilities},
}
