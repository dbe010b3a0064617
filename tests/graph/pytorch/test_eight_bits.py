import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tilewave
from tilewave import TilewaveError
from tilewave.collect.runnable.networks import bind_network
from tilewave.graph.config import RunConfig
from tilewave.graph.pytorch import eight_bits
from tilewave.graph.pytorch.convert import spec_of
from tilewave.graph.pytorch.eight_bits import QuantisedWeight, quantise_rows
from tilewave.predictor.explain.explanation import explain
from tilewave.predictor.results.wording import figure
from tilewave.workflows.measure import measure, rig_for

CPU = torch.device("cpu")
PRODUCTS = {"fp8": "_scaled_mm", "int8": "_int_mm"}
both = pytest.mark.parametrize("precision", PRODUCTS)

# What torchao 0.18 dispatches for a linear layer with a bias, along its path for CUDA.
FP8 = "abs amax div _to_copy _to_copy div clamp _to_copy _scaled_mm"
INT8 = """amin amax zeros_like minimum zeros_like maximum neg maximum div full_like clamp _to_copy _to_copy reciprocal
mul mul round add clamp _to_copy clone {} mul _to_copy mul add _to_copy"""


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32))


def names(graph):
    return [node.op.base_name for node in graph.nodes]


def products(graph):
    return [name for name in names(graph) if name.endswith("mm")]


def bound(model, x, precision, **options):
    if precision == "fp8" and torch.__version__ < "2.14":
        pytest.skip("its CPU kernel may lack scales by row")
    return bind_network(model, ((x,), {}), RunConfig(precision, **options), CPU)


@pytest.mark.parametrize(
    ("precision", "rows", "expected"),
    [
        ("fp8", 1, FP8),
        ("int8", 17, INT8.format("_int_mm")),
        ("int8", 16, INT8.format("_to_copy _to_copy mm _to_copy")),
    ],
)
def test_a_layer_launches_what_torchao_does(precision, rows, expected):
    assert names(tilewave.trace(nn.Linear(64, 32), (rows, 64), precision=precision)) == expected.split()


@settings(max_examples=30)
@given(st.integers(0, 2**31), st.integers(1, 40), st.floats(1e-3, 1e3))
def test_each_row_fills_its_format_and_is_restored_closely(seed, length, size):
    x = torch.randn(5, length, generator=torch.Generator().manual_seed(seed)) * size * torch.logspace(0, 3, 5)[:, None]
    for dtype, largest, error in (torch.int8, 127, 1 / 250), (torch.float8_e4m3fn, 448, 1 / 16):
        codes, scales = quantise_rows(x, dtype)
        assert codes.dtype == dtype and (codes.float().abs().amax(1) >= largest).all()
        assert ((codes.float() * scales - x).abs() <= error * x.abs().amax(1, keepdim=True)).all()


class Launched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.calls.append((func.__name__, spec_of(result)))
        return result


@both
@pytest.mark.parametrize("tokens", [2, 16])
@torch.no_grad()
def test_measuring_runs_the_traced_operators_and_gets_the_models_result(precision, tokens):
    model, x = mlp(), torch.randn(2, tokens, 64)
    call, _ = bound(model, x, precision)
    with Launched() as launched:
        result = call()
    graph = tilewave.trace(model, x, precision=precision)
    assert launched.calls == [(node.op.name, node.op.outputs[0]) for node in graph.nodes]
    assert result.dtype == torch.bfloat16 and (result - model(x)).norm() < 0.1 * model(x).norm()


@both
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_compiling_for_real_gives_the_predicted_products(precision, monkeypatch):
    found = []

    def note(graph, _):
        values = [(node.target, node.args[1].meta["val"]) for node in graph.graph.nodes if "_mm" in str(node.target)]
        found.extend((target.__name__, spec_of(weight)) for target, weight in values)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=aot_autograd(fw_compiler=note)))
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), torch.randn(2, 16, 32)
    bound(model, x, precision, compile=True)[0]()
    ops = [node.op for node in tilewave.trace(model, x, precision=precision, compile=True).nodes]
    assert len(found) == 2 and found == [(op.name, op.inputs[1]) for op in ops if op.base_name == PRODUCTS[precision]]


@both
def test_compiled_the_scaling_is_fused_into_one_kernel_before_each_product(precision):
    graph = tilewave.trace(mlp(), (32, 64), precision=precision, compile=True)
    launches = ["fused" if node.op.kind == "fused" else node.op.base_name for node in graph.nodes]
    assert launches == ["fused", PRODUCTS[precision]] * 2 + ["fused"] * (precision == "int8")


def test_only_the_compiled_part_loses_its_copy_of_the_weight():
    model = nn.Sequential(nn.Linear(64, 64), torch.compile(nn.Linear(64, 64)))
    graph = tilewave.trace(model, (32, 64), precision="int8")
    assert [node.op.inputs[1].strides for node in graph.nodes if node.op.base_name == "_int_mm"] == [(64, 1), (1, 64)]


def test_compiled_int8_refuses_few_rows():
    with pytest.raises(TilewaveError, match="more than 16 rows, but 0 gets 16"):
        tilewave.trace(mlp(), (16, 64), precision="int8", compile=True)


@pytest.mark.parametrize(("precision", "odd", "warnings"), [("fp8", 24, 0), ("int8", 20, 1)])
def test_a_layer_of_odd_size_stays_in_bfloat16(precision, odd, warnings):
    graph = tilewave.trace(nn.Sequential(nn.Linear(64, 32), nn.Linear(32, odd)), (32, 64), precision=precision)
    assert products(graph) == [PRODUCTS[precision], "addmm"] and len(graph.warnings) == warnings


@pytest.mark.parametrize("layer", [nn.Linear(64, 10), nn.utils.parametrizations.weight_norm(nn.Linear(64, 32))])
def test_a_model_that_does_not_change_warns(layer):
    assert "all of it runs in bfloat16" in tilewave.trace(layer, (32, 64), precision="fp8").warnings[-1]


class Borrowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return F.linear(x.to(self.first.weight.dtype), weight=self.first.weight) @ self.second.weight


def test_a_weight_has_8_bits_in_any_linear_call_and_is_restored_for_others():
    graph = tilewave.trace(Borrowing(), (32, 64), precision="fp8")
    assert names(graph) == [*FP8.split(), "_to_copy", "mul", "_to_copy", "mm"]


@both
@pytest.mark.parametrize("tied", [False, True])
def test_weights_take_a_byte_each_beside_a_tied_embedding(precision, tied):
    model, ids = nn.Sequential(nn.Embedding(1024, 256), nn.Linear(256, 1024, bias=False)), torch.zeros(64).long()
    if tied:
        model[1].weight = model[0].weight
    expected = 1024 * 256 * (2 + 1) + 1024 * 4
    assert tilewave.trace(model, ids, precision=precision).memory.weight_bytes == expected
    assert bound(model, ids, precision)[1] == expected + ids.nbytes


@both
def test_the_model_is_left_alone(precision, predictor):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    before, plain = copy.deepcopy(model.state_dict()), predictor.predict(model, (2, 16, 32), precision="bf16")
    assert predictor.predict(model, (2, 16, 32), precision=precision).ms != plain.ms
    bound(model, torch.randn(2, 16, 32), precision)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.activation_relu_or_gelu == 1


@both
@pytest.mark.parametrize("compile", [False, True])
def test_a_block_list_is_predicted_as_its_module(precision, compile, predictor):
    blocks = [partial(nn.Linear, 64, 128), partial(nn.GELU), partial(nn.Linear, 128, 32)]
    listed, built = (predictor.predict(m, (32, 64), precision=precision, compile=compile) for m in (blocks, mlp()))
    assert [layer.op for layer in listed.layers] == [layer.op for layer in built.layers]
    assert listed.peak_mib == built.peak_mib


def test_a_latency_tensor_takes_choices_without_a_linear_layer(predictor, recwarn):
    choices = [[partial(nn.Linear, 64, 64), partial(nn.Identity)]]
    table = tilewave.latency_tensor(predictor, choices, (32, 64), precision="fp8")
    assert table[0, 0] > table[0, 1] == 0


@both
def test_what_8_bits_cannot_do_is_refused(precision, predictor, tmp_path):
    with pytest.raises(TilewaveError, match="inference only"):
        predictor.predict(mlp(), (32, 64), precision=precision, train=True)
    with pytest.raises(TilewaveError, match="widths cannot be followed"):
        tilewave.suggest_widths(predictor, mlp(), (32, 64), precision=precision)
    with pytest.raises(TilewaveError, match="has none"):
        predictor.predict(nn.Conv2d(16, 16, 1), (1, 16, 8, 8), precision=precision)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()  # The reader rebuilds it as a module.
    torch.export.save(torch.export.export(layer, (torch.randn(2, 16, 32),)), tmp_path / "net.pt2")
    with pytest.raises(TilewaveError, match="pass the module that it was made from"):
        predictor.predict(tmp_path / "net.pt2", precision=precision)


def test_a_card_refuses_the_format_that_it_lacks():
    ampere, volta = tilewave.Predictor("a100"), tilewave.Predictor("v100")
    assert ampere.predict(mlp(), (32, 64), precision="int8").ms
    assert tilewave.Predictor("rtx4090").predict(mlp(), (32, 64), precision="fp8").ms
    with pytest.raises(TilewaveError, match=r"no tensor cores for fp8\. Use bf16"):
        ampere.predict(tilewave.trace(mlp(), (32, 64), precision="fp8"))
    with pytest.raises(TilewaveError, match="no tensor cores for int8"):
        volta.predict(mlp(), (32, 64), precision="int8")


def refuse(*_, **__):
    raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul")


def test_an_int8_product_that_cublas_refuses_runs_in_float32(monkeypatch):
    x, weight = torch.randn(24, 64), QuantisedWeight(*quantise_rows(torch.randn(32, 64), torch.int8))
    expected = F.linear(x, weight)
    monkeypatch.setattr(torch, "_int_mm", refuse)
    assert torch.equal(F.linear(x, weight), expected)


def test_measuring_says_when_cublas_has_no_fp8_kernel(monkeypatch):
    real = torch._scaled_mm
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda x, *rest, **named: (real if x.is_meta else refuse)(x, *rest, **named)
    )
    with pytest.raises(TilewaveError, match="no fp8 kernel for the sizes of a linear layer"):
        measure(mlp(), (16, 64), RunConfig("fp8"), rig_for("cpu", None, None))


@both
def test_an_explanation_names_the_peak_of_eight_bits(predictor, precision):
    with torch.device("meta"):
        layer = nn.Linear(8192, 8192)
    found = explain(predictor, layer, (8192, 8192), precision=precision)
    [text] = [own.text for own, _ in found.findings if own.bound == "compute"]
    assert f"the 8-bit peak of {figure(2 * predictor.profile.peaks.fp16_flops / 1e6)}" in text


def test_a_compiler_that_does_not_announce_itself_gets_no_copy_of_the_weight():
    """PyTorch 2.11 traces a subclass's operators with fake tensors, while `is_compiling` says no."""
    left, weight = torch.ones(32, 64, dtype=torch.int8), torch.ones(16, 64, dtype=torch.int8)
    traced = make_fx(lambda x, w: eight_bits._int8_product(x, w.t()), tracing_mode="fake")(left, weight)
    assert "_int_mm" in traced.code and "clone" not in traced.code
