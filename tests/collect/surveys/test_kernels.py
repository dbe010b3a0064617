"""The survey, with a stand-in for the libraries."""

import functools
import itertools

import pytest
import torch

from tilewave.collect.surveys import batches
from tilewave.collect.surveys.kernels import call_on, kernels_text
from tilewave.datasets import store
from tilewave.datasets.schema import Run
from tilewave.datasets.writer import appending
from tilewave.graph.arguments import Conv
from tilewave.graph.pytorch.convert import DTYPES, tensors_in
from tilewave.graph.zoo.survey import BATCH_OPS, GRADIENT_KINDS, batch_of, checksum, survey_batch

SEED = 54  # Linear layers.


def width(op):
    return op.outputs[0].shape[1]


def launches(op):
    if width(op) < 32:
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
    if width(op) % 2:
        return [{"name": "memset", "launches": 1}, {"name": "void odd<1, 2>(int)", "launches": 7}]
    return [{"name": "even", "launches": 1}]


def survey_row(seed, launches):
    return batches.survey_row(str(seed), functools.partial(kernels_text, launches))


@pytest.fixture(scope="module")
def row():
    return survey_row(SEED, launches)


def test_a_row_names_its_batch(row):
    assert (row["seed"], row["checksum"]) == (str(SEED), checksum(survey_batch(SEED)))


def test_choices_are_listed_once_with_the_commonest_first_and_launches_capped_at_two(row):
    assert row["choices"] == ["1 even", "1 memset\n2 void odd<1, 2>(int)"]


def test_each_operator_gets_its_own_pick_and_a_failure_gets_none(row):
    assert row["picks"] == [None if width(op) < 32 else width(op) % 2 for op in survey_batch(SEED)]
    assert set(row["picks"]) == {None, 0, 1}


def test_a_call_that_launches_nothing_gets_no_pick():
    row = survey_row(SEED, lambda _: [])
    assert (row["choices"], row["picks"]) == ([], [None] * BATCH_OPS)


def test_a_mistake_in_the_code_does_not_pass_for_a_failed_operator():
    with pytest.raises(KeyError):
        survey_row(SEED, lambda _: [{"name": "uncounted"}])


def test_depthwise_gradients_are_left_out():
    seed = "conv_filter_grad/0"
    skipped = [pick is None for pick in survey_row(seed, lambda _: [{"name": "any", "launches": 1}])["picks"]]
    assert skipped == [Conv.of(op).depthwise for op in batch_of(seed)] and any(skipped)


@pytest.mark.parametrize("seed", ["1", "3", str(SEED), *(f"{kind}/0" for kind in GRADIENT_KINDS)])
def test_the_call_of_a_surveyed_operator_gives_its_result(seed):
    memory = {name: torch.zeros(10**5, dtype=DTYPES[name]) for name in ("float32", "float16", "bfloat16")}
    small = sorted(batch_of(seed), key=lambda op: max(tensor.span for tensor in (*op.inputs, *op.outputs)))[:10]
    for op in small:
        assert [tuple(result.shape) for result in tensors_in(call_on(memory, op)())] == [op.outputs[0].shape]


def test_the_kinds_of_gradient_take_turns():
    assert list(itertools.islice(batches.batch_seeds(2, ["a", "b"]), 3)) == ["a/2000000", "b/2000000", "a/2000001"]
    assert next(batches.batch_seeds(0)) == "0"


def test_a_row_survives_the_journal_and_only_its_picks_count(row, h200, tmp_path):
    with appending(tmp_path, Run("a", "2026-01-01", h200, {})) as writer:
        writer.add("survey", row)
        journalled = store.load(tmp_path)
    assert store.load(tmp_path) == journalled
    assert journalled.survey.to_pylist() == [row | {"run": "a"}]
    assert journalled.summary()["surveyed"] == BATCH_OPS - row["picks"].count(None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--device", "cpu"), "needs a CUDA GPU"),
        (("--minutes", 0), "the time budget must be above zero"),
        (("--train", "--heuristic", "h200"), "are different surveys"),
        (("--heuristic", "h2000"), "Did you mean 'h200'"),
    ],
)
def test_a_survey_that_cannot_run_is_refused_before_it_writes(cli, tmp_path, flags, message):
    status, out, err = cli("survey", tmp_path / "out", *flags)
    assert (status, out) == (1, "")
    assert err.strip().startswith("error: ") and message in err and "\n" not in err.strip()
    assert not list(tmp_path.iterdir())
