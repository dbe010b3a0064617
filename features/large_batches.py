"""Describes a very large depthwise convolution as several copies of itself at a smaller batch.

Few such convolutions were measured, and no survey covers them, so a model may expect cuDNN's slow fallback from their
size alone. In the measurements that fallback is no likelier at a large batch, and the GPU is full long before.
"""

import numpy as np

from ..datasets.schema import Gpu
from .formulas import variant_of
from .hardware import Floats
from .table import Columns, on_gpu

_MAX_ELEMENTS = 2**25  # Of the result. The measurements thin out above this.
_BY_IMAGE = "batch", "elements", "m", "flops", "a_bytes", "out_bytes"  # Features that grow with the batch.


def with_smaller_batches(columns: Columns, gpu: Gpu) -> tuple[Columns, Floats | float]:
    """Return the features to predict from, and how many copies of each row make up its operator."""
    if "depthwise" not in columns:
        return columns, 1.0
    too_large = (columns["elements"] > _MAX_ELEMENTS) & (columns["depthwise"] > 0)
    too_large &= columns["variant"] == variant_of("convolution")
    if not too_large.any():
        return columns, 1.0
    batch = columns["batch"]
    copies = np.where(too_large, batch / np.ceil(batch * _MAX_ELEMENTS / columns["elements"]), 1)
    smaller = {name: np.round(columns[name] / copies) for name in _BY_IMAGE}
    smaller["in_bytes"] = columns["in_bytes"] - columns["a_bytes"] + smaller["a_bytes"]
    return on_gpu(columns | smaller, "conv", gpu), copies
