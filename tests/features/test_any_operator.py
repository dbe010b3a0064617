"""Whatever PyTorch can run gets sound features and a prediction."""

import itertools
import math
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import tilewave
from tilewave.collect.layers import indexed, irregular, numerical, quantised
from tilewave.collect.layers.setting import Setting
from tilewave.features.table import feature_table
from tilewave.graph.graph import Node
from tilewave.graph.kinds import KINDS, UNKNOWN
from tilewave.graph.operators.algorithms import ALGORITHMS, Convolution

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "fixtures" / "gpu_traces.py"))
Net = SCRIPT["Net"]

# One expression a line or between semicolons. `x` is 2x4x6x8, `m` 6x8, `v` 8, `s` a scalar, `e` 0x8 and `i` 8 integers.
CALLS = """
s + 1; s * s; s.exp(); s.clone(); s.sum(); s.sum(0); s.mean(-1); s.amax(0); s.max(0); s.argmax(); s.softmax(0)
s.log_softmax(-1); s.cumsum(0); s.flip(0); s.roll(1); s.repeat(3); s.repeat(()); torch.stack([s, s]); s.half(); s.norm()
s.index_select(0, i[0] * 0); s.gather(0, i[0] * 0); s.expand(4, 5) + 1; s.expand(4, 5).sum(1); v[i[:1]]; v @ v; m @ v
e.sum(); e.sum(0); e.mean(0); e.prod(0); e.any(); e.all(0); e.norm(dim=0); e.var(0); e.T @ e; torch.addmm(v, e.T, e)
torch.bmm(e.T[None], e[None]); torch.cat([e, m]); torch.cat([v[:0], m]); torch.cat([v[:0], m], -1)
F.pad(e, (0, 0, 1, 1)); (e + 1, e.softmax(0), e.clone(), m[i[:0]], m + 1); e.new_zeros(3); F.linear(m[:, :0], m[:, :0])
e.T.sum(-1, keepdim=True); F.scaled_dot_product_attention(x, x[:, :, :0], x[:, :, :0])
F.conv2d(x[:, :0], x[:, :0, :3, :3]).sum(); x.sum(); x.sum(dtype=torch.float64); x.sum(()); x.sum((0, -1))
x.sum(-2, keepdim=True); x.sum(None); x.mean(); x.mean((-1, -2)); x.max(); x.min(); x.max(-1); x.min(1, keepdim=True)
x.amax(); x.amin((1, -1)); x.argmax(); x.argmin(-1); x.prod(); x.prod(-3); x.any(); x.any(-1); x.all((0, 1)); x.var()
x.var(False); x.std(-1, correction=0); torch.var_mean(x, (1, 2)); torch.std_mean(x); x.norm(); x.norm(1, -1)
x.norm(math.inf, (1, 2)); torch.linalg.vector_norm(x, 0); F.normalize(x); x.logsumexp(-1); x.nansum(); x.aminmax()
x.median(); x.count_nonzero(); x.permute(3, 1, 0, 2).sum(1); x[..., ::2].mean(-1); torch.max(x, x); torch.min(x, v)
x.max(s); torch.fmax(x, x); x.clamp(v, v); x.clamp(max=1); torch.where(x > 0, x, 0.0); x ** 2; x ** -0.5; x ** 2.5
2 ** x; x ** x; x.pow_(3); 1 - x; 1 / x; x // 2; x % v; x.div(2, rounding_mode="floor"); F.gelu(x, approximate="tanh")
F.glu(x, -1); F.logsigmoid(x); F.prelu(x, v[:4]); x.masked_fill(x > 0, -math.inf); x.masked_fill_(v > 0, s)
x.lerp(x, v); x.addcmul(x, v); x.round(decimals=2); x.nan_to_num(); F.rrelu(x); F.softplus(x); i + 1; i // 2; i.sum()
i.cumsum(0); i / 2; i.float(); i.byte() * 2; i.short() & 3; i << 1; F.one_hot(i, 9); i[None] @ i[:, None]; (x > 0).sum()
~(x > 0); (x > 0) & (v < 0); (x > 0).any(1); (m > 0).tril(); torch.cat([i, v]); (v > 0).cumsum(0); x[x > 0]
x.double().exp(); m.double() @ m.double().T; x.double().softmax(1); F.conv2d(x.double(), x.double())
x.to(torch.float8_e4m3fn); x.cfloat() * 1j; x.cfloat().abs(); x.cdouble().sum(1); m.cfloat() @ m.cfloat().mH
x.cfloat() ** 1j; torch.polar(x, x); x.fill_(1); x.fill_(s); x.zero_(); torch.zeros_like(x)
torch.full_like(x, math.nan); x.new_ones(()); x.new_full((3,), 2); torch.zeros(3, device=x.device)
torch.arange(5, device=x.device); torch.arange(1, 9, 0.5, device=x.device); x.copy_(v); x.copy_(s)
torch.scalar_tensor(1, device=x.device); torch.eye(3, device=x.device); torch.linspace(0, 1, 5, device=x.device)
torch.rand_like(x); x.cumsum(-1); x.cumsum_(0); x.cumsum(1, dtype=torch.float64); x.cumprod(1); x.softmax(-4)
x.half().softmax(1, dtype=torch.float32); torch.cat([x, x], -1); torch.cat([x]); torch.stack([x, x], -1)
torch.stack([v] * 300); torch.cat([s.expand(3), s.expand(2)]); F.pad(x, (-1, 2)); F.pad(x, (-1, -1))
F.pad(x, (1, 1, 1, 1), "circular"); F.pad(m, (1, 1), "reflect"); F.pad(x, (1,) * 6, "replicate")
x.roll((-1, 2), (-1, 0)); x.roll(-3); x.flip(-1, -2); x.flip(()); x.repeat(2, 1, 1, 1, 1); x.triu(-2); x.tril_()
x.rot90(); F.unfold(x, 3); F.fold(m[:4, :4], (3, 3), 2); F.pixel_shuffle(x[0], 2); x.repeat_interleave(2, 1)
x.diag_embed(); x[:, :, :, i]; x[i % 2, i % 4]; x[:, i % 4, :, i]; x.index_select(-1, i); v.gather(-1, i)
F.embedding(i[0], m.T); x.take(i); x.index_put_((i % 2,), s); v.scatter(0, i, v); v.scatter_add(-1, i, v)
v.index_add(0, i, v); F.embedding_bag(i[None], m.T); F.max_pool2d(x, 2); F.max_pool2d(x, [2], [])
F.max_pool2d(x, (3, 2), 1, 1, ceil_mode=True); F.max_pool2d(x[0], 2, dilation=2); F.avg_pool2d(x, 2, [])
F.avg_pool2d(x[0], 3, 2, 1); F.avg_pool1d(m, 2); F.max_pool1d(m, 2); F.max_pool3d(x, 2); F.avg_pool3d(x, [2])
torch.ops.aten.avg_pool2d(x, 2); torch.ops.aten.max_pool2d_with_indices(x, [2]); F.lp_pool2d(x, 2, 2)
F.adaptive_avg_pool1d(m, 3); F.adaptive_avg_pool2d(x, 20); F.adaptive_avg_pool2d(x[0], (None, 3))
F.adaptive_max_pool3d(x, 2); F.adaptive_avg_pool3d(x, 3); F.interpolate(x, 1); F.interpolate(x, 5, mode="area")
F.interpolate(x[0], 9, mode="linear"); F.interpolate(x, 3, mode="nearest-exact")
F.interpolate(x, 3, mode="bilinear", antialias=True); F.conv2d(x[0], x); F.conv1d(m, x[0]); F.conv3d(x, x[None])
F.conv2d(x, x[..., :2, :2], padding="same"); F.conv2d(x, x, stride=[2], padding=[1], dilation=[1])
F.conv_transpose2d(x[:, :2], x, groups=2); F.batch_norm(m, v, v); F.batch_norm(x, None, None, training=True)
F.instance_norm(x); F.layer_norm(v, (8,)); F.layer_norm(x, x.shape); F.rms_norm(x, (6, 8)); F.group_norm(m, 2)
F.group_norm(x, 1, v[:4]); F.local_response_norm(x, 2); F.layer_norm(e.T, (0,)); F.scaled_dot_product_attention(m, m, m)
F.scaled_dot_product_attention(x[0], x[0], x[0], m[:, :6] > 0)
F.scaled_dot_product_attention(x, x[:, :2], x[:, :2, :, :4], enable_gqa=True)
F.scaled_dot_product_attention(x, x, x, m[:, :6]); torch.addmm(s, m, m.T); torch.baddbmm(s, x[0], x[0].mT)
(m @ m.T).addmm_(m, m.T); x @ m.T; v.outer(v); torch.addbmm(s, x[0], x[0].mT); torch.einsum("abcd,cd->ab", x, m)
m[:, ::2] @ m[:, ::2].T; v.expand(8, 8) @ m.T; torch._addmm_activation(v, m.T, m, use_gelu=True)
torch.mm(m, m.T, out=m.new_empty(6, 6)); torch.add(x, 1, out=x); torch.sum(m, 0, out=v); torch.max(x, out=s)
torch.cat([v], out=v + 1); torch.max(m, 0, out=(v, i)); torch.max(v, v, out=v); torch.cumsum(v, 0, out=v)
torch.zeros(8, out=v); torch.arange(8, out=i); torch.index_select(v, 0, i, out=v + 1); torch.stack([s] * 8, out=v)
torch.softmax(v, 0, out=v); torch.mean(v, 0, out=s); x.sort(); x.topk(2); x.argsort(1); x.kthvalue(2)
F.grid_sample(x, x[..., :2], align_corners=False); torch.fft.rfft2(x); torch.fft.ifft(v); torch.cdist(m, m)
torch.linalg.inv(m @ m.T); torch.linalg.svd(m); i.unique(); x.nonzero(); torch.searchsorted(v, m); F.dropout(x)
F.cross_entropy(m.T, i % 6); F.mse_loss(x, x); torch._foreach_add([x, v], 1); torch.multinomial(m.abs(), 1); x.histc()
x.frexp()
"""
EXPRESSIONS = [call.strip() for line in CALLS.strip().splitlines() for call in line.split(";")]

# These run as a training step, in which every float tensor is a parameter. `b` is a 6x8 mask.
STEP_CALLS = """
s * s; s.softmax(0); s.log_softmax(-1); s.expand(4, 5) + 1; x.softmax(1); x.half().softmax(1, dtype=torch.float32)
e.sum() + s; e.T @ e; torch.cat([e, m]); torch.cat([e.softmax(1), m]); F.pad(e, (0, 0, 1, 1)); m[i[:0]].sum() + s
F.conv1d(m, x[0]); F.conv3d(x, x[None]); F.conv2d(x[0], x, v[:2]); F.conv2d(x, x[:, :2], groups=2)
F.conv2d(x, x.view(8, 1, 6, 8), groups=4); F.conv2d(x, x, stride=[9], padding=[1], dilation=[1])
F.conv2d(x, x[..., :2, :2], padding="same"); F.conv2d(x.detach(), x); F.conv2d(x, x.detach())
F.conv2d(x.detach(), x.detach(), v[:2]); F.conv2d(x[:0], x).sum() + s; F.conv2d(x.double(), x.double())
F.conv_transpose1d(x[0, :, :4], x[0], stride=3, output_padding=2); F.conv_transpose2d(x[:, :2], x, groups=2)
F.conv_transpose3d(x[:1], x[None]); F.batch_norm(x, None, None, training=True); F.batch_norm(m, None, None, v, v, True)
F.batch_norm(m, v.detach(), v.detach()); F.batch_norm(m.detach(), None, None, None, v, True); F.instance_norm(x)
F.layer_norm(v, (8,)); F.layer_norm(x, x.shape); F.layer_norm(m, (8,), None, v); F.layer_norm(m.detach(), (8,), v)
F.layer_norm(e, (8,), v).sum() + s; F.rms_norm(x, (6, 8)); F.rms_norm(x.detach(), (8,), v); F.group_norm(m, 2)
F.group_norm(x, 1, v[:4]); F.group_norm(x.detach(), 2, v[:4], v[:4]); F.max_pool1d(m, 2); F.max_pool2d(x, [2], [])
F.max_pool3d(x, 2); F.avg_pool2d(x[0], 3, 2, 1); F.avg_pool3d(x, [2]); F.adaptive_avg_pool2d(x, 20)
F.adaptive_max_pool3d(x, 2); F.interpolate(x, 1); F.interpolate(x[0], 9, mode="linear")
F.interpolate(x, (6, 8), mode="bicubic"); F.interpolate(x[None], 3, mode="trilinear"); F.pad(m, (1, 1), "reflect")
F.pad(x, (1,) * 6, "replicate"); F.pad(x, (-1, 2)); F.embedding(i, m.T); F.embedding(i[0], m.T, padding_idx=0)
F.embedding(i[:0], m.T).sum() + s; F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True)
F.scaled_dot_product_attention(x, x, x, m[:, :6]); F.scaled_dot_product_attention(x.detach(), x.detach(), x)
F.scaled_dot_product_attention(x, x, x, b[:, :6]); x[:, :, :, i]; x[i % 2, i % 4]; x.index_select(-1, i)
v.gather(-1, i); s.gather(0, i[0] * 0); m.index_put((b,), s); m.index_put((b[:, 0],), v, accumulate=True)
m.index_put((i[:0],), v); m[b]; v.scatter(0, i, v); v.scatter(0, i, 2.0); v.scatter_add(-1, i, v); v.index_add(0, i, v)
v * i.scatter(0, i, i); x.max(1).values; x.topk(2).values; F.cross_entropy(m.T, i % 6); F.nll_loss(v, i[0])
F.cross_entropy(m.T, i % 6, v[:6].detach(), reduction="none"); F.cross_entropy(x, x[:, 0].long()); F.mse_loss(x, x)
F.dropout(x); F.dropout(s); F.dropout2d(x); F.alpha_dropout(x, training=True); x * torch.rand_like(x)
v * torch.randn(8, device=v.device); v * torch.bernoulli(v.detach()); v * torch.empty_like(v).uniform_()
torch.normal(v.detach(), v.detach()) * v; F.glu(x); F.prelu(x, v[:4]); F.logsigmoid(x); F.gelu(x, approximate="tanh")
"""
STEP_EXPRESSIONS = [call.strip() for line in STEP_CALLS.strip().splitlines() for call in line.split(";")]
SHAPES = {"x": (2, 4, 6, 8), "m": (6, 8), "v": (8,), "s": (), "e": (0, 8)}

MODULES = {
    "lstm with projection": lambda: (nn.LSTM(8, 16, 2, proj_size=4, bidirectional=True), (5, 3, 8)),
    "unbatched lstm": lambda: (nn.LSTM(8, 16), (5, 8)),
    "unbatched gru without bias": lambda: (nn.GRU(8, 16, bias=False, batch_first=True), (5, 8)),
    "relu rnn": lambda: (nn.RNN(8, 16, nonlinearity="relu"), (1, 1, 8)),
    "lstm cell": lambda: (nn.LSTMCell(8, 16), (8,)),
    "gru cell": lambda: (nn.GRUCell(8, 16), (3, 8)),
    "unbatched linear": lambda: (nn.Linear(8, 1), (8,)),
    "unbatched encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16), (5, 8)),
    "bilinear": lambda: (Net(lambda m, x: m.layer(x, x), layer=nn.Bilinear(8, 8, 2)), (3, 8)),
    "huge convolution": lambda: (nn.Conv2d(512, 512, 7), (1024, 512, 1024, 1024)),
}


def operators(graph):
    return list(dict.fromkeys(node.op for node in graph.nodes))


def step_through(name, **options):
    """A step with a gradient for each of a case's layers, whether or not they have weights."""

    def body(m, x):
        results = tree_leaves(m.case(x * m.scale if x.is_floating_point() else x))
        return sum(result.float().sum() for result in results if result is not None)

    case, inputs = SCRIPT["build"](name)
    return tilewave.trace(Net(body, case=case, scale=nn.Parameter(torch.ones(()))), inputs, train=True, **options)


def rare_operators(seeds):
    forward = [irregular.sort, irregular.select, irregular.sample, irregular.weight_norm, irregular.experts]
    forward += [quantised.matmul, numerical.transform, numerical.linear_algebra, indexed.cache_write, indexed.row_write]
    trained = [irregular.resample, irregular.deformable, quantised.fake_quantisation, numerical.distances, indexed.ctc]
    for draw, seed in itertools.product(forward + trained, range(seeds)):
        setting = Setting("fp32", "nchw", train=draw in trained)
        yield from setting.ops(lambda draw=draw, seed=seed, setting=setting: draw(random.Random(seed), setting))
    for direction, names in ALGORITHMS.items():
        yield from (Convolution(2, 3, (9, 1), 4, (3, 1)).op(direction, name) for name in names)


@pytest.fixture(scope="module")
def ordinary(h200):
    """The columns of each kind, from common layers."""
    graphs = [tilewave.trace(*SCRIPT["build"](name)) for name in SCRIPT["CASES"]]
    graphs += [step_through(name, optimizer="sgd") for name in SCRIPT["CASES"]]
    examples = {op.kind: op for graph in graphs for op in operators(graph)} | {op.kind: op for op in rare_operators(2)}
    return {kind: list(feature_table([op], h200)) for kind, op in examples.items()}


@pytest.fixture
def faults(ordinary, h200, predictor):
    def find(graph):
        found = [] if graph.nodes else ["no operator"]
        for op in operators(graph):
            columns = feature_table([op], h200)
            if list(columns) != ordinary.get(op.kind, list(columns)):
                found.append(f"{op} has other columns")
            found += [f"{op}: {name} is {value}" for name, (value,) in columns.items() if not 0 <= value < np.inf]
        p = predictor.predict(graph)
        if not 0 < p.low_ms < p.ms < p.high_ms < math.inf or not all(layer.us > 0 for layer in p.layers):
            found.append(repr(p))
        return found

    return find


def test_the_common_layers_cover_every_kind(ordinary):
    assert set(ordinary) - {UNKNOWN} == set(KINDS) - {"fused"}  # Only the compiling pass makes those.


def test_rare_operators(faults):
    assert (
        faults(
            tilewave.Graph(
                tuple(Node(op, "", (0,) * len(op.inputs), (1,) * len(op.outputs)) for op in rare_operators(25))
            )
        )
        == []
    )


@pytest.mark.parametrize("name", SCRIPT["CASES"])
def test_common_layers(name, faults):
    for precision, layout in SCRIPT["SETTINGS"]:
        assert faults(tilewave.trace(*SCRIPT["build"](name), precision=precision, layout=layout)) == []


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_odd_calls(expression, faults):
    tensors = {name: torch.ones(shape) for name, shape in SHAPES.items()} | {"i": torch.arange(8)}
    model = Net(lambda _, given: (given["v"] + 1, eval(expression, {"torch": torch, "F": F, "math": math}, given)))
    assert faults(tilewave.trace(model, (tensors,))) == []


@pytest.mark.parametrize("name", MODULES)
def test_odd_modules(name, faults):
    assert faults(tilewave.trace(*MODULES[name]())) == []


@pytest.mark.parametrize("name", SCRIPT["CASES"])
def test_common_layers_in_training(name, faults):
    assert faults(step_through(name, precision="amp-bf16", layout="nhwc", optimizer="adamw")) == []


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("expression", STEP_EXPRESSIONS)
def test_odd_calls_in_training(expression, faults):
    def body(net, given):
        return eval(expression, {"torch": torch, "F": F}, given | {name: getattr(net, name) for name in SHAPES})

    model = Net(body, **{name: nn.Parameter(torch.ones(shape)) for name, shape in SHAPES.items()})
    given = {"i": torch.arange(8), "b": torch.ones(6, 8, dtype=torch.bool)}
    assert faults(tilewave.trace(model, (given,), train=True, optimizer="sgd")) == []


@pytest.mark.parametrize("name", MODULES)
def test_odd_modules_in_training(name, faults):
    assert faults(tilewave.trace(*MODULES[name](), train=True, optimizer="adamw")) == []
