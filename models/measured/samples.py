"""Turns datasets into what operator models learn from: features, targets and the kernels that the library chose."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from ...datasets.dataset import Dataset
from ...datasets.schema import Gpu
from ...features import hardware
from ...features.hardware import Floats
from ...features.kernels import Kernel, Launch
from ...features.table import Columns, feature_table
from ...graph.kinds import UNKNOWN
from ...graph.op import kind_in_json, op_from_json
from ...graph.operators.attention import is_fused
from ...graph.passes.cudnn_benchmark import is_benchmarked
from ..operators.predict import learned_as
from .kernel_classes import OTHER_KERNEL, KernelChoice, classify, describe_launches, find_kernels
from .learned_kinds import LEARNED_KINDS
from .parallel import Call, in_parallel

_CHUNK_ROWS = 20_000


@dataclass(frozen=True)
class Samples:
    """The measured operators of one kind, on one or more GPUs."""

    gpus: list[Gpu]
    kernels: list[Kernel]
    columns: Columns
    us: Floats
    calls: NDArray[np.intp]
    gpu: NDArray[np.intp]  # An index into `gpus`.
    kernel: NDArray[np.intp]  # An index into `kernels`.
    family: NDArray[np.str_]
    workspace_bytes: Floats  # NaN where it was not measured.
    ops: Sequence[str] = field(default=(), repr=False)  # As JSON.

    def __len__(self) -> int:
        return len(self.us)

    @property
    def target(self) -> Floats:
        return np.log(self.us / self.columns["estimate_us"])

    @property
    def weight(self) -> Floats:
        """Weigh slow operators more, since they hold more of a network's time."""
        weight = np.clip(self.us, 2, 300) ** 0.25
        return np.asarray(weight / weight.mean())

    def take(self, rows: NDArray[Any] | slice) -> "Samples":
        """Return some rows, by mask, index or slice, without their `ops`."""
        names = "us", "calls", "gpu", "kernel", "family", "workspace_bytes"
        arrays = {name: getattr(self, name)[rows] for name in names}
        return replace(self, columns={name: column[rows] for name, column in self.columns.items()}, ops=(), **arrays)


class _Chunk(NamedTuple):
    """Some rows of one kind, from one GPU."""

    table: pd.DataFrame  # With the columns op, family, us, calls, workspace_bytes and gpu.
    columns: Columns
    choices: list[KernelChoice]
    launches: list[Launch | None]


def samples_by_kind(
    datasets: Sequence[Dataset],
    jobs: int = 1,
    only: Collection[str] = (),
    on_rows: Callable[[int], None] = lambda _: None,
) -> dict[str, Samples]:
    """Group the measured operators by kind. One that a GPU measured several times counts once, at its median.

    If `only` names some kinds, the others are not read. `on_rows` is told of each number of rows that is done.
    """
    parts: dict[str, list[_Chunk]] = defaultdict(list)
    for found in in_parallel(jobs, (call for gpu, data in enumerate(datasets) for call in _chunks(data, gpu, only))):
        for kind, part in found.items():
            parts[kind].append(part)
        on_rows(sum(len(part.table) for part in found.values()))
    return {kind: _joined(kind, parts[kind], [dataset.gpu for dataset in datasets]) for kind in sorted(parts)}


def _chunks(dataset: Dataset, gpu: int, only: Collection[str]) -> Iterator[Call]:
    table = dataset.ops.select(["op", "family", "us", "calls", "workspace_bytes"]).to_pandas()
    if only:
        table = table[table["op"].map(kind_in_json).isin([LEARNED_KINDS[kind] for kind in only])].copy()
    table["us"] = hardware.without_graph_launch_us(dataset.gpu, table["us"].astype(np.float64), table["calls"])
    table = table.assign(us=table.groupby("op")["us"].transform("median"), gpu=gpu).drop_duplicates("op")
    for start in range(0, len(table), _CHUNK_ROWS):
        rows = table.iloc[start : start + _CHUNK_ROWS]
        yield partial(_read, rows.copy(), dataset.ops["kernels"].take(rows.index.to_numpy()), dataset.gpu, only)


def _read(table: pd.DataFrame, kernels: pa.ChunkedArray, gpu: Gpu, only: Collection[str]) -> dict[str, _Chunk]:
    ops, launched = [op_from_json(text) for text in table["op"]], kernels.to_pylist()
    members: dict[str, list[int]] = defaultdict(list)
    for row, op in enumerate(ops):
        if only and learned_as(op) not in only:
            continue
        if is_benchmarked(op):  # Only fit/cudnn_benchmark.py learns from these.
            continue
        if op.kind != UNKNOWN and (op.kind != "attention" or is_fused(op)):  # The tracer takes the unfused form apart.
            members[learned_as(op)].append(row)
    parts = {}
    for kind, rows in members.items():
        choices, launches = describe_launches([launched[row] or [] for row in rows])
        parts[kind] = _Chunk(table.iloc[rows], feature_table([ops[row] for row in rows], gpu), choices, launches)
    return parts


def _joined(kind: str, parts: list[_Chunk], gpus: list[Gpu]) -> Samples:
    table = pd.concat([part.table for part in parts])
    columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
    choices = [choice for part in parts for choice in part.choices]
    kernels = [OTHER_KERNEL]
    if "gemm_batch" in columns:
        kernels = find_kernels(choices, [launch for part in parts for launch in part.launches], columns)
    return Samples(
        gpus,
        kernels,
        columns,
        us=table["us"].to_numpy(),
        calls=table["calls"].to_numpy(np.intp),
        gpu=table["gpu"].to_numpy(np.intp),
        kernel=classify(choices, kernels),
        family=table["family"].to_numpy(np.str_),
        workspace_bytes=table["workspace_bytes"].to_numpy(np.float64),
        ops=table["op"].tolist(),
    )
