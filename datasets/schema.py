"""Defines the tables and records of a dataset. docs/reference/datasets.md describes each column."""

import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import pyarrow as pa

from .io.forms import ANYTHING, TEXT, Rule, between, check_form, whole

FORMAT_VERSION = 2
PACKED_FORMAT = 3  # Of an `ops.parquet` that is packed. It is written only on request.
# The format that added a table, if not the first. A table after FORMAT_VERSION is written only if it has rows.
TABLES_SINCE = {"survey": 2, "compiled": 4, "heuristic": 5}
NEWEST_FORMAT = max(TABLES_SINCE.values())
GPU_FORM = {
    "name": TEXT,
    "capability": Rule(lambda text: type(text) is str and bool(re.fullmatch(r"\d+\.\d+", text)), 'a version, as "9.0"'),
    **dict.fromkeys(("sm_count", "sm_mhz", "registers_per_sm", "threads_per_sm"), whole(1, 2**31)),
    **dict.fromkeys(("memory_bytes", "l2_bytes", "shared_bytes_per_sm"), whole(1)),
    "memory_gb_per_s": between(1e-3, 1e9),
}
_RUN_FORM = {"id": TEXT, "started": TEXT, "gpu": GPU_FORM, "software": {str: TEXT}, "method": {str: ANYTHING}}


@dataclass(frozen=True)
class Gpu:
    name: str  # As the driver gives it, such as "NVIDIA H200".
    capability: str
    sm_count: int
    sm_mhz: int
    memory_bytes: int
    memory_gb_per_s: float
    l2_bytes: int
    shared_bytes_per_sm: int
    registers_per_sm: int
    threads_per_sm: int

    @property
    def key(self) -> str:
        """Return a short name for the GPU, such as "h200" or "rtx4090"."""
        model = re.search(r"(RTX ?)?[A-Z]*\d+[A-Z]*", self.name, re.IGNORECASE)
        return re.sub(r"[^a-z0-9]", "", (model[0] if model else self.name).lower())


@dataclass(frozen=True)
class Run:
    """Records the conditions of one collection run. Rows refer to it by its `id`."""

    id: str
    started: str
    gpu: Gpu
    software: dict[str, str]  # Versions of the driver, CUDA, cuDNN, PyTorch and the model libraries.
    method: dict[str, Any] = field(default_factory=dict)  # Timer, cache policy, workers, what was swept, throughput.

    @property
    def is_compiled(self) -> bool:
        """Whether it measured networks under `torch.compile`. Such a run measures nothing else."""
        return "compile" in self.method

    @property
    def is_heuristic(self) -> bool:
        """Whether it asked cuDNN's heuristic. Such a run measures nothing, and may not have had its GPU."""
        return "heuristic" in self.method

    @property
    def journal_format(self) -> int:
        own_table = "compiled" if self.is_compiled else "heuristic" if self.is_heuristic else None
        return TABLES_SINCE[own_table] if own_table else FORMAT_VERSION

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Run":
        check_form(record, _RUN_FORM, "run")
        gpu = gpu_from_record(record["gpu"])
        return cls(record["id"], record["started"], gpu, record["software"], record["method"])


def gpu_from_record(record: dict[str, Any]) -> Gpu:
    return Gpu(**{column.name: record[column.name] for column in fields(Gpu)})


_KERNEL = pa.struct(
    {"name": pa.string(), "grid": pa.list_(pa.int32())}
    | dict.fromkeys(("threads", "registers", "shared_bytes", "launches"), pa.int32())
)
_TIMED = {
    "run": pa.string(),
    "family": pa.string(),
    "spread": pa.float32(),
    "replays": pa.int32(),
    "causes_slow_state": pa.bool_(),
    "sm_mhz": pa.int32(),
    "throttle_reasons": pa.int64(),
}
_NETWORK = {
    "recipe": pa.string(),
    **_TIMED,
    "classifier": pa.bool_(),
    "graph_us": pa.float32(),
    "eager_us": pa.float32(),
    "peak_bytes": pa.int64(),
}
_TIMED_KERNEL = pa.struct({"name": pa.string(), "us": pa.float32(), "rows": pa.int64(), "row_length": pa.int64()})
_BATCH = {
    "seed": pa.string(),
    "run": pa.string(),
    "checksum": pa.uint32(),
    "choices": pa.list_(pa.string()),
    "picks": pa.list_(pa.uint16()),
}
# The first column of each table says what was measured. With `run` it identifies a row.
_COLUMNS = {
    "ops": {
        "op": pa.string(),
        **_TIMED,
        "us": pa.float32(),
        "calls": pa.int32(),
        "host_us": pa.float32(),
        "workspace_bytes": pa.int64(),
        "kernels": pa.list_(_KERNEL),
    },
    "networks": _NETWORK,
    "failures": {"item": pa.string(), "run": pa.string(), "reason": pa.string()},
    "survey": _BATCH,
    "compiled": _NETWORK | {"compile_s": pa.float32(), "kernels": pa.list_(_TIMED_KERNEL)},
    "heuristic": _BATCH,
}
TABLES = {name: pa.schema(columns) for name, columns in _COLUMNS.items()}
