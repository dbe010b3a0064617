"""Runs a survey: workers answer seeded batches of operators, and each batch becomes one row of a dataset."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...datasets.schema import Run
from ...datasets.writer import appending
from ...graph.op import Op
from ...graph.zoo.survey import batch_of, checksum
from ..workers.processes import farmed

_BATCHES_A_SEED = 10**6

Ask = Callable[[Op], str]  # The answer is empty if there is none.


class Surveyed(NamedTuple):
    seconds: float
    ops: int
    interrupted: bool = False


class Questions(NamedTuple):
    """What a survey asks, and where it keeps the answers."""

    table: str
    set_up: Callable[[], Ask]  # Each worker calls it once.
    seeds: Iterator[str]


def batch_seeds(seed: int, gradients: Sequence[str] = ()) -> Iterator[str]:
    """Yield the seeds of batches without end: of these kinds of gradient in turn, or else of forward operators."""
    prefixes = [f"{kind}/" for kind in gradients] or [""]
    return (f"{prefix}{number}" for number in itertools.count(seed * _BATCHES_A_SEED) for prefix in prefixes)


def run_survey(
    questions: Questions, out: Path, run: Run, seconds: float, on_progress: Callable[[Surveyed], None]
) -> Surveyed:
    """Survey until the time is up or Ctrl-C is pressed. Batches that `out` already holds are skipped."""
    started, ops = time.monotonic(), 0
    with appending(out, run) as writer:
        known = set(writer.before.tables[questions.table]["seed"].to_pylist())
        seeds = (seed for seed in questions.seeds if seed not in known)
        rows = farmed(_set_up_worker, (questions.set_up,), seeds, run.method["workers"], started + seconds)
        try:
            with contextlib.closing(rows):
                for row in rows:
                    writer.add(questions.table, row)
                    ops += sum(pick is not None for pick in row["picks"])
                    on_progress(Surveyed(time.monotonic() - started, ops))
        except KeyboardInterrupt:
            return Surveyed(time.monotonic() - started, ops, interrupted=True)
    return Surveyed(time.monotonic() - started, ops)


def _set_up_worker(set_up: Callable[[], Ask]) -> Callable[[str], dict[str, Any]]:
    ask = set_up()
    return lambda seed: survey_row(seed, ask)


def survey_row(seed: str, ask: Ask) -> dict[str, Any]:
    """Survey one batch. An operator without an answer gets no pick."""
    ops = batch_of(seed)
    found = list(map(ask, ops))
    choices = [choice for choice, _ in Counter(filter(None, found)).most_common()]  # This order packs best.
    index = {choice: position for position, choice in enumerate(choices)}
    picks = [index.get(choice) for choice in found]
    return {"seed": seed, "checksum": checksum(ops), "choices": choices, "picks": picks}
