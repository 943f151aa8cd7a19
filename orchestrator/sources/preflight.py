"""Checking the datasets, weights and plug-ins that a sweep names, before any work starts."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sources.loading import DatasetLoader
from orchestrator.sources.precomputed import PrecomputedSource
from orchestrator.sources.prompt_checks import bad_wordings, idle_phrases
from orchestrator.sweepfile.schema import Sweep
from tasks.account import settle
from tasks.datasets.leaks import refuse_leaks
from tasks.encoders.base import EncoderSpec, Lookup, Traits
from tasks.encoders.precomputed import PrecomputedSpec
from tasks.errors import InputError, WeightsError, counted
from tasks.model.folds import can_validate
from tasks.plugins import read_code
from tasks.study.axes import AXES
from tasks.study.tasks import TASKS

T = TypeVar("T")
Problem = InputError | WeightsError

_READERS = 2  # threads that check `precomputed` files; each holds two copies of a whole file in memory
# For each kind of plug-in, groups of method names. The class must define at least one method of every group.
_REQUIRED_METHODS = {"method": [["fit"], ["concept_scores", "pair_scores"]], "weighting": [["weights"]]}


class Preflight:
    """The result of checking each subject (a model and a dataset) that the sweep's experiments use.

    For the `thorough` subjects, the check may read images and query a model hub. For the others, it uses only what is
    already on this machine and reads no image. With `quick`, it leaves out the datasets that are slow to open.

    Attributes:
        traits: The model's traits for every subject. They are guessed if the model's files are missing.
        sources: The source of each subject whose vectors could be identified.
        problems: The errors found for each subject. If a subject has neither a source nor a problem, its images have
            not been read yet.
    """

    def __init__(self, sweep: Sweep, cache: Cache, *, thorough: Collection[Subject] = (), quick: bool = False) -> None:
        self.traits: dict[Subject, Traits] = {}
        self.sources: dict[Subject, Source] = {}
        self.problems: dict[Subject, list[Problem]] = {}
        self._sweep, self._cache, self._loader = sweep, cache, DatasetLoader(sweep, cache, quick=quick)
        self._answers: dict[tuple[str, str], Any] = {}
        specs = ((sweep.models[model], name) for model, name in thorough)
        cache.hash_files(spec.file_for(name).path for spec, name in specs if isinstance(spec, PrecomputedSpec))
        # A model or a dataset is checked only once, so the thorough subjects go first.
        for subject in dict.fromkeys([*thorough, *(s for name in sweep.experiments for s in sweep.subjects(name))]):
            self.problems[subject] = []
            self._examine(subject, thorough=subject in thorough)

    def problems_of(self, subjects: Iterable[Subject]) -> list[Problem]:
        """Return the distinct problems of the given subjects."""
        return list({str(problem): problem for subject in subjects for problem in self.problems[subject]}.values())

    def labels_of(self, name: str) -> tuple[Dataset | None, list[Problem]]:
        """Return the dataset `name` (None if its labels could not be read) and the problems in reading the labels."""
        return self._answers.get(("labels", name), (None, []))

    def warnings_of(self, subjects: Iterable[Subject]) -> list[str]:
        """Return the distinct warnings of the sweep file and of the given subjects' sources."""
        sources = [self.sources[subject] for subject in subjects if subject in self.sources]
        return list(dict.fromkeys(chain(self._sweep.file_warnings, *(source.warnings() for source in sources))))

    def choose_modes(self, units: Mapping[Subject, Sequence[WorkUnit]]) -> None:
        """Set each `EncodedSource` to the mode in which most of its work units are cached."""
        for subject, source in self.sources.items():
            if isinstance(source, EncodedSource):
                source.choose_mode(units.get(subject, ()))

    def check_precomputed(self, units: Mapping[Subject, Sequence[WorkUnit]], *, force: bool) -> None:
        """Check the vectors in each `precomputed` file, and add what is wrong to `problems`.

        A file is skipped if the results of all its work units are cached, unless `force` is set.
        """

        def check(subject: Subject) -> None:
            if isinstance(source := self.sources.get(subject), PrecomputedSource):
                keys = [source.result_key(unit.cell, e) for unit in units[subject] for e in unit.evaluations]
                if force or not all(map(self._cache.has_result, keys)):
                    self._attempt(subject, partial(source.check, units[subject]))

        pool = ThreadPoolExecutor(_READERS)
        try:
            list(pool.map(check, units))
        finally:
            pool.shutdown(cancel_futures=True)

    def check_leaks(self, subjects: Iterable[Subject]) -> None:
        """Add a problem for each subject with test images that are also trained or tuned on, unless it accepts that."""
        for subject in subjects:
            if source := self.sources.get(subject):
                leaks = self._attempt(subject, partial(source.leaks, thorough=True))
                self._attempt(subject, partial(refuse_leaks, source.dataset.manifest, leaks or ()))

    def check_tuning(self, units: Mapping[Subject, Sequence[WorkUnit]]) -> None:
        """Add a problem for each work unit that must choose a setting and has no images to choose it on."""
        for subject, work in units.items():
            for unit in work if subject in self.sources else ():
                settings = unit.cell.settings
                fixes = {name: "delete it" for name, axis in AXES.items() if axis.needs_validation and settings[name]}
                if unit.cell.tuned:
                    fixes = {"tuning": "give numbers in place of `tune`"}
                if not fixes:
                    continue
                labels = settings.select_images(self.sources[subject].dataset.labels)
                if all(can_validate(labels, settings, evaluation) for evaluation in unit.evaluations):
                    continue
                for what, fix in fixes.items():
                    self.problems[subject].append(
                        InputError(
                            f"dataset {subject[1]!r}: {what} has no images to choose on. It needs a `val` split with "
                            f"seen and unseen pairs, or training images that a fit can spare. Add some, or {fix}."
                        )
                    )

    def idle_validation(self, units: Mapping[Subject, Sequence[WorkUnit]]) -> Iterator[str]:
        """Yield a line for each dataset whose `val` images a task cannot choose anything on."""
        for subject in filter(self.sources.__contains__, units):
            labels = self.sources[subject].dataset.labels
            for task in {each.task for unit in units[subject] for each in unit.evaluations if each.task_entry.predicts}:
                if (count := len(labels.rows("val"))) and not TASKS[task].can_choose(labels):
                    why = "choosing on them needs both seen and unseen pairs"
                    yield f"Not used of dataset {subject[1]!r} in {task}: {counted(count, '`val` image')} ({why})"

    def check_prompts(self, units: Mapping[Subject, Sequence[WorkUnit]]) -> None:
        """Add a problem for each phrase that names no label, and for labels that would make meaningless prompts."""
        datasets = {name: self.labels_of(name)[0] for name in self._sweep.datasets}
        labels = {name: dataset.labels for name, dataset in datasets.items() if dataset}
        for subject, work in units.items():
            if source := self.sources.get(subject):
                doubts = [
                    *idle_phrases(self._sweep, subject[1], labels),
                    *bad_wordings(self._sweep, source.dataset, work),
                ]
                self._attempt(subject, partial(settle, f"dataset {subject[1]!r}", doubts))

    def _examine(self, subject: Subject, *, thorough: bool) -> None:
        """Check a subject's labels, images, weights and plug-ins, and create its source if possible."""
        model, name = subject
        spec = self._sweep.models[model]
        dataset = self._once(subject, "labels", name, lambda: self._loader.labels(name, thorough=thorough))
        source: Source | None = None
        if isinstance(spec, PrecomputedSpec):
            described = self._attempt(subject, lambda: spec.describe(name))
            self.traits[subject] = described[0] if described else spec.guess_traits()
            if dataset and described:
                without = partial(self._loader.without, thorough=thorough)
                source = self._attempt(subject, lambda: PrecomputedSource(spec, dataset, self._cache, without))
        else:
            assert isinstance(spec, EncoderSpec)
            images = None
            if dataset:
                images = self._once(subject, "images", name, lambda: self._loader.images(dataset, thorough=thorough))
            lookup = Lookup(self._cache.file_digest, self._cache.downloads, online=thorough)
            weights = self._once(subject, "weights", model, lambda: spec.identify(lookup))
            self.traits[subject] = weights.traits if weights else replace(spec.guess_traits(), layers=spec.layers)
            if weights:
                self._attempt(subject, partial(settle, f"model {model!r}", weights.account))
            if weights and images:
                source = self._attempt(subject, partial(EncodedSource, spec, weights, images, self._cache))
        code = {}
        for reference, roles in self._sweep.plugin_classes().items():
            required = [group for role in sorted(roles) for group in _REQUIRED_METHODS[role]]
            read = partial(read_code, reference, self._sweep.code_folder, required)
            code[reference] = self._once(subject, "code", reference, read)
        if source:
            source.code = {reference: found for reference, found in code.items() if found}
            self.sources[subject] = source

    def _once(self, subject: Subject, question: str, name: str, find: Callable[[], T]) -> T | None:
        """Call `find` through `_attempt` once per `(question, name)`. Later subjects share its result and problems."""
        if (question, name) not in self._answers:
            known = len(self.problems[subject])
            self._answers[question, name] = self._attempt(subject, find), self.problems[subject][known:]
        else:
            self.problems[subject] += self._answers[question, name][1]
        return self._answers[question, name][0]

    def _attempt(self, subject: Subject, find: Callable[[], T]) -> T | None:
        """Return `find()`, or record its input or weights error as a problem of `subject` and return None."""
        try:
            return find()
        except InputError as error:
            self.problems[subject].append(error)
        except WeightsError as error:
            self.problems[subject].append(type(error)(f"model {subject[0]!r}: {error}"))
        return None
