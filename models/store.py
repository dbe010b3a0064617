"""A model on disk: a folder with a JSON manifest, boosters as compressed UBJSON and networks as `.npz`. Data only."""

import contextlib
import hashlib
import json
import lzma
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import __version__
from ..datasets.atomic import write_atomically
from ..datasets.schema import gpu_from_record
from ..errors import TilewaveError, first_line, unknown_choice
from ..features.hardware import Floats
from ..features.kernels import Kernel
from . import context_features
from .context_model import ContextModel
from .host import HostModel
from .intervals import Intervals
from .kind_model import Blend, Chooser, KindModel
from .model import Model, Target
from .packing import pack_arrays, pack_booster, unpack_arrays, unpack_booster

FORMAT_VERSION = 3
BUNDLED = Path(__file__).with_name("bundled")
MANIFEST = "manifest.json"


def locate(name: str | Path) -> tuple[Path, Model, str]:
    """Return the folder, the model and the GPU that a bundled name, `FOLDER` or `FOLDER/GPU` stands for."""
    if not isinstance(name, str | Path):
        raise TilewaveError(f"expected a GPU's name or a model folder, got a {type(name).__name__}")
    path = Path(name)
    if (path / MANIFEST).is_file():
        model = load(path)
        if not model.targets:
            raise TilewaveError(f"the model in {path} is unfinished: it names no GPU")
        if len(model.targets) > 1:
            raise TilewaveError(
                f"{path} has several GPUs. Name one: {', '.join(str(path / key) for key in model.targets)}"
            )
        return path, model, next(iter(model.targets))
    bare = len(path.parts) <= 1 and isinstance(name, str)
    folder, key = BUNDLED if bare else path.parent, path.name.lower()
    if (folder / MANIFEST).is_file():
        model = load(folder)
        if key in model.targets:
            return folder, model, key
        if not path.is_dir() or not path.name:
            raise unknown_choice("GPU", path.name, model.targets)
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
    """File names hold a hash of their content and the manifest comes last, so a crash leaves the old model whole."""
    old_files = set(_files(json.loads((folder / MANIFEST).read_bytes()))) if (folder / MANIFEST).exists() else set()

    def put(stem: str, suffix: str, content: bytes) -> str:
        name = f"{stem}-{_digest(content)}{suffix}"
        write_atomically(folder / name, content)
        return name

    kinds = {
        kind: {
            "features": part.features,
            "kernel_features": part.kernel_features,
            "covered": part.covered,
            "parameters": part.parameters,
            "kernels": part.kernels,
            "booster": put(kind, ".ubj.xz", pack_booster(part.booster)),
            "workspace": part.workspace and put(f"{kind}_workspace", ".ubj.xz", pack_booster(part.workspace)),
            "nets": [put(kind, ".npz", pack_arrays(net)) for net in _nets(part)],
            "chooser": part.chooser and {"features": part.chooser.features, "limits": part.chooser.limits},
            "blend": part.blend._asdict(),
        }
        for kind, part in model.kinds.items()
    }
    contexts = {
        name: part
        and {
            "features": part.features,
            "parameters": part.parameters,
            "nets": [put(stem, ".npz", pack_arrays(member)) for member in part.members],
        }
        for name, stem, part in (("context", "gnn", model.context), ("step_context", "step_gnn", model.step_context))
    }
    gpus = {key: asdict(target) for key, target in model.targets.items()}
    manifest = {"format": FORMAT_VERSION, "tilewave": __version__, "training": training, "gpus": gpus}
    manifest |= {"host": model.host and asdict(model.host), **contexts, "kinds": kinds}
    write_atomically(folder / MANIFEST, _readable(manifest).encode() + b"\n")
    for name in old_files - set(_files(manifest)):
        (folder / Path(name).name).unlink(missing_ok=True)


def _nets(part: KindModel) -> list[Mapping[str, Any]]:
    return [part.net, *([part.chooser.net] if part.chooser else [])]


def _readable(manifest: dict[str, Any]) -> str:
    """Indent the JSON, but keep each list of plain values on one line."""
    text = json.dumps(manifest, indent=1)
    return re.sub(r"\[\n([^][{}]*?)\n *\]", lambda found: "[" + re.sub(r"\n *", " ", found[1].lstrip()) + "]", text)


def _files(manifest: dict[str, Any]) -> Iterator[str]:
    for part in (*manifest["kinds"].values(), *filter(None, map(manifest.get, ("context", "step_context")))):
        yield from (*part["nets"], *filter(None, (part.get("booster"), part.get("workspace"))))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, AttributeError, LookupError, TypeError, ValueError, lzma.LZMAError) as error:
        raise TilewaveError(f"the model in {folder} is damaged: {first_line(error)}") from error


def _read(folder: Path, name: str) -> bytes:
    content = (folder / Path(name).name).read_bytes()
    if _digest(content) not in name:
        raise ValueError(f"{name} does not match its checksum")
    return content


def _arrays(folder: Path, name: str) -> dict[str, Floats]:
    return unpack_arrays(_read(folder, name))


def load(folder: Path) -> Model:
    with _reading(folder):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT_VERSION:
            raise TilewaveError(f"the model in {folder} has format {manifest['format']} and needs a newer tilewave")
        targets = {key: _target(entry) for key, entry in manifest["gpus"].items()}
        host = HostModel(**manifest["host"]) if manifest.get("host") else None
        # Formats 1 and 2 know no training steps.
        context, step_context = (
            _context(folder, entry) for entry in (manifest["context"], manifest.get("step_context"))
        )
        return Model(_LazyKinds(folder.resolve(), dict(manifest["kinds"])), context, targets, host, step_context)


def _target(entry: dict[str, Any]) -> Target:
    of_steps = Intervals(**entry["step_intervals"]) if entry.get("step_intervals") else None
    return Target(
        gpu_from_record(entry["gpu"]), entry["software"], Intervals(**entry["intervals"]), entry["facts"], of_steps
    )


def _context(folder: Path, entry: dict[str, Any] | None) -> ContextModel | None:
    if not entry:
        return None
    if unknown := set(entry["features"]) - set(context_features.FEATURES):
        raise TilewaveError(f"the model in {folder} needs a newer tilewave: unknown features {sorted(unknown)}")
    return ContextModel(entry["features"], entry["parameters"], [_arrays(folder, name) for name in entry["nets"]])


class _LazyKinds(Mapping[str, KindModel]):
    """Reads each kind's files when it is first needed."""

    def __init__(self, folder: Path, entries: dict[str, Any]) -> None:
        self._folder, self._entries = folder, entries
        self._loaded: dict[str, KindModel] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, kind: str) -> KindModel:
        if kind not in self._loaded:
            self._loaded[kind] = self._load(self._entries[kind])
        return self._loaded[kind]

    def _load(self, entry: dict[str, Any]) -> KindModel:
        with _reading(self._folder):
            nets = [_arrays(self._folder, name) for name in entry["nets"]]
            chooser = entry.get("chooser")  # Format 1 has no chooser, blend or workspace.
            return KindModel(
                entry["features"],
                entry["kernel_features"],
                [Kernel(*kernel) for kernel in entry["kernels"]],
                entry["covered"],
                entry["parameters"],
                nets[0],
                unpack_booster(_read(self._folder, entry["booster"])),
                Chooser(chooser["features"], chooser["limits"], nets[1]) if chooser else None,
                Blend(**entry.get("blend", {})),
                unpack_booster(_read(self._folder, entry["workspace"])) if entry.get("workspace") else None,
            )
