"""`tilewave train --only`, on products and activations whose times follow a known law."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from tilewave import TilewaveError
from tilewave.cli.main import app
from tilewave.datasets import store
from tilewave.datasets.dataset import Dataset
from tilewave.datasets.schema import Run
from tilewave.graph.op import Op, op_to_json
from tilewave.graph.tensor import TensorSpec
from tilewave.models.evaluation import results
from tilewave.models.measured import samples
from tilewave.models.measured.learned_kinds import checked_kinds
from tilewave.models.store import model_folder
from tilewave.models.training import train as training
from tilewave.models.training.refit import refit_kinds
from tilewave.models.training.settings import TrainingResources, TrainingSettings

SETTINGS = TrainingSettings(folds=2, trials=1, effort=0.01)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def activations(h200):
    def make(count=60, families=6):
        rows = []
        for index in range(count):
            x = TensorSpec.dense((1000 + 300 * index, 512), "float16")
            row = {
                "op": op_to_json(Op("relu.default", (x,), (x,))),
                "run": "relu",
                "family": f"family{index % families}",
            }
            rows.append(row | {"us": 2 + index / 5, "calls": 10, "workspace_bytes": 2**24})
        return Dataset.from_rows([Run("relu", "2026-01-02", h200, {"cudnn": "9"})], {"ops": rows})

    return make


@pytest.fixture(scope="module")
def trained(synthetic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    training.train([synthetic()], folder / "model", SETTINGS, TrainingResources(folder, 1, print))
    (folder / "model" / "compiled").mkdir()
    (folder / "model" / "compiled" / "notes.txt").write_text("kept")
    return folder / "model"


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "model")


@pytest.fixture
def refit(model, tmp_path):
    def run(datasets, *kinds):
        lines = []
        refit_kinds(datasets, kinds, model, SETTINGS, TrainingResources(tmp_path / "work", 1, lines.append))
        return lines

    return run


def test_a_new_kind_is_what_a_full_training_gives_and_the_rest_stays(synthetic, activations, model, refit, tmp_path):
    datasets, before, old, rows = [synthetic(), activations()], contents(model), manifest_of(model), results.load(model)
    refit(datasets, "elementwise")
    training.train(datasets[::-1], tmp_path / "full", SETTINGS, TrainingResources(tmp_path / "other", 1, print))
    new, full, after = manifest_of(model), manifest_of(tmp_path / "full"), contents(model)
    assert new["kinds"] == old["kinds"] | {"elementwise": full["kinds"]["elementwise"]}
    assert model_folder.load(model).kinds["elementwise"].workspace
    assert {name for name in before if after[name] != before[name]} == {"manifest.json", "held_out_operators.parquet"}
    assert new["training"]["runs"] == full["training"]["runs"] == new["training"]["refitted"]["elementwise"]["runs"]
    assert new["gpus"]["h200"]["facts"]["operators"] == 360
    found = results.load(model).operators
    assert found[found["kind"] == "matmul"].reset_index(drop=True).equals(rows.operators)
    assert new["gpus"]["h200"]["facts"]["operator_error"] == pytest.approx(results.mean_error(found), rel=0.01)
    refit(datasets, "elementwise")
    assert contents(model) == after


def test_a_kind_is_replaced_and_no_other_gets_features(synthetic, activations, model, refit, monkeypatch):
    seen, table, before = set(), samples.feature_table, set(contents(model))
    monkeypatch.setattr(samples, "feature_table", lambda ops, gpu: seen.add(ops[0].kind) or table(ops, gpu))
    lines = refit([synthetic(slowdown=2, run="slower"), activations()], "matmul")
    assert seen == {"matmul"} and any("lacks 1 of the model's runs" in line for line in lines)
    assert len(contents(model)) == len(before) and set(contents(model)) != before
    assert len(found := results.load(model).operators) == 300 and found["measured_us"].min() > 6


def test_what_cannot_be_fitted_is_refused_and_changes_nothing(synthetic, activations, model, refit):
    before = contents(model)
    for datasets, kind, message in [
        ([synthetic()], "matmull", "Did you mean 'matmul'"),
        ([synthetic()], "fused", "use --only-compiled"),
        ([synthetic(), activations(9)], "elementwise", "elementwise: the data has 9"),
        ([synthetic()], "matmul_backward", "matmul_backward: the data has 0"),
        ([synthetic("NVIDIA H100")], "matmul", "was not trained on"),
    ]:
        with pytest.raises(TilewaveError, match=message):
            refit(datasets, kind)
    assert contents(model) == before
    (model / "manifest.json").unlink()
    with pytest.raises(TilewaveError, match="holds no trained model"):
        refit([synthetic()], "matmul")


def test_every_bundled_kind_can_be_named():
    kinds = sorted(model_folder.load(model_folder.BUNDLED).kinds)
    assert checked_kinds(kinds) == kinds


def test_the_command_prints_each_kinds_error(synthetic, activations, model, tmp_path):
    store.add([synthetic(), activations(families=1)], tmp_path / "data")
    options = f"--out {model} --work {tmp_path} --only matmul,elementwise --folds 2 --trials 0 --effort 0.01 --jobs 1"
    result = CliRunner().invoke(app, ["train", str(tmp_path / "data"), *options.split()], catch_exceptions=False)
    unchecked, checked = result.stdout.splitlines()
    assert unchecked.startswith("elementwise: held-out error unknown")
    assert checked.startswith("matmul: held-out error ") and checked.endswith("% on h200 (300 operators)")
