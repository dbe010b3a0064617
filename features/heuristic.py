"""Picks the features of a convolution's gradient by which cuDNN's heuristic seems to decide. They are append-only.

A tree learns it best from few of them: with FLOPs or tile counts as well, it splits where the heuristic does not.
"""

import numpy as np

from .table import Columns

_AS_THEY_ARE = """item_bytes bfloat16 tf32 nhwc rank transposed pointwise stride padding dilation
    batch c_in_per_group c_out_per_group c_in_align c_out_align width_in all_pixels taps filter_width filter_height
    gemm_batch m n k""".split()
_PERIODIC, _PERIOD = ("m", "n", "k", "all_pixels"), 64  # As one of these grows, the answers repeat.


def heuristic_features(columns: Columns) -> Columns:
    return {
        **{name: columns[name] for name in _AS_THEY_ARE},
        **{f"{name}_remainder": columns[name] % _PERIOD for name in _PERIODIC},
        "height_in": columns["pixels_in"] / np.maximum(columns["width_in"], 1),
    }
