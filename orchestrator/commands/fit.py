"""`orch fit`: from one cell of a sweep to a file that labels new images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from orchestrator import __version__
from orchestrator.atomic import write_file
from orchestrator.cache.store import Cache
from orchestrator.commands.embed import run_export
from orchestrator.commands.output import require_output
from orchestrator.commands.prepare import prepare
from orchestrator.commands.session import Session
from orchestrator.planning.plan import Entry, Job, Subject
from orchestrator.planning.selection import spelled
from orchestrator.runs.export import Export
from orchestrator.runs.trials import Trials
from orchestrator.sources.base import Source
from orchestrator.sources.saved_encoder import describe_encoder
from orchestrator.sweepfile.schema import Sweep
from orchestrator.terminal.reporter import Reporter
from orchestrator.terminal.settings import CHOICES, setting_words
from tasks.catalog import TUNABLE
from tasks.cell_data.state import CellState
from tasks.cells.estimator import Estimator
from tasks.cells.evaluate import evaluate_cell
from tasks.cells.saved_model import Fitted, require_fitted_or_free, require_savable
from tasks.errors import InputError, NumericalError, first_few
from tasks.metrics import Result
from tasks.plugins import installed

_KEYS = ("experiment", "task", "model", "dataset", *CHOICES, "seed", "world", "method")


def run_fit(
    sweep: Sweep, output: Path, cache_folder: Path, session: Session, reporter: Reporter, *, only: Sequence[str]
) -> bool:
    """Fit the one method that is selected, embedding what it lacks. Returns whether that failed.

    Raises:
        InputError: Before any work, also if the selection is not one method of one cell.
    """
    require_output(output)
    require_fitted_or_free(output)
    prepared = prepare(sweep, cache_folder, reporter, only=only, force=False)
    job = _only_job(prepared.selected.entries)
    return bool(run_export(_Fitting(output, job, sweep, prepared.cache, reporter), prepared, session, reporter))


def _only_job(entries: Sequence[Entry]) -> Job:
    asked = [(entry, e) for entry in entries for e in entry.evaluations if e.method]
    fitted = [(entry, e) for entry, e in asked if entry.cell.settings.weighting] or asked
    if not fitted:
        raise InputError("analysis has no method to fit. Select a czsl or robustness experiment with --only.")
    if (count := len({(entry.cell.id, e.task, e.method, e.world) for entry, e in fitted})) > 1:
        rows = [entry.describe() | vars(evaluation) for entry, evaluation in fitted]
        values = {
            key: list(dict.fromkeys(filter(None, (spelled(key, row[key]) for row in rows)))) for key in (*_KEYS, "cell")
        }
        keys = [key for key in _KEYS if len(values[key]) > 1] or ["cell"]
        options = [f"--only {key}={' or '.join(values[key][:12])}" for key in keys]
        raise InputError(f"this selects {count:,} fits, and `orch fit` saves one. Narrow it with:{first_few(options)}")
    entry, evaluation = fitted[0]
    require_savable(str(evaluation.method))
    return Job(entry.cell, (evaluation,))


class _Fitting(Export):
    """Writes the fit in place of the embeddings."""

    def __init__(self, output: Path, job: Job, sweep: Sweep, cache: Cache, reporter: Reporter) -> None:
        super().__init__(output, {job.cell.subject: [job]}, reporter, force=False)
        self._job, self._spec, self._cache = job, sweep.models[job.cell.model], cache

    def write(self, subject: Subject, source: Source) -> None:
        with installed(source.code_of(self._job)):
            self._fit(subject, source)

    @torch.inference_mode()
    def _fit(self, subject: Subject, source: Source) -> None:
        job, embeddings = self._job, source.embeddings()
        texts = source.tables(job)
        try:
            if job.cell.tuned:
                trials = Trials(job, source, self._cache, force=False)
                for trial in trials.lacking():
                    try:
                        trials.add(
                            trial, evaluate_cell(trial.cell.settings, trial.evaluations, embeddings, texts, split="val")
                        )
                    except NumericalError:
                        trials.add(trial, [Result({})])
                (job,) = trials.winners()
            fit = Estimator.fit(
                CellState(job.cell.settings, embeddings, texts, torch.device("cpu")), job.evaluations[0]
            )
            about: dict[str, Any] = {
                "dataset": subject[1],
                "encoder": describe_encoder(self._spec, source),
                "orch": __version__,
            }
            fitted = Fitted.of(fit, embeddings.vectors.shape[1], **about)
        except NumericalError as error:
            return self.fail([subject], error)
        write_file(self._output, fitted.to_bytes())
        numbers = (
            {name: getattr(job.cell.settings, name) for name in TUNABLE} | fit.chosen | {"bias": fitted.about["bias"]}
        )
        words = filter(None, (setting_words(*number) for number in numbers.items()))
        if fit.evaluation.world and fitted.about["bias"] is None:
            self._reporter.warn(
                "with no validation images of seen and unseen pairs there is no bias, which favours seen pairs"
            )
        return self._reporter.note(
            ", ".join([f"{self._output}: {fit.evaluation.method} of {self._job.cell.label}", *words])
        )
