"""The work from which an operator is guessed, if it has no kind or a model lacks its kind."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tilewave.collect.layers.setting import Setting
from tilewave.features.formulas import describe

aten = torch.ops.aten


def tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def work_of(call):
    return describe(Setting("fp32", "nchw").ops(call)[-1])


def scaled_mm():
    left, right = (tensor(rows, 64, dtype=torch.float8_e4m3fn) for rows in (32, 48))
    return torch._scaled_mm(left, right.T, tensor(), tensor(), out_dtype=torch.bfloat16)


def heads():
    return [tensor(2, 3, length, 16, dtype=torch.float16) for length in (8, 24, 24)]


def flash_gradient():
    query, key, value = heads()
    saved = query, tensor(2, 3, 8), tensor(0), tensor(0), 8, 24, 0.0, False, tensor(2), tensor()
    return aten._scaled_dot_product_flash_attention_backward(query, query, key, value, *saved)


@pytest.mark.parametrize(
    "call",
    [
        scaled_mm,
        flash_gradient,
        lambda: aten._scaled_dot_product_flash_attention(*heads()),
        lambda: aten._scaled_dot_product_efficient_attention(*heads(), None, False),
    ],
)
def test_flops_are_pytorchs_where_it_has_a_formula(call):
    with FlopCounterMode(display=False) as counter:
        call()
    assert work_of(call)["flops"] == counter.get_total_flops() > 0


@pytest.mark.parametrize(
    ("call", "flops"),
    [
        (lambda: torch._int_mm(tensor(32, 64, dtype=torch.int8), tensor(64, 8, dtype=torch.int8)), 2 * 32 * 64 * 8),
        (lambda: torch.addbmm(tensor(3, 5), tensor(7, 3, 4), tensor(7, 4, 5)), 2 * 7 * 3 * 4 * 5),
        (lambda: torch.linalg.inv(tensor(3, 16, 16)), 3 * 2 * 16**3),
        (lambda: torch.linalg.cholesky(tensor(30, 30)), 30**3 / 3),
        (lambda: torch.cholesky_solve(tensor(16, 5), tensor(16, 16)), 2 * 16**2 * 5),
        (lambda: torch.linalg.solve(tensor(30, 30), tensor(30)), 2 / 3 * 30**3 + 2 * 30**2),
        (lambda: torch.fft.rfft(tensor(3, 1024)), 3 * 2.5 * 1024 * 10),
        (lambda: torch.cdist(tensor(5, 7), tensor(6, 7), p=1), 3 * 5 * 6 * 7),
        (lambda: torch.conv_tbc(tensor(10, 2, 4), tensor(3, 4, 5), tensor(5)), 2 * 8 * 2 * 5 * 3 * 4),
    ],
)
def test_other_flops_are_the_textbook_counts(call, flops):
    assert work_of(call)["flops"] == pytest.approx(flops)


def test_a_deformable_convolution_has_the_flops_of_a_plain_one():
    deform_conv2d = pytest.importorskip("torchvision.ops").deform_conv2d
    found = work_of(lambda: deform_conv2d(tensor(2, 4, 10, 10), tensor(2, 18, 8, 8), tensor(6, 4, 3, 3)))
    assert found["flops"] == 2 * (2 * 6 * 8 * 8) * (4 * 3 * 3)


@pytest.mark.parametrize(
    "write",
    [
        lambda target, rows: target.index_copy_(0, rows, tensor(2, 64)),
        lambda target, rows: target.index_fill_(0, rows, 0),
        lambda target, rows: target.scatter_reduce_(0, rows[:, None].expand(2, 64), tensor(2, 64), "amax"),
    ],
)
def test_a_write_in_place_costs_what_it_writes(write):
    small, large = (work_of(lambda n=n: write(tensor(n, 64), tensor(2, dtype=torch.int64))) for n in (8, 2**20))
    assert small["in_bytes"] == large["in_bytes"] and small["out_bytes"] == large["out_bytes"] == 2 * 64 * 4


def test_a_write_to_a_copy_costs_the_whole_copy():
    found = work_of(lambda: tensor(1000, 64).index_reduce(0, tensor(2, dtype=torch.int64), tensor(2, 64), "amax"))
    assert found["out_bytes"] == 1000 * 64 * 4 < found["in_bytes"]
