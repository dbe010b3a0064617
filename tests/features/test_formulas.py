import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tilewave
from tilewave.features.access import alignment, coalesced
from tilewave.features.formulas import FORMULAS, describe
from tilewave.features.table import feature_table
from tilewave.graph.kinds import KINDS, UNKNOWN
from tilewave.graph.op import Op
from tilewave.graph.tensor import TensorSpec


class Call(nn.Module):
    def forward(self, function, *tensors):
        return function(*tensors)


def only_op(function, *shapes):
    (node,) = tilewave.trace(Call(), (function, *(torch.empty(shape, device="meta") for shape in shapes))).nodes
    return node.op


def features(function, *shapes):
    return describe(only_op(function, *shapes))


def counted_flops(function, *shapes):
    with FlopCounterMode(display=False) as counter:
        function(*(torch.empty(shape, device="meta") for shape in shapes))
    return counter.get_total_flops()


def pick(row, *names):
    return tuple(row[name] for name in names)


def test_every_kind_has_a_formula():
    assert set(FORMULAS) == {*KINDS, UNKNOWN}


@settings(max_examples=40)
@given(rank=st.integers(1, 3), transposed=st.booleans(), numbers=st.tuples(*[st.integers(1, 3)] * 7))
def test_convolution_flops_equal_pytorchs_count(convolution, rank, transposed, numbers):
    call, shapes = convolution(rank, transposed, numbers)
    assert features(call, *shapes)["flops"] == counted_flops(call, *shapes)


@settings(max_examples=15)
@given(st.tuples(*[st.integers(2, 300)] * 4))
def test_matmul_and_attention_flops_equal_pytorchs_count(sizes):
    b, m, n, k = sizes
    for call, *shapes in (
        (torch.mm, (m, k), (k, n)),
        (F.linear, (b, m, k), (n, k), (n,)),
        (torch.baddbmm, (b, m, n), (b, m, k), (b, k, n)),
        (F.scaled_dot_product_attention, (2, b, m, 4 * k), (2, b, n, 4 * k), (2, b, n, 16)),
    ):
        assert features(call, *shapes)["flops"] == counted_flops(call, *shapes)


def test_a_convolution_as_a_matrix_product():
    row = features(lambda x, w: F.conv2d(x, w, padding=1), (32, 256, 28, 28), (129, 256, 3, 3))
    assert pick(row, "m", "n", "k", "m_per_image") == (25088, 129, 2304, 784)
    assert pick(row, "c_in_align", "c_out_align", "channel_align", "same_padding", "depthwise") == (8, 0, 2, 1, 0)
    assert pick(row, "in_bytes", "out_bytes") == (4 * (25088 * 256 + 129 * 2304), 4 * 25088 * 129)


def test_an_lstm_counts_its_gates_and_steps():
    (*_, node) = tilewave.trace(nn.LSTM(8, 16, bias=False), (5, 3, 8)).nodes
    assert pick(describe(node.op), "gates", "length", "batch", "flops") == (4, 5, 3, 2 * 5 * 3 * 64 * (8 + 16))


@pytest.mark.parametrize(
    ("layer", "hidden", "layers", "precision", "small_forward", "small_backward", "persistent"),
    [
        (nn.LSTM, 128, 2, "fp32", True, True, False),
        (nn.GRU, 192, 1, "fp16", True, False, False),
        (nn.RNN, 384, 1, "fp32", True, False, False),
        (nn.LSTM, 256, 1, "fp16", False, False, True),
        (nn.LSTM, 256, 1, "bf16", False, False, False),
        (nn.LSTM, 256, 2, "fp16", False, False, False),
        (nn.GRU, 256, 1, "fp16", False, False, False),
    ],
)
def test_a_recurrent_layer_knows_which_algorithm_pytorch_asks_for(
    layer, hidden, layers, precision, small_forward, small_backward, persistent
):
    graph = tilewave.trace(layer(128, hidden, layers), (20, 8, 128), precision=precision)
    (row,) = (describe(node.op) for node in graph.nodes if node.op.kind == "recurrent")
    assert pick(row, "small_forward", "small_backward", "persistent") == (small_forward, small_backward, persistent)


@pytest.mark.parametrize(
    ("call", "read", "written"),
    [
        (lambda x: x + x, 800, 400),
        (lambda x: x + x[:1].expand(10, 10), 440, 400),
        (lambda x: x.half(), 400, 200),
        (lambda x: x > 0, 400, 100),
        (lambda x: x.sum(0), 400, 40),
        (lambda x: x.max(0), 400, 40 + 80),
        (lambda x: x[0].copy_(x[1]), 40, 40),
        (torch.zeros_like, 0, 400),
    ],
)
def test_bytes_read_and_written(call, read, written):
    assert pick(features(call, (10, 10)), "in_bytes", "out_bytes") == (read, written)


def test_an_embedding_does_not_read_its_whole_table():
    (node,) = tilewave.trace(nn.Embedding(50_000, 64), torch.zeros(4, dtype=torch.int64)).nodes
    assert pick(describe(node.op), "in_bytes", "out_bytes", "indices") == (2048, 1024, 4)


def test_only_a_flat_walk_is_vectorised():
    assert pick(features(torch.add, (8, 32), (8, 32)), "flat", "loops", "inner_length") == (True, 1, 256)
    assert pick(features(torch.add, (8, 32), (8, 1)), "flat", "loops", "inner_broadcasts") == (False, 2, 1)
    assert pick(features(lambda x: x.T.contiguous(), (8, 32)), "inner_stride_bytes", "revisit_after") == (128, 8)
    assert features(lambda x: x[1:].relu(), (9,))["start_align"] == 2


@pytest.mark.parametrize(("dim", "expected"), [(-1, (24, 5, True)), (1, (30, 4, False)), ((1, -1), (6, 20, True))])
def test_reductions_find_their_rows(dim, expected):
    assert pick(features(lambda x: x.sum(dim), (6, 4, 5)), "rows", "width", "reduces_inner") == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: torch.topk(x, 5, 0, out=out),
        lambda x, out: torch.sort(x, stable=True, dim=0, out=out),
        lambda x, out: torch.sort(x, 0, out=out),
    ],
)
def test_a_sort_into_given_results_finds_its_dimension(call):
    assert features(lambda x: call(x, (x.new_empty(0), x.new_empty(0, dtype=torch.int64))), (64, 1000))["width"] == 64


def test_a_pool_window_may_be_one_number():
    assert features(lambda x: F.max_pool2d(x, [3]), (1, 2, 9, 9))["window"] == 9
    assert features(lambda x: F.adaptive_avg_pool2d(x, 3), (1, 2, 12, 12))["window"] == 16


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=4))
def test_alignment_is_the_largest_shared_power_of_two(values):
    assert alignment(*values) == max(power for power in range(9) if all(value % 2**power == 0 for value in values))


@given(st.lists(st.integers(1, 5), max_size=5), st.randoms())
def test_any_dense_tensor_is_one_loop(shape, random):
    tensor = torch.empty(shape).permute(random.sample(range(len(shape)), len(shape)))
    assert coalesced(tuple(tensor.shape), [tensor.stride()]) == [(tensor.numel(), [1])]


def test_the_roofline_takes_the_slower_of_arithmetic_and_memory(h200):
    half = TensorSpec.dense((4096, 4096), "float16")
    (product_us,) = feature_table([Op("mm.default", (half, half), (half,))], h200)["roofline_us"]
    relu = feature_table([Op("relu_.default", (half,), (half,))], h200)
    assert product_us == pytest.approx(2 * 4096**3 / (4096 * 132 * 1980))
    assert pick(relu, "roofline_us", "l2_fill") == pytest.approx((2**26 / 4.8e6, 32 / 60))


def test_an_operator_with_wrong_arguments_is_refused():
    tensor = TensorSpec.dense((4,), "float32")
    with pytest.raises(tilewave.TilewaveError, match=r"do not fit convolution\.default"):
        describe(Op("convolution.default", (tensor,), (tensor,)))


def test_one_small_strided_part_slows_a_whole_concatenation(predictor):
    """GPT-2 appends a slice of its packed projection to the cache. An H200 then takes five times as long."""
    cache = 8, 20, 730, 64
    packed = only_op(lambda old, new: torch.cat([old, new], 2), cache, (8, 20, 1, 64))
    sliced = only_op(lambda old, new: torch.cat([old, new[:, :20]], 2), cache, (8, 60, 1, 64))
    times = predictor.operator_times([packed, sliced])
    assert times[sliced].us > 2.2 * times[packed].us
