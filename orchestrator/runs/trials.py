"""The trials of a tuned work unit on the validation split, and the choice among them. Test data plays no part."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.planning.plan import Cell, WorkUnit
from orchestrator.ray_options import LOOPBACK_ENVIRONMENT, environment_with
from orchestrator.sources.base import Source
from tasks.metrics import Metrics, Result
from tasks.model.estimator import Search
from tasks.study.axes import TUNABLE
from tasks.study.methods import options_of
from tasks.study.settings import Evaluation

_ROUND = 4  # how many trials Optuna suggests before it is told their scores. More would run at once, and learn less

# It yields rounds of trials, and is sent each round's scores. A trial that gave no answer has None.
Suggestions = Generator[list[Cell], list[float | None], None]


class Trials:
    """The trials of one tuned work unit. Each is cached as it ends, so no later search repeats it.

    Each evaluation has a search of its own, so its result does not depend on which others are asked for.
    """

    def __init__(self, unit: WorkUnit, source: Source, *, force: bool) -> None:
        self._unit, self._source, self._force = unit, source, force
        self._tried = {evaluation: list[Cell]() for evaluation in unit.evaluations}
        self._searches = {evaluation: Search(evaluation.task) for evaluation in unit.evaluations}
        self._metrics: dict[tuple[str, Evaluation], Metrics] = {}

    def rounds(self) -> Iterator[list[WorkUnit]]:
        """Yield the trials that are not cached, a round at a time. `add` each one's results before the next round."""
        suggesters = {evaluation: _suggestions(self._unit.cell) for evaluation in self._unit.evaluations}
        suggested = {evaluation: next(suggester) for evaluation, suggester in suggesters.items()}
        while any(suggested.values()):
            lacking: dict[str, tuple[Cell, dict[Evaluation, None]]] = {}
            for evaluation, cells in suggested.items():
                for cell in cells:
                    if not self._is_known(cell, evaluation):
                        lacking.setdefault(cell.id, (cell, {}))[1][evaluation] = None
            yield [WorkUnit(cell, tuple(evaluations)) for cell, evaluations in lacking.values()]
            for evaluation, cells in suggested.items():
                self._tried[evaluation] += cells
                scores = [self._searches[evaluation].record(self._metrics[cell.id, evaluation]) for cell in cells]
                suggested[evaluation] = suggesters[evaluation].send(scores)

    def add(self, trial: WorkUnit, results: Sequence[Result]) -> None:
        """Cache a trial's results. A result has no metrics if the trial's settings gave no answer."""
        for evaluation, result in zip(trial.evaluations, results, strict=True):
            self._source.cache.write_result(self._source.result_key(trial.cell, evaluation, "val"), result)
            self._metrics[trial.cell.id, evaluation] = result.metrics

    def best_score(self, evaluation: Evaluation) -> float | None:
        """Return the validation score of an evaluation's best trial, or None if no trial has an answer."""
        return max((score for score in self._searches[evaluation].scores if score is not None), default=None)

    def winners(self) -> list[WorkUnit]:
        """Return a work unit for each winning trial, holding the evaluations for which that trial is best.

        Raises:
            NumericalError: If no trial has an answer.
        """
        won = {evaluation: self._tried[evaluation][search.best()] for evaluation, search in self._searches.items()}
        cells = {cell.id: cell for cell in won.values()}.values()
        return [WorkUnit(cell, tuple(each for each in won if won[each].id == cell.id)) for cell in cells]

    def annotate(self, evaluation: Evaluation, result: Result) -> Result:
        """Return a winning trial's result with the chosen values and the table of all trials added."""
        search, cells = self._searches[evaluation], self._tried[evaluation]
        best = search.best()
        table = {name: [cell.settings[name] for cell in cells] for name in (*TUNABLE, *options_of(cells[0].settings))}
        table |= {"metric": [search.criterion] * len(cells), "value": list(search.scores)}
        table["chosen"] = [place == best for place in range(len(cells))]
        chosen = result.chosen | {name: cells[best].settings[name] for name, _ in self._unit.cell.tuned}
        return replace(result, tables=result.tables | {"trials": table}, chosen=chosen)

    def _is_known(self, cell: Cell, evaluation: Evaluation) -> bool:
        if (cell.id, evaluation) not in self._metrics and not self._force:
            cached = self._source.cache.read_result(self._source.result_key(cell, evaluation, "val"))
            if cached is not None:
                self._metrics[cell.id, evaluation] = cached.metrics
        return (cell.id, evaluation) in self._metrics


def _suggestions(cell: Cell) -> Suggestions:
    """Yield rounds of a cell's trials, and then an empty one. A grid is a single round.

    A search is told the scores of whole rounds, in order. So its trials depend on its seed, and never on their timing.
    """
    if cell.search is None:
        yield cell.trials
    else:
        searcher, count = _searcher(cell), cell.search.trials
        size = _ROUND if cell.search.algorithm == "optuna" else count
        for start in range(0, count, size):
            names = [str(number) for number in range(start, min(start + size, count))]
            drawn = [searcher.suggest(name) for name in names]
            scores = yield [cell.trial(_values_of(cell, each)) for each in drawn]
            for name, score in zip(names, scores, strict=True):
                searcher.on_trial_complete(name, {"score": score or 0.0})
    yield []


def _searcher(cell: Cell) -> Any:
    """Return a Ray Tune `Searcher` over a cell's tuned settings. A list of values is searched by their indices."""
    with environment_with(LOOPBACK_ENVIRONMENT):  # Ray reads these when it is imported
        import optuna
        from ray import tune
        from ray.tune.search.optuna import OptunaSearch

    assert cell.search is not None
    space: dict[str, Any] = {}
    for name, tuned in cell.tuned:
        if tuned.span:
            low, high, scale = tuned.span
            space[name] = tune.loguniform(low, high) if scale == "log" else tune.uniform(low, high)
        else:
            space[name] = tune.choice(list(range(len(tuned.tune))))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kind = optuna.samplers.TPESampler if cell.search.algorithm == "optuna" else optuna.samplers.RandomSampler
    return OptunaSearch(OptunaSearch.convert_search_space(space), "score", "max", sampler=kind(seed=cell.search.seed))


def _values_of(cell: Cell, drawn: dict[str, Any]) -> dict[str, Any]:
    """Return the values that a searcher's suggestion stands for. Numbers get four digits, which a paper can print."""
    values = {}
    for name, tuned in cell.tuned:
        if tuned.span:
            values[name] = min(max(float(f"{drawn[name]:.4g}"), tuned.span[0]), tuned.span[1])
        else:
            values[name] = tuned.tune[drawn[name]]
    return values
