"""Operands are valid where random numbers would not be, and only what a CUDA graph can hold is captured."""

import pytest
import torch
import torch.nn.functional as F

from tilewave.collect.layers.setting import Setting, meta
from tilewave.collect.plan.cost import rough_us
from tilewave.collect.runnable.operands import Operands
from tilewave.collect.timing.bench import fits_a_graph

OPERANDS = Operands(torch.device("cpu"))


def tensor(*shape):
    return meta(torch.float32, *shape)


def last_op(call):
    return Setting("fp32", "nchw").ops(call)[-1]


def bound(call):
    return OPERANDS.bind(last_op(call))


@pytest.mark.parametrize("side", [1, 2, 7, 200])
def test_a_cholesky_factorisation_succeeds(side):
    _, failed = bound(lambda: torch.linalg.cholesky_ex(tensor(50, side, side)))()
    assert not failed.any()


def test_the_labels_of_pixels_are_classes():
    labels = bound(lambda: F.nll_loss(tensor(2, 3, 20, 20), meta(torch.int64, 2, 20, 20))).args[1]
    assert set(labels.unique().tolist()) == {0, 1, 2}


def test_a_mask_selects_as_many_rows_as_there_are_to_scatter():
    call = bound(lambda: tensor(50, 8).masked_scatter(meta(torch.bool, 50, 1).expand(50, 8), tensor(3, 8)))
    assert call.args[1].sum() == 3 * 8


def test_eight_bit_operands_fill_their_range():
    left = bound(lambda: torch._int_mm(meta(torch.int8, 64, 64), meta(torch.int8, 64, 8))).args[0]
    assert left.min() < -64 and left.max() > 64


def test_a_small_write_is_quick_however_large_its_target():
    def write(rows):
        return last_op(lambda: tensor(rows, 64).index_copy_(0, meta(torch.int64, 2), tensor(2, 64)))

    assert rough_us(write(2**21)) == rough_us(write(8))


def test_operators_that_read_values_on_the_host_are_not_captured():
    x, scales, zeros = tensor(4, 4), tensor(4), meta(torch.int32, 4)
    assert fits_a_graph(last_op(lambda: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)))
    assert not fits_a_graph(last_op(lambda: torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, 0, 255)))
    assert not fits_a_graph(last_op(lambda: x.index_fill(0, zeros.long(), tensor())))
    assert not fits_a_graph(last_op(lambda: torch.linalg.eigh(x)))


def test_the_gradient_of_a_weight_norm_in_float16_gets_float32_norms():
    setting = Setting("fp16", "nchw", train=True)
    gradient = setting.ops(lambda: torch._weight_norm(setting.tensor(8, 4), setting.tensor(8, 1), 0))[-1]
    assert gradient.inputs[-1].dtype == "float32"
    assert OPERANDS.bind(gradient)()[0].dtype == torch.float16
