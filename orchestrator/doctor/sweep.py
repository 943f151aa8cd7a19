"""Checking a sweep's weights and datasets, and counting its work. This downloads no weights, and reads few images."""

from collections.abc import Iterator, Sequence

from rich.filesize import decimal

from orchestrator.cache.store import Cache
from orchestrator.doctor import Finding
from orchestrator.doctor.machines import Machine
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
        hub_files: The files on the Hugging Face Hub that each model needs.
        embedding_bytes: About how much the missing vectors take, once `count_work` has run.
        result_bytes: The same for the missing results.
    """

    def __init__(self, sweep: Sweep, only: Sequence[str], cache: Cache, *, on_gpu: bool) -> None:
        self._sweep, self._subjects = sweep, Selection.parse(only, sweep).subjects(sweep)
        self.hub_files, self._failures = dict[str, list[HubFile]](), dict[str, str]()
        self.embedding_bytes = self.result_bytes = 0
        for name in dict.fromkeys(model for model, _ in self._subjects):
            if isinstance(spec := sweep.models[name], EncoderSpec):
                try:
                    self.hub_files[name] = spec.hub_files(Lookup(cache.file_digest, cache.downloads, online=True))
                except WeightsError as error:
                    self.hub_files[name], self._failures[name] = [], f"model {name!r}: {error}. {spec.fix}"
        self._preflight = Preflight(sweep, only, cache, on_gpu=on_gpu)

    def check_models(self, machines: Sequence[Machine]) -> Iterator[Finding]:
        """Report whether each model's weights are present, or can be downloaded by the machines that need them."""
        of_datasets = {str(each) for name in self._sweep.datasets for each in self._preflight.labels_of(name)[1]}
        for name in dict.fromkeys(model for model, _ in self._subjects):
            found = self._preflight.problems_of(subject for subject in self._subjects if subject[0] == name)
            texts = [str(each) for each in found if not isinstance(each, NotDownloadedError)]
            problems = [self._failures[name]] if name in self._failures else [t for t in texts if t not in of_datasets]
            sizes = {}
            for machine in machines:
                for file in self.hub_files.get(name, ()):
                    if isinstance(answer := machine.downloads.get(file), str):
                        problems.append(f"model {name!r}, on {machine.name}: {answer}.")
                    elif answer is not None:
                        sizes[file] = answer
            if problems:
                yield from (("PROBLEM", problem) for problem in problems)
            elif sizes:
                yield "ok", f"{name}: its weights can be downloaded ({decimal(sum(sizes.values()))})"
            else:
                yield "ok", f"{name}: its files are at hand"

    def check_data(self) -> Iterator[Finding]:
        """Report whether each dataset's labels, and a sample of its images, can be read."""
        for name in dict.fromkeys(dataset for _, dataset in self._subjects):
            dataset, problems = self._preflight.labels_of(name)
            for problem in problems:
                if isinstance(problem, NotFetchedError):
                    yield "warning", f"{problem} A sweep downloads it, and so does `orch data check`."
                else:
                    yield "PROBLEM", str(problem)
            if dataset:
                is_embedded = any(model in self.hub_files for model, used in self._subjects if used == name)
                is_packed = any(part.manifest.packed for part in dataset.originals())
                summary = f"{name}: {counted(len(dataset.manifest.images), 'labelled image')}"
                yield self._check_sample(dataset, summary) if is_embedded and not is_packed else ("ok", summary)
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
            elif model in self.hub_files:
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
