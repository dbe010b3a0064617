"""Holds measurements in memory, and checks, merges and summarises them."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import TilewaveError
from ..graph.op import kind_in_json
from .schema import TABLES, Gpu, Run

_REQUIRED = {"ops": ("us", "calls"), **dict.fromkeys(("networks", "compiled"), ("graph_us", "classifier"))}
_POSITIVE = "us", "calls", "graph_us", "eager_us"


@dataclass(frozen=True)
class Dataset:
    runs: dict[str, Run]
    tables: dict[str, pa.Table]  # Keyed as TABLES.

    @classmethod
    def from_rows(cls, runs: Sequence[Run], rows: dict[str, list[dict[str, Any]]]) -> "Dataset":
        tables = {name: pa.Table.from_pylist(rows.get(name, []), schema) for name, schema in TABLES.items()}
        return cls({run.id: run for run in runs}, tables)

    @property
    def ops(self) -> pa.Table:
        return self.tables["ops"]

    @property
    def networks(self) -> pa.Table:
        return self.tables["networks"]

    @property
    def compiled(self) -> pa.Table:
        return self.tables["compiled"]

    @property
    def survey(self) -> pa.Table:
        return self.tables["survey"]

    @property
    def heuristic(self) -> pa.Table:
        return self.tables["heuristic"]

    @property
    def gpu(self) -> Gpu:
        return self.latest_run.gpu

    @property
    def latest_run(self) -> Run:
        """The latest run that had the GPU, if any had."""
        return max(self.runs.values(), key=lambda run: (not run.is_heuristic, run.started))

    def items(self) -> set[str]:
        """Return the JSON of every operator and recipe that was measured uncompiled, or that failed so."""
        tables = self.ops, self.networks, self._failures(compiled=False)
        return {item for table in tables for item in table.column(0).to_pylist()}

    def compiled_items(self) -> set[str]:
        """Return the JSON of every recipe that was measured under `torch.compile`, or that failed so."""
        return {*self.compiled["recipe"].to_pylist(), *self._failures(compiled=True)["item"].to_pylist()}

    def uncompiled(self) -> "Dataset":
        """Return the dataset without the runs under `torch.compile` and their rows. It may be left with no run."""
        runs = {key: run for key, run in self.runs.items() if not run.is_compiled}
        rest = {"compiled": self.compiled.slice(0, 0), "failures": self._failures(compiled=False)}
        return Dataset(runs, self.tables | rest)

    def _failures(self, compiled: bool) -> pa.Table:
        runs = pa.array([key for key, run in self.runs.items() if run.is_compiled == compiled], pa.string())
        return self.tables["failures"].filter(pc.is_in(self.tables["failures"]["run"], runs))

    def summary(self) -> dict[str, Any]:
        distinct = self.ops["op"].unique().to_pylist()
        kinds = Counter(map(kind_in_json, distinct))
        spreads = self.ops["spread"].drop_null().to_numpy()  # Imported rows have none.
        return {
            "gpus": sorted({run.gpu.name for run in self.runs.values()}),
            "operators": len(distinct),
            "operator_rows": self.ops.num_rows,
            "operators_by_kind": dict(kinds.most_common()),
            "networks": len(self.networks["recipe"].unique()),
            "network_families": len(self.networks["family"].unique()),
            "compiled_networks": len(self.compiled["recipe"].unique()),
            "compiled_families": len(self.compiled["family"].unique()),
            "surveyed": len(pc.list_flatten(self.survey["picks"]).drop_null()),
            "heuristic_answers": len(pc.list_flatten(self.heuristic["picks"]).drop_null()),
            "failures": self.tables["failures"].num_rows,
            "median_spread": float(np.median(spreads)) if len(spreads) else None,
            "runs": [run.to_record() for run in sorted(self.runs.values(), key=lambda run: run.started)],
        }


def check_rows(name: str, table: pa.Table, runs: Collection[str]) -> None:
    """Raise a ValueError for values that no collector writes. A table's types do not rule them out."""

    def require(holds: Any, column: str, text: str) -> None:
        if not pc.all(holds, min_count=0).as_py():  # A null, which stands for "not measured", passes.
            raise ValueError(f"a row's {column} {text}")

    for column in (table.column_names[0], "run", *_REQUIRED.get(name, ())):
        require(pc.is_valid(table[column]), column, "is missing")
    require(pc.is_in(table["run"], pa.array(list(runs), pa.string())), "run", "is not described")
    if name == "ops":
        require(pc.match_substring_regex(table["op"], r'^\{"name":"[^"]+",'), "op", "is not an operator record")
        for field in ("name", "grid", "launches"):  # A memory copy has none of the others.
            require(pc.is_valid(pc.struct_field(pc.list_flatten(table["kernels"]), field)), "kernels", f"lack {field}")
    for column in set(_POSITIVE) & set(table.column_names):
        values = table[column]
        require(pc.and_(pc.greater(values, 0), pc.is_finite(values)), column, "is not a number above zero")


def check_compatible(runs: Sequence[Run], *, mix_versions: bool = False) -> None:
    """Refuse runs from different GPUs or cuDNN versions, whose timings do not describe one system."""
    if len(names := sorted({run.gpu.name for run in runs})) > 1:
        raise TilewaveError(f"cannot mix measurements of {' and '.join(names)}: keep one dataset for each GPU")
    if not mix_versions and len(versions := sorted({run.software.get("cudnn", "none") for run in runs})) > 1:
        raise TilewaveError(
            f"cannot mix measurements from cuDNN {' and '.join(versions)}, which may choose different kernels."
            " To do so anyway, run: tilewave data merge --mix-versions"
        )


def union(datasets: Sequence[Dataset]) -> Dataset:
    """Join datasets. A row that is in several counts once, as the last has it. A repeat from another run is kept."""
    tables = {}
    for name in TABLES:
        table = pa.concat_tables([dataset.tables[name] for dataset in datasets])
        keys = zip(table.column(0).to_pylist(), table["run"].to_pylist(), strict=True)
        rows = {key: index for index, key in enumerate(keys)}
        tables[name] = table.take(pa.array([rows[key] for key in sorted(rows)], pa.int64()))  # Sorted rows pack best.
    return Dataset({key: run for dataset in datasets for key, run in dataset.runs.items()}, tables)
