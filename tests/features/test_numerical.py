"""The features of FFTs, factorisations, 8-bit matmuls, indexed writes and look-ups."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tilewave.collect.layers.setting import Setting, meta
from tilewave.features.floor import floors, speed_limits
from tilewave.features.formulas import describe
from tilewave.features.numerical import prime_factors
from tilewave.features.table import feature_table
from tilewave.graph.operators.writes import written_elements


def tensor(*shape):
    return meta(torch.float32, *shape)


def ids(*shape):
    return meta(torch.int64, *shape)


def last_op(call):
    return Setting("fp32", "nchw").ops(call)[-1]


def test_prime_factors_are_prime_and_multiply_to_their_number():
    for number in random.Random(0).sample(range(1, 200_000), 200):
        factors = prime_factors(number)
        assert math.prod(factors) == number
        assert all(factor % divisor for factor in factors for divisor in range(2, math.isqrt(factor) + 1))


@pytest.mark.parametrize(("length", "largest", "bluestein"), [(1024, 2, 0), (400, 5, 0), (254, 127, 0), (262, 131, 1)])
def test_an_fft_knows_its_largest_prime(length, largest, bluestein):
    row = describe(last_op(lambda: torch.fft.rfft(tensor(3, length))))
    assert (row["signals"], row["largest_prime"], row["bluestein"]) == (3, largest, bluestein)


@pytest.mark.parametrize(("dim", "copies"), [(0, False), (1, True), (2, False)])
def test_signals_along_a_middle_dimension_are_copied_first(dim, copies):
    assert describe(last_op(lambda: torch.fft.rfft(tensor(4, 6, 8), dim=dim)))["copies_input"] == copies


def test_a_solve_counts_its_matrices_and_right_sides():
    row = describe(last_op(lambda: torch.cholesky_solve(tensor(3, 16, 5), tensor(3, 16, 16))))
    assert (row["matrices"], row["side"], row["right_sides"]) == (3, 16, 5)


def test_eight_bit_operands_set_the_rate_whatever_the_result(h200):
    def peak(call):
        return feature_table([last_op(call)], h200)["peak_flops_per_us"][0]

    left, right, scale = meta(torch.float8_e4m3fn, 32, 64), meta(torch.float8_e4m3fn, 48, 64).t(), tensor()
    sixteen = peak(lambda: meta(torch.bfloat16, 32, 64) @ meta(torch.bfloat16, 64, 48))
    assert peak(lambda: torch._scaled_mm(left, right, scale, scale, out_dtype=torch.bfloat16)) == 2 * sixteen
    assert peak(lambda: torch._int_mm(meta(torch.int8, 32, 64), meta(torch.int8, 64, 48))) == 2 * sixteen


@pytest.mark.parametrize(
    "write",
    [
        lambda target, at: target.index_copy_(1, at, target.new_ones(4, 3, 6)),
        lambda target, at: target.index_fill_(-1, at, 1),
        lambda target, at: target.index_add_(0, at, target.new_ones(3, 5, 6)),
        lambda target, at: target.index_put_((at,), target.new_ones(())),
        lambda target, at: target.index_put_((at[:, None], at), target.new_ones(6)),
        lambda target, at: torch.ops.aten.index_put_(target, [None, at], target.new_ones(())),
        lambda target, at: target.scatter_reduce_(0, at.view(3, 1, 1).expand(3, 2, 6), torch.ones_like(target), "sum"),
    ],
)
def test_written_elements_are_those_that_change(write):
    changed = write(torch.zeros(4, 5, 6), torch.tensor([0, 2, 3])).count_nonzero()
    assert written_elements(last_op(lambda: write(tensor(4, 5, 6), ids(3)))) == changed


def test_the_gradient_of_a_small_window_need_not_read_its_whole_input(h200):
    setting = Setting("fp32", "nchw", train=True)
    op = setting.ops(
        lambda: F.grid_sample(setting.tensor(9000, 1, 128, 128), tensor(9000, 3, 3, 2), align_corners=True)
    )[-1]
    least = floors([op], feature_table([op], h200), h200, speed_limits(h200))
    assert 0 < least.us[0] < op.outputs[0].nbytes / speed_limits(h200).memory_bytes


def test_a_column_of_ids_costs_a_step_more_than_packed_ones():
    packed, column = (
        describe(last_op(lambda x=x: F.embedding(x, tensor(99, 16)))) for x in (ids(64), ids(64, 9)[:, 2])
    )
    assert (packed["strided_indices"], column["strided_indices"]) == (False, True)
    assert column["steps"] == packed["steps"] + 1
