"""Advice, explanations, widths and tables of compiled networks. Each is held against `predict`."""

import json
from functools import partial
from pathlib import Path

import optuna
import pytest
import torch
from torch import nn

import tilewave
from tilewave.graph.config import RunConfig
from tilewave.graph.notice import Notice
from tilewave.graph.pytorch.trace import trace_call
from tilewave.graph.widths.network import ResizableNetwork
from tilewave.predictor.advice.ranking import rank
from tilewave.predictor.advice.trials import Trials
from tilewave.predictor.explain.explanation import explanation_of
from tilewave.predictor.explain.page.document import page
from tilewave.predictor.explain.staircases import staircases
from tilewave.predictor.explain.timeline import timeline
from tilewave.predictor.tables.as_csv import csv_grids
from tilewave.predictor.tables.entries import launch_ms
from tilewave.predictor.tables.grid import width_table

SHAPE, COMPILED = (64, 64, 56, 56), {"precision": "fp16", "compile": True}
BORROWED = "no compiled network was measured"
DNNMARK = Path(__file__).parents[1] / "released" / "inputs" / "net.dnnmark"
NETS = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(64, 96, 3), nn.BatchNorm2d(96), nn.SiLU(), nn.Conv2d(96, 64, 1)), (32, 64, 56, 56)

def wrapped():
    model, shape = build()
    return torch.compile(model), shape
"""


def unit(c_in, c_out, kernel=3):
    return nn.Sequential(nn.Conv2d(c_in, c_out, kernel, padding="same"), nn.BatchNorm2d(c_out), nn.SiLU())


def convs(first=128, second=96):
    return nn.Sequential(unit(64, first), unit(first, second), nn.Conv2d(second, 64, 1, bias=False))


def mlp(width=1027):
    return nn.Sequential(nn.Linear(1024, width), nn.GELU(), nn.Linear(width, 1024))


def partly_wrapped(*widths):
    model = convs(*widths)
    model[1] = torch.compile(model[1])
    return model


@pytest.fixture(scope="module")
def borrower(predictor):
    """A GPU that borrows its fused kernels: the H200, with a notice that says so."""
    borrower = tilewave.Predictor("h200")
    notice = Notice("unmeasured_compiling", BORROWED)
    borrower._engine.compiled = predictor._engine.compiled._replace(notices=(notice,))
    return borrower


@pytest.fixture
def nets(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    return tmp_path / "nets.py"


def test_compiling_is_ranked_and_combined(predictor):
    found = rank(Trials(predictor, convs(), (8, 64, 28, 28)), RunConfig("fp16", mode="eager"))
    assert {"torch.compile", "cuda-graph"} <= {choice.name for choice in found.best.choices}
    places = [next(i for i, line in enumerate(found.best.code) if word in line) for word in ("compile(", "CUDAGraph")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("make", "asked", "offered"),
    [
        (convs, True, False),
        (lambda: torch.compile(convs()), None, False),
        (lambda: torch.compile(convs()), False, True),
        (partly_wrapped, None, True),
    ],
)
def test_what_is_compiled_already_is_the_standing_state(predictor, make, asked, offered):
    model, config = make(), RunConfig("fp16", mode="eager", compile=asked)
    found = rank(Trials(predictor, model, SHAPE), config)
    tried = {advice.name: advice for advice in found.tried}
    assert ("torch.compile" in tried) == offered
    changed = tried["channels-last"]
    for own, ms in ((config, found.baseline.call.ms), (changed.config, changed.prediction.ms)):
        assert ms == pytest.approx(predictor.predict_with(own, model, SHAPE).ms)


@pytest.mark.parametrize(("shape", "bounds"), [(SHAPE, ["memory"]), ((1, 8, 2, 2), ["launch", "occupancy"])])
def test_compiling_is_the_remedy_for_memory_traffic_and_tiny_launches(predictor, shape, bounds):
    model = nn.Sequential(*(nn.Sequential(nn.BatchNorm2d(shape[1]), nn.SiLU()) for _ in range(4)))
    found = explanation_of(Trials(predictor, model, shape), RunConfig("fp16", "nhwc"))
    bottleneck, [remedy, *_] = found.findings[0]
    assert bottleneck.bound in bounds
    assert remedy.name == "torch.compile" and any("first call compiles" in text for text in remedy.caveats)
    assert remedy.prediction.ms == pytest.approx(predictor.predict(model, shape, layout="nhwc", **COMPILED).ms)


def test_time_that_moves_to_another_module_of_a_kernel_is_no_saving(predictor):
    model = nn.Sequential(*(unit(64, 64, 1) for _ in range(4)))
    found = explanation_of(Trials(predictor, model, SHAPE), RunConfig("fp16", "nhwc", compile=True))
    [(bottleneck, remedies)] = found.findings
    for remedy in remedies:
        saved_us = (found.prediction.ms - remedy.prediction.ms) * 1e3
        assert remedy.eased * bottleneck.us == pytest.approx(saved_us, rel=0.1)
    assert remedies and "torch.compile" not in [remedy.name for remedy in remedies]


@pytest.mark.parametrize("train", [False, True])
def test_the_page_and_the_timeline_name_what_a_kernel_covers(predictor, train):
    model = nn.Sequential(nn.Conv2d(64, 128, 3))
    model.add_module("<b>\x1b", nn.Sequential(nn.GELU(), nn.Tanh()))
    trials = Trials(predictor, model, SHAPE)
    found = explanation_of(trials, RunConfig(train=train, **COMPILED))
    [stair] = staircases(trials, found)
    assert stair.op in [layer.op for layer in found.prediction.layers]
    markup = page("title", found, [stair]).decode()
    assert "with 0, &lt;b&gt;\\x1b." in markup and "<b>\x1b" not in markup
    events = json.loads(timeline("title", found.prediction.layers, False))["traceEvents"]
    kernel = next(event for event in events if "gelu" in event["name"])
    assert "tanh" in kernel["name"] and kernel["args"]["modules"] == r"0, <b>\x1b.0, <b>\x1b.1"


def test_a_remedy_keeps_its_warnings_to_itself(borrower):
    trials = Trials(borrower, convs(), SHAPE)
    found = explanation_of(trials, RunConfig(train=True))
    remedies = [found.best, *(remedy for _, own in found.findings for remedy in own)]
    assert not found.warnings and found.best.config.compile
    for remedy in filter(lambda remedy: remedy.config, remedies):
        assert (BORROWED in " ".join(remedy.caveats)) == bool(remedy.config.compile)
        assert ("GradScaler" in " ".join(remedy.caveats)) == (remedy.config.precision == "amp-fp16")
    advised = rank(trials, RunConfig(train=True, mode="eager")).warnings
    labels = {text: label for label, _, text in (warning.partition(": ") for warning in advised)}
    assert "torch.compile" in labels.pop(BORROWED) and list(labels.values()) == ["amp-fp16"]
    own = explanation_of(trials, RunConfig("amp-fp16", train=True, compile=True)).warnings
    assert own[0] == BORROWED and own[1].startswith("training in fp16")


def test_widths_and_tables_carry_the_notice(borrower):
    assert BORROWED in tilewave.sweep_widths(borrower, mlp(), (64, 1024), "0", min_width=1024, **COMPILED).warnings
    assert BORROWED in tilewave.suggest_widths(borrower, convs(), SHAPE, **COMPILED).warnings
    with pytest.warns(UserWarning, match=BORROWED):
        tilewave.latency_tensor(borrower, [[partial(unit, 64, 64)]], SHAPE, **COMPILED)


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (partial(convs, second=96), SHAPE, COMPILED),
        (partial(convs, second=96), SHAPE, COMPILED | {"precision": "amp-fp16", "fold_bn": True}),
        (lambda width: partly_wrapped(width, 96), SHAPE, {"precision": "fp16"}),
        (mlp, (8192, 1024), COMPILED),
    ],
)
def test_suggestions_agree_with_the_rebuilt_model(predictor, make, shape, options):
    found = tilewave.suggest_widths(predictor, make(1027), shape, **options)
    first = found.suggestions[0]
    assert first.width == 1027 and found.ms == pytest.approx(predictor.predict(make(1027), shape, **options).ms)
    assert first.faster.ms == pytest.approx(predictor.predict(make(first.faster.width), shape, **options).ms)


@pytest.mark.parametrize(
    ("make", "shape", "layer", "precision"),
    [(convs, SHAPE, "0.0", "fp16"), (mlp, (8192, 1024), "0", "fp16"), (mlp, (8192, 1024), "0", "tf32")],
)
def test_a_sweep_sees_the_layer_as_it_runs_compiled(predictor, make, shape, layer, precision):
    options = {"precision": precision, "compile": True}
    swept = tilewave.sweep_widths(predictor, make(1027), shape, layer, min_width=1023, max_width=1025, **options)
    for point in swept.points:
        nodes = tilewave.trace(make(point.width), shape, **options).nodes
        [op] = [node.op for node in nodes if node.module == layer and node.op.traits.weighted]
        alone_us = predictor.operator_times([op])[op].us
        is_padded = op.outputs[0].shape[1] != point.width
        assert point.us > alone_us if is_padded else point.us == pytest.approx(alone_us)


@pytest.mark.parametrize("precision", ["fp16", "amp-fp16", "tf32"])
def test_a_table_holds_the_kernels_of_the_narrower_network(predictor, precision):
    def network(*widths):
        return ResizableNetwork.of(trace_call(convs(*widths), SHAPE, RunConfig(precision, compile=True)))

    full, narrow = network(256, 128), network(128, 96)
    table = width_table(predictor, predictor.predict(full.running), csv_grids(full, 32))
    for (layer, _), (expected, *_) in zip(table, csv_grids(narrow, 32), strict=True):
        op = layer.at(*expected.widths)
        resized = [op, *(own.at(expected.widths[1]) for own in layer.followers)]
        assert resized == [expected.op, *(own.op for own in expected.followers)]
        assert not layer.weight_copy or layer.weight_copy.for_layer(op) == expected.weight_copy.op
    assert table[0][0].followers and table[0][0].weight_copy


def test_a_layer_that_the_compiler_cannot_see_is_not_padded(predictor):
    model, shape = nn.TransformerEncoderLayer(256, 4, 1027, batch_first=True), (64, 128, 256)
    plain, compiled = (
        tilewave.sweep_widths(predictor, model, shape, "linear2", max_width=64, precision="fp16", compile=choice)
        for choice in (False, True)
    )
    assert plain == compiled


def test_compare_gives_the_notice_once(cli, nets, borrower, monkeypatch):
    monkeypatch.setattr("tilewave.predictor.predictor.Predictor", lambda *_: borrower)
    models = f"{nets}:build", f"{nets}:wrapped"
    assert cli("compare", *models, "--compile").err == f"warning: {BORROWED}\n"
    assert cli("compare", *models).err == f"warning: {BORROWED}\n"


def test_a_latency_tensor_adds_up_to_the_compiled_network(predictor):
    blocks = [partial(unit, 64, 64), partial(nn.Tanh), partial(nn.Identity), partial(unit, 64, 64, 1)]
    table = tilewave.latency_tensor(predictor, [[block] for block in blocks], SHAPE, **COMPILED)
    whole_ms = predictor.predict(blocks, SHAPE, **COMPILED).ms
    assert table.sum().item() + launch_ms(predictor) == pytest.approx(whole_ms, rel=1e-4)


def test_an_objective_takes_compile(predictor):
    ms = tilewave.LatencyObjective(predictor, SHAPE, **COMPILED)(optuna.create_study().ask(), convs())
    assert ms == predictor.predict(convs(), SHAPE, **COMPILED).ms


@pytest.mark.parametrize("command", ["compare", "widths", "explain", "advise", "table"])
def test_the_flag_and_the_wrapper_give_one_answer(cli, nets, command):
    def answer(factory, *flags):
        out = nets.with_suffix(".csv")
        found = cli(command, f"{nets}:{factory}", *flags, *(("--out", out) if command == "table" else ("--json",)))
        if command == "table":
            return out.read_text()
        record = json.loads(found.out)
        return {"compare": record.get("results", [0])[0], "advise": record.get("baseline")}.get(command, record)["ms"]

    assert answer("build", "--compile") == answer("wrapped") != answer("wrapped", "--no-compile")


def test_predict_says_that_it_takes_a_wrapped_model_as_compiled(cli, nets):
    assert "is predicted compiled" in cli("predict", f"{nets}:wrapped").out
    assert "is predicted compiled" not in cli("predict", f"{nets}:build").out


def test_compiling_is_refused_where_it_is_not_modelled(cli, nets, tmp_path):
    step = "--train", "--gpus", "2"
    assert "does not model a compiled step" in cli("predict", f"{nets}:build", "--compile", *step).err
    assert "does not model a compiled step" in cli("predict", f"{nets}:wrapped", *step).err
    assert cli("predict", f"{nets}:wrapped", "--no-compile", *step).status == 0
    assert "nothing to compile" in cli("predict", DNNMARK, "--compile").err
    assert cli("algorithms", f"{nets}:build", "--compile").status == 2
    plain, wrapped = (json.loads(cli("algorithms", f"{nets}:{name}", "--json").out) for name in ("build", "wrapped"))
    assert plain["convolutions"] == wrapped["convolutions"]
