"""Counts what `grid_sample` reads for each point."""

from ..tensor import TensorSpec

_TAPS_A_DIMENSION = 2, 1, 4  # By the number of the mode: bilinear, nearest and bicubic.


def grid_taps(grid: TensorSpec, interpolation_mode: int) -> int:
    """Return how many elements of the input make one element of the result."""
    return int(_TAPS_A_DIMENSION[interpolation_mode] ** grid.shape[-1])
