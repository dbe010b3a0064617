"""Predictions under torch.compile."""

import gc
import json
import random
from functools import partial

import pytest
import torch
from torch import nn

import tilewave
from tilewave import TilewaveError
from tilewave.graph.passes.pipeline import PASSES

SHAPE, OPTIONS = (32, 64, 56, 56), {"precision": "fp16"}


class Residual(nn.Module):
    def __init__(self, width, norm_first=False):
        super().__init__()
        layers = [nn.Conv2d(64, width, 3, padding=1), nn.BatchNorm2d(width), nn.SiLU(), nn.Conv2d(width, 64, 1)]
        self.body = (
            nn.Sequential(nn.BatchNorm2d(64), *layers) if norm_first else nn.Sequential(*layers, nn.BatchNorm2d(64))
        )

    def forward(self, x):
        return (x + self.body(x)).relu()


def network():
    return nn.Sequential(Residual(128), Residual(96))


def test_compiling_saves_time_and_each_kernel_names_its_modules(predictor):
    plain, fused = (predictor.predict(network(), SHAPE, compile=choice, **OPTIONS) for choice in (False, True))
    assert fused.low_ms < fused.ms < fused.high_ms < plain.low_ms and not fused.warnings
    assert sum(layer.us for layer in fused.layers) == pytest.approx(fused.ms * 1e3)
    assert ("0.body.0", "0.body.1", "0.body.2") in [layer.modules for layer in fused.layers]
    assert all(layer.module in layer.modules and layer.bound for layer in (*fused.layers, *plain.layers))


def test_the_garbage_collector_is_paused_while_a_module_is_compiled(predictor, monkeypatch):
    collecting, compile_graph = [], PASSES["compile"]
    monkeypatch.setitem(PASSES, "compile", lambda graph: collecting.append(gc.isenabled()) or compile_graph(graph))
    predictor.predict(network(), SHAPE, compile=True, **OPTIONS)
    assert collecting == [False] and gc.isenabled()


@pytest.mark.parametrize("options", [{}, {"train": True, "optimizer": "adamw"}, {"mode": "eager"}, {"fold_bn": True}])
def test_a_graph_is_compiled_before_or_after_it_is_handed_over(predictor, options):
    whole, mode = predictor.predict(network(), SHAPE, compile=True, **options), options.get("mode", "graph")
    plain, fused = (tilewave.trace(network(), SHAPE, compile=choice, **options) for choice in (False, True))
    assert predictor.predict(plain, compile=True, mode=mode) == predictor.predict(fused, mode=mode) == whole


@pytest.mark.parametrize("seed", range(8))
def test_a_block_list_gets_the_answer_of_its_module(predictor, seed):
    rng = random.Random(seed)
    choices = [partial(Residual, 128), partial(Residual, 96, True), partial(nn.ReLU), partial(nn.Conv2d, 64, 64, 1)]
    blocks = rng.choices([*choices, partial(nn.Identity), partial(nn.MaxPool2d, 3, 1, 1)], k=6)
    options = OPTIONS | {
        "compile": True,
        "layout": rng.choice(["nchw", "nhwc"]),
        "mode": rng.choice(["graph", "eager"]),
    }
    listed, built = (predictor.predict(m, SHAPE, **options) for m in (blocks, nn.Sequential(*(b() for b in blocks))))
    assert [layer.modules for layer in listed.layers] == [layer.modules for layer in built.layers]
    assert listed.ms == pytest.approx(built.ms, rel=0.01)
    assert listed.peak_mib == pytest.approx(built.peak_mib, rel=0.3)


def test_a_plain_call_adds_the_host(predictor):
    graph, call = (predictor.predict(network(), (1, 64, 8, 8), compile=True, mode=mode) for mode in ("graph", "eager"))
    assert call.ms > 3 * graph.ms


@pytest.mark.parametrize(
    ("gpu", "codes"), [("h100", []), ("a100", ["unmeasured_compiling", "untimed"]), ("a10", ["unmeasured_gpu"])]
)
def test_fused_kernels_follow_a_cards_bandwidth_and_an_unmeasured_card_says_so(predictor, gpu, codes):
    model, shape = nn.Sequential(nn.GELU(), nn.Tanh()), (2**28,)
    here, there = (own.predict(model, shape, compile=True) for own in (predictor, tilewave.Predictor(gpu)))
    bandwidths = [own.profile.gpu.memory_gb_per_s for own in (predictor, tilewave.Predictor(gpu))]
    assert there.ms / here.ms == pytest.approx(bandwidths[0] / bandwidths[1], rel=0.25)
    assert [notice.code for notice in there.notices if notice.code != "extrapolated"] == codes


def test_a_mode_is_no_value_for_compile(predictor):
    with pytest.raises(TilewaveError, match="compile must be True, False or None, got 'max-autotune'"):
        predictor.predict(network(), SHAPE, compile="max-autotune")


def test_the_command_has_the_flag(cli):
    record = json.loads(cli("predict", "resnet18", "--compile", "--json").out)
    assert record["compile"] is True
    assert ["bn1", "relu"] in [layer.get("modules") for layer in record["layers"]]


def compiled_in_place(model):
    model.compile()
    return model


@pytest.mark.parametrize(
    "wrap", [torch.compile, compiled_in_place, lambda model: torch.compile(nn.DataParallel(model))]
)
@pytest.mark.parametrize("train", [False, True])
def test_a_wrapped_model_is_compiled_without_being_asked(predictor, wrap, train):
    for asked, meant in ((None, True), (True, True), (False, False)):
        found = predictor.predict(wrap(network()), SHAPE, train=train, compile=asked)
        assert found == predictor.predict(network(), SHAPE, train=train, compile=meant)


def test_only_a_wrapped_submodule_is_fused(predictor):
    blocks = [partial(Residual, 128), partial(torch.compile, Residual(96))]
    for model in (blocks, nn.Sequential(*(make() for make in blocks))):
        layers = predictor.predict(model, SHAPE).layers
        assert {layer.module[0] for layer in layers if layer.op.kind == "fused"} == {"1"}
        assert {layer.module[0] for layer in layers if layer.op.kind == "batch_norm"} == {"0"}


@pytest.mark.parametrize(
    ("options", "fused", "code"),
    [
        ({"backend": "aot_eager"}, False, "compiled"),
        ({"mode": "max-autotune-no-cudagraphs"}, True, "compile_mode"),
        ({"mode": "reduce-overhead"}, True, "compile_mode"),
    ],
)
def test_another_backend_or_mode_warns(predictor, options, fused, code):
    found = predictor.predict(torch.compile(network(), **options), SHAPE)
    assert (found.ms, [notice.code for notice in found.notices]) == (
        predictor.predict(network(), SHAPE, compile=fused).ms,
        [code],
    )
