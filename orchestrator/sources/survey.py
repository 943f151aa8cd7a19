"""Looking at the files that a sweep names, before any work."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Job, Subject
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sources.stored import StoredSource
from orchestrator.sweepfile.schema import Sweep
from orchestrator.terminal.reporter import Reporter
from tasks.encoders.base import EncoderSpec, Lookup, Traits
from tasks.encoders.precomputed import PrecomputedSpec
from tasks.errors import InputError, WeightsError

T = TypeVar("T")
Problem = InputError | WeightsError


class Survey:
    """What is known of every (model, dataset) that an experiment uses.

    The `thorough` subjects may read images and ask a model hub. Of the others, only what is at hand is looked at.

    Attributes:
        traits: Every subject's. Where files are missing, they are a guess.
        sources: Those of the subjects whose vectors could be identified.
        problems: What stood in the way of each other subject. One with no problem has images that were never read.
        datasets: Those that could be read.
    """

    def __init__(self, sweep: Sweep, cache: Cache, reporter: Reporter, *, thorough: Collection[Subject] = ()) -> None:
        self.traits: dict[Subject, Traits] = {}
        self.sources: dict[Subject, Source] = {}
        self.problems: dict[Subject, list[Problem]] = {}
        self.datasets: dict[str, Dataset] = {}
        self._sweep, self._cache, self._reporter = sweep, cache, reporter
        self._answers: dict[tuple[str, str], Any] = {}
        # A model or a dataset is looked at once, so the thorough subjects go first.
        for subject in dict.fromkeys([*thorough, *(s for name in sweep.experiments for s in sweep.subjects(name))]):
            self.problems[subject] = []
            self._examine(subject, thorough=subject in thorough)

    def problems_of(self, subjects: Iterable[Subject]) -> list[Problem]:
        """Their problems, each once."""
        return list({str(problem): problem for subject in subjects for problem in self.problems[subject]}.values())

    def settle(self, jobs: Mapping[Subject, Sequence[Job]]) -> None:
        """Let each model that is run take the mode in which most of its jobs are cached."""
        for subject, source in self.sources.items():
            if isinstance(source, EncodedSource):
                source.choose_mode(jobs.get(subject, ()))

    def check_stored(self, jobs: Mapping[Subject, Sequence[Job]], *, force: bool) -> None:
        """Look for problems inside the `precomputed` files whose jobs are not all cached."""
        for subject, work in jobs.items():
            if isinstance(source := self.sources.get(subject), StoredSource):
                keys = [source.result_key(job.cell, evaluation) for job in work for evaluation in job.evaluations]
                if force or not all(map(self._cache.has_result, keys)):
                    self._attempt(subject, partial(source.check, work))

    def _examine(self, subject: Subject, *, thorough: bool) -> None:
        model, name = subject
        spec = self._sweep.models[model]
        dataset = self._once(subject, "labels", name, lambda: self._load(name))
        source: Source | None = None
        if isinstance(spec, PrecomputedSpec):
            has_text = self._attempt(subject, spec.file_for(name).has_text)
            traits = Traits(spec.geometry, has_text=has_text is not False)
            if dataset and has_text is not None:
                source = self._attempt(subject, lambda: StoredSource(spec, dataset, traits, self._cache))
        else:
            assert isinstance(spec, EncoderSpec)
            lookup = Lookup(self._cache.file_digest, online=thorough)
            weights = self._once(subject, "weights", model, lambda: spec.identify(lookup))
            traits = self._once(subject, "traits", model, spec.traits) or Traits("euclidean", has_text=True)
            if dataset:
                find = (lambda: dataset.hash_contents(self._reporter)) if thorough else dataset.recall_contents
                self._once(subject, "images", name, find)
            if weights and dataset and dataset.contents is not None and not self.problems[subject]:
                source = EncodedSource(spec, weights, dataset, traits, self._cache)
        self.traits[subject] = traits
        if source:
            self.sources[subject] = source

    def _load(self, name: str) -> Dataset:
        self.datasets[name] = Dataset(name, self._sweep.datasets[name].load(), self._cache)
        return self.datasets[name]

    def _once(self, subject: Subject, question: str, name: str, find: Callable[[], T]) -> T | None:
        """Like `_attempt`, with one answer for all subjects that share the model or the dataset `name`."""
        if (question, name) not in self._answers:
            known = len(self.problems[subject])
            self._answers[question, name] = self._attempt(subject, find), self.problems[subject][known:]
        else:
            self.problems[subject] += self._answers[question, name][1]
        return self._answers[question, name][0]

    def _attempt(self, subject: Subject, find: Callable[[], T]) -> T | None:
        try:
            return find()
        except InputError as error:
            self.problems[subject].append(error)
        except WeightsError as error:
            self.problems[subject].append(WeightsError(f"model {subject[0]!r}: {error}"))
        return None
