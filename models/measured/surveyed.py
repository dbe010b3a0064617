"""Turns surveys into what can be learned from them: features, with the kernel or the engine that the library chose."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...datasets.dataset import Dataset
from ...datasets.schema import Gpu
from ...errors import TilewaveError
from ...features.hardware import Floats
from ...features.heuristic import heuristic_features
from ...features.kernels import Kernel
from ...features.table import feature_table
from ...graph.op import Op
from ...graph.operators.engines import EngineChoice
from ..operators.kernel_table import matrix
from ..operators.predict import learned_as
from .kernel_classes import KernelChoice, classify
from .parallel import in_parallel

_CHUNK_BATCHES = 32
# What the library never sees: PyTorch adds a convolution's bias, and copies its operands, in calls of its own.
_UNSEEN = {"in_bytes", "moved_bytes", "intensity", "l2_fill", "read_share", "roofline_us", "estimate_us"}
_UNSEEN |= {"compute_share", "memory_share"}
_UNSEEN_IN_CONV = {"bias", "copies_input", "copies_weight"}

Batch = dict[str, Any]  # A row of a survey.


class KernelPicks(NamedTuple):
    features: list[str]
    values: Floats  # A row for each operator, a column for each feature.
    kernel: NDArray[np.intp]
    sm_count: Floats


class HeuristicAnswers(NamedTuple):
    features: list[str]
    values: Floats
    tags: NDArray[np.object_]  # As an EngineChoice writes them.


Rows = TypeVar("Rows", KernelPicks, HeuristicAnswers)


def picks_by_kind(
    datasets: Sequence[Dataset], kernels: Mapping[str, list[Kernel]], jobs: int = 1
) -> dict[str, KernelPicks]:
    """Read the surveyed choices of each kind in `kernels`, as indices into that kind's kernel classes."""
    return _by_kind(datasets, "survey", kernels, partial(_picks, kernels), jobs)


def answers_by_kind(
    datasets: Sequence[Dataset],
    kinds: Collection[str],
    jobs: int = 1,
    on_share: Callable[[float], None] = lambda _: None,
) -> dict[str, HeuristicAnswers]:
    """Read the heuristic's answers for these kinds. `on_share` is told of each share of the work that is done."""
    return _by_kind(datasets, "heuristic", kinds, _answers, jobs, on_share)


def _by_kind(
    datasets: Sequence[Dataset],
    table: str,
    kinds: Collection[str],
    read: Callable[..., Rows],
    jobs: int,
    on_share: Callable[[float], None] = lambda _: None,
) -> dict[str, Rows]:
    chunks = [
        (dataset.tables[table].slice(start, _CHUNK_BATCHES), dataset.gpu)
        for dataset in datasets
        for start in range(0, len(dataset.tables[table]), _CHUNK_BATCHES)
    ]
    calls = (partial(_read_batches, batches.to_pylist(), gpu, list(kinds), read) for batches, gpu in chunks)
    parts: dict[str, list[Rows]] = defaultdict(list)
    for found in in_parallel(jobs, calls):
        for kind, part in found:
            parts[kind].append(part)
        on_share(1 / len(chunks))
    return {kind: _joined(found) for kind, found in parts.items()}


def _joined(parts: list[Rows]) -> Rows:
    _, *arrays = zip(*parts, strict=True)
    return type(parts[0])(parts[0].features, *map(np.concatenate, arrays))


def _read_batches(
    batches: list[Batch], gpu: Gpu, kinds: list[str], read: Callable[..., Rows]
) -> list[tuple[str, Rows]]:
    """Draw each batch again, and give `read` the operators that got an answer, with their picks and the choices."""
    from ...graph.zoo.survey import batch_of, checksum

    found = []
    for batch in batches:
        try:
            ops = batch_of(batch["seed"])
            if checksum(ops) != batch["checksum"]:
                raise ValueError("its seed gives other shapes here")
            picked = [(op, pick) for op, pick in zip(ops, batch["picks"], strict=True) if pick is not None]
            if picked and (kind := learned_as(ops[0])) in kinds:
                answered, picks = map(list, zip(*picked, strict=True))
                found.append((kind, read(answered, picks, batch["choices"], gpu)))
        except (IndexError, TypeError, ValueError) as error:
            raise TilewaveError(f"batch {batch['seed']} of the survey cannot be read: {error}") from error
    return found


def _picks(
    kernels: Mapping[str, list[Kernel]], ops: list[Op], picks: list[int], choices: list[str], gpu: Gpu
) -> KernelPicks:
    classes = classify(list(map(KernelChoice.of_survey, choices)), kernels[learned_as(ops[0])])
    columns = feature_table(ops, gpu)
    unseen = _UNSEEN if ops[0].kind == "matmul" else _UNSEEN | _UNSEEN_IN_CONV
    features = [name for name in columns if name not in unseen]
    return KernelPicks(features, matrix(columns, features), classes[picks], np.full(len(ops), float(gpu.sm_count)))


def _answers(ops: list[Op], picks: list[int], choices: list[str], gpu: Gpu) -> HeuristicAnswers:
    tags = np.array([str(EngineChoice.of_tag(choice)) for choice in choices], dtype=object)
    features = heuristic_features(feature_table(ops, gpu))
    return HeuristicAnswers(list(features), matrix(features, list(features)), tags[picks])
