import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from tilewave import Graph, Predictor, TilewaveError
from tilewave.features.scaling import Rates
from tilewave.graph.graph import Node, Phases
from tilewave.graph.op import op_from_json
from tilewave.models.adapted.adaptation import AdaptedKinds
from tilewave.models.evaluation import errors as evaluation
from tilewave.models.store import model_folder

FORMATS = {version: Path(__file__).parents[2] / "fixtures" / f"model_format_{version}" for version in range(1, 7)}
PINS = {version: json.loads(folder.with_suffix(".json").read_text()) for version, folder in FORMATS.items()}
STEP_PINS = [pin for pin in PINS[3] if "phases" in pin]
OPERATORS = {version: {"conv": 700, "matmul": 400, "batch_norm": 200, "elementwise": 300} for version in (1, 2)}
OPERATORS[3] = {"conv": 300, "matmul": 150, "batch_norm": 60, "elementwise": 100}
OPERATORS[3] |= {"conv_filter_grad": 200, "matmul_backward": 100, "batch_norm_training": 60}


def predict(folder, pin=PINS[1][0], mode="graph"):
    nodes = (Node(op_from_json(op), "", tuple(reads), tuple(writes)) for op, reads, writes in pin["nodes"])
    phases = Phases(*pin["phases"]) if "phases" in pin else None
    return Predictor(folder).predict(Graph(tuple(nodes), phases=phases), mode=mode)


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_manifest(folder, change):
    manifest = json.loads((folder / model_folder.MANIFEST).read_text())
    change(manifest)
    (folder / model_folder.MANIFEST).write_text(json.dumps(manifest))


def test_the_current_format_is_pinned():
    assert model_folder.FORMAT_VERSION in FORMATS


@pytest.mark.parametrize(("version", "pin"), [(version, pin) for version, pins in PINS.items() for pin in pins])
def test_a_model_of_any_format_predicts_as_when_it_was_made(version, pin):
    """If this fails, a feature or the format has changed its meaning. Mend the code, not the fixture."""
    p = predict(FORMATS[version], pin)
    assert [p.low_ms, p.ms, p.high_ms] == pytest.approx(pin["ms"], rel=1e-4)
    assert [[layer.us, layer.basis] for layer in p.layers] == [
        [pytest.approx(us, rel=1e-4), b] for us, b in pin["layers"]
    ]


@pytest.mark.parametrize(("version", "pin"), [(version, pin) for version in range(2, 7) for pin in PINS[version]])
def test_a_model_since_format_2_keeps_its_workspaces_and_host_costs(version, pin):
    model, p = model_folder.load(FORMATS[version]), predict(FORMATS[version], pin, "eager")
    assert model.host and model.kinds["conv"].workspace
    assert (p.peak_mib, p.ms) == pytest.approx((pin["peak_mib"], pin["eager_ms"]), rel=1e-3)


@pytest.mark.parametrize("kind", ["conv", "matmul"])
@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry.update(chooser=None),
        lambda entry: entry["blend"].update(trees=0.0),
        lambda entry: entry["blend"].update(own_choice=0.0),
        lambda entry: entry["blend"].update(surveyed_choice=1.0),
    ],
)
def test_the_pins_of_format_2_depend_on_its_chooser_and_its_blend(tmp_path, kind, change):
    folder = shutil.copytree(FORMATS[2], tmp_path / "model")
    edit_manifest(folder, lambda manifest: change(manifest["kinds"][kind]))
    assert any(predict(folder, pin).ms != pytest.approx(pin["ms"][1], rel=1e-3) for pin in PINS[2])


@pytest.mark.parametrize(
    "change",
    [
        *(lambda m, name=name: m["adaptation"]["rates"].update({name: 1e-3}) for name in Rates._fields),
        lambda m: m["adaptation"]["source_rates"].update(memory_bytes=1e6),
        lambda m: m["adaptation"]["source"].update(sm_count=40),
        lambda m: m["adaptation"]["corrections"]["batch_norm"].update(shift=0),
        lambda m: m["adaptation"]["corrections"]["conv"].update(booster=None),
        lambda m: m.update(context=None),
        lambda m: m.update(step_context=None),
    ],
)
def test_the_pins_of_format_4_depend_on_each_part_of_the_calibration(tmp_path, change):
    folder = shutil.copytree(FORMATS[4], tmp_path / "model")
    edit_manifest(folder, change)
    assert any(predict(folder, pin).ms != pytest.approx(pin["ms"][1], rel=1e-3) for pin in PINS[4])


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.update(format=4),
        lambda m: m["adaptation"]["evidence"]["timed_us"]["conv"].update(fp16=[1e5, 1e6]),
    ],
)
def test_the_pins_of_format_5_depend_on_its_scaling_and_its_evidence(tmp_path, change):
    folder = shutil.copytree(FORMATS[5], tmp_path / "model")
    edit_manifest(folder, change)
    assert any(predict(folder, pin).high_ms != pytest.approx(pin["ms"][2], rel=1e-3) for pin in PINS[5])


def test_the_pins_of_format_6_depend_on_its_tree(tmp_path):
    folder = shutil.copytree(FORMATS[6], tmp_path / "model")
    edit_manifest(folder, lambda m: m["kinds"]["conv_filter_grad"]["heuristic"]["answers"].reverse())
    assert any(predict(folder, pin).ms != pytest.approx(pin["ms"][1], rel=1e-3) for pin in PINS[6])


def test_a_calibrated_model_keeps_the_tree_of_its_base(tmp_path):
    base, adaptation = model_folder.load(FORMATS[6]), model_folder.load(FORMATS[5]).adaptation
    model_folder.save(dataclasses.replace(base, kinds=AdaptedKinds(base.kinds, adaptation)), tmp_path, {})
    found = model_folder.load(tmp_path)
    assert json.loads((tmp_path / model_folder.MANIFEST).read_text())["format"] == 6
    assert found.kinds["conv_filter_grad"].heuristic and found.adaptation.evidence and not found.adaptation.is_format_4


def test_a_calibrated_model_keeps_its_held_back_results():
    report, facts = evaluation.evaluate(FORMATS[4])[0], model_folder.load(FORMATS[4]).validations["h100"].facts
    assert report["networks"]["all"]["error"] == pytest.approx(facts["held_out_error"], rel=1e-2)
    assert report["training"]["networks"]["all"]["cases"] == facts["training_steps"] == 15


def test_a_trained_model_replaces_a_calibrated_one_whole(tmp_path):
    folder = shutil.copytree(FORMATS[4], tmp_path / "model")
    model_folder.check_writable(folder)
    model_folder.save(model_folder.load(FORMATS[3]), folder, {})
    assert json.loads((folder / model_folder.MANIFEST).read_text())["format"] == model_folder.TRAINED_FORMAT
    assert predict(folder) == predict(FORMATS[3]) and not list(folder.glob("*_correction-*"))


@pytest.mark.parametrize("version", OPERATORS)
def test_a_model_of_any_format_keeps_its_held_out_results(version):
    report, _ = evaluation.evaluate(FORMATS[version])
    cases = {kind: row["cases"] for kind, row in report["operators"].items()}
    assert cases == OPERATORS[version]
    facts = model_folder.load(FORMATS[version]).validations[report["gpu"]].facts
    assert report["networks"]["all"]["error"] == pytest.approx(facts["held_out_error"], rel=1e-4)
    assert 0.9 <= report["intervals"]["covered"] <= 0.95
    assert (report["training"] is None) == (version < 3)


def test_training_steps_are_evaluated_apart(cli):
    steps, facts = (
        evaluation.evaluate(FORMATS[3])[0]["training"],
        model_folder.load(FORMATS[3]).validations["h200"].facts,
    )
    assert steps["networks"]["all"]["cases"] == facts["training_steps"]
    assert steps["networks"]["all"]["error"] == pytest.approx(facts["held_out_step_error"], rel=1e-4)
    assert 0.9 <= steps["intervals"]["covered"] <= 0.95
    out = cli("evaluate", "--gpu", FORMATS[3], "--families").out
    assert "family, in training" in out and "training steps" in out and out.count("Intervals hold") == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.update(step_context=None),
        lambda m: m.update(step_context=m["context"]),
        lambda m: m["gpus"]["h200"].update(step_intervals=None),
        lambda m: m["kinds"].pop("conv_filter_grad"),
        lambda m: m["kinds"].pop("matmul_backward"),
        lambda m: m["kinds"].pop("batch_norm_training"),
        lambda m: m["host"]["costs_us"].update(starts_backward=0, sgd_tensors=0, adamw_tensors=0),
    ],
)
def test_each_part_for_training_moves_the_pinned_steps_and_no_other_pin(tmp_path, change):
    def moved(pin):
        p = predict(folder, pin)
        found = [p.low_ms, p.ms, p.high_ms, predict(folder, pin, "eager").ms]
        return found != pytest.approx([*pin["ms"], pin["eager_ms"]], rel=1e-3)

    folder = shutil.copytree(FORMATS[3], tmp_path / "model")
    edit_manifest(folder, change)
    assert any(map(moved, STEP_PINS)) and not moved(PINS[3][0])


def test_the_parts_for_training_survive_saving_and_go_with_their_model(tmp_path):
    model = model_folder.load(FORMATS[3])
    model_folder.save(model, tmp_path, {})
    found = model_folder.load(tmp_path)
    assert (found.validations, found.host) == (model.validations, model.host)
    assert found.validations["h200"].step_intervals
    assert all(predict(tmp_path, pin) == predict(FORMATS[3], pin) for pin in STEP_PINS)
    model_folder.save(dataclasses.replace(model, step_gnn=None), tmp_path, {})
    assert model_folder.load(tmp_path).step_gnn is None and not list(tmp_path.glob("step_gnn-*"))


def test_a_damaged_gnn_for_training_is_reported(tmp_path):
    folder = shutil.copytree(FORMATS[3], tmp_path / "model")
    next(folder.glob("step_gnn-*.npz")).write_bytes(b"")
    with pytest.raises(TilewaveError, match="is damaged"):
        predict(folder, STEP_PINS[0])


@pytest.mark.parametrize("version", FORMATS)
def test_a_model_with_a_gnn_survives_saving_again(version, tmp_path):
    model = model_folder.load(FORMATS[version])
    model_folder.save(model, tmp_path, {})
    assert len(model.gnn.members) == (2 if version == 1 else 1)  # An ensemble, or one distilled from it.
    assert predict(tmp_path) == predict(FORMATS[version])


def test_saving_removes_the_old_models_files_and_no_others(copy, tiny_model):
    (copy / "notes.npz").write_text("mine")
    model = model_folder.load(tiny_model)
    model_folder.save(type(model)({"conv": model.kinds["conv"]}, None, model.validations), copy, {})
    stems = sorted(path.name.split("-")[0] for path in copy.iterdir() if path.suffix in (".npz", ".xz"))
    assert stems == ["conv", "conv", "notes.npz"]


@pytest.mark.parametrize("pattern", ["manifest.json", "conv-*.npz", "conv-*.xz", "gnn-*.npz"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:1] + b"\0" + b[2:], lambda _: b""])
def test_a_damaged_file_is_reported(copy, pattern, damage):
    path = next(copy.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(TilewaveError, match="is damaged"):
        predict(copy)


def test_a_missing_file_is_an_error_and_not_a_guess(copy):
    path = next(copy.glob("conv-*.xz"))
    path.unlink()
    with pytest.raises(TilewaveError, match=f"is damaged.*{path.name}"):
        predict(copy)


def test_damaged_results_are_reported(copy):
    (copy / "held_out_networks.parquet").write_bytes(b"PAR1")
    with pytest.raises(TilewaveError, match=r"held_out_networks\.parquet is missing or damaged"):
        evaluation.evaluate(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=99, kinds=None), "format 99 and needs a newer tilewave"),
        (lambda m: m["kinds"]["conv"]["features"].append("novel"), "newer tilewave: unknown features.*novel"),
        (lambda m: m["kinds"]["conv"]["kernel_features"].append("novel"), "newer tilewave: unknown features.*novel"),
        (lambda m: m["context"]["features"].append("novel"), "newer tilewave: unknown features.*novel"),
        (lambda m: m.pop("gpus"), "is damaged"),
        (lambda m: m["gpus"].clear(), "names no GPU"),
        (lambda m: m["kinds"]["conv"].pop("kernels"), "is damaged"),
    ],
)
def test_a_manifest_that_cannot_be_followed_says_why(copy, change, message):
    edit_manifest(copy, change)
    with pytest.raises(TilewaveError, match=message):
        predict(copy)


def test_a_model_is_found_by_its_folder_or_by_its_gpu_in_it(tiny_model, tmp_path):
    assert Predictor(tiny_model).gpu == Predictor(f"{tiny_model}/H200").gpu == "h200"
    with pytest.raises(TilewaveError, match="has: h200"):
        Predictor(tiny_model / "h20")
    with pytest.raises(TilewaveError, match=r"has no manifest\.json"):
        Predictor(tmp_path)
