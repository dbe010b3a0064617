import functools

import pytest
import torch.nn.functional as F


@pytest.fixture(scope="session")
def convolution():
    """Makes a function of an input and a filter, and their two shapes, from seven small numbers."""

    def make(rank, transposed, numbers):
        batch, groups, c_in, c_out, taps, stride, dilation = numbers
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        channels = (groups * c_in, c_out) if transposed else (groups * c_out, c_in)
        shapes = (batch, groups * c_in, *(9, 10, 11)[:rank]), (*channels, *[taps] * rank)
        return functools.partial(function, stride=stride, padding=1, dilation=dilation, groups=groups), shapes

    return make
