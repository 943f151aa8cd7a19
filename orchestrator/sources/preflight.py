"""Checking the datasets, weights and plug-ins that a sweep names, before any work starts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, TypeVar

from orchestrator import events
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import PlanEntry, Subject, WorkUnit, omission_lines
from orchestrator.planning.planner import make_plan
from orchestrator.planning.selection import Selection
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sources.loading import DatasetLoader
from orchestrator.sources.precomputed import PrecomputedSource
from orchestrator.sources.prompt_checks import bad_wordings, idle_phrases
from orchestrator.sources.scores import ScoresSource
from orchestrator.sweepfile.schema import Sweep
from tasks.account import settle
from tasks.datasets.leaks import refuse_leaks
from tasks.encoders.base import EncoderSpec, FileSpec, Lookup, Traits
from tasks.encoders.precomputed import PrecomputedSpec
from tasks.encoders.scores import TRAITS, ScoresSpec
from tasks.errors import InputError, WeightsError, counted, first_few
from tasks.model.folds import can_validate
from tasks.plugins import read_code
from tasks.study.axes import AXES
from tasks.study.settings import fits_on_images
from tasks.study.tasks import TASKS
from tasks.study.weightings import WEIGHTINGS

T = TypeVar("T")

_READERS = 2  # threads that check `precomputed` files; each holds two copies of a whole file in memory
_MOST_KEPT_BYTES = 512 << 20  # the first files, up to this size in all, are not read again for their cells
# For each kind of plug-in, groups of method names. The class must define at least one method of every group.
_REQUIRED_METHODS = {"method": [["fit"], ["concept_scores", "pair_scores"]], "weighting": [["weights"]]}


class Preflight:
    """A sweep's plan, and the result of checking each subject (a model and a dataset) that its experiments use.

    If `thorough`, the check of the subjects that `only` selects may read images and query a model hub. Otherwise it
    uses only what is already on this machine. With `quick`, it leaves out the datasets that are slow to open.
    `on_gpu` and `force` say how missing vectors would be computed. `meanwhile` is called while many images are being
    hashed for an encoder, which will then most likely have to embed them.

    Attributes:
        subjects: Those that a selected cell might use.
        traits: The model's traits for every subject. They are guessed if the model's files are missing.
        sources: The source of each subject whose vectors could be identified.
        problems: The errors found for each subject. If a subject has neither a source nor a problem, its images have
            not been read yet.
        plan: The whole plan, of which `selected` is the part that `only` selects.
        units: The selected work units, by subject.
    """

    def __init__(
        self,
        sweep: Sweep,
        only: Sequence[str],
        cache: Cache,
        *,
        on_gpu: bool,
        force: bool = False,
        thorough: bool = False,
        quick: bool = False,
        meanwhile: Callable[[EncoderSpec, int], None] = lambda spec, count: None,
    ) -> None:
        self._on_gpu, self._force, self._meanwhile = on_gpu, force, meanwhile
        self.traits: dict[Subject, Traits] = {}
        self.sources: dict[Subject, Source] = {}
        self.problems: dict[Subject, list[Exception]] = {}
        self._sweep, self.cache, self._loader = sweep, cache, DatasetLoader(sweep, cache, quick=quick)
        self._answers: dict[tuple[str, str], Any] = {}
        self.subjects = (selection := Selection.parse(only, sweep)).subjects(sweep)
        first = self.subjects if thorough else []  # a model or a dataset is checked only once
        specs = ((sweep.models[model], name) for model, name in first)
        cache.hash_files(spec.path_for(name) for spec, name in specs if isinstance(spec, FileSpec))
        for subject in dict.fromkeys([*first, *(s for name in sweep.experiments for s in sweep.subjects(name))]):
            self.problems[subject] = []
            self._examine(subject, thorough=subject in first)
        self.plan = make_plan(sweep, self.traits)
        self.selected = selection.narrow(self.plan)
        self.units = self.selected.units()
        self.fix_keys()

    def fix_keys(self) -> None:
        """Fix the cache keys of every model that is run. Call this again if a model's cached vectors are set aside."""
        planned = self.plan.units()
        for subject, source in self.sources.items():
            if isinstance(source, EncodedSource):
                selected = self.units.get(subject, ())
                source.fix_key(planned.get(subject, ()), selected, on_gpu=self._on_gpu, force=self._force)

    def require_runnable(self) -> None:
        """Check the vectors, leaks, tuning and prompts of the selected cells, and tell the user what is left unused.

        Raises:
            InputError: With every problem that was found, unless there are only missing weights, which fail only
                that model's cells.
        """
        if not self.units:
            why = first_few(omission_lines(self.selected.omissions)) or " Check --only against `orch sweep --dry-run`."
            raise InputError(f"the sweep has no cell to run.{why}")
        sources = {subject: self.sources[subject] for subject in self.units if subject in self.sources}
        self._check_files()
        labels = {name: dataset.labels for name in self._sweep.datasets if (dataset := self.labels_of(name)[0])}
        for subject, source in sources.items():
            leaks = self._attempt(subject, partial(source.leaks, thorough=True))
            self._attempt(subject, partial(refuse_leaks, source.dataset.manifest, leaks or ()))
            self.problems[subject] += _tuning_problems(source.dataset, self.units[subject])
            self._attempt(subject, partial(_require_attrs, source.dataset, self.units[subject]))
            doubts = [*idle_phrases(self._sweep, subject[1], labels)]
            doubts += bad_wordings(self._sweep, source.dataset, self.units[subject])
            self._attempt(subject, partial(settle, f"dataset {subject[1]!r}", doubts))
        problems = self.problems_of(self.units)
        if any(isinstance(problem, InputError) for problem in problems) or not sources:
            raise InputError("\n".join(map(str, problems)))
        lines = (
            chain(source.unused(), _idle_validation(source.dataset, self.units[s])) for s, source in sources.items()
        )
        for line in dict.fromkeys(chain.from_iterable(lines)):
            events.note(line)

    def drop(self, failures: Mapping[Subject, Exception]) -> None:
        """Give up the subjects whose models could not be loaded, each for its error."""
        for subject, error in failures.items():
            self.problems[subject].append(error)
            del self.sources[subject]

    def is_cached(self, unit: WorkUnit | PlanEntry) -> bool:
        """Return whether all the results of a work unit are known to be cached."""
        source = self.sources.get(unit.cell.subject)
        return source is not None and source.has_results(unit)

    def problems_of(self, subjects: Iterable[Subject]) -> list[Exception]:
        """Return the distinct problems of the given subjects."""
        return list({str(problem): problem for subject in subjects for problem in self.problems[subject]}.values())

    def labels_of(self, name: str) -> tuple[Dataset | None, list[Exception]]:
        """Return the dataset `name` (None if its labels could not be read) and the problems in reading the labels."""
        return self._answers.get(("labels", name), (None, []))

    def warnings_of(self, subjects: Iterable[Subject]) -> list[str]:
        """Return the distinct warnings of the sweep file and of the given subjects' sources."""
        sources = [self.sources[subject] for subject in subjects if subject in self.sources]
        return list(dict.fromkeys(chain(self._sweep.file_warnings, *(source.warnings() for source in sources))))

    def _check_files(self) -> None:
        """Check each file of vectors or of scores, unless all its results are cached and `force` is off."""

        def check(subject: Subject) -> None:
            source, units = self.sources[subject], self.units[subject]
            if isinstance(source, PrecomputedSource):
                self._attempt(subject, partial(source.check, units, keep=subject in kept))
            elif isinstance(source, ScoresSource):
                self._attempt(subject, partial(source.check, units))

        stored = (s for s in self.units if isinstance(self.sources.get(s), PrecomputedSource | ScoresSource))
        due = [subject for subject in stored if self._force or not all(map(self.is_cached, self.units[subject]))]
        files = {s: source.file.path for s in due if isinstance(source := self.sources[s], PrecomputedSource)}
        totals = accumulate(path.stat().st_size for path in files.values())
        kept = {subject for subject, total in zip(files, totals, strict=True) if total <= _MOST_KEPT_BYTES}
        pool = ThreadPoolExecutor(_READERS)
        try:
            list(pool.map(check, due))
        finally:
            pool.shutdown(cancel_futures=True)

    def _examine(self, subject: Subject, *, thorough: bool) -> None:
        """Check a subject's labels, images, weights and plug-ins, and create its source if possible."""
        model, name = subject
        spec = self._sweep.models[model]
        dataset = self._once(subject, "labels", name, lambda: self._loader.labels(name, thorough=thorough))
        source: Source | None = None
        without = partial(self._loader.without, thorough=thorough)
        if isinstance(spec, PrecomputedSpec):
            described = self._attempt(subject, lambda: spec.describe(name))
            self.traits[subject] = described[0] if described else spec.guess_traits()
            if dataset and described:
                source = self._attempt(subject, lambda: PrecomputedSource(spec, dataset, self.cache, without))
        elif isinstance(spec, ScoresSpec):
            self.traits[subject] = TRAITS
            if dataset:
                source = self._attempt(subject, partial(ScoresSource, spec, dataset, self.cache, without))
        else:
            assert isinstance(spec, EncoderSpec)
            images = None
            if dataset:
                find = partial(
                    self._loader.images, dataset, thorough=thorough, meanwhile=partial(self._meanwhile, spec)
                )
                images = self._once(subject, "images", name, find)
            lookup = Lookup(self.cache.file_digest, self.cache.downloads, online=thorough)
            weights = self._once(subject, "weights", model, lambda: spec.identify(lookup))
            self.traits[subject] = weights.traits if weights else replace(spec.guess_traits(), layers=spec.layers)
            if weights:
                self._attempt(subject, partial(settle, f"model {model!r}", weights.account))
            if weights and images:
                source = self._attempt(subject, partial(EncodedSource, spec, weights, images, self.cache))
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


def _tuning_problems(dataset: Dataset, units: Sequence[WorkUnit]) -> Iterator[InputError]:
    """Yield an error for each setting that a work unit must choose, and has no images to choose on."""
    for unit in units:
        settings = unit.cell.settings
        fixes = {name: "delete it" for name, axis in AXES.items() if axis.needs_validation and settings[name]}
        fixes = {"tuning": "give numbers in place of `tune`"} if unit.cell.tuned else fixes
        labels = settings.select_images(dataset.labels) if fixes else dataset.labels
        for what, fix in fixes.items():
            if not all(can_validate(labels, settings, evaluation) for evaluation in unit.evaluations):
                yield InputError(
                    f"dataset {dataset.name!r}: {what} has no images to choose on. It needs a `val` split with seen "
                    f"and unseen pairs, or training images that a fit can spare. Add some, or {fix}."
                )


def _require_attrs(dataset: Dataset, units: Sequence[WorkUnit]) -> None:
    """Raise an `InputError` if a work unit needs the training images' attributes, and some are not known."""
    for unit in units:
        for task in {each.task for each in unit.evaluations if each.task_entry.predicts != "obj"}:
            dataset.manifest.require_attrs(f"the task {task}", "Only `robustness` can do without. ")
        weighting = unit.cell.settings["weighting"]
        if weighting in WEIGHTINGS and WEIGHTINGS[weighting].reads_attrs and fits_on_images(unit.cell.settings):
            dataset.manifest.require_attrs(f"`weighting: {weighting}`", "`sample`, `class` and `afr` do not. ")


def _idle_validation(dataset: Dataset, units: Sequence[WorkUnit]) -> Iterator[str]:
    """Yield a line for each task that cannot choose anything on a dataset's `val` images."""
    for task in {each.task for unit in units for each in unit.evaluations if each.task_entry.predicts}:
        if (count := len(dataset.labels.rows("val"))) and not TASKS[task].can_choose(dataset.labels):
            why = "choosing on them needs both seen and unseen pairs"
            yield f"Not used of dataset {dataset.name!r} in {task}: {counted(count, '`val` image')} ({why})"
