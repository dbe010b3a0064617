"""A dataset stores a survey's batch as its seed, so the batches are frozen."""

import zlib

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tilewave import trace
from tilewave.collect.layers.setting import Setting
from tilewave.collect.layers.weighted import ConvLayer, LinearLayer, layer_of
from tilewave.graph.arguments import Conv
from tilewave.graph.op import op_to_json
from tilewave.graph.tensor import TensorSpec
from tilewave.graph.zoo.survey import BATCH_OPS, GRADIENT_KINDS, batch_of, checksum, conv_op, linear_op, survey_batch

# A seed of each form, its checksum in the H200's survey, and a CRC of the whole records, not only their shapes.
PINS = {
    "1x1": (48, 1146272140, 1414845504),
    "3x3": (4, 379027056, 2209927199),
    "strided": (1, 2711327927, 3092398201),
    "other": (19, 980230139, 2871095143),
    "stem": (35, 3566721235, 788570668),
    "grouped": (6, 125173000, 3051593508),
    "transposed": (15, 1324678592, 382898699),
    "1d": (52, 58595775, 3558569275),
    "3d": (22, 1131671511, 2414913984),
    "linear": (54, 1420934432, 1175587811),
    "batched": (3, 175119629, 1857714057),
}
GRADIENT_PINS = {  # Likewise, for the batch of seed 0.
    "conv_data_grad": (285689823, 531538365),
    "conv_filter_grad": (1552026375, 3546679336),
    "matmul_backward": (1109747496, 3423441493),
}
PRECISIONS = {"float32": "strict-fp32", "float16": "fp16", "bfloat16": "bf16"}


@pytest.fixture(scope="module", params=PINS)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def batch(form):
    return survey_batch(PINS[form][0])


def test_a_seed_gives_the_operators_that_were_surveyed(form, batch):
    """If this fails, stored surveys no longer describe their operators. Mend the code, not the pins."""
    assert len(batch) == BATCH_OPS
    assert (checksum(batch), zlib.crc32("".join(map(op_to_json, batch)).encode())) == PINS[form][1:]


@pytest.mark.parametrize("kind", GRADIENT_KINDS)
def test_a_seed_gives_the_gradients_that_were_surveyed(kind):
    batch = batch_of(f"{kind}/0")
    assert (checksum(batch), zlib.crc32("".join(map(op_to_json, batch)).encode())) == GRADIENT_PINS[kind]


def test_the_gradients_of_convolutions_have_every_form():
    convs = list(map(Conv.of, batch_of("conv_data_grad/0")))
    assert {(conv.depthwise, conv.transposed) for conv in convs} == {
        (a, b) for a in (False, True) for b in (False, True)
    }
    assert {len(conv.stride) for conv in convs} == {1, 2, 3}


def test_backward_products_are_what_the_tracer_records():
    for op in [op for op in batch_of("matmul_backward/0") if op.base_name == "mm" and min(op.outputs[0].shape) > 1][:6]:
        left, right = op.inputs
        (m, k), n = left.shape, right.shape[1]
        rows, c_out = (m, k) if left.is_contiguous else (k, m)
        model = torch.nn.Sequential(torch.nn.LayerNorm(n, device="meta"), torch.nn.Linear(n, c_out, device="meta"))
        graph = trace(model, (rows, n), precision="tf32" if op.tf32 else PRECISIONS[left.dtype], train=True)
        assert op in [node.op for node in graph.nodes]


def test_a_batch_has_one_kind_and_one_precision(batch):
    assert len({(op.kind, op.tf32, tensor.dtype) for op in batch for tensor in op.inputs}) == 1


def test_the_checksum_notices_another_shape_or_order():
    a, b, c = (linear_op(rows, 8, 8, "float16", bias=False) for rows in (1, 2, 3))
    assert len({checksum(ops) for ops in ([a, b], [b, a], [a, c], [a])}) == 4


@pytest.mark.parametrize("seed", [seed for form, (seed, *_) in PINS.items() if form != "batched"])
def test_surveyed_operators_are_what_the_tracer_records(seed):
    for op in survey_batch(seed)[:8]:
        x = op.inputs[0]
        layout = "nchw" if x == TensorSpec.dense(x.shape, x.dtype) else "nhwc"
        assert layer_of(op).ops(Setting("tf32" if op.tf32 else PRECISIONS[x.dtype], layout)) == [op]


@st.composite
def convolutions(draw):
    """Sizes of one are common, since they make the memory order ambiguous."""
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    batch, c_in, c_out = (draw(st.integers(1, 3)) for _ in range(3))
    ranges = (1, 9), (1, 3), (1, 3), (0, 2), (1, 2)  # Size, kernel, stride, padding and dilation.
    shape = (draw(st.tuples(*[st.integers(*limits)] * rank)) for limits in ranges)
    return ConvLayer(batch, c_in * groups, c_out * groups, *shape, groups, transposed=draw(st.booleans()))


@settings(max_examples=150)
@given(convolutions(), st.sampled_from(list(PRECISIONS)), st.sampled_from(["nchw", "nhwc"]))
def test_conv_op_is_what_the_tracer_records(conv, dtype, layout):
    x = TensorSpec.dense((conv.batch, conv.c_in, *conv.size), dtype, layout == "nhwc" and len(conv.size) > 1)
    op = conv_op(x, conv.c_out, conv.kernel, conv.stride, conv.padding, conv.dilation, conv.groups, conv.transposed)
    assume(op.outputs[0].numel)
    assert conv.ops(Setting(PRECISIONS[dtype], layout)) == [op]
    assert layer_of(op) == conv


@settings(max_examples=50)
@given(st.builds(LinearLayer, *[st.integers(1, 5000)] * 3, st.booleans()), st.sampled_from(list(PRECISIONS)))
def test_linear_op_is_what_the_tracer_records(linear, dtype):
    op = linear_op(linear.batch, linear.c_in, linear.c_out, dtype, linear.bias)
    assert linear.ops(Setting(PRECISIONS[dtype], "nchw")) == [op]
    assert layer_of(op) == linear
