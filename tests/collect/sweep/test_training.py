"""The collector can run and time all that the sweep of training steps draws."""

import contextlib
import itertools
import json
import random

import pytest
import torch
import torch.nn.functional as F

from tilewave import TilewaveError, trace
from tilewave.collect.gpu.timers import Timer
from tilewave.collect.layers import irregular
from tilewave.collect.layers.kinds import layer_draws
from tilewave.collect.layers.setting import Setting
from tilewave.collect.plan.cost import rough_us, touched_bytes
from tilewave.collect.runnable.operands import Operands
from tilewave.collect.sweep.training import TrainingSweep
from tilewave.collect.timing.bench import Bench
from tilewave.graph.kinds import GRADIENT, KINDS, UNKNOWN
from tilewave.graph.op import Op
from tilewave.graph.operators.optimizers import OPTIMIZERS, step_op
from tilewave.graph.zoo.faithful import is_faithful
from tilewave.graph.zoo.recipe import Recipe

CPU = torch.device("cpu")
OPERANDS = Operands(CPU)
STEP = Recipe("torchvision", "squeezenet1_1", 2, 32, "fp32", "nchw", train=True, optimizer="sgd")


def test_every_operator_of_a_small_sweep_runs(check_runs):
    jobs = [TrainingSweep(0, small=True).job(index) for index in (7, 56)]  # Random layers, and a network.
    assert TrainingSweep(0, small=True).job(56) == jobs[1]
    subjects = dict.fromkeys(item.subject for job in jobs for item in job)
    ops = [subject for subject in subjects if isinstance(subject, Op)]
    assert {"conv_data_grad", "conv_filter_grad", "matmul"} <= {op.kind for op in ops}
    assert {subject.train for subject in subjects if isinstance(subject, Recipe)} == {True}
    for op in ops:
        check_runs(op)


def test_random_layers_run_and_cover_the_other_kinds(check_runs):
    kinds = set()
    for draw, seed in itertools.product(layer_draws(train=True), range(14)):
        setting, ops = Setting("fp32", ("nchw", "nhwc")[seed % 2], train=True), []
        with contextlib.suppress(TilewaveError):  # Random sizes do not always fit together.
            ops = setting.ops(lambda draw=draw, seed=seed, setting=setting: draw(random.Random(seed), setting))
        for op in ops:
            if op.kind != UNKNOWN and touched_bytes(op) < 4e6 and rough_us(op) < 300:
                check_runs(op)
                kinds.add(op.kind)
    gradients = {kind for kind in KINDS if kind.endswith(GRADIENT) and not kind.startswith("conv")}
    assert kinds >= gradients | {"random", "scatter", "ctc", "sample_backward"}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer_keeps_the_states_that_the_tracer_counts(optimizer):
    call = OPERANDS.bind(step_op(optimizer, (6, 10), "float32"))
    call()
    states = [tensor for state in call.__self__.state.values() for tensor in state.values() if tensor.dim()]
    assert sum(tensor.numel() for tensor in states) == 16 * OPTIMIZERS[optimizer].states


@pytest.mark.parametrize("optimizer", [None, *OPTIMIZERS])
def test_a_training_recipe_round_trips(optimizer):
    recipe = STEP._replace(optimizer=optimizer)
    record = json.loads(recipe.to_json())
    assert (record["version"], Recipe.from_record(record)) == (2, recipe)


def test_an_inference_recipe_keeps_its_text():
    assert STEP._replace(train=False, optimizer=None).to_json() == (
        '{"version":1,"builder":"torchvision","name":"squeezenet1_1","batch":2,"size":32,"precision":"fp32",'
        '"layout":"nchw","arguments":{},"seed":0}'
    )


@pytest.mark.parametrize(
    ("change", "message"), [({"optimizer": "lion"}, "unknown optimizer"), ({"train": False}, "needs a training step")]
)
def test_a_damaged_training_recipe_is_refused(change, message):
    with pytest.raises(TilewaveError, match=message):
        Recipe.from_record(json.loads(STEP.to_json()) | change)


def test_a_training_step_is_measured():
    torch.manual_seed(0)
    bench = Bench(Timer(CPU))
    with torch.no_grad():
        prepared = bench.prepare(STEP)
        row, gradients = bench.time(prepared), prepared.call()
    assert min(row["graph_us"], row["eager_us"]) > 0
    assert sorted(gradient.numel() for gradient in gradients) == sorted(STEP.trace().nodes[-1].op.args[1])
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert all(weight.grad is None for weight in STEP.build()[0].parameters())


def test_a_step_that_adds_up_gradients_by_index_is_not_taken_for_the_real_network():
    class Table(torch.nn.Embedding):
        def forward(self, ids):
            return self.weight[ids]

    ids = torch.zeros(4, 8, dtype=torch.int64)
    cases = (Table(9, 3), True), (Table(9, 3), False), (torch.nn.Embedding(9, 3), True)
    assert [is_faithful(trace(model, ids, train=train)) for model, train in cases] == [False, True, True]


def test_antialiased_resizes_are_drawn_at_factors_of_at_most_four():
    setting = Setting("fp16", "nchw")
    ops = [op for seed in range(80) for op in drawn(irregular.sample, seed, setting) if op.base_name.endswith("_aa")]
    factors = [op.outputs[0].shape[-1] / op.inputs[0].shape[-1] for op in ops]
    assert len(factors) > 4 and all(1 / 4 <= factor <= 4 for factor in factors)


def drawn(draw, seed, setting):
    return setting.ops(lambda: draw(random.Random(seed), setting))


@pytest.mark.parametrize(
    ("precision", "shape", "size", "mode", "measured_us"),
    [  # On an H200.
        ("fp16", (248, 10, 2, 2), 77, "bilinear", 8_180_000),
        ("fp16", (32, 64, 28, 28), 184, "bicubic", 947_000),
        ("bf16", (8, 160, 14, 14), 56, "bilinear", 4122),
        ("fp32", (8, 320, 3, 3), 56, "bilinear", 2326),
    ],
)
def test_the_gradient_of_an_antialiased_resize_is_known_to_be_slow(precision, shape, size, mode, measured_us):
    setting = Setting(precision, "nchw", train=True)
    ops = setting.ops(lambda: F.interpolate(setting.tensor(*shape), size, mode=mode, antialias=True))
    [gradient] = [op for op in ops if op.kind == "sample_backward"]
    assert measured_us / 5 < rough_us(gradient) < measured_us * 5
