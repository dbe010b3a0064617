"""Learning the choice of kernel from a survey of a library whose rule is known."""

import dataclasses
import functools

import numpy as np
import pytest

from tilewave import TilewaveError
from tilewave.collect.surveys import batches
from tilewave.collect.surveys.kernels import kernels_text
from tilewave.datasets.dataset import Dataset
from tilewave.datasets.schema import Run
from tilewave.features.table import feature_table
from tilewave.graph.zoo.survey import linear_op, survey_batch
from tilewave.models.fit import kind_fit, net_fit
from tilewave.models.measured.parallel import with_one_thread
from tilewave.models.measured.surveyed import picks_by_kind
from tilewave.models.operators.kind_model import Blend, Chooser

LINEAR_SEED, UNSEEN_SEED, CONV_SEED = 54, 81, 1  # The first two are linear layers in TF32.


def wide(ops):
    return np.array([op.outputs[0].shape[1] >= 512 for op in ops])


def launches(op):
    """Unlike the timed rows, where it goes by the width's parity, the choice goes by its size."""
    if op.outputs[0].shape[1] < 16:
        raise RuntimeError("not supported")
    return [{"name": "gemm_128x128" if wide([op])[0] else "gemm_64x64", "launches": 1}]


def survey_row(seed, launches):
    return batches.survey_row(str(seed), functools.partial(kernels_text, launches))


@pytest.fixture(scope="module")
def row():
    return survey_row(LINEAR_SEED, launches)


@pytest.fixture(scope="module")
def read(h200, samples):
    def read(*rows):
        dataset = Dataset.from_rows([Run("a", "2026-01-01", h200, {})], {"survey": list(rows)})
        return picks_by_kind([dataset], {"matmul": samples.kernels})

    return read


@pytest.fixture(scope="module")
def model(read, row, samples, h200):
    arguments = read(row)["matmul"], samples.kernels, h200
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(net_fit, "chooser_config", lambda _: net_fit.NetConfig(24, 1, 128, 1, 2e-2, 0.05, ramps=8))
        chooser = with_one_thread(net_fit.fit_chooser, *arguments, seed=0, effort=0.1)
    arguments = samples, kind_fit.default_parameters(len(samples))
    return dataclasses.replace(with_one_thread(kind_fit.fit_kind, *arguments, seed=0, effort=0.03), chooser=chooser)


def test_picks_pair_each_answered_operator_with_its_class(read, row, samples, h200):
    picks = read(row)["matmul"]
    widths = [op.outputs[0].shape[1] for op in survey_batch(LINEAR_SEED)]
    answered = [n for n in widths if n >= 16]
    assert len(answered) < len(widths)
    assert picks.values[:, picks.features.index("n")].tolist() == answered
    assert [samples.kernels[index].tile_m for index in picks.kernel] == [128 if n >= 512 else 64 for n in answered]
    assert picks.sm_count.tolist() == [h200.sm_count] * len(answered)


def test_batches_of_other_kinds_or_without_a_pick_are_left_out(read):
    assert read(survey_row(CONV_SEED, launches), survey_row(LINEAR_SEED, lambda _: [])) == {}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda row: {"checksum": row["checksum"] ^ 1}, "its seed gives other shapes here"),
        (lambda row: {"picks": row["picks"][:-1]}, ""),
        (lambda row: {"choices": row["choices"][:1]}, ""),
        (lambda row: {"choices": None}, ""),
        (lambda row: {"seed": "first"}, ""),
    ],
)
def test_a_batch_that_does_not_match_its_seed_is_reported(read, row, change, reason):
    broken = row | change(row)
    with pytest.raises(TilewaveError, match=f"batch {broken['seed']} of the survey cannot be read: {reason}"):
        read(broken)


def test_the_surveyed_rule_carries_over_to_new_shapes(model, h200):
    ops = survey_batch(UNSEEN_SEED)
    columns = feature_table(ops, h200)

    def agreement(blend):
        picked = dataclasses.replace(model, blend=blend).predict(columns, h200).kernel
        return np.mean(np.array([kernel.tile_m == 128 for kernel in model.kernels])[picked] == wide(ops))

    assert agreement(Blend()) > 0.95
    assert agreement(Blend(own_choice=1, surveyed_choice=0)) < 0.8


def test_what_never_varied_in_the_survey_is_a_limit_and_no_input(model):
    assert {"item_bytes": 4, "tf32": 1, "batched": 0}.items() <= model.chooser.limits.items()
    assert "n" in model.chooser.features and not model.chooser.limits.keys() & set(model.chooser.features)


def test_beyond_its_limits_the_chooser_has_no_say(model, h200):
    ops = [linear_op(640, 640, 2049, dtype, True)._replace(tf32=dtype == "float32") for dtype in ("float32", "float16")]
    columns = feature_table(ops, h200)
    surveyed, alone = (m.predict(columns, h200).us for m in (model, dataclasses.replace(model, chooser=None)))
    assert model.chooser.covers(columns).tolist() == [True, False]
    assert (surveyed == alone).tolist() == [False, True]


def test_a_chooser_covers_the_rows_that_meet_all_of_its_limits():
    columns = {"m": np.ones(4), "share": np.array([0.1, 0.1, 0.2, 0.2]), "bias": np.array([0.0, 1.0, 0.0, 1.0])}
    limits = {"share": float(np.float32(0.1)), "bias": 1.0}
    assert Chooser([], limits, {}).covers(columns).tolist() == [False, True, False, False]
    assert Chooser([], {}, {}).covers(columns).tolist() == [True] * 4
