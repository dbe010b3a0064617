"""Saves and loads a model folder: a JSON manifest, boosters as compressed UBJSON and networks as `.npz`. Data only."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ... import __version__
from ...datasets.gpus.cards import find_card, unknown_gpu
from ...datasets.io.forms import check_form
from ...datasets.io.reading import check_format
from ...errors import TilewaveError
from ..adapted.adaptation import AdaptedKinds
from ..model import Model
from ..network.host import HostModel
from ..operators.kind_model import KindModel
from .manifest import MANIFEST as MANIFEST
from .manifest import MANIFEST_FORM, TRAINING_FORM
from .parts import StoredKinds, files_of, read_adaptation, read_gnn, read_validation, reading
from .writing import NewFiles, adaptation_entry, gnn_entry, kind_entry, validation_entry

# A model is saved in the oldest format that holds it, and so stays open to as many releases as can read it.
TRAINED_FORMAT, ADAPTED_FORMAT, EVIDENCE_FORMAT, FORMAT_VERSION = 3, 4, 5, 6
BUNDLED = Path(__file__).parents[1] / "bundled"
MEASUREMENTS = "measurements"  # The dataset in a calibrated model's folder.
COMPILED = "compiled"  # The subfolder with the model of compiled networks.


def is_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def locate(name: str | Path) -> tuple[Path, Model, str]:
    """Return the folder, the model and the GPU that a bundled name, `FOLDER` or `FOLDER/GPU` stands for."""
    if not isinstance(name, str | Path):
        raise TilewaveError(f"expected a GPU's name or a model folder, got a {type(name).__name__}")
    path = Path(name)
    if is_model(path):
        model = load(path)
        if not model.validations:
            raise TilewaveError(f"the model in {path} is unfinished: it names no GPU")
        if len(model.validations) > 1:
            choices = ", ".join(str(path / key) for key in model.validations)
            raise TilewaveError(f"{path} has several GPUs. Name one: {choices}")
        return path, model, next(iter(model.validations))
    if card := find_card(name):
        raise TilewaveError(
            f"{card.name} is known only from its spec sheet or public timings, and this needs measurements."
            " Run tilewave calibrate, and give its folder with --gpu"
        )
    bare = len(path.parts) <= 1 and isinstance(name, str)
    folder, key = BUNDLED if bare else path.parent, path.name.lower()
    if is_model(folder):
        model = load(folder)
        if key in model.validations:
            return folder, model, key
        if not path.is_dir() or not path.name:
            if bare:
                raise unknown_gpu(path.name, model.validations)
            raise TilewaveError(f"unknown GPU {path.name!r}. The model in {folder} has: {', '.join(model.validations)}")
    raise TilewaveError(f"{path} is not a model folder: it has no {MANIFEST}")


def check_writable(folder: Path) -> None:
    """Refuse, before any work is done, a place that holds something other than a model."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TilewaveError(f"cannot write to {folder}: {error.strerror}") from error
    if (folder / MANIFEST).exists():
        load(folder)


def save(model: Model, folder: Path, training: dict[str, Any]) -> None:
    """Save a model. Files are named by their hash and the manifest comes last, so a crash leaves the old one whole."""
    files = NewFiles()
    base = model.kinds.base if isinstance(model.kinds, AdaptedKinds) else model.kinds
    # Packing boosters again would take longer than calibrating them did.
    if model.adaptation and isinstance(base, StoredKinds):
        kinds = base.entries
        files.update(base.files())
    else:
        kinds = {kind: kind_entry(kind, part, files) for kind, part in base.items()}
    gpus = {key: validation_entry(validation) for key, validation in model.validations.items()}
    manifest = {"format": TRAINED_FORMAT, "tilewave": __version__, "training": training, "gpus": gpus}
    if model.adaptation:
        version = ADAPTED_FORMAT if model.adaptation.is_format_4 else EVIDENCE_FORMAT
        manifest |= {"format": version, "adaptation": adaptation_entry(model.adaptation, files)}
    manifest |= {
        "host": model.host and asdict(model.host),
        "context": gnn_entry("gnn", model.gnn, files),
        "step_context": gnn_entry("step_gnn", model.step_gnn, files),
        "kinds": kinds,
    }
    _replace(folder, files, manifest)


def trained_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest of a trained model, so that a part of that model can be replaced."""
    if not is_model(folder) or load(folder).adaptation:
        raise TilewaveError(f"{folder} holds no trained model. Train one first, or name its folder with --out")
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] < TRAINED_FORMAT:
        raise TilewaveError(f"the model in {folder} is too old to start from. Train all of it again")
    with reading(folder):
        check_form(manifest, TRAINING_FORM, "manifest")
    return manifest


def save_kinds(kinds: Mapping[str, KindModel], folder: Path, manifest: dict[str, Any]) -> None:
    """Add these operator models to a folder's manifest, or replace its own. Its other files are not touched."""
    files = NewFiles()
    entries = manifest["kinds"] | {kind: kind_entry(kind, part, files) for kind, part in kinds.items()}
    _replace(folder, files, manifest | {"kinds": entries})


def _replace(folder: Path, files: NewFiles, manifest: dict[str, Any]) -> None:
    """Write the files and the manifest, and then remove the files that only the old manifest named."""
    if any(entry.get("heuristic") for entry in manifest["kinds"].values()):
        manifest = manifest | {"format": FORMAT_VERSION}
    old_files = set(files_in(json.loads((folder / MANIFEST).read_bytes()))) if is_model(folder) else set()
    files.write(folder, manifest)
    for name in old_files - set(files_in(manifest)):
        (folder / Path(name).name).unlink(missing_ok=True)


def files_in(manifest: dict[str, Any]) -> Iterator[str]:
    gnns = filter(None, map(manifest.get, ("context", "step_context")))
    corrections = (manifest.get("adaptation") or {}).get("corrections", {})
    for part in (*manifest["kinds"].values(), *gnns, *corrections.values()):
        yield from files_of(part)


def load(folder: Path) -> Model:
    with reading(folder):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_format(manifest, FORMAT_VERSION, f"the model in {folder}", "manifest")
        check_form(manifest, MANIFEST_FORM, "manifest")
        calibrated = manifest["format"] in (ADAPTED_FORMAT, EVIDENCE_FORMAT) or bool(manifest.get("adaptation"))
        validations = {key: read_validation(entry, calibrated) for key, entry in manifest["gpus"].items()}
        host = HostModel(**manifest["host"]) if manifest.get("host") else None
        gnn = read_gnn(folder, manifest["context"])
        step_gnn = read_gnn(folder, manifest.get("step_context"))  # Formats 1 and 2 know no training steps.
        kinds: Mapping[str, KindModel] = StoredKinds(folder.resolve(), dict(manifest["kinds"]))
        if calibrated:
            adaptation = read_adaptation(folder, manifest["adaptation"])
            kinds = AdaptedKinds(kinds, replace(adaptation, is_format_4=manifest["format"] <= ADAPTED_FORMAT))
        return Model(kinds, gnn, validations, host, step_gnn)
