"""Running a sweep's cells in the driver's own process, when they would be done before Ray had started."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from itertools import accumulate

from orchestrator import events
from orchestrator.planning.cost import RAY_START_SECONDS, cell_seconds, pair_scores
from orchestrator.planning.plan import WorkUnit
from orchestrator.planning.sharing import groups_sharing_points
from orchestrator.ray_options import CELL_SECONDS, RayOptions
from orchestrator.runs.work_tracker import WorkTracker
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource
from tasks.atomic import StorageError
from tasks.hardware.cores import usable_cores
from tasks.memory import collector_paused
from tasks.metrics import Result

_MOST_THREADS = 4  # more would contend for Python's global interpreter lock
_USUAL_WIDTH = 768  # the vectors have not been read yet
_PRODUCT_SECONDS = 3e-8  # for comparing one image with one prompt


def is_small(tracker: WorkTracker, options: RayOptions) -> bool:
    """Return whether the pending cells can do without Ray, and are estimated to take less time than its start.

    Encoders and tuned cells need Ray. So do plug-ins and a time limit of the user's, as only a process can be ended.
    """
    if options.address or options.always or options.keep_alive or options.cell_seconds != CELL_SECONDS:
        return False
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return False
    work = [(tracker.sources[subject], units) for subject, units in tracker.pending.items() if units]
    limit = RAY_START_SECONDS * _threads(tracker)
    totals = accumulate(_seconds(source, unit) for source, units in work for unit in units)
    if any(total > limit for total in totals):  # a large sweep is found out after a few of its cells
        return False
    return not any(
        any(unit.cell.tuned or source.code_of(unit) for unit in units)
        or (isinstance(source, EncodedSource) and source.shortfall(units, force=tracker.force))
        for source, units in work
    )


def compute_here(tracker: WorkTracker) -> None:
    """Compute every pending work unit in threads of this process, and record its results or failure in `tracker`.

    Raises:
        StorageError: If a result cannot be stored.
    """
    events.note("These cells take less time than starting Ray, so they run in this process. --ray would use Ray")
    with collector_paused():
        from threadpoolctl import threadpool_limits

        from tasks.encoders.running.threads import keeping_threads, thread_pool

    threads = _threads(tracker)
    each = max(usable_cores() // threads, 1)
    with (
        keeping_threads(),
        threadpool_limits(each, "blas"),
        events.progress("Cells", tracker.count(), "cells") as meter,
    ):
        pool = thread_pool(threads, torch_threads=each)
        try:
            for subject, units in tracker.pending.items():
                if units:
                    _compute_subject(tracker, tracker.sources[subject], list(units), pool, meter)
        finally:
            pool.shutdown(cancel_futures=True)


def _compute_subject(
    tracker: WorkTracker, source: Source, units: Sequence[WorkUnit], pool: ThreadPoolExecutor, meter: events.Progress
) -> None:
    """Compute one subject's work units. Those with the same points run in turn, and each hands them on to the next."""
    with collector_paused():
        import torch

        from tasks.fitting.cell_points import CellPoints
        from tasks.model.evaluate import evaluate_cell

    def compute(unit: WorkUnit, points: CellPoints | None) -> tuple[list[Result], float, CellPoints]:
        began, texts = time.perf_counter(), source.tables(unit)
        points = points or CellPoints(unit.cell.settings, embeddings.result(), torch.device("cpu"))
        return evaluate_cell(unit.cell.settings, unit.evaluations, points, texts), time.perf_counter() - began, points

    embeddings = pool.submit(source.embeddings_for, units)
    groups = groups_sharing_points(units, cells_per_core=len(units) // _threads(tracker))
    running = {pool.submit(compute, group[0], None): group for group in groups}
    while running:
        for done in wait(running, return_when=FIRST_COMPLETED).done:
            unit, *rest = running.pop(done)
            points = None
            try:
                results, seconds, points = done.result()
                tracker.finish(unit, results, seconds)
            except StorageError:
                raise
            except Exception as error:
                tracker.fail([unit], error)
            if rest:
                running[pool.submit(compute, rest[0], points)] = rest
            meter.advance()


def _threads(tracker: WorkTracker) -> int:
    return min(usable_cores(), tracker.count(), _MOST_THREADS)


def _seconds(source: Source, unit: WorkUnit) -> float:
    """Estimate a work unit's seconds on one core."""
    labels = source.dataset.labels
    seconds = cell_seconds(unit, labels, _USUAL_WIDTH * (1 + len(source.layers_of([unit]))))
    return seconds + (_PRODUCT_SECONDS * sum(pair_scores(unit, labels)) if unit.cell.prompts else 0)
