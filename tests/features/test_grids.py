import math

import pytest
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tilewave.collect.layers.setting import Setting
from tilewave.features import grids
from tilewave.features.formulas import describe
from tilewave.features.table import feature_table

GRID = "grid_blocks", "grid_threads", "grid_serial", "grid_launches"
SIZES = st.integers(1, 5000)


def only_op(function, shape):
    setting = Setting("fp32", "nchw")
    (op,) = setting.ops(lambda: function(setting.tensor(*shape)))
    return op


def features(function, shape):
    return describe(only_op(function, shape))


def pick(row, *names):
    return tuple(row[name] for name in names)


def assert_covers(row, elements):
    assert row["grid_threads"] <= 1024
    assert math.prod(pick(row, *GRID)) >= elements


@given(SIZES, SIZES, SIZES)
def test_a_softmax_has_a_step_for_every_element(outer, width, inner):
    assert_covers(grids.softmax(outer, width, inner), outer * width * inner)
    assert_covers(grids.softmax(outer, width, 1), outer * width)


@given(SIZES, SIZES, SIZES)
def test_a_scan_has_a_step_for_every_element(outer, width, inner):
    assert_covers(grids.scan(outer, width, inner), outer * width * inner)
    assert_covers(grids.scan(outer, width, 1), outer * width)


@given(SIZES, SIZES, SIZES)
def test_a_batch_norm_has_a_step_for_every_element(batch, channels, pixels):
    assert_covers(grids.batch_statistics(batch, channels, pixels), batch * channels * pixels)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.data())
def test_a_reduction_has_a_step_for_every_vector(shape, data):
    dims = data.draw(st.lists(st.sampled_from(range(len(shape))), min_size=1, unique=True))
    row = features(lambda x: x.sum(dims), shape)
    assert_covers(row, math.prod(shape) / row["vector"])


def test_threads_share_a_row_but_each_take_their_own_columns():
    assert pick(features(lambda x: x.sum(1), (4096, 64)), "along_row", "sharing", "grid_serial") == (True, 32, 2)
    assert pick(features(lambda x: x.sum(0), (8, 4096)), "along_row", "sharing", "vector") == (False, 1, 4)


def test_a_reduction_follows_the_strides_and_not_the_dimension():
    assert features(lambda x: x.mT.sum(0), (4096, 64))["along_row"]


def test_unfolding_launches_for_each_image_and_loops_over_the_taps():
    assert pick(features(lambda x: F.unfold(x, 5), (6, 2, 20, 20)), *GRID) == (1, 512, 25, 6)


def test_very_many_short_rows_get_a_block_each_in_a_scan():
    assert features(lambda x: x.cumsum(1), (16384, 4))["grid_blocks"] == 16384
    assert features(lambda x: x.cumsum(1), (1024, 4))["grid_blocks"] == 32


def test_adaptive_pooling_loops_over_its_window():
    assert features(lambda x: F.adaptive_avg_pool2d(x, 2), (1, 64, 100, 100))["grid_serial"] == 2500


@pytest.mark.parametrize("scan", ["cumsum", "cumprod", "logcumsumexp"])
def test_a_scan_down_few_columns_is_one_long_loop(scan):
    assert pick(features(lambda x: getattr(x, scan)(0), (9000, 3)), *GRID) == (1, 3, 9000, 1)


def test_a_long_loop_in_few_threads_outweighs_the_estimate(h200):
    few, many = (only_op(lambda x: x.softmax(1), shape) for shape in ((1, 2**22), (2**12, 2**10)))
    slow, fast = feature_table([few, many], h200)["kernel_serial_share"]
    assert slow > 50 * fast
