"""Choose each method's cell of a sweep on the validation images, and then test only the chosen ones.

A report ranks all of a sweep's cells by their test results, so its best one is a little optimistic. Here no test image
is scored until every choice has been made. The embeddings must be in the cache already: run `orch embed` first.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import orchestrator
from orchestrator.cache.store import cache_folder
from orchestrator.planning.plan import Cell, WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.preflight import prepare
from orchestrator.sweepfile.load import load_sweep
from tasks.model.evaluate import evaluate_trial
from tasks.study.axes import REPEATS
from tasks.study.settings import Evaluation

METRICS = {"czsl": ("seen", "unseen", "hm_field", "auc_field", "hm_val"), "robustness": ("avg_acc", "worst_group_acc")}


class Choice(NamedTuple):
    """A cell, and its criterion on the validation images."""

    cell: Cell
    on_val: float


def choose(source: Source, units: Sequence[WorkUnit]) -> dict[Evaluation, Choice]:
    """Return the cell in which each evaluation has its best criterion on `val`. The first one wins a tie."""
    embeddings, best = source.embeddings_for(units), dict[Evaluation, Choice]()
    for unit in units:
        results = evaluate_trial(unit.cell.settings, unit.evaluations, embeddings, source.tables(unit))
        for evaluation, result in zip(unit.evaluations, results, strict=True):
            criterion = evaluation.task_entry.criteria[0]
            if (value := result.metrics.get(criterion)) is not None:
                print(f"{unit.cell.label} {evaluation.method}: {criterion} {value:.2f} on val", flush=True)
                if evaluation not in best or value > best[evaluation].on_val:
                    best[evaluation] = Choice(unit.cell, value)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--only", action="append", default=[], help="as for orch sweep")
    parser.add_argument("--set", action="append", default=[], help="as for orch sweep")
    options = parser.parse_args()
    prepared = prepare(load_sweep(options.sweep, options.set), cache_folder(None), only=options.only, force=False)
    for unit in (unit for units in prepared.units.values() for unit in units):
        is_repeat = any(unit.cell.settings[name] is not None for name in REPEATS)
        if unit.cell.tuned or is_repeat or not all(each.task_entry.predicts for each in unit.evaluations):
            parser.error(f"{unit.cell.label} is no candidate: it is tuned, one of several seeds, or an analysis")
    chosen = [choose(prepared.sources[subject], units) for subject, units in prepared.units.items()]
    for choices in chosen:
        print("\nThe best on val comes first. Brackets are 95% intervals over the test images.")
        for evaluation, (cell, on_val) in sorted(choices.items(), key=lambda item: -item[1].on_val):
            only = {"cell": cell.id, "method": evaluation.method}
            only |= {"world": evaluation.world} if evaluation.world else {}
            rows = orchestrator.run_sweep(options.sweep, only=only, overrides=options.set, local=True, quiet=True)
            tested = [rows.filter(**only, metric=metric).row(0, named=True) for metric in METRICS[evaluation.task]]
            numbers = ", ".join("{metric} {value:.1f} [{low:.1f}, {high:.1f}]".format(**row) for row in tested)
            name = f"{cell.label} {evaluation.world or evaluation.task} {evaluation.method}"
            print(f"{name}: {on_val:.1f} on val; {numbers}", flush=True)


if __name__ == "__main__":
    main()
