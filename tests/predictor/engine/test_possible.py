"""No prediction is faster than the card allows, and none is very uncertain without saying so."""

import random
from contextlib import suppress
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewave
from tilewave.collect.layers import draws
from tilewave.collect.layers.kinds import SAMPLING
from tilewave.collect.layers.setting import Setting
from tilewave.collect.layers.weighted import random_conv, random_linear
from tilewave.graph.graph import Node
from tilewave.graph.kinds import KINDS
from tilewave.graph.operators.algorithms import convolution_of, supported
from tilewave.graph.zoo.generated.wiring import Apply

LAYERS_OF_A_KIND = 12
predictor_for = cache(partial(tilewave.Predictor, host="typical"))


def tensor(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def alone(op):
    reads = tuple(range(len(op.inputs)))
    return tilewave.Graph((Node(op, "", reads, tuple(range(len(reads), len(reads) + len(op.outputs)))),))


def predicted(call, gpu="h200", mode="graph"):
    [op] = Setting("fp32", "nchw").ops(call)
    return predictor_for(gpu).predict(alone(op), mode=mode)


def decoding(rng, setting):
    """Attention with one query over a long cache, which sweeps seldom draw."""
    batch, heads, keys = (draws.log_uniform(rng, *limits) for limits in ((1, 128), (4, 64), (256, 16384)))
    return F.scaled_dot_product_attention(*(setting.tensor(batch, heads, length, 128) for length in (1, keys, keys)))


def without_a_kind(rng, setting):
    side = draws.log_uniform(rng, 8, 8192)
    return rng.choice((torch.linalg.inv, torch.fft.rfft2, torch.special.i0))(setting.tensor(side, side).float())


@pytest.fixture(scope="module")
def random_ops():
    rng, ops = random.Random(0), []
    for train in [False, True] * LAYERS_OF_A_KIND:
        setting = Setting(rng.choice(("fp32", "tf32", "fp16", "bf16")), draws.layout(rng, "fp16"), train)
        for draw in [kind.draw for kind in SAMPLING.values() if kind.draw and kind.weights[train]] + [decoding]:
            with suppress(tilewave.TilewaveError):  # A drawn window may be larger than its image.
                ops += setting.ops(partial(draw, rng, setting))
        ops += [] if train else setting.ops(partial(without_a_kind, rng, setting))
        for layer in (random_linear(rng), random_conv(rng), random_conv(rng), random_conv(rng)):
            with suppress(tilewave.TilewaveError):
                ops += layer.ops(setting)
    for convolution in list(filter(None, map(convolution_of, ops)))[:LAYERS_OF_A_KIND]:
        for direction in ("forward", "backward_data", "backward_filter"):
            ops.append(convolution.op(direction, rng.choice(supported(convolution, direction))))
    for width in (16, 1024, 16384):
        step = tilewave.trace(nn.Linear(width, width, device="meta"), (8, width), train=True, optimizer="adamw")
        ops += [node.op for node in step.nodes]
    return list(dict.fromkeys(ops))


def test_the_random_layers_are_of_every_kind(random_ops):
    drawn = {name for name, kind in SAMPLING.items() if kind.draw} | {"conv", "optimizer", "cudnn_forward", "unknown"}
    assert {op.kind for op in random_ops} >= drawn | {kind.name for kind in KINDS.values() if kind.gradient_of}


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize("gpu", ["h200", "rtx4090"])
def test_random_layers_keep_their_floor_and_warn_of_a_wide_interval(random_ops, gpu, mode):
    predictor = predictor_for(gpu)
    times = predictor.operator_times(random_ops)
    for op, found in zip(random_ops, predictor.predict_many(list(map(alone, random_ops)), mode=mode), strict=True):
        floor_us = times[op].floor_us
        assert floor_us <= min(times[op].us, found.layers[0].diagnosis.gpu_us), op
        assert floor_us / 1e3 <= found.low_ms < found.ms < found.high_ms < 20 * found.ms, op
        explained = {notice.code for notice in found.notices} & {"wide_interval", "guessed"}
        assert explained or found.high_ms <= 3 * found.ms, op
    assert sum(time.us < 1.5 * time.floor_us for time in times.values()) > 5  # The floor is near enough to matter.


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize("gpu", ["h200", "h100", "a100", "t4"])
def test_one_query_over_a_long_cache_reads_all_of_it(gpu, mode):
    card = predictor_for(gpu).profile.gpu
    found = predicted(
        lambda: F.scaled_dot_product_attention(*(tensor(64, 32, n, 128) for n in (1, 2048, 2048))), gpu, mode
    )
    assert found.ms > found.low_ms >= (2 * 64 * 32 * 2048 * 128 * 2 - card.l2_bytes) / card.memory_gb_per_s / 1e6


@pytest.mark.parametrize("gpu", ["h200", "rtx4090"])
def test_a_product_takes_the_time_of_its_dtype(gpu):
    def product_ms(dtype, multiply=torch.mm):
        return predicted(lambda: multiply(tensor(8192, 8192, dtype=dtype), tensor(8192, 8192, dtype=dtype).T), gpu).ms

    scale = tensor(dtype=torch.float32)
    scaled_mm = partial(torch._scaled_mm, scale_a=scale, scale_b=scale, out_dtype=torch.bfloat16)
    assert 1 < product_ms(torch.float16) / product_ms(torch.float8_e4m3fn, scaled_mm) < 2.5
    assert 1 < product_ms(torch.float16) / product_ms(torch.int8, torch._int_mm) < 2.5
    assert 3 < product_ms(torch.complex64) / product_ms(torch.float32) < 6


def test_writing_one_token_into_a_cache_takes_microseconds():
    position = tensor(1, dtype=torch.int64)
    found = predicted(lambda: tensor(8, 32, 8192, 128).index_copy_(2, position, tensor(8, 32, 1, 128)))
    assert found.ms < 0.02


def test_a_guess_says_that_it_counted_arithmetic():
    [warning] = predictor_for("h200").predict([partial(Apply, torch.linalg.matrix_exp)], (512, 512)).warnings
    assert warning.startswith("no model for linalg_matrix_exp: estimated from arithmetic and memory traffic")


def test_a_wide_interval_names_the_least_certain_operator():
    network = nn.Sequential(nn.ReLU(), nn.Conv2d(512, 512, 31, padding=15, groups=512))  # The filter exceeds the image.
    found = predictor_for("h200").predict(network, (1, 512, 2, 2), precision="bf16", layout="nhwc")
    assert [notice.subject for notice in found.notices if notice.code == "wide_interval"] == ["convolution"]
