"""Predictions of training steps, with the bundled model. Only relations are checked, not absolute times."""

import copy
import json
import math
from functools import partial

import optuna
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilewave
from tilewave import LatencyObjective, TilewaveError

IMAGES, ROWS = (64, 16, 64, 64), (8192, 1024)
PHASES = ("forward", "backward", "optimizer")
FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)), (4, 8)
"""


def blocks(width=64):
    stem = [partial(nn.Conv2d, 16, width, 3), partial(nn.BatchNorm2d, width), partial(nn.ReLU)]
    return [*stem, partial(nn.Conv2d, width, width, 3)]


def built(width=64):
    return nn.Sequential(*(make() for make in blocks(width)))


class Stack(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Linear(1024, 4096, device="meta"), nn.GELU(), nn.Linear(4096, 1024, device="meta"))
            for _ in range(4)
        )

    def forward(self, x):
        for stage in self.stages:
            x = checkpoint(stage, x, use_reentrant=False) if self.checkpointed else stage(x)
        return x


def figures(p):
    return p.low_ms, p.ms, p.high_ms, p.forward_ms, p.backward_ms, p.optimizer_ms, p.peak_mib


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    return f"{tmp_path / 'net.py'}:build"


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize("optimizer", [None, "sgd", "adamw"])
def test_the_phases_come_in_order_and_add_up(predictor, mode, optimizer):
    p = predictor.predict(built(), IMAGES, train=True, optimizer=optimizer, mode=mode)
    phases = [layer.phase for layer in p.layers]
    assert phases == sorted(phases, key=PHASES.index)
    assert p.forward_ms + p.backward_ms + p.optimizer_ms == pytest.approx(p.ms)
    assert 0 < p.low_ms < p.ms < p.high_ms < math.inf and min(layer.us for layer in p.layers) > 0
    assert p.forward_ms > 0 and p.backward_ms > 0 and (p.optimizer_ms > 0) == bool(optimizer)
    gradients = [(layer.module, layer.phase) for layer in p.layers if layer.op.kind == "conv_filter_grad"]
    assert gradients == [("3", "backward"), ("0", "backward")]


def test_inference_is_all_forward_and_cheaper_than_a_step(predictor):
    inference, step = (predictor.predict(Stack(), ROWS, train=train) for train in (False, True))
    assert (inference.forward_ms, inference.backward_ms, inference.optimizer_ms) == (pytest.approx(inference.ms), 0, 0)
    assert 2 < step.ms / inference.ms < 5 and step.backward_ms > step.forward_ms
    assert step.peak_mib > 2 * inference.peak_mib


def test_an_optimiser_adds_its_time_and_its_states(predictor):
    bare, sgd, adamw = (predictor.predict(Stack(), ROWS, train=True, optimizer=name) for name in (None, "sgd", "adamw"))
    weights_mib = sum(weight.nbytes for weight in Stack().parameters()) / 2**20
    assert 0 == bare.optimizer_ms < sgd.optimizer_ms < adamw.optimizer_ms and bare.ms < adamw.ms
    assert [(p.peak_mib - bare.peak_mib) / weights_mib for p in (sgd, adamw)] == pytest.approx([1, 2], rel=0.02)


def test_frozen_layers_save_backward_time_and_memory(predictor):
    model = Stack()
    whole = predictor.predict(model, ROWS, train=True, optimizer="adamw")
    model.stages[:3].requires_grad_(False)
    head = predictor.predict(model, ROWS, train=True, optimizer="adamw")
    assert head.forward_ms == pytest.approx(whole.forward_ms, rel=0.1)
    assert all(getattr(head, name) < getattr(whole, name) / 2 for name in ("backward_ms", "optimizer_ms", "peak_mib"))


def test_checkpointing_trades_backward_time_for_memory(predictor):
    plain, lean = (predictor.predict(Stack(checkpointed), ROWS, train=True) for checkpointed in (False, True))
    assert lean.forward_ms == pytest.approx(plain.forward_ms, rel=0.1)
    assert plain.backward_ms < lean.backward_ms < plain.backward_ms + plain.forward_ms
    assert lean.peak_mib < 0.7 * plain.peak_mib


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_every_form_of_a_model_gives_the_same_step(predictor, mode):
    options = {"precision": "amp-bf16", "layout": "nhwc", "train": True, "optimizer": "sgd", "mode": mode}
    expected, graph = predictor.predict(built(), IMAGES, **options), tilewave.trace(built(), IMAGES, **options)
    predictor.predict(blocks(), IMAGES, precision="amp-bf16", layout="nhwc", mode=mode)  # Its blocks are now cached.
    assert predictor.predict(blocks(), IMAGES, **options) == expected
    assert predictor.predict(built().eval().to("meta"), IMAGES, **options) == expected
    assert predictor.predict(graph, mode=mode) == predictor.predict(graph, mode=mode, train=True) == expected


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_steps_and_inference_in_one_list_equal_single_predictions(predictor, mode):
    graphs = [tilewave.trace(built(8 * n), IMAGES, train=bool(train)) for n, train in enumerate((1, 0, 0, 1, 1), 1)]
    graphs.insert(4, tilewave.Graph(()))
    together = predictor.predict_many(graphs, mode=mode)
    assert [p.backward_ms > 0 for p in together] == [True, False, False, True, False, True]
    for graph, found in zip(graphs, together, strict=True):
        assert figures(found) == pytest.approx(figures(predictor.predict(graph, mode=mode)), rel=1e-4)


def test_predict_many_takes_the_options_of_a_step(predictor):
    options = {"train": True, "optimizer": "adamw"}
    together = predictor.predict_many([blocks(8), built(24)], IMAGES, **options)
    for width, found in zip((8, 24), together, strict=True):
        assert figures(found) == pytest.approx(figures(predictor.predict(built(width), IMAGES, **options)), rel=1e-4)


@pytest.mark.parametrize(("rows", "least", "most"), [(1, 2, 50), (2**16, 1, 1.1)])
def test_a_small_plain_step_is_bound_by_the_host_and_a_large_one_is_not(predictor, rows, least, most):
    model = Stack() if rows > 1 else nn.Sequential(*(nn.Linear(1024, 1024, device="meta"), nn.ReLU()) * 4)
    graph, eager = (predictor.predict(model, (rows, 1024), train=True, mode=mode) for mode in ("graph", "eager"))
    assert least < eager.ms / graph.ms < most and eager.peak_mib == graph.peak_mib


def test_a_step_leaves_the_model_as_it_was(predictor):
    model = built(8).eval()
    weights = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        assert predictor.predict(model, IMAGES, train=True, optimizer="adamw").backward_ms > 0
    assert not any(module.training for module in model.modules()) and all(p.grad is None for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_model_from_before_training_guesses_the_gradients_and_says_so(tiny_model):
    old = tilewave.Predictor(tiny_model)
    inference, step = (old.predict(built(), IMAGES, train=train) for train in (False, True))
    assert {layer.basis for layer in step.layers if layer.op.is_gradient} == {"guessed"}
    assert any("no model for convolution_filter_grad" in warning for warning in step.warnings)
    assert step.ms > inference.ms and step.high_ms / step.low_ms > inference.high_ms / inference.low_ms
    assert old.predict(built(), IMAGES, train=True, mode="eager").ms > step.ms
    with pytest.raises(TilewaveError, match=r"^no model for"):
        old.predict(built(), IMAGES, train=True, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "sgd"}, "an optimizer needs a training step"),
        ({"train": True, "optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"train": True, "optimizer": torch.optim.SGD}, "sgd"),
        ({"train": True, "fold_bn": True}, "for inference only"),
        ({"train": True, "mode": "eagre"}, "Did you mean 'eager'"),
    ],
)
def test_options_that_do_not_go_together_are_refused_before_any_work(predictor, options, message):
    for call in (partial(predictor.predict, built()), partial(predictor.predict_many, [])):
        with pytest.raises(TilewaveError, match=message):
            call(IMAGES, **options)
    with pytest.raises(TilewaveError, match=message):
        LatencyObjective(predictor, IMAGES, **options)


@pytest.mark.parametrize(
    ("traced", "options", "message"),
    [
        (False, {"train": True}, "a Graph has its operators fixed"),
        (True, {"train": True, "optimizer": "sgd"}, "a Graph has its operators fixed"),
        (True, {"fold_bn": True}, "for inference only"),
    ],
)
def test_a_graph_stays_what_it_was_traced_as(predictor, traced, options, message):
    with pytest.raises(TilewaveError, match=message):
        predictor.predict(tilewave.trace(built(8), IMAGES, train=traced), **options)


@pytest.mark.parametrize("model", [nn.ReLU(), built(8).requires_grad_(False)])
def test_a_model_with_nothing_to_train_is_refused(predictor, model):
    with pytest.raises(TilewaveError, match="grad"):
        predictor.predict(model, IMAGES, train=True)


def test_a_search_can_hold_a_step_to_a_budget(predictor):
    options = {"train": True, "optimizer": "adamw"}
    small = predictor.predict(blocks(16), IMAGES, **options)
    latency, study = LatencyObjective(predictor, IMAGES, budget_ms=small.high_ms, **options), optuna.create_study()
    assert latency(study.ask(), blocks(16), prune=True) == small.ms
    with pytest.raises(optuna.TrialPruned):
        latency(study.ask(), blocks(512), prune=True)


def test_the_commands_agree_on_a_step(cli, net):
    step = net, "--train", "--optimizer", "sgd", "--gpu", "h200"
    record = json.loads(cli("predict", *step, "--json").out)
    title, _, phases, *_ = cli("predict", *step).out.splitlines()
    assert title.endswith("4x8, training step with sgd on h200")
    assert [part.split()[0] for part in phases.split(", ")] == list(PHASES)
    for phase in PHASES:
        layers_us = [layer["us"] for layer in record["layers"] if layer["phase"] == phase]
        assert record[f"{phase}_ms"] == pytest.approx(sum(layers_us) / 1e3)

    (ranked,) = json.loads(cli("compare", *step, "--json").out)["results"]
    measured = json.loads(cli("measure", *step, "--device", "cpu", "--json").out)
    assert [(found["train"], found["optimizer"]) for found in (record, ranked, measured)] == [(True, "sgd")] * 3
    assert [ranked["ms"], measured["predicted_ms"]] == pytest.approx([record["ms"]] * 2)
    assert measured["predicted_eager_ms"] == pytest.approx(record["eager_ms"])
    assert measured["measured_ms"] > 0 and measured["eager_ms"] > 0


@pytest.mark.parametrize("command", ["predict", "compare", "measure"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [("--optimizer sgd", "--train"), ("--train --optimizer adam", "'adamw'"), ("--train --fold-bn", "inference only")],
)
def test_the_commands_refuse_such_options_in_one_line(cli, command, flags, message):
    status, out, err = cli(command, "resnet18", *flags.split())
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err
