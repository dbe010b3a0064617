"""What the tracer records, what it leaves alone, and how it refuses."""

import copy
import random
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tilewave import TilewaveError, trace
from tilewave.graph.config import LAYOUTS, PRECISIONS
from tilewave.graph.pytorch import watchdog

SHAPE = (2, 3, 8, 8)
jit_is_deprecated = pytest.mark.filterwarnings("ignore:.*torch.jit")
Net = runpy.run_path(str(Path(__file__).parents[2] / "fixtures" / "gpu_traces.py"))["Net"]


def classifier():
    stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    return nn.Sequential(stem, nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def ops(*args, **kwargs):
    return [node.op for node in trace(*args, **kwargs).nodes]


def names(graph):
    return [node.op.base_name for node in graph.nodes]


def test_operators_carry_module_names_and_shapes():
    graph = trace(classifier(), SHAPE)
    assert [(node.module, node.op.base_name, node.op.outputs[0].shape) for node in graph.nodes] == [
        ("0.0", "convolution", (2, 8, 8, 8)),
        ("0.1", "batch_norm", (2, 8, 8, 8)),
        ("0.2", "relu", (2, 8, 8, 8)),
        ("2", "mean", (2, 8, 1, 1)),
        ("4", "addmm", (2, 5)),
    ]
    assert (graph.warnings, graph.capturable) == ((), True)


def test_edges_pass_through_views_and_in_place_writes():
    def body(_, x):
        a = x.sin()
        b = a.t().cos()
        a[0].relu_()
        return a + b.t()

    graph = trace(Net(body), (4, 6))
    assert names(graph) == ["sin", "cos", "relu", "add"]
    assert graph.edges == [(0, 1), (0, 2), (2, 3), (1, 3)]


def test_views_are_free_but_a_reshape_that_copies_is_not():
    views = Net(lambda _, x: x.contiguous().flatten(2).transpose(1, 2)[:, 1:].unsqueeze(0).chunk(2, 1)[0].detach())
    assert names(trace(views, SHAPE)) == []
    assert names(trace(Net(lambda _, x: x.transpose(1, 2).reshape(-1)), SHAPE)) == ["clone"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", [name for name, settings in PRECISIONS.items() if not settings.linear])
def test_precision_and_layout(precision, layout):
    dtype, conv_tf32, matmul_tf32, casts = {
        "fp32": ("float32", True, False, 0),
        "tf32": ("float32", True, True, 0),
        "strict-fp32": ("float32", False, False, 0),
        "fp16": ("float16", False, False, 0),
        "bf16": ("bfloat16", False, False, 0),
        "amp-fp16": ("float16", False, False, 5),
        "amp-bf16": ("bfloat16", False, False, 5),
    }[precision]
    found = ops(classifier(), SHAPE, precision=precision, layout=layout)
    conv, matmul = (op for op in found if op.kind in ("conv", "matmul"))
    assert {tensor.dtype for op in (conv, matmul) for tensor in (*op.inputs, *op.outputs)} == {dtype}
    assert (conv.tf32, matmul.tf32) == (conv_tf32, matmul_tf32)
    assert conv.outputs[0].strides == {"nchw": (512, 64, 8, 1), "nhwc": (512, 1, 64, 8)}[layout]
    assert sum(op.base_name == "_to_copy" for op in found) == casts


def test_options_left_out_are_as_the_model_stands():
    converted = classifier().half().to(memory_format=torch.channels_last)
    assert ops(converted, SHAPE) == ops(classifier(), SHAPE, precision="fp16", layout="nhwc")
    assert ops(converted, SHAPE, precision="fp32", layout="nchw") == ops(classifier(), SHAPE)


def test_every_form_of_input_gives_the_same_operators():
    x, model = torch.randn(SHAPE), classifier()
    expected = ops(model, x)
    for inputs in (SHAPE, list(SHAPE), x.shape, tuple(np.array(SHAPE)), (x,), {"input": x}, x.to("meta")):
        assert ops(model, inputs) == expected
    assert ops(model.to("meta"), x) == expected


def test_a_shape_means_token_ids_for_an_embedding():
    (op,) = ops(nn.Embedding(50, 8), (2, 7), precision="fp16")
    assert [(tensor.shape, tensor.dtype) for tensor in op.inputs] == [((50, 8), "float16"), ((2, 7), "int64")]


def global_state():
    return (
        *(random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        *(torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.get_default_dtype()),
        *(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.is_autocast_enabled("cuda")),
        *(torch.autocast.__init__, torch.autocast.__enter__, torch.cuda.is_current_stream_capturing),
    )


def test_model_inputs_and_global_state_are_left_alone():
    def body(m, x):
        m.calls.append(random.random() + np.random.rand() + torch.rand(()).item())
        m.count += 1
        return m.net(x.mul_(2))

    model, x = Net(body, net=classifier(), calls=[], count=nn.Buffer(torch.zeros(()))), torch.randn(SHAPE)
    weights, values, state = copy.deepcopy(model.state_dict()), x.clone(), global_state()
    attributes = [set(vars(module)) for module in model.modules()]
    trace(model, x, precision="amp-fp16", layout="nhwc")
    with pytest.raises(TilewaveError):
        trace(model, (2, 4, 8, 8), precision="bf16")
    assert global_state() == state
    torch.testing.assert_close((model.state_dict(), x), (weights, values), rtol=0, atol=0, check_stride=True)
    assert model.calls == []
    assert all(module.training for module in model.modules())
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_the_callers_modes_and_threads_do_not_matter():
    model = classifier()
    expected = ops(model, SHAPE)
    for mode in (torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
        with mode:
            assert ops(model, SHAPE) == expected
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: ops(model, SHAPE), range(6))) == [expected] * 6


def test_default_dtype_is_not_remembered():
    model = Net(lambda _, x: torch.ones(3, device=x.device))
    assert ops(model, (1,))[0].outputs[0].dtype == "float32"
    torch.set_default_dtype(torch.float64)
    try:
        assert ops(model, (1,))[0].outputs[0].dtype == "float64"
    finally:
        torch.set_default_dtype(torch.float32)


def test_item_reads_the_real_value():
    model = Net(lambda m, x: [x.sin() for _ in range((m.depth + 1).item())], depth=nn.Buffer(torch.tensor(2)))
    graph = trace(model, (4,))
    assert (names(graph), graph.warnings, graph.capturable) == (["add", "sin", "sin", "sin"], (), False)


def test_a_branch_follows_the_input_or_warns():
    model = nn.Sequential(Net(lambda _, x: x.sin() if x.sum() > 0 else x.cos()))
    assert [names(trace(model, sign * torch.ones(4)))[-1] for sign in (1, -1)] == ["sin", "cos"]
    unknown = trace(model, (4,))
    assert names(unknown)[-1] == "cos"
    assert unknown.warnings == ("0 depends on tensor values that are not known: assumed False",)
    assert [(notice.code, notice.subject) for notice in unknown.notices] == [("unknown_values", "0")]


def test_a_selection_has_its_real_size_or_its_largest():
    model = Net(lambda _, x: x[x > 0].exp())
    assert ops(model, torch.tensor([1.0, -1, 2, -2, 3]))[-1].outputs[0].shape == (3,)
    assert ops(model, (5,))[-1].outputs[0].shape == (5,)


def test_work_that_the_model_caches_is_not_counted():
    def body(m, x):
        if m.table is None:
            m.table = torch.arange(4.0, device=x.device).sin()
        return x + m.table

    assert names(trace(Net(body, table=None), (4,))) == ["add"]


def test_hooks_run_and_wrappers_vanish():
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda _module, _args, output: output.tanh())
    assert names(trace(nn.DataParallel(model), (2, 4))) == ["addmm", "tanh"]


def test_lazy_layers_stay_lazy():
    model = nn.LazyConv2d(8, 3)
    assert ops(model, SHAPE) == ops(nn.Conv2d(3, 8, 3), SHAPE)
    assert model.has_uninitialized_params()


def test_autocast_inside_the_model():
    def body(m, x):
        with torch.autocast("cuda", torch.bfloat16):
            x = m.layer(x)
        return m.layer(x.float())

    found = ops(Net(body, layer=nn.Linear(4, 4)), (2, 4))
    assert [op.outputs[0].dtype for op in found if op.kind == "matmul"] == ["bfloat16", "float32"]


@jit_is_deprecated
@pytest.mark.parametrize("convert", [torch.jit.script, lambda model: torch.jit.trace(model, torch.randn(SHAPE))])
def test_torchscript_runs_the_operators_of_its_source(convert):
    model = classifier().eval()
    converted = convert(model)
    graph = trace(converted, SHAPE, precision="fp16", layout="nhwc")
    assert [node.op for node in graph.nodes] == ops(model, SHAPE, precision="fp16", layout="nhwc")
    assert "TorchScript" in graph.warnings[0]
    assert {(weight.device.type, weight.dtype) for weight in converted.parameters()} == {("cpu", torch.float32)}


def padded_encoder(padding, **options):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    graph = trace(model, {"src": torch.randn(4, 12, 16), "src_key_padding_mask": padding}, **options)
    return graph, {node.op.outputs[0].shape[0] for node in graph.nodes if node.op.name == "addmm.default"}


@pytest.mark.parametrize(("lengths", "queries", "keys"), [([3, 3, 3, 3], 3, 3), ([12, 2, 1, 1], 4, 9)])
def test_an_encoder_skips_the_padding_of_a_known_mask(lengths, queries, keys):
    graph, rows = padded_encoder(torch.arange(12) >= torch.tensor(lengths)[:, None])
    attention = {(node.op.args[0].shape, node.op.args[1].shape) for node in graph.nodes if node.op.kind == "attention"}
    assert rows == {sum(lengths)} and attention == {((4, 2, queries, 8), (4, 2, keys, 8))}
    assert graph.nodes[-1].op.outputs[0].shape == (4, 12, 16) and not (graph.warnings or graph.capturable)


def test_an_encoder_runs_all_tokens_where_pytorch_does_or_the_mask_is_unknown():
    padding = (torch.arange(12) >= 3).expand(4, 12)
    assert padded_encoder(padding.flip(1))[1] == padded_encoder(padding, precision="amp-fp16")[1] == {48}
    graph, rows = padded_encoder(padding.to("meta"))
    assert rows == {48} and graph.warnings[0].endswith("assumed False")


def test_an_unknown_operator_is_kept():
    assert [(op.base_name, op.kind) for op in ops(Net(lambda _, x: x.cummax(1)), (4, 9))] == [("cummax", "unknown")]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (None, {}, "inputs is missing"),
        ("2,3,8,8", {}, "inputs is a str"),
        ((0, 3, 8, 8), {}, "whole number above zero"),
        ((1, 3, 8.5, 8), {}, "whole number above zero"),
        ((10**6, 3, 10**4, 10**4), {}, "larger than any GPU"),
        (torch.empty(0, 3, 8, 8), {}, "0x3x8x8 is empty"),
        (torch.eye(3).to_sparse(), {}, "sparse"),
        ((2, 4, 8, 8), {}, r"cannot run on 2x4x8x8 in 0\.0: .*expects 3 channels"),
        (torch.empty(SHAPE, dtype=torch.float16), {}, r"cannot run on 2x3x8x8 in 0\.0"),
        ({"image": torch.empty(SHAPE)}, {}, "unexpected keyword argument 'image'"),
        (SHAPE, {"precision": "FP16"}, "Did you mean 'fp16'"),
        (SHAPE, {"precision": torch.float16}, "unknown precision"),
        (SHAPE, {"layout": "nhcw"}, "Choose from: nchw, nhwc"),
    ],
)
def test_bad_input_is_explained(inputs, options, message):
    with pytest.raises(TilewaveError, match=message):
        trace(classifier(), inputs, **options)


def test_only_modules_are_traced():
    with pytest.raises(TilewaveError, match=r"expected a torch\.nn\.Module, got a function"):
        trace(F.relu, SHAPE)


def test_an_endless_forward_is_stopped(monkeypatch):
    def body(_, x):
        while True:
            x = x + 1

    monkeypatch.setattr(watchdog, "MAX_OPERATORS", 50)
    with pytest.raises(TilewaveError, match="more than 50 operators"):
        trace(Net(body), (4,))


class Attend(nn.Module):
    def forward(self, query, mask=None):
        return F.scaled_dot_product_attention(query, query, query, mask)


@pytest.mark.parametrize(
    ("shape", "mask", "precision", "fused"),
    [
        ((2, 4, 9, 16), None, "fp16", True),
        ((2, 4, 9, 20), None, "fp16", True),  # Flash attention pads the heads.
        ((2, 4, 9, 18), None, "fp32", False),
        ((2, 3, 4, 9, 16), None, "fp16", False),
        ((2, 4, 9, 16), torch.ones(2, 1, 9, 9, dtype=torch.bool), "fp16", True),
        ((2, 4, 9, 20), torch.ones(2, 1, 9, 9, dtype=torch.bool), "fp16", False),
    ],
)
def test_attention_without_a_fused_kernel_is_taken_apart(shape, mask, precision, fused):
    ops = [node.op for node in trace(Attend(), (torch.empty(shape), mask), precision=precision).nodes]
    assert ([op.kind for op in ops] == ["attention"]) == fused
    if not fused:
        assert [op.outputs[0].dtype for op in ops if op.kind == "matmul"] == ["float32", "float32"]
        assert "unknown" not in {op.kind for op in ops}


def test_an_out_argument_is_a_result_and_not_an_operand():
    class Into(nn.Module):
        def forward(self, x):
            return torch.mm(x, x.t(), out=x.new_empty(4, 4))

    (node,) = trace(Into(), (4, 64)).nodes
    assert [tensor.shape for tensor in node.op.inputs] == [(4, 64), (64, 4)]
    assert node.op.outputs[0].shape == (4, 4)
