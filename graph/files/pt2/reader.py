"""Turns a .pt2 file into a module without weights."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ....errors import TilewaveError, first_line
from ...notice import Notice
from ...pytorch.convert import DTYPES
from ...pytorch.environment import isolated
from ..common.axes import BATCH
from ..common.file_model import DeclaredInput, FileModel
from . import modes
from .archive import ZIP_ERRORS, Archive
from .attention_modules import ROOT_LAYER, restore_modules
from .model import Exported, ReplayPlan
from .precision import mark_widening_casts
from .program import Pt2Program, parse_graph
from .recompose import recompose
from .schema import DynamicSize, argument, names_in, only, size_of, text
from .symbols import symbol_of
from .weights import WeightLoader, submodule_at

_PATH_KEYS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_RESULTS = ("user_output", "loss_output")  # The others are new values of buffers, which a module writes in place.
_DAMAGE = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_DECOMPOSED = Notice(
    "decomposed",
    "the program was saved after run_decompositions(), so it may run other operators than its module, and any "
    "recurrent layer step by step: for the module's time, save it without",
)


@isolated
def read_pt2(path: Path) -> FileModel:
    try:
        zipped = zipfile.ZipFile(path)
    except ZIP_ERRORS as error:
        raise TilewaveError(f"{path} is cut short, or is no archive from torch.export.save: {error}") from error
    try:
        with zipped:
            archive = Archive(path, zipped)
            record, weights = archive.program(), WeightLoader(archive)
            try:
                return _model(record, weights)
            except TilewaveError as error:
                raise TilewaveError(f"cannot read {path}: {error}") from error
    except _DAMAGE as error:
        raise TilewaveError(f"{path} is damaged: {first_line(error)}") from error


def _model(record: Mapping[str, Any], weights: WeightLoader) -> FileModel:
    graph, signature = record["graph_module"]["graph"], record["graph_module"]["signature"]
    program = parse_graph(graph)
    specs = [only(spec) for spec in signature["input_specs"]]
    paths = {
        kind: {text(spec["arg"]["name"]): text(spec[key]) for found, spec in specs if found == kind}
        for kind, key in _PATH_KEYS.items()
    }
    given = [argument(spec["arg"]) for kind, spec in specs if kind == "user_input"]
    inputs = [name for name in names_in(given) if name in program.tensors]
    fixed = {name: _example(graph, name) for name in names_in(given) if name not in program.tensors}
    kinds = [only(spec)[0] for spec in signature["output_specs"]]
    program.outputs = [each for each, kind in zip(program.outputs, kinds, strict=True) if kind in _RESULTS]
    declared, symbols = _declared(program, inputs)
    programs = program.with_inner()
    training = modes.exported_mode(programs)
    wholes: dict[str, torch.nn.Module] = {}
    for each in programs:
        wholes |= restore_modules(each, paths["parameter"])
        recompose(each)
        mark_widening_casts(each)
    if "" in wholes:
        wholes = {ROOT_LAYER: wholes[""]}
        paths["parameter"] = {name: f"{ROOT_LAYER}.{path}" for name, path in paths["parameter"].items()}
    notices = [
        Notice("assumed_input", f"the input {name} is a number: assumed {value}, as in the export", name)
        for name, value in fixed.items()
    ]
    notices += [_DECOMPOSED] * ("TRAINING" not in record.get("verifiers", ["TRAINING"]))
    ranges = _ranges(record["range_constraints"], symbols)
    counters = frozenset(name for name, path in paths["buffer"].items() if path.endswith("num_batches_tracked"))
    plan = ReplayPlan(program, fixed, symbols, ranges, counters, training, notices)
    model = Exported(declared, plan)
    model.constants = {text(spec["name"]): argument(spec["value"]) for kind, spec in specs if kind == "constant_input"}
    for path, module in wholes.items():
        owner, _, name = path.rpartition(".")
        submodule_at(model, owner)._modules[name] = module
    _add_weights(model, paths, weights)
    held = [*(name for name in paths["parameter"] if name in plan.weights), *inputs]
    plan.reference = next((name for name in held if DTYPES[program.stored(name).dtype].is_floating_point), None)
    for each in programs:
        each.plan_frees()
        for path in dict.fromkeys(scope.path for step in each.steps for scope in step.scopes):
            submodule_at(model, path)
    return model.eval()


def _add_weights(model: Exported, paths: Mapping[str, Mapping[str, str]], weights: WeightLoader) -> None:
    """Add the weights to the module. A tied one is listed under each of its names, but is added only once."""
    program, members = model.plan.program, weights.members
    used = {name for step in program.steps for name in step.reads}.union(names_in(program.outputs))
    every = [(name, path, kind) for kind, named in paths.items() for name, path in named.items()]
    held = {(members[path], program.stored(name)) for name, path, _ in every if name in used and path in members}
    for name, path, kind in every:
        stored = program.stored(name)
        if name in used or (members.get(path), stored) not in held:
            model.plan.weights[name] = weights.add(model, path, stored, kind == "parameter")


def _declared(program: Pt2Program, inputs: list[str]) -> tuple[list[DeclaredInput], dict[str, str]]:
    """Return the inputs, and each symbol's axis. Files keep no names of axes, so each is named for its first use."""
    axes: dict[str, str] = {}
    declared = []
    for name in inputs:
        stored = program.stored(name)
        for index, size in enumerate(stored.sizes):
            if isinstance(size, DynamicSize) and size.text not in axes:
                axes[size.text] = f"{name}_{index}" if index else f"{name}_{BATCH}" if BATCH in axes.values() else BATCH
        shape = tuple(axes[size.text] if isinstance(size, DynamicSize) else size for size in stored.sizes)
        declared.append(DeclaredInput(name, stored.dtype, shape, stored.example().suggests_channels_last))
    return declared, {symbol: axis for written, axis in axes.items() if (symbol := symbol_of(written))}


def _ranges(constraints: Mapping[str, Any], symbols: Mapping[str, str]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for symbol in symbols.keys() & constraints.keys():
        least, most = (constraints[symbol][key] for key in ("min_val", "max_val"))
        # An export takes every size to be two or more, yet its program accepts one.
        ranges[symbols[symbol]] = int(least) if least and least > 2 else 1, math.inf if most is None else int(most)
    return dict(sorted(ranges.items()))


def _example(graph: Mapping[str, Any], name: str) -> int | None:
    size = size_of(graph["sym_int_values"][name])
    return size.hint if isinstance(size, DynamicSize) else size
