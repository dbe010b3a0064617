"""Advice, with the bundled model. Its lines of PyTorch are run on the CPU."""

import contextlib
import copy
import json
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import tilewave
from tilewave import TilewaveError
from tilewave.graph.config import RunConfig
from tilewave.predictor.advice.batch_and_widths import advise_batch, advise_widths
from tilewave.predictor.advice.choice_code import Subject, code_for
from tilewave.predictor.advice.choices import CHOICES, with_choices
from tilewave.predictor.advice.fold_code import fold_code
from tilewave.predictor.advice.ranking import rank
from tilewave.predictor.advice.trials import Batching, Trials, is_uncertain

MY_NET = f"{Path(__file__).parents[3] / 'examples' / 'my_net.py'}:build"
PLAIN, STEP = RunConfig(mode="eager"), RunConfig(mode="eager", train=True, optimizer="adamw")
LARGE = (256, 64, 56, 56)
BY_NAME = {choice.name: choice for choice in CHOICES}


def convs(width=64):
    return nn.Sequential(nn.Conv2d(64, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 64, 3)).eval()


class NormFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(8), nn.ConvTranspose2d(64, 8, 3)

    def forward(self, x):
        return self.norm(self.conv(x))


class Awkward(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return y.view(len(y), -1) * y.sum().item()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 4), nn.Linear(4, 4)

    def forward(self, ids, extras, *, y):
        return self.linear(self.table(ids) + self.linear(extras[0]) + self.linear(y))[extras[1]]


def names(ranking):
    return [advice.choices[0].name for advice in ranking.ranked]


def considered(ranking):
    return {*names(ranking), *ranking.left_out}


def randomised(model):
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model.eval()


def run(lines, **names):
    """Run lines with autocast on the CPU. Streams and graphs need a GPU, so stand-ins check only their signatures."""
    autocast = torch.autocast
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda device, dtype: autocast({"cuda": "cpu"}[device], dtype))
        for name in ("Stream", "current_stream", "CUDAGraph"):
            patch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
        for name in ("stream", "graph"):
            patch.setattr(torch.cuda, name, contextlib.nullcontext)
        patch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # Inductor would take a minute.
        patch.setattr(torch.backends.cudnn, "benchmark", False)  # A line may set it.
        names["torch"] = torch
        exec("\n".join(lines), names)
    return names


@pytest.fixture(scope="module")
def ranking(predictor):
    return rank(Trials(predictor, randomised(convs()), LARGE), PLAIN)


def test_gains_are_those_of_predict_and_the_best_combines_them(predictor, ranking):
    assert considered(ranking) == set(BY_NAME) - {"tf32", "channels-first"}  # Convolutions use TF32 by default.
    speedups = [advice.speedup for advice in (ranking.best, *ranking.ranked)]
    assert speedups == sorted(speedups, reverse=True) and speedups[-1] > 1
    assert {"precision", "layout"} <= {choice.field for choice in ranking.best.choices}
    for advice in ranking.tried:
        assert advice.prediction.ms == pytest.approx(predictor.predict(convs(), LARGE, **advice.config.keywords()).ms)


def test_the_lines_keep_the_results_and_give_the_predicted_operators(ranking):
    original, x = randomised(convs()), torch.randn(2, 64, 6, 6)
    for advice in (ranking.best, *ranking.ranked):
        after = run(advice.code, model=copy.deepcopy(original), x=x)
        y = after["y"] if "y" in after else after["model"](after["x"])
        torch.testing.assert_close(y.float(), original(x), atol=0.03, rtol=0.03)
        config = advice.config
        amp = config.precision if "autocast" in "".join(advice.code) else None
        assert y.dtype == {"fp16": torch.half, "bf16": torch.bfloat16, "": torch.float}[(config.precision or "")[-4:]]
        found = tilewave.trace(after["model"], after["x"], precision=amp, compile=hasattr(after["model"], "_orig_mod"))
        expected = tilewave.trace(original, x, **config.keywords("mode", "cudnn_benchmark"))
        assert [node.op for node in found.nodes] == [node.op for node in expected.nodes]


def test_only_a_clear_gain_is_certain(predictor, ranking):
    trials = Trials(predictor, convs(), (4096, *LARGE[1:]))  # So long that the host hardly counts.
    assert not ranking.best.uncertain
    assert is_uncertain(trials.of(PLAIN), trials.of(with_choices(PLAIN, [BY_NAME["cuda-graph"]])))


def test_a_gain_too_small_to_print_is_left_out(predictor):
    model = torch.compile(nn.Sequential(*(convs() for _ in range(4))))
    found = rank(Trials(predictor, model, (32, 64, 56, 56)), PLAIN)  # The host sets the pace, whatever the GPU does.
    slight = [advice.name for advice in found.tried if len(advice.choices) == 1 and round(advice.speedup, 2) == 1]
    assert slight and all(name in found.left_out and name not in names(found) for name in slight)


def test_tf32_is_advised_for_matmuls(predictor):
    found = rank(Trials(predictor, nn.Linear(4096, 4096, device="meta"), (4096, 4096)), PLAIN)
    assert not considered(found) & {"channels-last", "fold-bn", "cudnn.benchmark"}
    before = torch.backends.cuda.matmul.allow_tf32
    try:
        run(found.ranked[names(found).index("tf32")].code)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def test_what_the_model_does_already_is_not_advised(predictor):
    model = convs().half().to(memory_format=torch.channels_last)
    assert considered(rank(Trials(predictor, model, LARGE), PLAIN)) == {
        "channels-first",
        "fold-bn",
        "cudnn.benchmark",
        "torch.compile",
        "cuda-graph",
    }


def test_what_the_card_lacks_is_left_out():
    found = rank(Trials(tilewave.Predictor("t4"), nn.Linear(4096, 4096, device="meta"), (4096, 4096)), PLAIN)
    assert all("no tensor cores" in found.left_out[name] for name in ("tf32", "bf16", "amp-bf16"))
    assert names(found)[0] == "fp16"


def test_what_cannot_run_or_be_captured_is_left_out(predictor):
    found = rank(Trials(predictor, Awkward(nn.Conv2d(64, 64, 3)), LARGE), PLAIN)
    assert "cannot run" in found.left_out["channels-last"] and "no CUDA graph" in found.left_out["cuda-graph"]
    fields = {choice.field for choice in found.best.choices}
    assert "precision" in fields and not fields & {"layout", "mode"}
    assert any(text.startswith("a plain call exchanges values") for text in found.warnings)


def test_training_keeps_float32_weights_and_its_graph_holds_the_whole_step(predictor):
    found = rank(Trials(predictor, convs(), (1, 64, 8, 8)), STEP)
    assert considered(found) == {
        "amp-bf16",
        "amp-fp16",
        "channels-last",
        "cudnn.benchmark",
        "torch.compile",
        "cuda-graph",
    }
    assert names(found)[0] == "cuda-graph" and not found.ranked[0].uncertain
    model = convs().train()
    with mock.patch.object(torch.optim, "AdamW") as adamw:  # The capturable form needs a GPU.
        run(found.best.code, model=model, x=torch.randn(2, 64, 6, 6), loss_fn=torch.mean)
    assert adamw.call_args.kwargs == {"capturable": True} and adamw.return_value.step.call_count == 2
    assert model[0].weight.grad.dtype == torch.float32


def test_only_float_inputs_are_cast_wherever_they_are():
    ids, extras, y = torch.tensor([1, 2]), [torch.randn(2, 4), torch.tensor([0])], torch.randn(2, 4)
    subject = Subject(Mixed(), ((ids, extras), {"y": y}), PLAIN, frozenset({"float32"}))
    lines = code_for(subject, [BY_NAME["bf16"], BY_NAME["cuda-graph"]])
    assert run(lines, model=subject.model, x1=ids, x2=extras, x3=y)["y"].dtype == torch.bfloat16


def test_3d_convolutions_get_their_own_memory_format_and_back():
    model, x = nn.Conv3d(4, 4, 3), torch.randn(1, 4, 5, 5, 5)
    lines = code_for(Subject(model, ((x,), {}), PLAIN, frozenset({"float32"})), [BY_NAME["channels-last"]])
    after = run(lines, model=model, x=x)
    assert all(tensor.stride(1) == 1 for tensor in (after["x"], after["model"].weight))
    lines = code_for(Subject(model, ((x,), {}), PLAIN, frozenset({"float32"})), [BY_NAME["channels-first"]])
    assert run(lines, model=model, x=after["x"])["x"].is_contiguous() and model.weight.is_contiguous()


def test_norms_that_are_declared_out_of_order_are_folded_by_name(predictor):
    model, x = randomised(NormFirst()), torch.randn(2, 64, 6, 6)
    expected = model(x)
    run(fold_code(model, Trials(predictor, model, x).traced(PLAIN)), model=model)
    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)
    assert [node.op.kind for node in tilewave.trace(model, x).nodes] == ["conv"]


def test_a_convolution_that_computes_its_weight_is_not_folded(predictor):
    class Standardised(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight - self.weight.mean(), None)

    model = nn.Sequential(Standardised(64, 8, 3), nn.BatchNorm2d(8))
    with pytest.raises(TilewaveError, match="cannot handle 0"):
        fold_code(model, Trials(predictor, model, LARGE).traced(PLAIN))


@pytest.mark.parametrize(("batch", "card_mib", "expected"), [(1, 14, 4), (1000, 14, 4), (4, 14, None)])
def test_the_batch_fits_the_card(predictor, batch, card_mib, expected):
    def shapes(sizes):
        return [(size, 64, 48, 48) for size in sizes]

    trials = Trials(predictor, convs(), shapes([batch])[0], Batching(batch, shapes))
    trials.card_mib = card_mib
    if expected is None:
        with pytest.raises(TilewaveError, match="no larger batch fits"):
            advise_batch(trials, PLAIN)
    else:
        found = advise_batch(trials, PLAIN)
        assert found.batch == run(found.code, dataset=range(9))["loader"].batch_size == expected


def test_an_odd_width_is_aligned(predictor):
    config = RunConfig("fp16", "nhwc", mode="eager")
    trials = Trials(predictor, convs(129), LARGE)
    found = advise_widths(trials, config, trials.of(config))
    [change] = found.changes
    assert (change.layers, change.faster.width % 8, found.uncertain) == (("0",), 0, False)
    assert found.gpu_ms == pytest.approx(
        predictor.predict(convs(change.faster.width), LARGE, **config.keywords("mode")).ms
    )


def test_the_command_prints_what_its_json_holds(cli):
    flags = "advise", MY_NET, "--precision", "fp16", "--layout", "nhwc"
    record, out = json.loads(cli(*flags, "--json").out), cli(*flags).out
    plain = json.loads(cli("predict", *flags[1:], "--json").out)
    assert record["baseline"]["ms"] == pytest.approx(plain["eager_ms"])
    assert (record["advice"][0]["name"], record["advice"][0]["ms"]) == ("cuda-graph", pytest.approx(plain["ms"]))
    assert record["batch_advice"]["speedup"] > 1 and record["width_advice"] is None
    for advice in (record["best"], *record["advice"], record["batch_advice"]):
        assert f"{advice['speedup']:.2f}x" in out and all(line in out for line in advice["code"].splitlines())
    assert all(f"{each['name']}: {each['reason']}" in out for each in record["left_out"])
