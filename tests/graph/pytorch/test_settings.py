"""A trace follows the user's settings of TF32 and attention, and the version of PyTorch that a GPU was timed with."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from tilewave import Predictor, TilewaveError, trace
from tilewave.graph.config import RunConfig
from tilewave.graph.operators.attention import BUNDLED_PYTORCH
from tilewave.graph.pytorch import attention
from tilewave.graph.pytorch.tf32 import Tf32State, allow_tf32, tf32_is_allowed, tf32_restored
from tilewave.graph.pytorch.trace import trace_call


class Call(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.body(self, *inputs)


@pytest.fixture(autouse=True)
def all_operations_are_as_they_were():
    yield
    torch.backends.fp32_precision = "none"


SWITCH_ON = {
    "matmul precision": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "old flag": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "new flag": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "all operations": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


def uses_tf32(model, shape, **options):
    return [node.op.tf32 for node in trace(model, shape, **options).nodes if node.op.traits.tf32_flag]


@pytest.mark.parametrize("name", SWITCH_ON)
def test_tf32_belongs_to_how_the_model_stands(name):
    layer = nn.Linear(8, 8)
    SWITCH_ON[name]()
    assert trace(layer, (4, 8), train=True) == trace(layer, (4, 8), train=True, precision="tf32")
    assert uses_tf32(layer, (4, 8)) == [True] and uses_tf32(layer, (4, 8), precision="fp32") == [False]


def test_a_deformable_convolution_follows_the_switch_of_matmuls():
    layer = pytest.importorskip("torchvision.ops").DeformConv2d(18, 4, 3, padding=1)
    model = Call(lambda m, x: m.layer(x, x), layer=layer)
    found = [uses_tf32(model, (2, 18, 8, 8), precision=name) for name in ("fp32", "tf32", "fp32")]
    assert found == [[False], [True], [False]]


def test_convolutions_and_recurrent_layers_have_their_own_switches():
    model = Call(lambda m, x: m.rnn(m.conv(x)), conv=nn.Conv1d(4, 4, 1), rnn=nn.GRU(8, 8))
    assert uses_tf32(model, (2, 4, 8)) == [True, True]
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert uses_tf32(model, (2, 4, 8)) == [False, True]
    torch.backends.cudnn.allow_tf32 = False
    assert uses_tf32(model, (2, 4, 8)) == [False, False]


@pytest.mark.parametrize("precision", [None, "fp32"])
@pytest.mark.parametrize("name", list(SWITCH_ON)[:4])
def test_what_a_forward_sets_holds_from_there_and_is_undone(name, precision):
    before = Tf32State.read()
    model = Call(lambda m, x: (m.layer(x), SWITCH_ON[name](), m.layer(x)), layer=nn.Linear(8, 8))
    assert uses_tf32(model, (4, 8), precision=precision) == [False, True]
    assert Tf32State.read() == before


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("name", SWITCH_ON)
def test_the_switches_are_set_and_restored_after_either_interface(name, allowed):
    SWITCH_ON[name]()
    before = Tf32State.read()
    with tf32_restored():
        allow_tf32(allowed, allowed)
        assert {*map(tf32_is_allowed, ("matmul", "conv", "rnn")), torch.backends.cuda.matmul.allow_tf32} == {allowed}
    assert Tf32State.read() == before


def attend(_, query, key, **options):
    return F.scaled_dot_product_attention(query, key, key, **options)


class SelfAttention(nn.Module):
    def forward(self, x):
        return attend(self, x, x)


def kinds(graph):
    return [node.op.kind for node in graph.nodes if node.op.traits.tensor_cores]


HEADS = torch.empty(2, 8, 64, 32, device="meta")
FUSED, UNFUSED = ["attention"], ["matmul", "matmul"]


@pytest.mark.parametrize(
    ("allowed", "precision", "expected", "warned"),
    [
        (SDPBackend.MATH, "fp16", UNFUSED, False),
        ([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], "fp32", UNFUSED, False),
        (SDPBackend.EFFICIENT_ATTENTION, "fp32", FUSED, False),
        (SDPBackend.EFFICIENT_ATTENTION, "fp16", FUSED, True),
    ],
)
def test_attention_keeps_to_the_allowed_kernels(allowed, precision, expected, warned):
    def forced(*arguments):
        with sdpa_kernel(allowed):
            return attend(*arguments)

    inside = trace(Call(forced), (HEADS, HEADS), precision=precision)
    with sdpa_kernel(allowed):
        assert trace(Call(attend), (HEADS, HEADS), precision=precision) == inside
    assert (kinds(inside), bool(inside.warnings)) == (expected, warned)


def test_attention_follows_a_priority_and_fails_without_a_kernel():
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        assert kinds(trace(Call(attend), (HEADS, HEADS))) == UNFUSED
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(TilewaveError, match="that sdpa_kernel allows"):
        trace(Call(attend), (HEADS, HEADS))


@pytest.mark.parametrize("installed", ["2.11", "2.14"])
@pytest.mark.parametrize(("followed", "expected"), [("2.11", UNFUSED), ("2.14", FUSED)])
@pytest.mark.parametrize(
    ("inputs", "options"),
    [((HEADS, HEADS[:, :1]), {}), ((HEADS, HEADS[:, :2]), {"enable_gqa": True}), ((HEADS[0], HEADS[0]), {})],
)
def test_attention_is_fused_as_in_the_followed_version(inputs, options, followed, expected, installed, monkeypatch):
    monkeypatch.setattr(attention, "INSTALLED", installed)
    traced = trace_call(Call(partial(attend, **options)), inputs, RunConfig(pytorch=followed))
    assert kinds(traced.graph) == expected and traced.result.shape == inputs[0].shape
    assert [notice.code for notice in traced.graph.notices] == ["pytorch_version"] * (followed != installed)


def test_a_predictor_follows_the_version_of_its_timings():
    predictor, model, inputs = Predictor("h200"), Call(attend), (HEADS, HEADS[:, :1])
    assert predictor.profile.configure(RunConfig(pytorch="0.0")).pytorch == BUNDLED_PYTORCH
    unfused = predictor.predict(model, inputs)
    predictor._engine.profile = predictor.profile._replace(software={"torch": "2.14.1+cu130"})
    assert len(predictor.predict(model, inputs).layers) == 1 < len(unfused.layers)


@pytest.mark.parametrize("precision", ["fp16", "amp-bf16"])
@pytest.mark.parametrize("made_ahead", [False, True])
@pytest.mark.parametrize(
    ("bias", "queries", "keys", "causal"),
    [(causal_lower_right, 16, 56, False), (causal_lower_right, 64, 64, True), (causal_upper_left, 16, 64, True)],
)
def test_a_causal_bias_is_one_kernel_without_a_mask(bias, queries, keys, causal, made_ahead, precision):
    def body(m, query, key):
        return attend(m, query, key, attn_mask=m.mask if made_ahead else bias(queries, 64))

    graph = trace(Call(body, mask=bias(queries, 64)), (HEADS[:, :, :queries], HEADS), precision=precision)
    [op] = [node.op for node in graph.nodes if node.op.kind != "copy"]
    assert (op.args[1].shape[2], op.args[3], op.args[5]) == (keys, None, causal)


@pytest.mark.parametrize("as_blocks", [False, True])
def test_a_setting_that_changes_between_two_predictions_changes_the_answer(as_blocks):
    predictor, blocks = Predictor("h200"), [partial(nn.Linear, 512, 512), partial(SelfAttention)]
    model = blocks if as_blocks else nn.Sequential(*(make() for make in blocks))

    def ms():
        return predictor.predict(model, (8, 8, 512, 512)).ms

    usual = ms()
    with sdpa_kernel(SDPBackend.MATH):
        assert ms() != usual
    with tf32_restored():
        torch.set_float32_matmul_precision("high")
        assert ms() < usual
    assert ms() == usual
