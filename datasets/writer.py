"""Adds a run to a dataset row by row, so that a kill at any moment loses no finished row."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from . import store
from .dataset import Dataset, check_compatible, union
from .io.atomic import write_atomically, writing
from .schema import Run


@dataclass(frozen=True)
class Writer:
    journal: IO[str]
    run: Run
    before: Dataset  # What the folder held when the run began.

    def add(self, table: str, row: dict[str, Any]) -> None:
        """Add a row. It replaces one that this run has added for the same item."""
        with writing(Path(self.journal.name)):
            self.journal.write(json.dumps([table, row | {"run": self.run.id}]) + "\n")
            self.journal.flush()


@contextlib.contextmanager
def appending(folder: Path, run: Run) -> Iterator[Writer]:
    """Yield a writer that adds rows to a journal. This run, or the next after a kill, folds it into the tables."""
    with store.locked(folder):
        before = store.load_or_empty(folder)
        check_compatible([run, before.latest_run] if before.runs else [])
        path = folder / store.JOURNAL
        if path.exists():
            store.save(before, folder)
        header = {"format": run.journal_format, "run": run.to_record()}
        write_atomically(path, json.dumps(header).encode() + b"\n")
        with writing(path):
            journal = path.open("a", encoding="utf-8")
        try:
            yield Writer(journal, run, before)
        finally:
            with contextlib.suppress(OSError):  # Only a row that `add` has reported as failed is left to write.
                journal.close()
            # The run comes last: its record may have gained the totals since the journal began.
            store.save(union([store.load(folder), Dataset.from_rows([run], {})]), folder)
            path.unlink()
