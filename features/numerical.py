"""Describes FFTs, factorisations, solves and distances. Their FLOPs are the textbook counts."""

import itertools
import math

from ..graph.arguments import Fft
from ..graph.op import Op
from ..graph.tensor import TensorSpec
from .access import Row, alignment

# The share of the peak rate that a guess assumes where a model lacks the kind. No measurement backs these.
DIRECT_EFFICIENCY = 0.25  # Factorisations, and other kernels that are no tuned matrix product.
ITERATIVE_EFFICIENCY = 0.02  # Eigenvalues and singular values.
_COLUMNS_A_STEP = 8  # A factorisation or a triangular solve works through its columns in turn.
_LARGEST_RADIX = 127  # cuFFT runs a length with a larger prime factor by Bluestein's algorithm, as a longer one.

# For a matrix of side n: the FLOPs in units of n³, and those for each element of the result in units of n.
ROUTINES = {
    "linalg_cholesky_ex": (1 / 3, 0),
    **dict.fromkeys(("linalg_lu_factor_ex", "_linalg_det", "_linalg_slogdet", "cholesky_inverse"), (2 / 3, 0)),
    "linalg_inv_ex": (2, 0),
    "linalg_qr": (8 / 3, 0),
    "_linalg_solve_ex": (2 / 3, 2),
    **dict.fromkeys(("linalg_lu_solve", "cholesky_solve"), (0, 2)),
    "linalg_solve_triangular": (0, 1),
    "_linalg_eigh": (9, 0),
    "_linalg_svd": (22, 0),
}


def prime_factors(number: int) -> list[int]:
    factors, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            number //= divisor
    return [*factors, number] if number > 1 else factors


def fft(op: Op) -> Row:
    call, output = Fft.of(op), op.outputs[0]
    source, signal = call.input, output if op.base_name == "_fft_c2r" else call.input
    dims = [dim % len(signal.shape) for dim in call.dim]
    lengths = [signal.shape[dim] for dim in dims] or [1]
    length = max(math.prod(lengths), 1)
    factors = [factor for size in lengths for factor in prime_factors(size)] or [1]
    # The usual 5 N log2 N counts real operations. Real signals take half, and the compute dtype is the input's.
    real_flops = 5 * signal.numel * math.log2(length) / (1 if op.base_name == "_fft_c2c" else 2)
    copies = not _is_one_batch(source, dims)
    return {
        "rank": len(dims),
        "signals": signal.numel // length,
        "length": length,
        "last_length": lengths[-1],
        "longest": max(lengths),
        "length_align": alignment(*lengths),
        "largest_prime": max(factors),
        "prime_sum": sum(factors),  # What a mixed-radix transform does for each element.
        "odd_share": sum(math.log2(factor) for factor in factors if factor != 2) / math.log2(max(length, 2)),
        "bluestein": sum(max(prime_factors(size), default=1) > _LARGEST_RADIX for size in lengths),
        "padding": max(2 ** math.ceil(math.log2(max(size, 1))) / max(size, 1) for size in lengths),
        "signal_stride": source.strides[dims[-1]] if dims else 1,
        "copies_input": copies,
        "dense": source.is_dense,
        "scaled": call.normalization != 0,  # That takes a pass of its own.
        "mirrors": op.base_name == "_fft_r2c" and output.shape == source.shape,
        "passes": len(dims) + copies + (call.normalization != 0) + (op.base_name == "_fft_c2r"),
        "flops": real_flops / (4 if "complex" in source.dtype else 1),
        "steps": max(len(dims), 1),
        "efficiency": DIRECT_EFFICIENCY,
    }


def _is_one_batch(tensor: TensorSpec, dims: list[int]) -> bool:
    """Tell whether the signals are evenly spaced, as cuFFT needs them. Otherwise PyTorch copies them first."""
    others = sorted(
        (tensor.strides[dim], size) for dim, size in enumerate(tensor.shape) if size > 1 and dim not in dims
    )
    return all(stride * size == outer for (stride, size), (outer, _) in itertools.pairwise(others))


def matrix_work(op: Op, matrix: TensorSpec, factoring: float, solving: float = 0) -> Row:
    """Return the work of a routine that takes `factoring` n³ FLOPs, and `solving` n for each element of its result."""
    side = min(matrix.shape[-2:])
    flops = side * (factoring * matrix.numel + solving * op.outputs[0].numel)
    iterates = any(name in op.base_name for name in ("eig", "svd", "pinv"))
    efficiency = ITERATIVE_EFFICIENCY if iterates else DIRECT_EFFICIENCY
    return {"flops": flops, "steps": 1 + side / _COLUMNS_A_STEP, "efficiency": efficiency}


def linalg(op: Op) -> Row:
    # The library, and whether it loops over the matrices, follow from their number and their side.
    matrix, (factoring, solving) = op.inputs[op.base_name == "cholesky_solve"], ROUTINES[op.base_name]
    side, matrices = min(matrix.shape[-2:]), math.prod(matrix.shape[:-2])
    columns = op.outputs[0].numel / max(matrices * side, 1) if solving else 0
    return matrix_work(op, matrix, factoring, solving) | {
        "factoring": factoring,
        "solving": solving,
        "matrices": matrices,
        "side": side,
        "long_side": max(matrix.shape[-2:]),
        "side_align": alignment(side),
        "all_columns": matrices * side,
        "right_sides": columns,
        "all_right_sides": matrices * columns,
        "by_columns": matrix.strides[-2] == 1,
        "results": sum(output.numel > 0 for output in op.outputs),
    }


def distance(op: Op) -> Row:
    # A block computes one distance. The gradient stores every difference, and then sums them.
    backward = op.base_name.endswith("backward")
    points, pairs = op.inputs[backward], (op.inputs if backward else op.outputs)[0].numel
    order, width = op.args[backward + (2 if "cdist" in op.name else 1)], points.shape[-1]
    return {
        "rows": pairs,
        "width": width,
        "points": points.shape[-2],
        "differences": pairs * width,
        "order": min(order, 3),
        "gradient": backward,
        "flops": 3 * pairs * width,
        "efficiency": DIRECT_EFFICIENCY,
    }
