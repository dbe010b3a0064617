"""Holds predictions beside measurements, in the tables that `evaluate` reads and that a model folder stores."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...datasets.io.atomic import write_atomically
from ...datasets.io.reading import damage_reported
from ...errors import TilewaveError
from ...features.hardware import Floats
from ..network.intervals import COVERAGE, Intervals, Uncertainties
from ..verdict import at_least

FORMAT_VERSION = 1
_MAX_ROWS = 1500  # Of each operator kind on each GPU. A random sample gives the same errors from a small file.
_STEPS = 2**12  # Of a stored number's mantissa. That keeps it to 0.03%, in half the space.
_SLACK = 1.01  # Keeps the network that sets a width inside it after its times are rounded.
_ORDER = ["gpu", "kind", "family"]
_SHARED = dict.fromkeys(("gpu", "family"), pa.string())
_SHARED |= dict.fromkeys(("measured_us", "predicted_us", "roofline_us"), pa.float32())
_COLUMNS = {
    "operators": _SHARED | {"kind": pa.string()},
    "networks": _SHARED | {"classifier": pa.bool_()} | dict.fromkeys(Uncertainties._fields, pa.float32()),
}


class Results(NamedTuple):
    operators: pd.DataFrame
    networks: pd.DataFrame

    def on(self, gpu: str) -> "Results":
        return Results(*(table[table["gpu"] == gpu] if len(table) else table for table in self))


def mean_error(table: pd.DataFrame, column: str = "predicted_us") -> float:
    return float((table[column] / table["measured_us"] - 1).abs().mean())


def errors_and_uncertainties(networks: pd.DataFrame) -> tuple[Floats, Floats]:
    """Return what intervals are fitted to and checked on: each network's log error, and its row of Uncertainties."""
    log_errors = np.log((networks["predicted_us"] / networks["measured_us"]).to_numpy())
    return log_errors, networks[list(Uncertainties._fields)].to_numpy()


def covering(intervals: Intervals, networks: pd.DataFrame) -> Intervals:
    """Widen intervals that were fitted to other cases, by the least that makes them cover these networks.

    Only their constant grows, since an error that they did not foresee need not follow their uncertainties.
    """
    if not len(networks):
        return intervals
    log_errors, uncertainties = errors_and_uncertainties(networks)
    foreseen = Intervals([0.0, *intervals.weights[1:]]).half_width(uncertainties)
    needed = np.sort(np.sqrt(np.maximum(log_errors**2 - foreseen**2, 0)))
    conformal_rank = min(math.ceil((len(needed) + 1) * COVERAGE), len(needed))
    return at_least(intervals, _SLACK * float(needed[conformal_rank - 1]))


def check_facts(operators: pd.DataFrame, networks: pd.DataFrame, steps: pd.DataFrame) -> dict[str, Any]:
    """Return what a manifest records about a model's held-out errors."""
    return {
        "operator_error": mean_error(operators) if len(operators) else None,
        "networks": len(networks),
        "held_out_error": mean_error(networks) if len(networks) else None,
        "training_steps": len(steps),
        "held_out_step_error": mean_error(steps) if len(steps) else None,
    }


def save(results: Results, folder: Path) -> None:
    _save_table("operators", _sampled(results.operators), folder)
    _save_table("networks", results.networks, folder)


def replace_operators(stored: pd.DataFrame, kinds: Collection[str], new: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Save the `stored` operator results with new ones for these kinds, and return them."""
    kept = stored[~stored["kind"].isin(kinds)]
    operators = pd.concat([kept, _sampled(new)]).sort_values(_ORDER) if len(new) else kept
    _save_table("operators", operators, folder)
    return operators


def _sampled(operators: pd.DataFrame) -> pd.DataFrame:
    if not len(operators):
        return operators
    shuffled = operators.sample(frac=1, random_state=0)
    groups = shuffled.groupby(["gpu", "kind", shuffled["family"].str.startswith("staircase")])
    return groups.head(_MAX_ROWS).sort_values(_ORDER)


def _save_table(name: str, frame: pd.DataFrame, folder: Path) -> None:
    narrow = frame.assign(
        **{column: _rounded(frame[column]) for column in frame.columns if frame[column].dtype.kind == "f"}
    )
    table = pa.Table.from_pandas(narrow, preserve_index=False)
    table = table.replace_schema_metadata({"format": str(FORMAT_VERSION)})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", compression_level=19, write_page_checksum=True)
    write_atomically(folder / f"held_out_{name}.parquet", sink.getvalue().to_pybytes())


def _rounded(values: "pd.Series[float]") -> NDArray[np.float32]:
    mantissa, exponent = np.frexp(values.to_numpy())
    return np.asarray(np.ldexp(np.round(mantissa * _STEPS) / _STEPS, exponent), np.float32)


def _checked(table: pa.Table, columns: dict[str, pa.DataType]) -> pa.Table:
    table.validate(full=True)
    for name, kind in columns.items() if len(table) else ():
        found = table[name].type
        if table[name].null_count or not (found == kind or (kind, found) == (pa.string(), pa.large_string())):
            raise ValueError(f"{name} must be of type {kind} in every row")
        if kind == pa.float32() and not np.isfinite(table[name].to_numpy()).all():
            raise ValueError(f"{name} must be a number in every row")
    return table


def load(folder: Path) -> Results:
    frames = []
    for name in Results._fields:
        path = folder / f"held_out_{name}.parquet"
        with damage_reported(f"{path} is missing or damaged"):
            table = pq.ParquetFile(path, page_checksum_verification=True).read()
            if int(table.schema.metadata[b"format"]) > FORMAT_VERSION:
                raise TilewaveError(f"{path} needs a newer tilewave")
            frames.append(_checked(table, _COLUMNS[name]).to_pandas())
    operators, networks = frames
    return Results(operators, networks if "train" in networks else networks.assign(train=False))  # Models 1 and 2.
