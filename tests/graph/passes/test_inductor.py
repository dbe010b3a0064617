"""The compiling pass must launch the kernels that Inductor does."""

import json
import math
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewave
from tilewave.collect.sweep.recipes import draw_network, draw_step
from tilewave.datasets import store
from tilewave.graph.arguments import Attention, Conv, Fused
from tilewave.graph.passes.inductor.compile import compile_graph
from tilewave.graph.zoo.recipe import Recipe
from tilewave.models.measured.kernel_match import matches

IMAGES, TOKENS = (8, 128, 16, 16), (8, 64, 256)
MEASURED = Path(__file__).parents[3] / "datasets" / "measurements" / "compiled" / "h200"


class Body(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def conv(size=3, **options):
    return nn.Conv2d(128, 128, size, padding=size // 2, **options)


def compiled(model, shape=IMAGES, **options):
    return tilewave.trace(model, shape, compile=True, **options)


def launches(model, shape=IMAGES, **options):
    ops = [node.op for node in compiled(model, shape, **options).nodes]
    return ["+".join(Fused.of(op).operators) if op.kind == "fused" else op.base_name for op in ops]


def test_a_residual_block_is_one_kernel_after_its_convolution():
    block = Body(lambda m, x: m.act(m.norm(m.conv(x)) + x), conv=conv(), norm=nn.BatchNorm2d(128), act=nn.ReLU())
    assert launches(block, layout="nhwc") == ["convolution", "bias+batch_norm+add+relu"]
    graph = compiled(block, layout="nhwc")
    assert Conv.of(graph.nodes[0].op).bias is None
    assert graph.covers == (("conv",), ("conv", "norm", "", "act"))


def test_an_nchw_network_switches_to_channels_last_and_back():
    model = nn.Sequential(conv(bias=False), nn.ReLU(), conv(1, bias=False))
    assert launches(model) == ["clone", "clone", "convolution", "relu", "convolution", "clone"]  # 1x1 needs no copy.
    assert all(Conv.of(node.op).channels_last for node in compiled(model).nodes if node.op.kind == "conv")


@pytest.mark.parametrize(
    ("layer", "train"),
    [(conv(groups=8), False), (nn.Conv2d(128, 32, 3), True), (nn.Conv2d(128, 128, 3, groups=2), True)],
)
def test_some_convolutions_keep_nchw(layer, train):
    assert not any(
        Conv.of(node.op).channels_last for node in compiled(layer, train=train).nodes if node.op.kind == "conv"
    )


@pytest.mark.filterwarnings("ignore")
def test_nothing_fuses_across_a_read_by_the_host():
    def scaled(_, x):
        y = x.relu()
        return y.sigmoid() * y.amax(-1).sum().item()

    *before, after = launches(Body(scaled), TOKENS)
    assert before[0].startswith("relu+sigmoid") and before[-1].endswith("sum") and after == "mul"


def test_a_norm_takes_in_its_neighbours():
    model = Body(lambda m, x: F.gelu(m.norm(x + x.flip(0))), norm=nn.LayerNorm(256))
    (node,) = compiled(model, TOKENS).nodes
    assert (Fused.of(node.op).rows, Fused.of(node.op).row_length) == (8 * 64, 256)
    assert [tensor.shape for tensor in node.op.outputs] == [TOKENS]


def test_a_reduction_with_few_rows_is_split():
    first, second = (Fused.of(node.op) for node in compiled(Body(lambda _, x: x.sum()), (2**22,)).nodes)
    assert (first.rows * first.row_length, second.rows, second.row_length) == (2**22, 1, first.rows)


def test_an_argmax_is_never_split():
    (kernel,) = (Fused.of(node.op) for node in compiled(Body(lambda _, x: x.argmax(-1)), (4, 100_000)).nodes)
    assert (kernel.rows, kernel.row_length) == (4, 100_000)


@pytest.mark.parametrize(("precision", "expected"), [("fp32", ["mm", "bias+relu"]), ("fp16", ["addmm", "relu"])])
def test_a_bias_leaves_its_matmul_only_in_float32(precision, expected):
    assert launches(nn.Sequential(nn.Linear(256, 256), nn.ReLU()), TOKENS, precision=precision) == expected


def test_a_large_unaligned_matmul_is_padded():
    *pads, product = compiled(nn.Linear(1001, 1024, bias=False), (4096, 1001), precision="fp16").nodes
    assert (len(pads), [tensor.shape for tensor in product.op.inputs]) == (2, [(4096, 1008), (1008, 1024)])
    assert launches(nn.Linear(1001, 1024, bias=False), (8, 1001), precision="fp16") == ["mm"]


@pytest.mark.parametrize(
    ("tokens", "widths", "expected"),
    [
        (197, (384, 1152), ["addmm"]),
        (197, (352, 1152), ["clone", "addmm"]),  # Each sample ends with a gap, which no matrix can have.
        (197, (384, 1056), ["clone", "addmm"]),  # Each row of the result does, so it is filled with the bias first.
        (196, (352, 1024), ["addmm"]),
    ],
)
def test_gaps_in_long_strides_cost_a_matmul_a_copy(tokens, widths, expected):
    model = nn.Sequential(nn.LayerNorm(widths[0]), nn.Linear(*widths), nn.GELU())
    assert launches(model, (8, tokens, widths[0]), precision="bf16")[1:-1] == expected


def test_nothing_has_gaps_before_a_convolution(predictor):
    blocks = [partial(nn.LayerNorm, 352), partial(nn.Linear, 352, 1056), partial(nn.Conv1d, 197, 64, 1)]
    model, options = nn.Sequential(*(block() for block in blocks)), {"precision": "bf16", "compile": True}
    assert "clone" not in launches(model, (8, 197, 352), precision="bf16")
    as_module, as_blocks = (predictor.predict(form, (8, 197, 352), **options).ms for form in (model, blocks))
    assert as_blocks == pytest.approx(as_module)


@pytest.mark.parametrize(("size", "row_length"), [(3, 1), (5, 25), (9, 81)])
def test_a_large_max_pool_is_a_reduction(size, row_length):
    (node,) = compiled(nn.Sequential(nn.MaxPool2d(size, 1, size // 2), nn.ReLU())).nodes
    assert (Fused.of(node.op).rows, Fused.of(node.op).row_length) == (math.prod(IMAGES), row_length)


def test_pools_of_one_tensor_share_a_kernel():
    model = Body(lambda _, x: (F.max_pool2d(x, 3, 1, 1), F.avg_pool2d(x, 3, 1, 1), F.avg_pool2d(x, 2)))
    assert launches(model) == ["max_pool2d_with_indices+avg_pool2d", "avg_pool2d"]


def test_all_layers_share_one_conversion_of_a_boolean_mask():
    def attend_twice(_, x):
        mask, heads = x[:, None, :, :64] > 0, x.view(8, 4, 64, 64)
        for _ in range(2):
            heads = F.scaled_dot_product_attention(heads, heads, heads, mask)
        return heads

    graph = compiled(Body(attend_twice), TOKENS, precision="bf16")
    assert [node.op.kind for node in graph.nodes] == ["fused", "attention", "attention"]
    assert {Attention.of(node.op).attn_mask.dtype for node in graph.nodes[1:]} == {"bfloat16"}


def test_scans_and_grid_samples_fuse_with_their_neighbours():
    assert launches(Body(lambda _, x: x.relu().cumsum(-1) * 2), TOKENS) == ["relu+cumsum+mul"]
    warp = Body(lambda _, x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False).relu())
    assert launches(warp) == ["grid_sampler+relu"]


def test_a_write_into_a_cache_loops_over_the_new_values():
    model = Body(lambda m, x: m.cache.index_copy_(1, m.places, x.relu()).sum(-1))
    model.register_buffer("cache", torch.empty(8, 4096, 256))
    model.register_buffer("places", torch.arange(64))
    write, total = compiled(model, TOKENS).nodes
    assert Fused.of(write.op).operators == ("relu", "index_copy") and Fused.of(write.op).rows == math.prod(TOKENS)
    assert write.writes[0] in total.reads


@pytest.mark.parametrize(("precision", "last"), [("fp16", "index_select+atomic_add"), ("bf16", "index_add")])
def test_messages_are_gathered_and_added_up_in_one_kernel(precision, last):
    model = Body(lambda m, x: torch.zeros_like(x).index_add(1, m.edges, x.index_select(1, m.edges)))
    model.register_buffer("edges", torch.arange(4096) % 64)
    assert launches(model, TOKENS, precision=precision)[-1] == last


def test_a_sequence_with_a_recurrent_layer_is_not_compiled():
    front = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Tanh())
    in_a_loop, apart = nn.Sequential(front, nn.GRU(256, 8)), Body(lambda m, x: m.rnn(m.front(x)), front=front)
    apart.rnn = in_a_loop[1]
    assert launches(in_a_loop, TOKENS)[:3] == ["addmm", "relu", "tanh"]
    assert launches(apart, TOKENS)[:2] == ["mm", "bias+relu+tanh"]


def test_many_parts_are_stored_straight_into_their_concatenation():
    model = Body(lambda m, x: torch.cat([layer(x).relu() for layer in m.layers], 1), layers=nn.ModuleList())
    model.layers.extend(conv(1, bias=False) for _ in range(9))
    assert sorted(launches(model, layout="nhwc")) == ["convolution"] * 9 + ["relu"] * 9


def test_constants_and_unused_results_cost_nothing():
    model = Body(lambda m, x: (m.unused(x), x * torch.arange(16, device=x.device).exp())[1], unused=conv())
    assert launches(model, layout="nhwc") == ["arange+exp+mul"]


@pytest.mark.parametrize(
    ("scores", "precision", "fused"),
    [
        (lambda q, k: q @ k.mT / 8, "fp16", True),
        (lambda q, k: q @ k.mT * 0.125, "tf32", True),
        (lambda q, k: q @ k.mT / 8, "fp32", False),
        (lambda q, k: (q / 8) @ k.mT, "fp16", False),
    ],
)
def test_written_out_attention_is_fused_where_a_pattern_matches(scores, precision, fused):
    model = Body(lambda _, x: scores(x, x.sin()).softmax(-1) @ x.cos())
    found = launches(model, (4, 8, 128, 64), precision=precision)
    assert (found.count("scaled_dot_product_attention"), found.count("bmm")) == ((1, 0) if fused else (0, 2))


def test_an_encoder_layer_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
    assert [node.op for node in compiled(layer, TOKENS).nodes] == [
        node.op for node in tilewave.trace(layer, TOKENS).nodes
    ]


def test_a_step_fuses_each_pass_apart_and_leaves_the_loss_and_the_optimizer():
    graph = compiled(
        nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 8)), TOKENS, train=True, optimizer="sgd"
    )
    by_phase = {phase: [] for phase in ("forward", "backward", "optimizer")}
    for index, node in enumerate(graph.nodes):
        by_phase[graph.phase_of(index)] += (
            Fused.of(node.op).operators if node.op.kind == "fused" else [node.op.base_name]
        )
    assert by_phase["forward"] == ["mm", "bias", "gelu", "addmm", "mean"]
    assert {"bias", "gelu_backward"} <= set(by_phase["backward"])  # The sum is worked out again, not saved.
    assert by_phase["optimizer"] == ["sgd_step"]


def test_only_the_named_modules_are_compiled():
    pairs = [nn.Sequential(nn.SiLU(), nn.Tanh()) for _ in range(3)]
    graph = compile_graph(tilewave.trace(nn.Sequential(*pairs), TOKENS), ["0", "1"])
    assert graph.covers == (("0.0", "0.1"), ("1.0", "1.1"), ("2.0",), ("2.1",))
    assert compile_graph(graph) is graph


@pytest.mark.parametrize("seed", range(24))
def test_any_network_keeps_its_convolutions_and_reads_only_what_exists(seed):
    rng = random.Random(seed)
    draw = draw_step if seed % 3 == 0 else draw_network
    recipe = next(
        item.subject for item in iter(lambda: draw(rng, small=True), None) if item.subject.builder == "generated"
    )
    plain = recipe.trace()
    graph = compile_graph(plain)

    def filters(graph):
        return sorted(
            (node.op.kind, Conv.of(node.op).weight.shape) for node in graph.nodes if node.op.traits.view is Conv
        )

    assert filters(graph) == filters(plain)
    known = {buffer for node in plain.nodes for buffer in node.reads}
    for node in graph.nodes:
        assert known.issuperset(node.reads) and len(node.reads) == len(node.op.inputs)
        known.update(node.writes)
    assert len(graph.covers) == len(graph.memory.live_bytes) == len(graph.host) - 1 == len(graph.nodes)


@pytest.mark.parametrize("family", ["pruned_resnet", "inverted_residual", "vit_space", "text_decoder", "vae_decoder"])
def test_the_kernels_are_those_that_a_gpu_ran(family):
    rows = [row for row in store.load(MEASURED).compiled.to_pylist() if row["family"] == family]
    row = next(row for row in rows if not json.loads(row["recipe"]).get("train"))
    parts = matches(compile_graph(Recipe.from_record(json.loads(row["recipe"])).trace()), row["kernels"])
    assert sum(part.us for part in parts) > 0.9 * sum(kernel["us"] for kernel in row["kernels"])
