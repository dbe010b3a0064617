"""Packs the parts of a model into files, and describes each in an entry of its manifest."""

import contextlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...datasets.io.atomic import write_atomically
from ...errors import TilewaveError
from ..adapted.adaptation import Adaptation
from ..model import Validation
from ..network.gnn import Gnn
from ..nn.layers import Weights
from ..operators.kind_model import KindModel
from .manifest import MANIFEST
from .packing import pack_arrays, pack_booster
from .parts import digest


class NewFiles(dict[str, bytes]):
    """The files of a model that is being saved. Each `add` packs a part and returns its file's name."""

    def add_net(self, stem: str, weights: Weights) -> str:
        return self._add(stem, pack_arrays(weights), ".npz")

    def add_booster(self, stem: str, booster: Any) -> str | None:
        return self._add(stem, pack_booster(booster), ".ubj.xz") if booster else None

    def _add(self, stem: str, content: bytes, suffix: str) -> str:
        self[name := f"{stem}-{digest(content)}{suffix}"] = content
        return name

    def write(self, folder: Path, manifest: dict[str, Any]) -> None:
        """Write the files, and the manifest last. After an error, such as a full disk, remove those that were new."""
        files = self | {MANIFEST: _readable(manifest).encode() + b"\n"}
        new = [path for name in files if not (path := folder / name).exists()]
        try:
            for name, content in files.items():
                write_atomically(folder / name, content)
        except TilewaveError:
            for path in new:
                with contextlib.suppress(OSError):
                    path.unlink()
            raise


def validation_entry(validation: Validation) -> dict[str, Any]:
    return {name: value for name, value in asdict(validation).items() if value or name != "compiled_intervals"}


def kind_entry(kind: str, part: KindModel, files: NewFiles) -> dict[str, Any]:
    nets, tree = [part.net, *([part.chooser.net] if part.chooser else [])], part.heuristic
    entry = {
        "features": part.features,
        "kernel_features": part.kernel_features,
        "covered": part.covered,
        "parameters": part.parameters,
        "kernels": part.kernels,
        "booster": files.add_booster(kind, part.booster),
        "workspace": files.add_booster(f"{kind}_workspace", part.workspace),
        "searched": files.add_booster(f"{kind}_searched", part.cudnn_benchmark),
        "nets": [files.add_net(kind, net) for net in nets],
        "chooser": part.chooser and {"features": part.chooser.features, "limits": part.chooser.limits},
        "blend": part.blend._asdict(),
    }
    if tree:
        entry["heuristic"] = {"features": tree.features, "answers": tree.answers}
        entry["tree"] = files.add_net(f"{kind}_heuristic", tree.arrays)
    return entry


def gnn_entry(stem: str, gnn: Gnn | None, files: NewFiles) -> dict[str, Any] | None:
    if gnn is None:
        return None
    nets = [files.add_net(stem, member) for member in gnn.members]
    return {"features": gnn.features, "parameters": gnn.parameters, "nets": nets}


def adaptation_entry(adaptation: Adaptation, files: NewFiles) -> dict[str, Any]:
    return {
        "source": asdict(adaptation.source_gpu),
        "source_rates": adaptation.source_rates._asdict(),
        "rates": adaptation.rates._asdict(),
        "lacks": adaptation.lacks,
        "warning": adaptation.warning,
        "corrections": {
            kind: part._asdict() | {"booster": files.add_booster(f"{kind}_correction", part.booster)}
            for kind, part in adaptation.corrections.items()
        },
        **({"evidence": adaptation.evidence._asdict()} if adaptation.evidence else {}),
    }


def _readable(manifest: dict[str, Any]) -> str:
    """Indent the JSON, but keep each list of plain values on one line."""
    text = json.dumps(manifest, indent=1)
    return re.sub(r"\[\n([^][{}]*?)\n *\]", lambda found: "[" + re.sub(r"\n *", " ", found[1].lstrip()) + "]", text)
