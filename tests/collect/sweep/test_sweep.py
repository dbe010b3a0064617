"""Sweeps are seeded, and the collector can run all that they draw."""

import contextlib
import itertools
import random

import pytest
import torch

from tilewave import TilewaveError
from tilewave.collect.layers import weighted
from tilewave.collect.layers.kinds import layer_draws
from tilewave.collect.layers.setting import Setting
from tilewave.collect.plan.cost import rough_us, touched_bytes
from tilewave.collect.runnable.operands import Operands
from tilewave.collect.sweep.feed import Planners
from tilewave.collect.sweep.jobs import Sweep
from tilewave.graph.kinds import GRADIENT, KINDS, UNKNOWN
from tilewave.graph.op import Op
from tilewave.graph.pytorch.convert import spec_of
from tilewave.graph.tensor import TensorSpec
from tilewave.graph.zoo.recipe import Recipe

SWEEP = Sweep(0, small=True)
OPERANDS = Operands(torch.device("cpu"))


@pytest.fixture(scope="module")
def jobs():
    return [SWEEP.job(index) for index in range(24)]


def test_seed_and_index_decide_a_job(jobs):
    random.seed(1)
    assert [Sweep(0, small=True).job(index) for index in (12, 10, 8)] == [jobs[12], jobs[10], jobs[8]]
    assert Sweep(1, small=True).job(8) != jobs[8]


def test_other_processes_draw_the_same_jobs_in_order(jobs):
    with contextlib.closing(Planners(SWEEP, 2)) as planners:
        for index in range(7, 10):
            planners.ask(index)
        drawn = filter(None, (planners.take() for _ in itertools.count()))
        assert list(itertools.islice(drawn, 3)) == list(enumerate(jobs))[7:10]


def test_every_operator_of_a_small_sweep_runs(jobs, check_runs):
    subjects = dict.fromkeys(item.subject for job in jobs for item in job)
    ops = [subject for subject in subjects if isinstance(subject, Op)]
    assert len(ops) > 150
    assert any(isinstance(subject, Recipe) for subject in subjects)
    for op in ops:
        check_runs(op)


def test_random_layers_run_and_cover_the_other_kinds(check_runs):
    kinds = set()
    for draw, seed in itertools.product(layer_draws(train=False), range(40)):
        setting, ops = Setting("fp32", ("nchw", "nhwc")[seed % 2]), []
        with contextlib.suppress(TilewaveError):  # Random sizes do not always fit together.
            ops = setting.ops(lambda draw=draw, seed=seed, setting=setting: draw(random.Random(seed), setting))
        for op in ops:
            on_cpu = op.base_name != "histc" or op.args[0].dtype == "float32"
            if on_cpu and op.kind != UNKNOWN and touched_bytes(op) < 4e6 and rough_us(op) < 150:
                check_runs(op)
                kinds.add(op.kind)
    elsewhere = {"conv", "optimizer", "random", "scatter", "grouped_matmul"}  # Or too large for a CPU.
    elsewhere |= {"cudnn_forward", "cudnn_backward_data", "cudnn_backward_filter", "fused", "ctc", "sample_backward"}
    assert kinds >= {kind for kind in KINDS if not kind.endswith(GRADIENT)} - elsewhere
    assert not any(kind.endswith(GRADIENT) for kind in kinds)


@pytest.mark.parametrize("draw", [weighted.random_conv, weighted.random_linear])
def test_a_layer_is_read_back_from_its_operator(draw):
    read = 0
    for seed in range(40):
        layer = draw(random.Random(seed))
        with contextlib.suppress(TilewaveError):
            (op,) = layer.ops(Setting("fp16", "nhwc"))
            assert weighted.layer_of(op) == layer
            read += 1
    assert read > 30


def test_operands_have_the_recorded_strides_and_do_not_overlap():
    spec = TensorSpec((3, 5), (1, 7), "float16", offset_bytes=6)
    a, b = OPERANDS.bind(Op("add.Tensor", (spec, spec, 1), (spec,))).args
    assert spec_of(a) == spec_of(b) == spec
    assert b.storage_offset() - a.storage_offset() >= spec.span


def test_operands_of_a_logarithm_are_positive():
    spec = TensorSpec.dense((1000,), "float32")
    assert OPERANDS.bind(Op("log.default", (spec,), (spec,)))().isfinite().all()
