"""Collect, train, evaluate, predict, measure and plan, for real, on the CPU."""

import json
import subprocess
import sys

import pytest
from torch import nn

import tilewave
from tilewave.collect.plan.items import Item, read_plan, write_plan
from tilewave.datasets import store
from tilewave.graph.zoo.recipe import Recipe

FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 48)), (24, 96)
"""


def layers(widths):
    for width in widths:
        for batch in (4, 16, 64):
            graph = tilewave.trace(nn.Sequential(nn.Linear(width, width), nn.ReLU()), (batch, width))
            yield from (Item(node.op, f"family{width % 3}") for node in graph.nodes)


MEASURED = list(layers(range(32, 200, 20)))
NETWORKS = [Item(Recipe("torchvision", "squeezenet1_1", batch, 32, "fp32", "nchw"), "squeezenet") for batch in (1, 2)]
TRAIN = ["train", "data", "--out", "model", "--folds", "2", "--trials", "1", "--effort", "0.1", "--jobs", "1"]


def command(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", "tilewave", *arguments], cwd=folder, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "net.py").write_text(FACTORY)
    write_plan(MEASURED + NETWORKS, folder / "plan.jsonl")
    command(folder, "collect", "data", "--plan", "plan.jsonl", "--device", "cpu", "--workers", "1")
    return folder, command(folder, *TRAIN)


@pytest.fixture(autouse=True)
def folder(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    return trained[0]


def test_collect_measures_the_whole_plan():
    dataset = store.load("data")
    assert (dataset.ops.num_rows, dataset.networks.num_rows) == (54, 2)


def test_train_prints_only_its_progress_and_how_to_use_the_model(trained):
    _, done = trained
    warnings = [f"warning: {notice}" for notice in tilewave.Predictor("model").notices]  # Real timings decide this.
    assert done.stdout.startswith("cpu: held-out network error ")
    assert done.stdout.endswith("is not recommended.\n" if warnings else "--gpu model\n")
    assert [line for line in done.stderr.splitlines() if line.split()[1:2] != ["s"]] == warnings
    what, how_long, *progress = done.stderr.splitlines()
    assert what.endswith(" to 54 operators") and "rough guess" in how_long
    assert any(line.endswith("left: fitting the operator models") for line in progress) and ".npz" not in done.stderr


def test_training_again_fits_nothing_and_gives_the_same_model(cli, folder, monkeypatch):
    for fit in ("fit.kind_fit.boost", "fit.net_fit.fit_timer", "training.operators.best_blend"):
        monkeypatch.setattr(f"tilewave.models.{fit}", lambda *_, **__: pytest.fail("fitted again"))
    before = (folder / "model" / "manifest.json").read_text()
    assert cli(*TRAIN).status == 0
    assert (folder / "model" / "manifest.json").read_text() == before


def test_evaluate_prints_and_plots_the_held_out_errors(cli, folder):
    status, out, _ = cli("evaluate", "--gpu", "model", "--families", "--plot", "errors.png")
    rows = {line.split()[0]: line.split()[1] for line in out.splitlines() if line}
    assert status == 0
    assert [rows[name] for name in ("matmul", "elementwise", "squeezenet", "all")] == ["27", "27", "2", "2"]
    assert (folder / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_on_a_dataset(cli):
    report = json.loads(cli("evaluate", "--gpu", "model", "--data", "data", "--json").out)
    assert (report["gpu"], report["held_out"], report["networks"]["all"]["cases"]) == ("cpu", False, 2)
    assert report["operators"]["matmul"]["median"] < 1


def test_evaluate_refuses_data_of_another_device(cli, tiny_model):
    assert cli("evaluate", "--gpu", tiny_model, "--data", "data").err == (
        "error: the data is from CPU, but the model is of NVIDIA H200\n"
    )


def test_predict_and_measure_agree_on_the_prediction(cli):
    predicted = json.loads(cli("predict", "net.py:build", "--gpu", "model", "--json").out)
    measured = json.loads(cli("measure", "net.py:build", "--gpu", "model", "--device", "cpu", "--json").out)
    assert [layer["basis"] for layer in predicted["layers"]] == ["learned"] * 3
    assert (measured["device"], measured["gpu"], measured["warnings"]) == ("CPU", "cpu", predicted["warnings"])
    assert measured["predicted_ms"] == pytest.approx(predicted["ms"])
    assert measured["error"] == pytest.approx(predicted["ms"] / measured["measured_ms"] - 1)


def test_measure_warns_when_the_prediction_is_for_another_device(cli, tiny_model):
    status, out, err = cli("measure", "net.py:build", "--gpu", tiny_model, "--device", "cpu")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[1:]] == ["measured", "predicted", "error", "eager"]
    assert "the prediction is for h200, but the measurement is from CPU" in err


def test_measure_without_a_bundled_model_of_the_device_still_measures(cli):
    status, out, err = cli("measure", "net.py:build", "--device", "cpu")
    assert status == 0 and "measured" in out and "predicted" not in out
    assert err == "warning: no bundled model of CPU: name one with --gpu, or run tilewave calibrate\n"


def test_plan_chooses_among_unmeasured_candidates(cli, folder):
    new = list(layers([40, 300]))
    write_plan(MEASURED + NETWORKS + new + new, folder / "pool.jsonl")
    outcome = cli("plan", "next.jsonl", "--gpu", "model", "--data", "data", "--candidates", "pool.jsonl", "--count", 5)
    assert outcome.out.startswith("Chose 5 of 12 operators")
    chosen = read_plan(folder / "next.jsonl")
    assert len(set(chosen)) == 5 and set(chosen) < set(new)


def test_plan_from_a_sweep_is_seeded(cli, folder):
    for name in ("a.jsonl", "b.jsonl"):
        assert cli("plan", name, "--gpu", "model", "--count", 4).out.startswith("Chose 4 of 12 operators")
    assert read_plan(folder / "a.jsonl") == read_plan(folder / "b.jsonl")


def test_plan_says_when_all_is_measured(cli):
    outcome = cli("plan", "none.jsonl", "--gpu", "model", "--data", "data", "--candidates", "plan.jsonl")
    assert outcome == (1, "", "error: plan.jsonl holds no operator that is not measured yet\n")


def test_plan_overwrites_only_plans(cli, folder):
    (folder / "notes.txt").write_text("mine")
    assert "notes.txt exists and is not a plan" in cli("plan", "notes.txt", "--gpu", "model").err
    assert "it is Python source" in cli("plan", "net.py", "--gpu", "model").err
    assert [(folder / name).read_text() for name in ("notes.txt", "net.py")] == ["mine", FACTORY]
