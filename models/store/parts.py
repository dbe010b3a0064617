"""Reads the parts of a model from its folder, and reports a part that does not fit its manifest as damage."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...datasets.io.forms import check_form
from ...datasets.io.reading import damage_reported
from ...datasets.schema import Gpu, gpu_from_record
from ...errors import TilewaveError
from ...features.hardware import Floats
from ...features.kernels import Kernel
from ...features.scaling import Rates
from ...features.table import Columns
from ..adapted.adaptation import Adaptation, Correction
from ..adapted.evidence import Evidence
from ..model import Validation
from ..network import gnn_features
from ..network.gnn import Gnn
from ..network.gnn_features import GnnInput
from ..network.intervals import Intervals
from ..operators.heuristic_tree import HeuristicTree
from ..operators.kind_model import Blend, Chooser, Estimates, KindModel, LazyKinds
from ..verdict import with_honest_intervals
from .manifest import MANIFEST, OPTIONAL_FILES, kind_form
from .packing import unpack_arrays, unpack_booster

T = TypeVar("T")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]


def reading(folder: Path, what: str = MANIFEST) -> AbstractContextManager[None]:
    return damage_reported(f"the model in {folder} is damaged: {what}")


def _read(folder: Path, name: str, unpack: Callable[[bytes], T]) -> T:
    """Read and unpack one file. Its checksum is tested first, since XGBoost may crash on a damaged booster."""
    with reading(folder, name):
        content = (folder / Path(name).name).read_bytes()
        if digest(content) not in name:
            raise ValueError("it does not match its checksum")
        return unpack(content)


def _read_booster(folder: Path, name: str | None) -> Any:
    return _read(folder, name, unpack_booster) if name else None


def _read_heuristic(folder: Path, entry: dict[str, Any]) -> HeuristicTree | None:
    if not (names := entry.get("heuristic")):
        return None
    return HeuristicTree(names["features"], names["answers"], _read(folder, entry["tree"], unpack_arrays))


@dataclass(frozen=True)
class _CheckedGnn(Gnn):
    """A GNN that reports its errors as damage, since only running it shows whether the weights fit the manifest."""

    folder: Path

    def times_us(self, graph: GnnInput) -> Floats:
        with reading(self.folder, f"{MANIFEST} does not fit its GNN"):
            return super().times_us(graph)


@dataclass
class _CheckedKind(KindModel):
    folder: Path = Path()

    def predict(self, columns: Columns, gpu: Gpu) -> Estimates:
        with reading(self.folder, f"{MANIFEST} does not fit its weights"):
            estimates = super().predict(columns, gpu)
            if not np.isfinite(estimates.us).all():
                raise ValueError("a time is not a number")
            return estimates


def read_gnn(folder: Path, entry: dict[str, Any] | None) -> Gnn | None:
    if not entry:
        return None
    if unknown := set(entry["features"]) - set(gnn_features.FEATURES):
        raise TilewaveError(f"the model in {folder} needs a newer tilewave: unknown features {sorted(unknown)}")
    if not entry["nets"]:
        raise ValueError("a GNN names no weights")
    members: list[Mapping[str, Floats]] = [_read(folder, name, unpack_arrays) for name in entry["nets"]]
    return _CheckedGnn(entry["features"], entry["parameters"], members, folder)


def read_adaptation(folder: Path, entry: dict[str, Any]) -> Adaptation:
    source = gpu_from_record(entry["source"]), Rates(**entry["source_rates"])
    corrections = {}
    for kind, part in entry["corrections"].items():
        booster = _read_booster(folder, part.get("booster"))
        if booster and booster.num_features() != len(part["features"]):
            raise ValueError(f"the correction of {kind} does not fit its booster")
        corrections[kind] = Correction(part["shift"], part["features"], booster)
    evidence = Evidence(entry["evidence"]["source"], entry["evidence"]["timed_us"]) if entry.get("evidence") else None
    rates, lacks = Rates(**entry["rates"]), tuple(entry["lacks"])
    return Adaptation(*source, rates, lacks, entry.get("warning"), corrections, evidence)


def read_validation(entry: dict[str, Any], calibrated: bool) -> Validation:
    optional = (
        Intervals(**entry[name]) if entry.get(name) else None for name in ("step_intervals", "compiled_intervals")
    )
    gpu, intervals = gpu_from_record(entry["gpu"]), Intervals(**entry["intervals"])
    return with_honest_intervals(Validation(gpu, entry["software"], intervals, entry["facts"], *optional), calibrated)


def files_of(entry: dict[str, Any]) -> list[str]:
    return [*entry.get("nets", ()), *filter(None, map(entry.get, ("booster", *OPTIONAL_FILES)))]


class StoredKinds(LazyKinds):
    """The operator models of a folder. Each kind's files are read when it is first needed."""

    def __init__(self, folder: Path, entries: dict[str, Any]) -> None:
        super().__init__(entries, self._load)
        self._folder, self.entries = folder, entries

    def files(self) -> dict[str, bytes]:
        """Return the content of every kind's files, by name."""
        names = (name for entry in self.entries.values() for name in files_of(entry))
        return {Path(name).name: _read(self._folder, name, bytes) for name in names}

    def _load(self, kind: str) -> KindModel:
        folder, entry = self._folder, self.entries[kind]
        with reading(folder):
            check_form(entry, kind_form(entry), f"manifest.kinds.{kind}")
            nets = [_read(folder, name, unpack_arrays) for name in entry["nets"]]
            chooser = entry.get("chooser")  # Format 1 has no chooser, blend or workspace.
            cudnn_benchmark = _read_booster(folder, entry.get("searched"))
            if cudnn_benchmark and cudnn_benchmark.num_features() != len(entry["features"]) + 2:
                raise ValueError(f"the features of {kind} do not fit its booster for cudnn.benchmark")
            return _CheckedKind(
                **{name: entry[name] for name in ("features", "kernel_features", "covered", "parameters")},
                kernels=[Kernel(*kernel) for kernel in entry["kernels"]],
                net=nets[0],
                booster=_read(folder, entry["booster"], unpack_booster),
                chooser=Chooser(chooser["features"], chooser["limits"], nets[1]) if chooser else None,
                blend=Blend(**entry.get("blend", {})),
                workspace=_read_booster(folder, entry.get("workspace")),
                cudnn_benchmark=cudnn_benchmark,
                heuristic=_read_heuristic(folder, entry),
                folder=folder,
            )
