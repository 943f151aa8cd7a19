"""Checking a sweep's weights and datasets, and counting its work. This downloads no weights, and reads few images."""

from collections.abc import Iterator, Sequence

from orchestrator.cache.store import Cache
from orchestrator.doctor import Finding
from orchestrator.planning.images_read import rows_read
from orchestrator.planning.selection import Selection
from orchestrator.sources.dataset import Dataset, listed
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from tasks.checkpoints.hub import HubFile
from tasks.embeddings import prompts_needed
from tasks.encoders.base import EncoderSpec, Lookup
from tasks.errors import InputError, NotDownloadedError, NotFetchedError, WeightsError, counted
from tasks.images.decoding import BadImageError, decode

_SAMPLES = 50
_VECTOR_BYTES = 4 * 1024  # a model's width is known only once it is loaded, so a large one is assumed
_RESULT_BYTES, _RESULT_BYTES_PER_IMAGE = 60_000, 12


class SweepCheck:
    """The checks of the selected part of a sweep.

    Attributes:
        hub_files: The files on the Hugging Face Hub that it needs, each with the name of its model.
        embedding_bytes: About how much the missing vectors take, once `count_work` has run.
        result_bytes: The same for the missing results.
    """

    def __init__(self, sweep: Sweep, only: Sequence[str], cache: Cache, *, on_gpu: bool) -> None:
        self._sweep, subjects = sweep, Selection.parse(only, sweep).subjects(sweep)
        self.hub_files, self._problems = dict[HubFile, str](), list[Exception]()
        self.embedding_bytes = self.result_bytes = 0
        lookup = Lookup(cache.file_digest, cache.downloads, online=True)
        for name in dict.fromkeys(model for model, _ in subjects):
            if isinstance(spec := sweep.models[name], EncoderSpec):
                try:  # this fetches the small files that the preflight reads
                    self.hub_files |= dict.fromkeys(spec.hub_files(lookup), name)
                except WeightsError as error:
                    self._problems.append(WeightsError(f"model {name!r}: {error}. {spec.fix}"))
        self._preflight = Preflight(sweep, only, cache, on_gpu=on_gpu)
        self._preflight.check()

    def check_inputs(self) -> Iterator[Finding]:
        """Report what a sweep would refuse, and whether a sample of each dataset's images can be read."""
        preflight, subjects = self._preflight, self._preflight.subjects
        for text, problem in {str(each): each for each in self._problems + preflight.problems_of(subjects)}.items():
            if isinstance(problem, NotFetchedError):
                yield "warning", f"{text} A sweep downloads it, and so does `orch data check`."
            elif not isinstance(problem, NotDownloadedError):  # each machine asks the Hub for such weights
                yield "PROBLEM", text
        embedded = {name for model, name in subjects if isinstance(self._sweep.models[model], EncoderSpec)}
        for name in dict.fromkeys(dataset for _, dataset in subjects):
            if dataset := preflight.labels_of(name)[0]:
                is_packed = any(part.manifest.packed for part in dataset.originals())
                summary = f"{name}: {counted(len(dataset.manifest.images), 'labelled image')}"
                yield self._check_sample(dataset, summary) if name in embedded and not is_packed else ("ok", summary)
                yield from (("warning", warning) for warning in dataset.warnings)

    def count_work(self) -> Iterator[Finding]:
        """Report how many images, prompts and cells the cache lacks for each model and dataset."""
        preflight = self._preflight
        for (model, name), units in preflight.units.items():
            dataset, due = preflight.labels_of(name)[0], [unit for unit in units if not preflight.is_cached(unit)]
            if dataset is None or not due:
                continue
            labels, traits, images, prompts = dataset.labels, preflight.traits[model, name], 0, 0
            evaluations = [(unit.cell.settings, each) for unit in due for each in unit.evaluations]
            if isinstance(source := preflight.sources.get((model, name)), EncodedSource):
                images, prompts = source.count_lacking_images(due), source.count_lacking_prompts(due)
            elif isinstance(self._sweep.models[model], EncoderSpec):
                images = len(rows_read(due, labels, traits))
                prompts = sum(map(len, prompts_needed(labels, evaluations).values()))
            self.embedding_bytes += (images * (1 + len(traits.layers)) + prompts) * _VECTOR_BYTES
            self.result_bytes += len(evaluations) * (_RESULT_BYTES + _RESULT_BYTES_PER_IMAGE * len(labels.rows("test")))
            vectors = f"{counted(images, 'image')} and {counted(prompts, 'prompt')} to embed"
            yield "ok", f"{model} on {name}: {vectors}, and {counted(len(due), 'cell')} to compute"
        if unread := sorted({name for _, name in preflight.units if preflight.labels_of(name)[0] is None}):
            yield "warning", f"Without their labels, the work on {', '.join(unread)} cannot be counted"
        elif not self.result_bytes:
            yield "ok", "Every result is cached"

    def _check_sample(self, dataset: Dataset, summary: str) -> Finding:
        """Decode a sample of a dataset's images, and add the outcome to its `summary`."""
        names, flaws = dataset.manifest.images, {}
        rows = range(0, len(names), max(len(names) // _SAMPLES, 1))[:_SAMPLES]
        for row in rows:
            try:
                if image := dataset.image(row):
                    decode(image[1]())
                else:
                    flaws[names[row]] = "is missing"
            except (BadImageError, InputError, OSError) as error:
                flaws[names[row]] = str(error)
        if not flaws:
            return "ok", f"{summary}; a sample of {len(rows)} can be read"
        is_allowed = self._sweep.skips_bad_images(dataset.name) and len(flaws) < len(rows)
        text = f"{summary}; {len(flaws)} of a sample of {len(rows)} cannot be used. `orch data check` lists all:"
        return "warning" if is_allowed else "PROBLEM", text + listed(dict(list(flaws.items())[:3]))
