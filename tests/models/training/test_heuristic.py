"""Training with a heuristic's answers, on gradients whose time hangs on a choice that their sizes barely show."""

import json

import numpy as np
import pytest

from tilewave.collect.surveys.batches import survey_row
from tilewave.datasets.dataset import Dataset
from tilewave.datasets.schema import Run
from tilewave.features.table import feature_table
from tilewave.graph.arguments import Conv
from tilewave.graph.op import op_to_json
from tilewave.graph.zoo.survey import batch_of
from tilewave.models.store import model_folder
from tilewave.models.training import heuristic, train
from tilewave.models.training.settings import TrainingResources, TrainingSettings

KIND = "conv_data_grad"
SETTINGS = TrainingSettings(folds=2, trials=0, effort=0.03)


def is_slow(op):
    conv = Conv.of(op)
    return conv.input.shape[1] // conv.groups % 64 >= 24


def times_us(ops, gpu):
    return feature_table(ops, gpu)["estimate_us"] * [8 if is_slow(op) else 2 for op in ops]


@pytest.fixture(scope="module")
def datasets(h200):
    ops = batch_of(f"{KIND}/9")[:300]
    timed = [
        {"op": op_to_json(op), "run": "timed", "family": f"family{index % 4}", "us": us, "calls": 100}
        for index, (op, us) in enumerate(zip(ops, times_us(ops, h200), strict=True))
    ]
    answers = [survey_row(f"{KIND}/0", lambda op: f"eng{int(is_slow(op))}") | {"run": "asked"}]
    return (
        Dataset.from_rows([Run("timed", "2026-01-01", h200, {"cudnn": "9", "driver": "580"})], {"ops": timed}),
        Dataset.from_rows(
            [Run("asked", "2026-01-02", h200, {"cudnn": "9"}, {"heuristic": True})], {"heuristic": answers}
        ),
    )


@pytest.fixture(scope="module")
def folder(datasets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heuristic")
    for name, sources in (("with", datasets), ("without", datasets[:1])):
        train.train(sources, folder / name, SETTINGS, TrainingResources(folder / "work", 1, print))
    return folder


def test_the_answers_improve_the_times_of_new_shapes(folder, h200):
    ops = batch_of(f"{KIND}/10")
    found = (model_folder.load(folder / name).kinds[KIND] for name in ("with", "without"))
    taught, plain = (np.abs(np.log(m.predict(feature_table(ops, h200), h200).us / times_us(ops, h200))) for m in found)
    assert taught.mean() < plain.mean() / 2


def test_only_a_model_with_a_tree_needs_the_newest_format(folder):
    formats = [json.loads((folder / name / "manifest.json").read_bytes())["format"] for name in ("with", "without")]
    assert formats == [6, 3]


def test_the_model_names_the_software_that_timed_it(folder):
    assert model_folder.load(folder / "with").validations["h200"].software["driver"] == "580"


def test_a_run_that_resumes_keeps_its_tree(datasets, folder, monkeypatch):
    monkeypatch.delattr(heuristic, "fit_heuristic")
    fitting, _ = train.operator_training(
        train.one_for_each_gpu(datasets), SETTINGS, TrainingResources(folder / "work", 1, print)
    )
    assert "cudnn_engine" in fitting.samples[KIND].columns


def test_fewer_answers_than_timings_are_left_unused(datasets, tmp_path):
    assert heuristic.heuristic_trees(datasets, {KIND: 2000}, 0, TrainingResources(tmp_path, 1, print)) == {}
