"""Checking the datasets, weights and plug-ins that a sweep names, before any work starts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, product
from typing import Any, TypeVar

from orchestrator import events
from orchestrator.cache.store import Cache
from orchestrator.planning.plan import PlanEntry, Subject, WorkUnit, omission_lines
from orchestrator.planning.planner import make_plan
from orchestrator.planning.selection import Selection
from orchestrator.sources.base import FileSource, PrecomputedSource, ScoresSource, Source, diagnose
from orchestrator.sources.dataset import Dataset, DatasetLoader
from orchestrator.sources.encoded import EncodedSource, rendering_for
from orchestrator.sweepfile.schema import Sweep
from tasks.account import Item, Use, settle
from tasks.datasets.checks import bad_words
from tasks.datasets.labels import PromptKind
from tasks.encoders.base import EncoderSpec, FileSpec, Lookup, Traits
from tasks.encoders.precomputed import TRAITS, ArrayFile, PrecomputedSpec, ScoreFile, ScoresSpec
from tasks.errors import InputError, WeightsError, counted, first_few, nearest
from tasks.model.estimator import can_validate
from tasks.plugins import read_code
from tasks.study.axes import AXES
from tasks.study.choices import WEIGHTINGS
from tasks.study.settings import fits_on_images
from tasks.study.tasks import TASKS

T = TypeVar("T")

# For each kind of plug-in, groups of method names. The class must define at least one method of every group.
_REQUIRED_METHODS = {"method": [["fit"], ["concept_scores", "pair_scores"]], "weighting": [["weights"]]}


class Preflight:
    """A sweep's plan, and the result of checking each subject (a model and a dataset) that its experiments use.

    If `thorough`, the check of the subjects that `only` selects may read images and query a model hub. Otherwise it
    uses only what is already on this machine. With `quick`, it leaves out the datasets that are slow to open.
    With `for_data`, it downloads no weights, and without `only` it adds the datasets that no experiment uses.
    `on_gpu` and `force` say how missing vectors would be computed. `meanwhile` is called while many images are being
    hashed for an encoder, which will then most likely have to embed them.

    Attributes:
        subjects: Those that a selected cell might use.
        traits: The model's traits for every subject. They are guessed if the model's files are missing.
        sources: The source of each subject whose vectors could be identified.
        problems: The errors found for each subject. If a subject has neither a source nor a problem, its images have
            not been read yet.
        model_problems: Those of the problems that lie in the model's own files or in a plug-in.
        datasets: The dataset as each subject uses it, if its labels could be read.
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
        for_data: bool = False,
        meanwhile: Callable[[EncoderSpec, int], None] = lambda spec, count: None,
    ) -> None:
        self._sweep, self.cache, self._loader = sweep, cache, DatasetLoader(sweep, cache, quick=quick)
        self._on_gpu, self._force, self._meanwhile, self._online = on_gpu, force, meanwhile, not for_data
        self.traits, self.sources = dict[Subject, Traits](), dict[Subject, Source]()
        self.datasets, self.problems = dict[Subject, Dataset](), dict[Subject, list[Exception]]()
        self.model_problems, self._answers = set[Exception](), dict[tuple[str, str], Any]()
        self.subjects = (selection := Selection.parse(only, sweep)).subjects(sweep)
        planned = [subject for name in sweep.experiments for subject in sweep.subjects(name)]
        files = {s: spec.path_for(s[1]).absolute() for s in planned if isinstance(spec := sweep.models[s[0]], FileSpec)}
        first = self.subjects if thorough else []  # they go first, as a model or a dataset is examined only once
        first = first + [subject for subject in files if files[subject] in map(files.get, first)]  # they share a file
        cache.hash_files(files[subject] for subject in first if subject in files)
        for subject in dict.fromkeys(first + planned):
            self._examine(subject, thorough=subject in first)
        used = {name for _, name in planned}
        for subject in product(sweep.models, sweep.datasets.keys() - used) if for_data and not only else ():
            self.subjects.append(subject)
            self._examine_dataset(subject, thorough=thorough)
        self.plan = make_plan(sweep, self.traits)
        self.selected = selection.narrow(self.plan)
        self.units, self._planned = self.selected.units(), self.plan.units()
        self.fix_keys()

    def fix_keys(self) -> None:
        """Fix the cache keys of every model that is run. Call this again if a model's cached vectors are set aside."""
        for subject, source in self.sources.items():
            if isinstance(source, EncodedSource):
                planned, selected = self._planned.get(subject, ()), self.units.get(subject, ())
                source.fix_key(planned, selected, on_gpu=self._on_gpu, force=self._force)

    def check(self) -> None:
        """Add to `problems` what is wrong with the selected subjects' leaks, files, tuning and prompts."""
        self._check_shared_files()
        for subject in filter(self.datasets.__contains__, self.subjects):
            dataset, source, units = self.datasets[subject], self.sources.get(subject), self.units.get(subject, [])
            if not dataset.manifest.accepts_leaks:
                self.problems[subject] += map(InputError, dataset.leaks)
            with self._recording(subject):
                _require_images_for(dataset, units)
                doubts = [*self._idle_phrases(dataset.name), *self._bad_words(dataset, units)]
                settle(f"dataset {dataset.name!r}", doubts)
            with self._recording(subject):
                cached = [] if self._force else list(filter(self.is_cached, units))
                if isinstance(source, FileSource):
                    diagnose(source, units, source.check(units) if len(cached) < len(units) else None)
                elif source and not self._force:  # vectors that are not embedded yet are searched before their cells
                    diagnose(source, units)
                    diagnose(source, cached)

    def require_runnable(self) -> None:
        """`check` the selected cells, and tell the user what is left unused.

        Raises:
            InputError: With every problem that was found, unless there are only missing weights, which fail only
                that model's cells.
        """
        if not self.units:
            why = first_few(omission_lines(self.selected.omissions)) or " Check --only against `orch sweep --dry-run`."
            raise InputError(f"the sweep has no cell to run.{why}")
        sources = {subject: self.sources[subject] for subject in self.units if subject in self.sources}
        self.check()
        problems = self.problems_of(self.units)
        if any(isinstance(problem, InputError) for problem in problems) or not sources:
            raise InputError("\n".join(map(str, problems)))
        lines = ([*source.unused(), *_idle_validation(source.dataset, self.units[s])] for s, source in sources.items())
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
        """Return the distinct warnings of the sweep file and of the given subjects' sources.

        Those on vectors are included only for subjects that are not selected, as the others' may not exist yet.
        """
        warnings = list(self._sweep.file_warnings)
        for subject in filter(self.sources.__contains__, subjects):
            left = () if subject in self.units else self._planned.get(subject, ())
            warnings += [*self.sources[subject].warnings(), *diagnose(self.sources[subject], left, noted_only=True)]
        return list(dict.fromkeys(warnings))

    def _examine(self, subject: Subject, *, thorough: bool) -> None:
        """Examine a subject's dataset, model and plug-ins, and create its source if possible."""
        (model, name), spec = subject, self._sweep.models[subject[0]]
        dataset = self._examine_dataset(subject, thorough=thorough)
        known, code = len(self.problems[subject]), {}
        make_source: Callable[[Dataset, Cache], Source] | None = None
        with self._recording(subject):
            if isinstance(spec, PrecomputedSpec):
                self.traits[subject] = Traits(spec.geometry or "euclidean", has_text=True, layers=spec.layers)
                self.traits[subject] = spec.describe(name)[0]  # the guess above stays if the file cannot be read
                make_source = partial(PrecomputedSource, spec, may_skip=self._sweep.skips_bad_images)
            elif isinstance(spec, ScoresSpec):
                self.traits[subject] = TRAITS
                make_source = partial(ScoresSource, ScoreFile(spec.path_for(name)), cosines=spec.cosines)
            elif isinstance(spec, EncoderSpec):
                lookup = Lookup(self.cache.file_digest, self.cache.downloads, online=thorough and self._online)
                weights = self._once(subject, "weights", model, lambda: spec.identify(lookup))
                self.traits[subject] = weights.traits if weights else replace(spec.guess_traits(), layers=spec.layers)
                if weights:
                    make_source = partial(EncodedSource, spec, weights)
                    settle(f"model {model!r}", weights.account)
        for reference, roles in self._sweep.plugin_classes().items():
            required = [group for role in sorted(roles) for group in _REQUIRED_METHODS[role]]
            read = partial(read_code, reference, self._sweep.code_folder, required)
            code[reference] = self._once(subject, "code", reference, read)
        for method in self._sweep.methods.values():
            with self._recording(subject):
                if plugin := code[method.plugin]:
                    plugin.require_options(method.options)
        self.model_problems.update(self.problems[subject][known:])
        if dataset and make_source:
            with self._recording(subject):
                source = self.sources[subject] = make_source(dataset, self.cache)
                source.code = {reference: each for reference, each in code.items() if each}
                self.datasets[subject] = source.dataset

    def _examine_dataset(self, subject: Subject, *, thorough: bool) -> Dataset | None:
        """Read a subject's labels, and return its dataset if the images are as its kind of model needs them."""
        name, spec, self.problems[subject] = subject[1], self._sweep.models[subject[0]], []
        if not (listed := self._once(subject, "labels", name, lambda: self._loader.labels(name, thorough=thorough))):
            return None
        as_images = isinstance(spec, EncoderSpec)
        meanwhile = partial(self._meanwhile, spec) if isinstance(spec, EncoderSpec) else None
        find = partial(self._loader.examined, listed, as_images=as_images, thorough=thorough, meanwhile=meanwhile)
        dataset = self._once(subject, "images" if as_images else "hashes", name, find)
        self.datasets[subject] = dataset or listed
        with self._recording(subject):
            if dataset and isinstance(spec, EncoderSpec):
                rendering_for(dataset, spec.preprocess.rendering())
            return dataset
        return None

    def _once(self, subject: Subject, question: str, name: str, find: Callable[[], T]) -> T | None:
        """Return `find()`, or None if it has a problem. Later subjects with that question and name share both."""
        if (question, name) not in self._answers:
            known, answer = len(self.problems[subject]), None
            with self._recording(subject):
                answer = find()
            self._answers[question, name] = answer, self.problems[subject][known:]
        else:
            self.problems[subject] += self._answers[question, name][1]
        return self._answers[question, name][0]

    @contextmanager
    def _recording(self, subject: Subject) -> Iterator[None]:
        """Record an input or weights error in the block as a problem of `subject`, and go on after the block."""
        try:
            yield
        except InputError as error:
            self.problems[subject].append(error)
        except WeightsError as error:
            self.problems[subject].append(type(error)(f"model {subject[0]!r}: {error}"))

    def _check_shared_files(self) -> None:
        """Record a problem wherever two datasets would read one row of a model's file for different images."""
        sources = {subject: source for subject, source in self.sources.items() if isinstance(source, FileSource)}
        readers = [(file.path.resolve(), file, part, s) for s in sources for file, part in sources[s].parts]
        for (path, file, first, subject), (other_path, _, second, other) in combinations(readers, 2):
            if path == other_path and first.name != second.name and (clash := _clash(file, first, second)):
                error = InputError(
                    f"{file.path}: one of its rows stands for {clash}, so one file cannot serve both. Save one for "
                    "each, with {dataset} in `path`. If they are the same images, give both one `images` folder."
                )
                self.problems[subject].append(error)
                self.problems[other].append(error)

    def _idle_phrases(self, dataset: str) -> Iterator[Item]:
        """Yield a doubt about each key of `phrases` that applies to a dataset and is no label.

        Those of a sweep or an experiment may be meant for any of its datasets, so the labels of all must be known.
        """
        sweep = self._sweep
        labels = {name: each.labels for name in sweep.datasets if (each := self.labels_of(name)[0])}
        served = {name: {used for _, used in sweep.subjects(name)} for name in sweep.experiments}
        scopes = [(sweep.datasets[dataset].prompts, {dataset}), (sweep.prompts, set().union(*served.values()))]
        scopes += [(sweep.experiments[name].prompts, datasets) for name, datasets in served.items()]
        for prompts, datasets in scopes:
            if dataset in datasets and datasets <= labels.keys():
                names = {name for used in datasets for name in (*labels[used].attrs, *labels[used].objs)}
                for key in sorted({*prompts.phrases, *prompts.in_pairs.phrases, *prompts.in_concepts.phrases} - names):
                    doubt = f"of `phrases` is no label. {nearest(key, names)}Correct it, or delete it."
                    yield Item("key", key, Use.UNDECIDED, doubt)

    def _bad_words(self, dataset: Dataset, units: Sequence[WorkUnit]) -> Iterator[Item]:
        """Yield doubts about the labels in the prompts that the work units read. A benchmark's are as published."""
        if dataset.manifest.benchmark or self._sweep.datasets[dataset.name].labels_as_written:
            return
        for prompts, each in ((u.cell.prompts, each) for u in units for each in u.evaluations if u.cell.prompts):
            kind: PromptKind = "obj" if each.method_entry.prompts == "concepts" else "pair"
            if kind == "pair" or each.task_entry.predicts_pairs:
                yield from bad_words(prompts, kind, "attribute", dataset.labels.attrs)
            yield from bad_words(prompts, kind, "object", dataset.labels.objs)


def _clash(file: ArrayFile, first: Dataset, second: Dataset) -> str | None:
    """Name two different images, one of each dataset, that are looked up in one row of a file, if there are such."""
    ours, theirs = file.image_rows(first.manifest.images), file.image_rows(second.manifest.images)
    owners = {ours[name]: row for row, name in enumerate(first.manifest.images) if name in ours}
    for row, name in enumerate(second.manifest.images):
        other = owners.get(theirs.get(name, -1))
        if other is not None and not second.same_image(row, first, other):
            return f"{first.path(other)} in {first.name!r}, and for {second.path(row)} in {second.name!r}"
    return None


def _require_images_for(dataset: Dataset, units: Sequence[WorkUnit]) -> None:
    """Raise an `InputError` if a work unit lacks the training images' attributes, or images to choose a setting on."""
    for unit in units:
        settings, weighting = unit.cell.settings, unit.cell.settings["weighting"]
        for task in {each.task for each in unit.evaluations if each.task_entry.predicts != "obj"}:
            dataset.manifest.require_attrs(f"the task {task}", "Only `robustness` can do without. ")
        if weighting in WEIGHTINGS and WEIGHTINGS[weighting].reads_attrs and fits_on_images(settings):
            dataset.manifest.require_attrs(f"`weighting: {weighting}`", "`sample`, `class` and `afr` do not. ")
        fixes = {name: "delete it" for name, axis in AXES.items() if axis.needs_validation and settings[name]}
        for what, fix in ({"tuning": "give numbers in place of `tune`"} if unit.cell.tuned else fixes).items():
            labels = settings.select_images(dataset.labels)
            if not all(can_validate(labels, settings, each) for each in unit.evaluations):
                raise InputError(
                    f"dataset {dataset.name!r}: {what} has no images to choose on. It needs a `val` split with seen "
                    f"and unseen pairs, or training images that a fit can spare. Add some, or {fix}."
                )


def _idle_validation(dataset: Dataset, units: Sequence[WorkUnit]) -> Iterator[str]:
    """Yield a line for each task that cannot choose anything on a dataset's `val` images."""
    for task in {each.task for unit in units for each in unit.evaluations if each.task_entry.predicts}:
        if (count := len(dataset.labels.rows("val"))) and not TASKS[task].can_choose(dataset.labels):
            why = "choosing on them needs both seen and unseen pairs"
            yield f"Not used of dataset {dataset.name!r} in {task}: {counted(count, '`val` image')} ({why})"
