"""Runs a sweep or a plan for a time budget, and adds the rows to a dataset."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..datasets.writer import appending
from ..errors import TilewaveError
from .cluster.dispatch import collect_on_cluster
from .plan.items import Job, Outcome, read_plan
from .runs.backlog import Backlog
from .runs.backlog import Progress as Progress
from .runs.budget import check_budget
from .runs.order import MODEL_LIBRARIES, Order, plan_jobs
from .runs.parts import fold_leftovers
from .runs.station import Station
from .sweep.jobs import Sweep
from .sweep.training import TrainingSweep


def collect(
    out: Path,
    *,
    seconds: float,
    seed: int = 0,
    plan: Path | None = None,
    device: str = "cuda",
    workers: int | None = None,
    train: bool = False,
    sweep: Sweep | None = None,
    method: Mapping[str, Any] | None = None,
    ray: str | None = None,
    on_progress: Callable[[Progress], None] = lambda _: None,
    on_notice: Callable[[str], None] = lambda _: None,
) -> Progress:
    """Measure until the time is up, the plan ends or Ctrl-C is pressed. What `out` already holds is skipped.

    With `train`, the sweep is of training steps and of the operators that only they have. A `sweep` takes the
    place of either. `method` adds to what the run records about itself. `ray` is the address of a cluster to
    measure on, and `on_notice` hears of the collectors that are lost or left out there.
    """
    if train and plan:
        raise TilewaveError("a plan says itself what to measure: leave out --train or --plan")
    check_budget(seconds)
    if plan:
        items = read_plan(plan)
        builders = frozenset(getattr(item.subject, "builder", "") for item in items)
        order, jobs = Order(device, workers, None, builders, dict(method or {})), plan_jobs(items)
    else:
        sweep = sweep or (TrainingSweep if train else Sweep)(seed, small=device == "cpu")
        order, jobs = Order(device, workers, sweep, frozenset(MODEL_LIBRARIES), dict(method or {})), []
    if ray is not None:
        return collect_on_cluster(ray, out, order, jobs, seconds, on_progress, on_notice)
    return _collect_here(out, order, jobs, seconds, on_progress)


def _collect_here(
    out: Path, order: Order, jobs: Sequence[Job], seconds: float, on_progress: Callable[[Progress], None]
) -> Progress:
    started, station = time.monotonic(), Station(order)
    run, max_items, max_draws = station.offer
    fold_leftovers(out)
    with appending(out, run) as writer:
        backlog = Backlog(writer.before.items(), len(jobs) or order.first_open_job(writer.before.runs.values()), jobs)
        share = backlog.join(max_items, max_draws)

        def record(outcome: Outcome) -> None:
            writer.add(outcome.table, outcome.row)
            backlog.finish(share, outcome)

        def progress() -> Progress:
            return Progress.of(time.monotonic() - started, backlog.counts)

        station.start(record)
        try:
            while (left_s := started + seconds - time.monotonic()) > 0 and (order.sweep or backlog.open_items):
                backlog.take_drawn(share, station.run_round(backlog.jobs_for(share), backlog.draws_for(share), left_s))
                on_progress(progress())
        except KeyboardInterrupt:
            return progress()._replace(interrupted=True)
        finally:
            run.method.update(station.totals(), first_open_job=backlog.first_open_job)
            station.close()
        return progress()
