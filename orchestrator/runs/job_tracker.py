"""Tracking which jobs of a sweep still lack results. A new result goes to the cache, and then to the run's folder."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Cell, Job, Subject
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.trials import Trials
from orchestrator.sources.base import Source
from orchestrator.sources.diagnostics import diagnose
from tasks.cell_data.inputs import Evaluation
from tasks.metrics import Result


class JobTracker:
    """The `pending` jobs of each subject that has a source. With `force`, nothing cached counts.

    Attributes:
        ended: How many jobs have finished or failed in this run.
    """

    def __init__(
        self,
        jobs: Mapping[Subject, Sequence[Job]],
        sources: Mapping[Subject, Source],
        cache: Cache,
        recorder: Recorder,
        *,
        force: bool,
    ) -> None:
        self.sources, self.recorder, self.force = sources, recorder, force
        self.pending: dict[Subject, list[Job]] = {}
        self.ended = 0
        self._jobs, self._cache = jobs, cache
        for subject in jobs:
            if subject in sources:
                self.look_up(subject)

    def look_up(self, subject: Subject) -> None:
        """Record what the cache has for the subject's present vectors, and leave the rest pending."""
        self.pending[subject] = []
        for job in self._jobs[subject]:
            found = {} if self.force else {each: self._cached(job.cell, each) for each in job.evaluations}
            cached = {evaluation: result for evaluation, result in found.items() if result is not None}
            self.recorder.forget(job.cell, job.evaluations)
            self.recorder.add(job.cell, cached)
            if missing := tuple(evaluation for evaluation in job.evaluations if evaluation not in cached):
                self.pending[subject].append(Job(job.cell, missing))

    def diagnose(self) -> list[str]:
        """Return what the embeddings of the selected subjects give cause to warn of."""
        subjects = [subject for subject in self._jobs if subject in self.sources]
        return [warning for s in subjects for warning in diagnose(self.sources[s], self._jobs[s], self._cache)]

    def close(self, status: str) -> None:
        """Save the run for the last time, with any of its files that were deleted meanwhile and the cache has."""
        for subject, jobs in self._jobs.items():
            for job in jobs if subject in self.sources else ():
                for evaluation in job.evaluations:
                    self.recorder.restore(job.cell, evaluation, partial(self._cached, job.cell, evaluation))
        self.recorder.save(status)

    def _cached(self, cell: Cell, evaluation: Evaluation) -> Result | None:
        return self._cache.read_result(self.sources[cell.subject].result_key(cell, evaluation))

    def count(self) -> int:
        """How many jobs are pending."""
        return sum(map(len, self.pending.values()))

    def trials(self, job: Job) -> Trials:
        """A tuned job's trials, with those that are cached."""
        return Trials(job, self.sources[job.cell.subject], self._cache, force=self.force)

    def finish(self, job: Job, results: Sequence[Result], seconds: float) -> None:
        """Keep a job's results."""
        by_evaluation = dict(zip(job.evaluations, results, strict=True))
        for evaluation, result in by_evaluation.items():
            self._cache.write_result(self.sources[job.cell.subject].result_key(job.cell, evaluation), result)
        self.recorder.add(job.cell, by_evaluation, seconds=seconds)
        self.pending[job.cell.subject].remove(job)
        self.ended += 1
        self.recorder.save_if_due()

    def fail(self, jobs: Iterable[Job], error: BaseException) -> None:
        """Give up on jobs."""
        if failed := list(jobs):
            self.recorder.fail([job.cell for job in failed], error)
            for job in failed:
                self.pending[job.cell.subject].remove(job)
            self.ended += len(failed)
            self.recorder.save_if_due()
