"""Predicts any operator as if it ran alone, by the model of its kind or, failing that, from the work that it does."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...datasets.schema import Gpu
from ...errors import TilewaveError
from ...features.floor import Floors, floors, speed_limits
from ...features.gemm import PRODUCT_EFFICIENCY
from ...features.hardware import Floats
from ...features.kernels import Kernel
from ...features.scaling import Rates
from ...features.table import Columns, estimate_us, feature_table
from ...graph.arguments import BatchNorm, Conv
from ...graph.op import Op
from ...graph.passes.cudnn_benchmark import is_benchmarked
from .kind_model import Estimates, KindModel

Basis = Literal["learned", "extrapolated", "guessed"]
_NO_KERNEL = Kernel("")
_GUESS_FACTOR = 2.0  # Rare operators seldom reach the estimate's two thirds of the memory's bandwidth.
_FAR_BELOW = 1.1  # The floor over an estimate.


class OperatorTime(NamedTuple):
    """The predicted time of one operator that runs alone, and what the GNN needs to know about it."""

    us: float
    uncertainty: float  # The spread of its log time.
    basis: Basis
    kernel: str
    flops: float
    compute_us: float
    memory_us: float
    workspace_bytes: float = 0.0
    route: str = ""  # The helper kernels around `kernel`.
    floor_us: float = 0.0  # No kernel could be faster, whether alone or in a network.
    untimed: float = 0.0  # As in `Estimates`.


def updates_statistics(op: Op) -> bool:
    """Tell whether this is a batch norm that updates its running statistics, or the gradient of one."""
    return op.traits.view is BatchNorm and bool((norm := BatchNorm.of(op)).training) and norm.running_mean is not None


def learned_as(op: Op) -> str:
    """Return the name of an operator's model: its kind, except for three uses that run other kernels."""
    kind = op.kind
    if kind == "matmul" and op.outputs[0].dtype.startswith("complex"):
        return "matmul_complex"
    if kind == "matmul" and op.backward:
        return "matmul_backward"
    return "batch_norm_training" if kind == "batch_norm" and updates_statistics(op) else kind


def kind_among(kinds: Mapping[str, KindModel], op: Op) -> str:
    """Return the name of an operator's model among these, or its plain kind if they lack a special one."""
    return name if (name := learned_as(op)) in kinds else op.kind


def _without_height(op: Op) -> Op:
    """Turn a 2-D convolution of height one into a 1-D one, as PyTorch runs both alike."""
    conv = Conv.of(op)
    tensors = conv.input, conv.weight, op.outputs[0]
    is_row = len(conv.input.shape) == 4 and conv.input.shape[2] == 1 and conv.input.shape[3] != 1
    if not is_row or not all(tensor.is_contiguous and tensor.shape[2] == 1 for tensor in tensors):
        return op
    x, weight, y = (t._replace(shape=t.shape[:2] + t.shape[3:], strides=t.strides[:2] + t.strides[3:]) for t in tensors)
    widths = {name: getattr(conv, name)[-1:] for name in ("stride", "padding", "dilation", "output_padding")}
    return op.with_args(input=x, weight=weight, **widths)._replace(outputs=(y,))


def by_kind(kinds: Mapping[str, KindModel], ops: Iterable[Op]) -> dict[str, list[Op]]:
    """Group the distinct operators by the name of their model."""
    groups: dict[str, list[Op]] = defaultdict(list)
    for op in dict.fromkeys(ops):
        groups[kind_among(kinds, op)].append(op)
    return groups


def columns_for(model: KindModel | None, ops: Sequence[Op], gpu: Gpu) -> Columns:
    """Return what a kind's model needs to predict these operators."""
    flagged = np.array(list(map(is_benchmarked, ops)), np.float64)
    if flagged.any() and not (model and model.cudnn_benchmark):
        raise TilewaveError("this GPU's model has seen no timings with cudnn.benchmark. Try tilewave measure --options")
    as_run = [_without_height(op) if op.kind == "conv" else op for op in ops]
    return feature_table(as_run, gpu) | {"cudnn_benchmark": flagged}


def _guesses(columns: Columns, least: Floors) -> Estimates:
    """Estimate operators that have no model, from their launches, their memory traffic and their arithmetic."""
    us = _GUESS_FACTOR * columns["estimate_us"]
    if "efficiency" in columns:  # Its floor has the arithmetic at the rate of its own dtype, unlike the estimate.
        us = _GUESS_FACTOR * estimate_us(columns["steps"], 0, _share_us(columns, "memory_share"))
        us = us + least.arithmetic_us / columns["efficiency"]
    zeros = np.zeros(len(us))
    return Estimates(us, zeros, zeros.astype(np.intp), np.ones(len(us), bool), zeros, zeros)


def _possible(estimates: Estimates, columns: Columns, least: Floors) -> Estimates:
    """Raise estimates to their floors. A model that is far below a floor has seen nothing like that operator."""
    wide = (columns["item_bytes"] > 4) & estimates.extrapolated  # Float64 or complex, at a rate that was not learned.
    us = np.maximum(estimates.us, np.maximum(least.us, wide * least.arithmetic_us / PRODUCT_EFFICIENCY))
    return estimates._replace(us=us, extrapolated=estimates.extrapolated | (us > _FAR_BELOW * estimates.us))


def _share_us(columns: Columns, share: str) -> Floats:
    return columns[share] * columns["estimate_us"]


def predict_operators(
    kinds: Mapping[str, KindModel], ops: Sequence[Op], gpu: Gpu, limits: Rates | None = None
) -> dict[Op, OperatorTime]:
    """Predict each operator alone. `limits` are the rates that set its floor, by default those of the GPU's driver."""
    found: dict[Op, OperatorTime] = {}
    for kind, members in by_kind(kinds, ops).items():
        model = kinds.get(kind)
        columns = columns_for(model, members, gpu)
        least = floors(members, columns, gpu, limits or speed_limits(gpu))
        estimates = model.predict(columns, gpu) if model else _guesses(columns, least)
        estimates = _possible(estimates, columns, least)
        work = columns["flops"], _share_us(columns, "compute_share"), _share_us(columns, "memory_share")
        table = *estimates[:4], least.us, estimates.workspace_bytes, estimates.untimed, *work
        rows = zip(members, zip(*(column.tolist() for column in table), strict=True), strict=True)
        for op, (us, spread, kernel, outside, floor, workspace, untimed, flops, compute, memory) in rows:
            basis: Basis = "guessed" if not model else "extrapolated" if outside else "learned"
            chosen = model.kernels[kernel] if model and kernel else _NO_KERNEL
            found[op] = OperatorTime(
                us, spread, basis, chosen.name, flops, compute, memory, workspace, chosen.route, floor, untimed
            )
    return found
