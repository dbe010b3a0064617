"""Peak memory. Elementwise operators need no workspace, so their figures are exact."""

import dataclasses
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tilewave
from tilewave.graph.memory import allocated
from tilewave.graph.zoo.generated.wiring import Apply

MIB = (256, 1024)  # Of float32.


def rebound(x):
    for _ in range(5):
        x = x.sin()
    return x


def kept(x):
    steps = [x]
    for _ in range(5):
        steps.append(steps[-1].sin())
    return steps[-1]


def behind_a_view(x):
    corner = x.sin()[:1, :1]
    return rebound(x) + corner


@pytest.mark.parametrize(
    ("function", "mib"),
    [
        (lambda x: x.view(-1), 1),
        (lambda x: x.sin_().cos_(), 1),
        (rebound, 3),
        (kept, 6),
        (behind_a_view, 4),
        (lambda x: torch.empty_like(x).copy_(x), 2),
    ],
)
def test_a_tensor_counts_for_as_long_as_python_holds_it(predictor, function, mib):
    assert predictor.predict(Apply(function), MIB).peak_mib == mib


def test_the_softmax_of_unfused_attention_masks_its_result_in_place(predictor):
    found = predictor.predict(Apply(lambda x: torch._safe_softmax(x, -1)), MIB)
    assert 2.25 < found.peak_mib < 3  # The scores, the weights, and a mask of one byte each.
    assert found.layers[-1].op.name == "where.self"


def test_weights_count_once_in_their_precision_even_if_unused(predictor):
    model = Apply(torch.sin)
    model.spare = model.again = nn.Linear(1024, 1024, bias=False, device="meta")
    assert [predictor.predict(model, MIB, precision=name).peak_mib for name in ("fp32", "fp16")] == [6, 3]


def test_without_lifetimes_tensors_are_freed_after_their_last_use(predictor):
    bare = dataclasses.replace(tilewave.trace(Apply(kept), MIB), memory=None)
    reads_values = Apply(lambda x: kept(x) if not x[0, 0] else x)
    assert predictor.predict(bare).peak_mib == 3 == pytest.approx(predictor.predict(reads_values, MIB).peak_mib, 0.01)


def test_a_convolution_that_must_transpose_needs_a_workspace(predictor):
    conv, shape = nn.Conv2d(256, 256, 3, padding=1, bias=False), (64, 256, 32, 32)
    nchw, nhwc = (predictor.predict(conv, shape, precision="fp16", layout=name).peak_mib for name in ("nchw", "nhwc"))
    assert nhwc == pytest.approx(65.1, rel=0.1) and nchw > nhwc + 25


def test_more_than_the_card_holds_gives_a_warning():
    blocks, shape = [partial(nn.ReLU)] * 2, (8 * 2**20, 1024)
    small, large = (tilewave.Predictor(gpu).predict(blocks, shape) for gpu in ("h100", "h200"))
    assert small.peak_mib == large.peak_mib == 96 * 1024
    assert small.warnings[-1].startswith("it needs about 96.0 GiB of memory, but the GPU has 79.")
    assert not any("GiB" in warning for warning in large.warnings)


@given(st.integers(0, 2**40))
def test_allocations_are_rounded_up_to_the_allocators_block(size):
    assert allocated(size) % 512 == 0 and 0 <= allocated(size) - size < 512


@dataclasses.dataclass
class Cache:
    layers: list


class Grow(nn.Module):
    def forward(self, x, cache, *_):
        for index in range(len(cache.layers)):
            cache.layers[index] = torch.cat([cache.layers[index], x])
        return x


@pytest.mark.parametrize(("also_passed", "mib"), [(False, 1 + 8 * 2 + 1), (True, 1 + 8 * 3)])
def test_a_cache_frees_each_tensor_that_it_replaces(predictor, also_passed, mib):
    cache = Cache([torch.empty(MIB) for _ in range(8)])
    inputs = torch.empty(MIB), cache, *cache.layers * also_passed
    assert predictor.predict(Grow(), inputs).peak_mib == mib
    assert cache.layers[0].shape == MIB
