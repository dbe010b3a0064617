"""Learning to imitate a heuristic whose rule is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewave import TilewaveError
from tilewave.collect.surveys.batches import survey_row
from tilewave.datasets.dataset import Dataset
from tilewave.datasets.schema import Run
from tilewave.features.table import feature_table
from tilewave.graph.arguments import Conv
from tilewave.graph.zoo.survey import batch_of
from tilewave.models.fit.heuristic_fit import fit_heuristic
from tilewave.models.measured.surveyed import HeuristicAnswers, answers_by_kind
from tilewave.models.operators.heuristic_tree import SUPPORT, HeuristicTree
from tilewave.models.store.packing import pack_arrays, unpack_arrays

KIND = "conv_filter_grad"
GRADIENT = batch_of(f"{KIND}/0")[0]


def rule(op):
    conv = Conv.of(op)
    if conv.depthwise:
        return "eng0"
    return f"eng65_k2={int(conv.input.shape[0] > 16)}_k28={3 if conv.channels_last else 8}"


def answers_in(gpu, *rows):
    return answers_by_kind([Dataset.from_rows([Run("a", "2026-01-01", gpu, {})], {"heuristic": list(rows)})], [KIND])


@pytest.fixture(scope="module")
def row():
    return survey_row(f"{KIND}/0", rule)


@pytest.fixture(scope="module")
def tree(row, h200):
    grown = fit_heuristic(answers_in(h200, row)[KIND], seed=0)
    return HeuristicTree(grown.features, grown.answers, unpack_arrays(pack_arrays(grown.arrays)))


def test_the_rule_carries_over_to_new_shapes(tree, h200):
    ops = batch_of(f"{KIND}/1")
    found = tree.with_answers(feature_table(ops, h200))
    assert tree.answers == ["cudnn_engine", "cudnn_knob_2", "cudnn_knob_28"]
    tags = [
        f"eng{engine - 1:.0f}" + (f"_k2={tile - 1:.0f}_k28={cluster - 1:.0f}" if tile else "")
        for engine, tile, cluster in zip(*(found[name] for name in tree.answers), strict=True)
    ]
    assert np.mean([tag == rule(op) for tag, op in zip(tags, ops, strict=True)]) > 0.99
    assert np.median(found[SUPPORT]) > 100


@settings(max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 2**25), st.integers(0, 400)), min_size=1, max_size=300))
def test_a_tree_gives_back_every_answer_that_it_grew_from(h200, pairs):
    """That holds for neighbouring floats, for more answers than classes, and for a tree that is a single leaf."""
    engine_of = {np.float32(k): engine for k, engine in pairs}
    depths, tags = np.array(list(engine_of)), np.array([f"eng{engine}" for engine in engine_of.values()], dtype=object)
    grown = fit_heuristic(HeuristicAnswers(["k"], depths[:, None], tags), seed=0)
    one = feature_table([GRADIENT], h200)
    columns = {name: np.repeat(column, len(depths)) for name, column in one.items()} | {"k": depths}
    assert (grown.with_answers(columns)["cudnn_engine"] - 1).tolist() == list(engine_of.values())


def test_other_kinds_are_left_out(h200):
    assert answers_in(h200, survey_row("conv_data_grad/0", rule)) == {}


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"choices": ["sm90_xmma"] * 9}, "'sm90_xmma' names no engine"), ({"seed": "pool/0"}, "no survey covers pool")],
)
def test_a_batch_that_cannot_be_read_is_reported(row, h200, change, reason):
    with pytest.raises(TilewaveError, match=f"of the survey cannot be read: {reason}"):
        answers_in(h200, row | change)
