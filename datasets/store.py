"""Reads and writes a dataset's folder: a Parquet file for each table, and the journal of an unfinished run."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from ..errors import TilewaveError, unknown_choice
from . import packed_ops
from .dataset import Dataset, check_compatible, check_rows, union
from .io.atomic import write_atomically, writing
from .io.reading import check_format, damage_reported
from .schema import FORMAT_VERSION, NEWEST_FORMAT, PACKED_FORMAT, TABLES, TABLES_SINCE, Run

BUNDLED = Path(__file__).with_name("bundled")
JOURNAL = "journal.jsonl"
_FIRST_SAVE = ".first-save"  # While it exists, tables without `ops` are the remains of a failure, and no damage.
_REPEATING = "run family spread replays sm_mhz throttle_reasons calls host_us".split()
_REPEATING += [f"kernels.list.element.{name}" for name in "name threads registers shared_bytes launches".split()]
_PACKED_ENCODINGS: dict[str, Any] = {
    "use_dictionary": ["op_form", *_REPEATING],
    "column_encoding": {
        "op_sizes": "DELTA_LENGTH_BYTE_ARRAY",
        "kernels.list.element.grid.list.element": "BYTE_STREAM_SPLIT",
    },
}


def bundled_names() -> list[str]:
    return sorted(folder.name for folder in BUNDLED.glob("*") if is_dataset(folder))


def is_dataset(folder: Path) -> bool:
    tables = ["ops"] if (folder / _FIRST_SAVE).is_file() else TABLES
    return any((folder / name).is_file() for name in (JOURNAL, *(f"{table}.parquet" for table in tables)))


def load(source: str | Path) -> Dataset:
    """Read a dataset folder, or a bundled dataset by its GPU's name."""
    folder = Path(source)
    if not is_dataset(folder):
        if str(source) in bundled_names():
            return load(BUNDLED / source)
        if folder.exists():
            raise TilewaveError(f"{folder} is not a dataset: it has no ops.parquet")
        raise TilewaveError(f"no such folder, and {unknown_choice('dataset', str(source), bundled_names())}")
    journal = [_read_journal(folder / JOURNAL)] if (folder / JOURNAL).exists() else []
    # A journal beside only some of the tables is a first save that was cut short.
    if journal:
        return union(journal + [_read_table(path)[0] for path in _table_paths(folder) if path.exists()])
    ops, version = _read_table(folder / "ops.parquet")
    others = [path for path in _table_paths(folder)[1:] if path.exists() or TABLES_SINCE.get(path.stem, 1) <= version]
    return union([ops, *(_read_table(path)[0] for path in others)])


def load_or_empty(folder: Path) -> Dataset:
    return load(folder) if is_dataset(folder) else Dataset.from_rows([], {})


def footer_runs(folder: Path) -> list[Run]:
    """Return a dataset's runs from the footer of its `ops` table, without reading or checking any rows."""
    header = json.loads(pq.read_schema(folder / "ops.parquet").metadata[b"tilewave"])
    return [Run.from_record(run) for run in header["runs"]]


def _table_paths(folder: Path) -> list[Path]:
    return [folder / f"{table}.parquet" for table in TABLES]


def save(dataset: Dataset, folder: Path, *, level: int = 9, pack: bool = False) -> None:
    """Write a dataset's tables. If the folder held no dataset, it holds none after a failure either."""
    with writing(folder):
        if not is_dataset(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _FIRST_SAVE).touch()
        try:
            _write_tables(dataset, folder, level, pack)
        finally:
            _end_first_save(folder)


def _end_first_save(folder: Path) -> None:
    """Remove the mark of a first save, and its tables too if it never reached the last one."""
    if (folder / _FIRST_SAVE).exists():
        if not is_dataset(folder):
            for path in _table_paths(folder):
                path.unlink(missing_ok=True)
        (folder / _FIRST_SAVE).unlink()


def _write_tables(dataset: Dataset, folder: Path, level: int, pack: bool) -> None:
    runs = [run.to_record() for run in dataset.runs.values()]
    for name, table in reversed(dataset.tables.items()):  # The format of `ops` says which tables to expect.
        version = max(FORMAT_VERSION, TABLES_SINCE.get(name, 1))
        if version > FORMAT_VERSION and not len(table):
            continue
        sink, options = pa.BufferOutputStream(), {}
        header = {"format": version, "runs": runs}
        if name == "ops":
            table = _by_kernels(table)
            if pack:
                table, options, header["format"] = packed_ops.pack(table), _PACKED_ENCODINGS, PACKED_FORMAT
        pq.write_table(
            table.replace_schema_metadata({"tilewave": json.dumps(header)}),
            sink,
            compression="zstd",
            compression_level=level,
            data_page_size=2**24,
            dictionary_pagesize_limit=2**26 if name in ("survey", "heuristic") or pack else None,
            write_page_checksum=True,
            **options,
        )
        write_atomically(folder / f"{name}.parquet", sink.getvalue().to_pybytes())


def _by_kernels(ops: pa.Table) -> pa.Table:
    """Sort rows by the kernels that they launch, which makes the file a sixth smaller. Loading undoes it."""
    if not len(ops):
        return ops
    launches = ops["kernels"].combine_chunks()
    names = pa.ListArray.from_arrays(launches.offsets, launches.values.field("name"))
    return ops.take(pc.sort_indices(pc.binary_join(names, "\n")))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other writers out. The lock ends with its process, so a kill leaves none."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
            _end_first_save(folder)  # In case it was killed.
        except Timeout as error:
            raise TilewaveError(f"another collector or merge is writing to {folder}") from error
        except OSError as error:
            raise TilewaveError(f"cannot write to {folder}: {error.strerror}") from error
        yield


def merge(sources: Sequence[str | Path], out: Path, *, mix_versions: bool = False, pack: bool = False) -> Dataset:
    """Write the union of `sources` to `out`, compressed as far as it goes. What `out` already holds is kept."""
    return add([load(source) for source in sources], out, mix_versions=mix_versions, level=19, pack=pack)


def add(datasets: Sequence[Dataset], out: Path, *, mix_versions: bool = False, **save_options: Any) -> Dataset:
    """Add datasets to a folder, and return all that it holds then."""
    with locked(out):
        merged = union([*datasets, load_or_empty(out)])
        check_compatible(list(merged.runs.values()), mix_versions=mix_versions)
        save(merged, out, **save_options)
    return merged


def _read_table(path: Path) -> tuple[Dataset, int]:
    """Return a dataset that holds one table, and the format version that the table was written in."""
    with damage_reported(f"{path} is missing, damaged or not from tilewave"):
        table = pq.ParquetFile(path, page_checksum_verification=True).read()
        header = json.loads(table.schema.metadata[b"tilewave"])
        check_format(header, NEWEST_FORMAT, path, "header")
        empty = Dataset.from_rows([Run.from_record(run) for run in header["runs"]], {})
        table = packed_ops.unpack(table) if header["format"] == PACKED_FORMAT else table
        table = table.select(TABLES[path.stem].names).cast(TABLES[path.stem]).replace_schema_metadata()
        table.validate(full=True)
        check_rows(path.stem, table, empty.runs)
    return Dataset(empty.runs, empty.tables | {path.stem: table}), header["format"]


def _read_journal(path: Path) -> Dataset:
    with damage_reported(f"{path} is damaged"):
        *lines, _cut_short = path.read_bytes().split(b"\n")
        header, *entries = map(json.loads, lines)
        check_format(header, NEWEST_FORMAT, path, "header")
        rows: dict[str, list[dict[str, Any]]] = {}
        for table, row in entries:
            if not all(isinstance(row[column], str) for column in (TABLES[table].names[0], "run")):
                raise ValueError("a row does not name its item and its run")
            rows.setdefault(table, []).append(row)
        dataset = Dataset.from_rows([Run.from_record(header["run"])], rows)
        for name, found in dataset.tables.items():
            check_rows(name, found, dataset.runs)
        return dataset
